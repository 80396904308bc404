"""`torch.compile` of the plain formulas, with static shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import formulas
from benchmarks.peers import Peer
from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _bind(case: Case, arguments: Arguments) -> Call:
    return case.workload.bind(compiled(getattr(formulas, case.workload.operator)), arguments)


INDUCTOR = Peer("torch.compile", _bind)
