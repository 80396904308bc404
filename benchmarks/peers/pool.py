"""Times the peers. They take seconds each to compile, so worker processes compile them side by side,
and then time them one after another on an otherwise idle machine."""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from benchmarks.cases import Case, all_cases
from benchmarks.measure import time_rotating
from benchmarks.peers import PEERS
from benchmarks.results import describe_error
from benchmarks.timing import make_timer

SUITES_WITH_PEERS = ("table", "decode", "mlp", "models", "experts", "fp4", "linear", "cpu", "cpu-fp4")
# How long a worker may take to notice the deadline, time one job or exit before it counts as stuck.
GRACE_SECONDS, TIMING_SECONDS, EXIT_SECONDS = 15, 30, 3
LATE = "not compiled by the deadline"
LOST = "its worker process died or got stuck"


class Job(NamedTuple):
    suite: str
    name: str
    rows: int
    peer: str


# Microseconds, or what went wrong.
Outcome = tuple[Job, float | str]


def jobs_for(cases: list[Case], peers: list[str]) -> list[Job]:
    return [
        Job(case.suite, case.name, case.rows, peer)
        for case in cases
        for peer in peers
        if case.suite in SUITES_WITH_PEERS and PEERS[peer].supports(case)
    ]


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    compiled: list[Job] = field(default_factory=list)

    def send(self, *request: Any) -> None:
        # A dead worker shows when its reply is read.
        with contextlib.suppress(OSError):
            self.pipe.send(request)

    def reply(self, seconds: float) -> float | str:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(seconds):
                answer: float | str = self.pipe.recv()
                return answer
        self.process.kill()
        self.process.join()
        return LOST


def time_peers(jobs: list[Job], device: str, worker_count: int, seconds: float) -> Iterator[Outcome]:
    """Yields every job's outcome. Compiling stops after `seconds`."""
    deadline = time.monotonic() + seconds
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    tuning_lock = context.Lock()
    workers = []
    try:
        for _ in range(min(worker_count, len(jobs))):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, device, tuning_lock))
            process.start()
            theirs.close()
            workers.append(_Worker(process, ours))
        yield from _compile_all(workers, deque(jobs), deadline)
        for worker in workers:
            for job in worker.compiled:
                worker.send("time", job, TIMING_SECONDS)
                yield job, worker.reply(TIMING_SECONDS + GRACE_SECONDS)
            worker.send("release", None, TIMING_SECONDS)
            worker.reply(GRACE_SECONDS)
    finally:
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.process.join(EXIT_SECONDS)
            worker.process.kill()


def _compile_all(workers: list[_Worker], waiting: deque[Job], deadline: float) -> Iterator[Outcome]:
    """Hands the jobs to whichever worker is free, and yields those that fail."""
    idle = list(workers)
    busy: dict[Any, tuple[_Worker, Job]] = {}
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
                worker.compiled.append(job)
            if answer != LOST:
                idle.append(worker)
    yield from ((job, LATE if idle else LOST) for job in waiting)


def _serve(pipe: Connection, device: str, tuning_lock: Any) -> None:
    """A worker's life: answers each request with a number, or with the text of an error."""
    cases = {(case.suite, case.name, case.rows): case for case in all_cases()}
    timer = make_timer(device)
    _configure_inductor(device, tuning_lock)
    signal.signal(signal.SIGALRM, _time_out)

    def answer(verb: str, job: Job | None) -> float:
        if job is not None:
            case = cases[job[:3]]
            bind = functools.partial(PEERS[job.peer].bind, case)
            if verb == "time":
                return time_rotating(timer, case, case.arguments(device), bind)
            bind(case.arguments(device))()
        timer.release()
        return 0.0

    with contextlib.suppress(EOFError, ConnectionError), torch.no_grad():
        while True:
            verb, job, seconds = pipe.recv()
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                outcome: float | str = answer(verb, job)
            except Exception as error:  # noqa: BLE001
                outcome = describe_error(error)
            signal.setitimer(signal.ITIMER_REAL, 0)
            pipe.send(outcome)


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
