"""A process that answers requests one at a time. This module imports neither torch nor quantops."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.results import describe_error

CONTEXT = multiprocessing.get_context("spawn")
EXIT_SECONDS = 3
LOST = "its worker process died or got stuck"


class Worker:
    def __init__(self, start: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
        """The new process calls `start(*arguments)`, which returns the function that answers a request."""
        self.pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(theirs, start, arguments))
        self._process.start()
        theirs.close()

    def send(self, *request: Any) -> None:
        # A dead worker shows when its reply is read.
        with contextlib.suppress(OSError):
            self.pipe.send(request)

    def reply(self, seconds: float) -> Any:
        """The answer, or the text of an error. A worker that is late is killed."""
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(seconds):
                return self.pipe.recv()
        self._process.kill()
        self._process.join()
        return LOST


def stop(workers: list[Worker]) -> None:
    for worker in workers:
        worker.pipe.close()
    for worker in workers:
        worker._process.join(EXIT_SECONDS)
        worker._process.kill()


def _serve(pipe: Connection, start: Callable[..., Callable[..., Any]], arguments: tuple[Any, ...]) -> None:
    answer = start(*arguments)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            try:
                outcome = answer(*request)
            except Exception as error:  # noqa: BLE001
                outcome = describe_error(error)
            pipe.send(outcome)
