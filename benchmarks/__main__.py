"""Time quantops beside the memory floor and its peers, and write the results as JSON."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import platform
import re
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import CPU_SUITES, Case, all_cases
from benchmarks.measure import Bench
from benchmarks.peers import PEERS, installed_versions
from benchmarks.peers.pool import jobs_for, time_peers
from benchmarks.results import DIRECTORY, Results
from benchmarks.summary import summarize

GPU_SUITES = (
    "first-call",
    "host",
    "table",
    "mlp",
    "models",
    "decode",
    "experts",
    "fp4",
    "linear",
    "cliffs",
    "views",
    "growth",
)
SAVE_SECONDS = 2
CORES = len(os.sched_getaffinity(0))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--suites",
        nargs="+",
        choices=(*GPU_SUITES, *CPU_SUITES),
        help="default: all GPU suites, or the CPU suites with no GPU",
    )
    add("--match", default="", metavar="REGEX", help="only the cases whose name matches, in any letter case")
    add("--rows", nargs="+", type=int, help="only the cases with these numbers of rows")
    add("--peers", nargs="+", choices=(*PEERS, "none"), default=list(PEERS), help="default: all")
    add("--list", action="store_true", help="print the chosen cases and stop")
    add("--output", type=Path, help="default: benchmarks/results/DEVICE.json")
    add("--update", action="store_true", help="merge into an existing output; other timings stay")
    add("--compare", type=Path, metavar="FILE", help="print, but do not save, the peers' timings from FILE")
    add("--workers", type=int, default=max(2, min(15, CORES - 1)), help="processes that compile peers")
    add("--deadline", type=float, default=1800, metavar="SECONDS", help="time allowed for compiling peers")
    return parser


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> tuple[str, list[Case]]:
    """The device, and the cases to run on it."""
    suites = set(options.suites or (GPU_SUITES if torch.cuda.is_available() else CPU_SUITES))
    on_cpu = suites <= set(CPU_SUITES)
    try:
        pattern = re.compile(options.match, re.IGNORECASE)
    except re.error as error:
        parser.error(f"--match is not a regular expression: {error}")
    cases = [
        case
        for case in all_cases()
        if case.suite in suites and pattern.search(case.name) and case.rows in (options.rows or [case.rows])
    ]
    if not cases:
        parser.error("no case fits --suites, --match and --rows")
    if not on_cpu and suites & set(CPU_SUITES):
        parser.error("the CPU suites have a results file of their own, so run them apart from the others")
    if not on_cpu and not torch.cuda.is_available() and not options.list:
        parser.error("these suites need a GPU, and torch finds none")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    return "cpu" if on_cpu else "cuda", cases


def _device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _default_output(device: str) -> Path:
    model = re.search(r"\w*\d\w*", _device_name(device)) if device == "cuda" else None
    return DIRECTORY / f"{model[0].lower() if model else device}.json"


def _describe_run(options: argparse.Namespace) -> dict[str, Any]:
    # Only the options that choose cases: paths mean nothing on another machine.
    words = ["python", "-m", "benchmarks"]
    for name in ("suites", "match", "rows", "peers"):
        if (value := getattr(options, name)) != _parser().get_default(name):
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    versions = {"Python": platform.python_version(), **installed_versions(), "torch": torch.__version__}
    return {"date": datetime.date.today().isoformat(), "command": shlex.join(words), "versions": versions}


def _run(device: str, cases: list[Case], options: argparse.Namespace, results: Results) -> Iterator[str]:
    """Fills `results`, and yields the current stage after each timing."""
    bench = Bench(device)
    for case in cases:
        results.add(bench.measure(case))
        yield case.suite
    # After a fault on the GPU every CUDA call fails, and the summary is still wanted.
    with contextlib.suppress(RuntimeError):
        bench.timer.release()
    jobs = jobs_for(cases, [peer for peer in options.peers if peer != "none"])
    if jobs:
        yield f"compiling {len(jobs)} peer kernels"
    for job, outcome in time_peers(jobs, device, options.workers, options.deadline):
        record = results.records[job[:3]]
        if isinstance(outcome, str):
            record.us.pop(job.peer, None)
            record.errors[job.peer] = outcome
        else:
            record.us[job.peer] = outcome
            yield "timing peers"


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    device, cases = _choose(parser, options)
    if options.list:
        print("\n".join(f"{case.suite}: {case.name} [{case.rows}x{case.workload.width}]" for case in cases))
        return 0
    output = options.output or _default_output(device)
    if output.exists() and not options.update:
        parser.error(f"{output} exists: choose another --output, or pass --update")
    earlier = Results.load(options.compare).records if options.compare else {}
    results = Results.load(output) if output.exists() else Results(_device_name(device), [])
    results.merge(Results(_device_name(device), [_describe_run(options)]))

    torch.manual_seed(0)
    start = saved = time.monotonic()
    announced = None
    try:
        for stage in _run(device, cases, options, results):
            if stage != announced:
                print(f"[{time.monotonic() - start:5.1f} s] {stage}", file=sys.stderr, flush=True)
                announced = stage
            if time.monotonic() - saved > SAVE_SECONDS or stage.startswith("compiling"):
                results.save(output)
                saved = time.monotonic()
    finally:
        results.save(output)
    print(f"[{time.monotonic() - start:5.1f} s] wrote {output}", file=sys.stderr, flush=True)

    for key in results.records.keys() & earlier.keys():
        results.records[key].inherit_peers(earlier[key])
    print(summarize(results))
    return int(any(record.wrong for record in results.records.values()))


if __name__ == "__main__":
    sys.exit(main())
