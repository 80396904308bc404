"""Time quantops beside the memory floor and its peers, and write the results as JSON."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import itertools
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

import quantops
from benchmarks import beside
from benchmarks.peers import installed_versions
from benchmarks.peers.pool import Job, time_peers
from benchmarks.results import Key, Record, Results
from benchmarks.suite import Suite
from benchmarks.suites import SUITES
from benchmarks.summary import summarize
from benchmarks.timing import make_timer
from benchmarks.workloads import Case

Chosen = dict[Key, tuple[Suite, Case]]

PEERS = {peer.name: peer for suite in SUITES.values() for peer in suite.peers}
SAVE_SECONDS = 2
CORES = len(os.sched_getaffinity(0))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, help="default: all GPU suites, or the CPU suites with no GPU")
    add("--match", nargs="+", default=[], metavar="REGEX", help="only the cases whose name matches them all")
    add("--rows", nargs="+", type=int, help="only the cases with these numbers of rows or tokens")
    add("--peers", nargs="+", choices=(*PEERS, "none"), default=list(PEERS), help="default: all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--output", type=Path, default="build/benchmark.json", metavar="FILE", help="default: %(default)s"
    )
    mode.add_argument(
        "--beside", type=Path, metavar="FOLDER", help="compare with the build in FOLDER/quantops"
    )
    mode.add_argument("--list", action="store_true", help="print the chosen cases and stop")
    add("--compare", type=Path, metavar="FILE", help="print, but do not save, the peers' timings from FILE")
    add("--workers", type=int, default=max(2, min(15, CORES - 1)), help="processes that compile peers")
    add("--deadline", type=float, default=1800, metavar="SECONDS", help="time allowed for compiling peers")
    return parser


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> tuple[str, Chosen]:
    """The device, and the cases to run on it."""
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    names = options.suites or [name for name, suite in SUITES.items() if suite.device == default_device]
    try:
        patterns = [re.compile(pattern, re.IGNORECASE) for pattern in options.match]
    except re.error as error:
        parser.error(f"--match is not a regular expression: {error}")
    chosen: Chosen = {
        (name, case.name, case.rows): (SUITES[name], case)
        for name in names
        for case in SUITES[name].cases
        if all(pattern.search(case.name) for pattern in patterns)
        and case.rows in (options.rows or [case.rows])
    }
    if not chosen:
        parser.error("no case fits --suites, --match and --rows")
    device, *others = {SUITES[name].device for name in names}
    if others:
        parser.error("the CPU suites have a results file of their own, so run them apart from the others")
    if device == "cuda" and not torch.cuda.is_available() and not options.list:
        parser.error("these suites need a GPU, and torch finds none")
    return device, chosen


def _device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _describe_run(options: argparse.Namespace) -> dict[str, Any]:
    # Only the options that choose cases: paths mean nothing on another machine.
    words = ["python", "-m", "benchmarks"]
    for name in ("suites", "match", "rows", "peers"):
        if (value := getattr(options, name)) != _parser().get_default(name):
            words += [f"--{name}", *map(str, value)]
    versions = {"Python": platform.python_version(), **installed_versions(), "torch": torch.__version__}
    return {"date": datetime.date.today().isoformat(), "command": shlex.join(words), "versions": versions}


def _jobs(chosen: Chosen, peers: list[str]) -> list[Job]:
    jobs = [
        Job(key, peer.name)
        for key, (suite, case) in chosen.items()
        for peer in suite.peers
        if peer.name in peers and peer.supports(case)
    ]
    absent = sorted(name for name in {job.peer for job in jobs} if not PEERS[name].is_installed)
    for name in absent:
        print(f"{name} is not installed, so it is skipped", flush=True)
    return [job for job in jobs if job.peer not in absent]


def _run(device: str, chosen: Chosen, options: argparse.Namespace, results: Results) -> Iterator[str]:
    """Fills `results`, and yields the current stage after each timing."""
    jobs = _jobs(chosen, options.peers)
    timer = make_timer(device)
    for suite, keys in itertools.groupby(chosen, lambda key: chosen[key][0]):
        records = [(chosen[key][1], Record(*key, chosen[key][1].workload.width)) for key in keys]
        for _, record in records:
            results.add(record)
        for _ in suite.measure_all(timer, records, options.peers):
            yield suite.name
    # After a fault on the GPU every CUDA call fails, and the summary is still wanted.
    with contextlib.suppress(RuntimeError):
        timer.release()
    if jobs:
        yield f"compiling {len(jobs)} peer kernels"
    for job, outcome in time_peers(jobs, device, options.workers, options.deadline):
        if isinstance(outcome, str):
            results.records[job.key].errors[job.peer] = outcome
        else:
            results.records[job.key].add(job.peer, outcome)
            yield "timing peers"


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    device, chosen = _choose(parser, options)
    if options.list:
        for suite, case in chosen.values():
            print(f"{suite.name}: {case.name} [{case.rows}x{case.workload.width}]")
        return 0
    if options.beside:
        # A package without its libraries would hand over to whichever copy is installed.
        if not (options.beside / "quantops" / "lib").is_dir():
            parser.error(f"{options.beside} holds no built quantops package")
        keys = [key for key, (suite, _) in chosen.items() if suite.has_operator_calls]
        return beside.run(keys, Path(quantops.__file__).parents[1], options.beside.resolve(), device)
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    output = options.output
    if output.exists():
        parser.error(f"{output} exists: choose another --output, and merge with python -m benchmarks.results")
    earlier = Results.load(options.compare).records if options.compare else {}
    results = Results(_device_name(device), [_describe_run(options)])

    torch.manual_seed(0)
    start = saved = time.monotonic()
    announced = None
    try:
        for stage in _run(device, chosen, options, results):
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
