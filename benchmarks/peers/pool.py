"""Times the peers. They take seconds each to compile, so worker processes compile them side by side,
and then time them one after another on an otherwise idle machine."""

from __future__ import annotations

import functools
import importlib
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch

from benchmarks.results import Figures, Key
from benchmarks.suites import SUITES
from benchmarks.timing import make_timer
from benchmarks.worker import CONTEXT, LOST, Worker, stop

# How long a worker may take to notice the deadline or to time one job before it counts as stuck.
GRACE_SECONDS, TIMING_SECONDS = 15, 30
LATE = "not compiled by the deadline"


class Job(NamedTuple):
    key: Key
    peer: str


# The figures, or what went wrong.
Outcome = tuple[Job, Figures | str]


def time_peers(jobs: list[Job], device: str, worker_count: int, seconds: float) -> Iterator[Outcome]:
    """Yields every job's outcome. Compiling stops after `seconds`."""
    deadline = time.monotonic() + seconds
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    tuning_lock = CONTEXT.Lock()
    compiled: dict[Worker, list[Job]] = {}
    try:
        for _ in range(min(worker_count, len(jobs))):
            compiled[Worker(_start, device, tuning_lock)] = []
        yield from _compile_all(compiled, deque(jobs), deadline)
        for worker, its_jobs in compiled.items():
            for job in its_jobs:
                worker.send("time", job, TIMING_SECONDS)
                yield job, worker.reply(TIMING_SECONDS + GRACE_SECONDS)
            worker.send("release", None, TIMING_SECONDS)
            worker.reply(GRACE_SECONDS)
    finally:
        stop(list(compiled))


def _compile_all(
    compiled: dict[Worker, list[Job]], waiting: deque[Job], deadline: float
) -> Iterator[Outcome]:
    """Hands the jobs to whichever worker is free, and yields those that fail."""
    idle = list(compiled)
    busy: dict[Any, tuple[Worker, Job]] = {}
    while True:
        while idle and waiting and (left := deadline - time.monotonic()) > 0:
            worker, job = idle.pop(), waiting.popleft()
            worker.send("compile", job, left)
            busy[worker.pipe] = worker, job
        if not busy:
            break
        answered = wait(list(busy), max(0, deadline + GRACE_SECONDS - time.monotonic()))
        for pipe in answered or list(busy):
            worker, job = busy.pop(pipe)
            answer = worker.reply(0)
            if isinstance(answer, str):
                yield job, answer
            else:
                compiled[worker].append(job)
            if answer != LOST:
                idle.append(worker)
    yield from ((job, LATE if idle else LOST) for job in waiting)


def _start(device: str, tuning_lock: Any) -> Callable[[str, Job | None, float], Figures]:
    timer = make_timer(device)
    _configure_inductor(device, tuning_lock)
    signal.signal(signal.SIGALRM, _time_out)
    torch.set_grad_enabled(False)

    def answer(verb: str, job: Job | None, seconds: float) -> Figures:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            if job is not None:
                suite = SUITES[job.key[0]]
                case = suite.find(*job.key[1:])
                bind = functools.partial(next(p for p in suite.peers if p.name == job.peer).bind, case)
                if verb == "time":
                    return suite.figures(timer, case, bind)
                bind(case.arguments(device))()
            timer.release()
            return {}
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    return answer


def _time_out(*_: object) -> None:
    raise TimeoutError("stopped at the deadline")


def _configure_inductor(device: str, tuning_lock: Any) -> None:
    config = importlib.import_module("torch._dynamo.config")
    # One formula serves many shapes, each compiled on its own.
    setattr(config, "recompile_limit", 256)  # noqa: B010
    if device != "cuda":
        return
    # Inductor picks a kernel's launch shape by timing candidates. Two workers doing that at once
    # would share the GPU and choose badly, which would flatter quantops.
    autotuner = importlib.import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    benchmark_all_configs = autotuner.benchmark_all_configs

    def one_at_a_time(*arguments: Any, **options: Any) -> Any:
        # The timeout gets past a worker that died holding the lock.
        held = tuning_lock.acquire(timeout=GRACE_SECONDS)
        try:
            return benchmark_all_configs(*arguments, **options)
        finally:
            if held:
                tuning_lock.release()

    autotuner.benchmark_all_configs = one_at_a_time
