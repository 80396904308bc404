"""Run each GPU case that missed a target once, in an NVTX range of its own name, for a profiler."""

import argparse
from pathlib import Path

import torch

from benchmarks import calls
from benchmarks.cases import all_cases
from benchmarks.measure import SUITES_WITH_FLOOR
from benchmarks.results import Results
from benchmarks.targets import missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.misses", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON of a GPU run")
    results = Results.load(parser.parse_args().results)
    for case in all_cases():
        record = results.records.get((case.suite, case.name, case.rows))
        if case.suite in SUITES_WITH_FLOOR and record and missed(record, results):
            call = calls.timed_call(case.workload, case.arguments("cuda"))
            with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(record.label):
                call()
                torch.cuda.synchronize()


if __name__ == "__main__":
    main()
