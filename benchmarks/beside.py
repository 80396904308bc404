"""Times this build of quantops and another, case by case in turn, each in a process of its own.

A worker has to choose its build before anything imports quantops, so this module imports it late.
"""

from __future__ import annotations

import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.results import Key
from benchmarks.worker import Worker, stop

# A case is slower if it loses more than both of these.
MOST_RATIO, MOST_MICROSECONDS = 1.03, 0.1
RETIMINGS = 4
REPLY_SECONDS = 120
# The two processes share the GPU, and neither can free what the other has cached.
MOST_CACHED_SHARE = 0.25


@dataclass
class Pair:
    """A case's times in the two builds. The fastest counts, since noise only adds time."""

    key: Key
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    our_error: str = ""
    their_error: str = ""

    @property
    def label(self) -> str:
        return "{}: {} [{} rows]".format(*self.key)

    @property
    def ratio(self) -> float:
        return min(self.ours) / min(self.theirs)

    @property
    def is_timed(self) -> bool:
        return not self.our_error and not self.their_error

    @property
    def is_slower(self) -> bool:
        return (
            self.is_timed
            and self.ratio > MOST_RATIO
            and min(self.ours) - min(self.theirs) > MOST_MICROSECONDS
        )


# Microseconds for a case, or the text of an error.
Clock = Callable[[Key], float | str]


def compare(keys: list[Key], ours: Clock, theirs: Clock) -> list[Pair]:
    """Times each case in both builds, and again for as long as it seems slower in ours."""
    doubtful = pairs = [Pair(key) for key in keys]
    start = time.monotonic()
    for turn in range(1 + RETIMINGS):
        for index, pair in enumerate(doubtful):
            # The second of two runs finds the GPU warmer, so the builds take turns to go first.
            if (turn + index) % 2:
                other, own = theirs(pair.key), ours(pair.key)
            else:
                own, other = ours(pair.key), theirs(pair.key)
            if isinstance(own, str) or isinstance(other, str):
                pair.our_error, pair.their_error = (x if isinstance(x, str) else "" for x in (own, other))
            else:
                pair.ours.append(own)
                pair.theirs.append(other)
        count, doubtful = len(doubtful), [pair for pair in doubtful if pair.is_slower]
        progress = f"timed {count} workloads, of which {len(doubtful)} seem slower"
        print(f"[{time.monotonic() - start:5.1f} s] {progress}", file=sys.stderr, flush=True)
        if not doubtful:
            break
    return pairs


def summarize(pairs: list[Pair]) -> Iterator[str]:
    timed = [pair for pair in pairs if pair.is_timed]
    if timed:
        mean = statistics.geometric_mean(pair.ratio for pair in timed)
        yield f"{len(timed)} workloads; this build's time / the other's is {mean:.3f} in the geometric mean"
    for suite in dict.fromkeys(pair.key[0] for pair in timed):
        ratios = [pair.ratio for pair in timed if pair.key[0] == suite]
        yield f" {suite}: {len(ratios)} workloads, {statistics.geometric_mean(ratios):.3f}"
    slower = sorted((pair for pair in timed if pair.is_slower), key=lambda pair: -pair.ratio)
    yield f"{len(slower)} are more than {MOST_RATIO - 1:.0%} and {MOST_MICROSECONDS} us slower"
    for pair in slower:
        yield f" {pair.label}: {min(pair.ours):.2f} us against {min(pair.theirs):.2f}, {pair.ratio - 1:+.1%}"
    for title, errors in (
        ("FAILED in this build", [(pair, pair.our_error) for pair in pairs if pair.our_error]),
        ("failed in the other build", [(pair, pair.their_error) for pair in pairs if pair.their_error]),
    ):
        if errors:
            yield f"{len(errors)} {title}, first {errors[0][0].label}: {errors[0][1]}"


def run(keys: list[Key], our_folder: Path, their_folder: Path, device: str) -> int:
    """Prints the comparison, and returns the exit status."""
    workers = [Worker(_start, folder, device) for folder in (our_folder, their_folder)]
    try:
        for worker in workers:
            # Neither may still be starting while the other is timed.
            package = _ask(worker, None)
            if isinstance(package, str):
                sys.exit(f"a build could not be loaded: {package}")
            print(f"{'this' if worker is workers[0] else 'the other'} build is {package}", flush=True)
        pairs = compare(keys, *(functools.partial(_ask, worker) for worker in workers))
    finally:
        stop(workers)
    print("\n".join(summarize(pairs)))
    return int(any(pair.is_slower or pair.our_error for pair in pairs) or not any(p.is_timed for p in pairs))


def _ask(worker: Worker, key: Key | None) -> float | str:
    worker.send(key)
    answer: float | str = worker.reply(REPLY_SECONDS)
    return answer


def _start(folder: Path, device: str) -> Callable[[Key | None], float | Path]:
    # Only quantops may come from the folder, which may be a checkout with benchmarks of its own.
    sys.path.insert(0, str(folder))
    package = Path(importlib.import_module("quantops").__path__[0])
    sys.path.remove(str(folder))

    import torch

    from benchmarks.suites import SUITES
    from benchmarks.timing import make_timer

    timer = make_timer(device)

    def answer(key: Key | None) -> float | Path:
        if key is None:
            return package
        if (
            device == "cuda"
            and torch.cuda.memory_reserved() > MOST_CACHED_SHARE * torch.cuda.mem_get_info()[1]
        ):
            timer.release()
        suite = SUITES[key[0]]
        case = suite.find(*key[1:])
        torch.manual_seed(0)
        return suite.time(timer, case, functools.partial(suite.call, case.workload))

    return answer
