"""The clocks. quantops, the floor and every peer go through the same one."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

Call = Callable[[], object]

MAX_DECODE_ROWS = 256
DECODE_CALLS, DECODE_REPLAYS = 64, 15
MIN_LARGE_CALLS, LARGE_REPLAYS = 6, 5
ROTATION_BYTES = 600e6
CPU_MIN_CALLS, CPU_SECONDS = 10, 2.0


class Timer(Protocol):
    def sets(self, rows: int, read_bytes: int) -> int:
        """How many separate sets of inputs `time` wants."""

    def time(self, calls: Sequence[Call], rows: int) -> float:
        """Microseconds for one call, given a call for each set of inputs."""

    def release(self) -> None:
        """Gives cached memory back to other processes."""


def make_timer(device: str) -> Timer:
    return GraphTimer() if device == "cuda" else WallTimer()


class GraphTimer:
    """Median device time, from replays of a CUDA graph."""

    def __init__(self) -> None:
        # The default stream cannot be captured.
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        # Each graph inherits the last one's memory pool, which saves a cudaMalloc for every result.
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def sets(self, rows: int, read_bytes: int) -> int:
        return 1 if rows <= MAX_DECODE_ROWS else max(2, math.ceil(ROTATION_BYTES / read_bytes))

    def time(self, calls: Sequence[Call], rows: int) -> float:
        least, replays = (
            (DECODE_CALLS, DECODE_REPLAYS) if rows <= MAX_DECODE_ROWS else (MIN_LARGE_CALLS, LARGE_REPLAYS)
        )
        rounds = math.ceil(least / len(calls))
        calls[0]()
        torch.cuda.synchronize()
        graph = self._capture(calls, rounds)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        # The first replay is not timed: it uploads the graph and lets the host run ahead.
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
        return float(milliseconds) * 1e3 / (rounds * len(calls))

    def release(self) -> None:
        self._last_graph = None
        torch.cuda.empty_cache()

    def _capture(self, calls: Sequence[Call], rounds: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._last_graph is None else self._last_graph.pool()
        # A set's results live until its next turn, so that every set writes to memory of its own.
        results: dict[int, object] = {}
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        try:
            for index, call in list(enumerate(calls)) * rounds:
                results.pop(index, None)
                results[index] = call()
        finally:
            graph.capture_end()
        self._last_graph = graph
        return graph


class WallTimer:
    """Wall-clock time of CPU calls, allocation of their results included.

    The fastest call counts: on a shared host the median doubles for seconds at a time.
    """

    def sets(self, rows: int, read_bytes: int) -> int:
        return 1

    def time(self, calls: Sequence[Call], rows: int) -> float:
        calls[0]()
        seconds: list[float] = []
        while len(seconds) < CPU_MIN_CALLS or sum(seconds) < CPU_SECONDS:
            start = time.perf_counter()
            calls[0]()
            seconds.append(time.perf_counter() - start)
        return min(seconds) * 1e6

    def release(self) -> None:
        pass
