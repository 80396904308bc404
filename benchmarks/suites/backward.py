"""Backward passes, beside eager torch's. A workload's last argument is the gradient of its result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import quantops
from benchmarks.calls import Tensors, tensors_in
from benchmarks.checks import Check
from benchmarks.peers import Peer
from benchmarks.results import FLOOR, OURS, Figures, Record
from benchmarks.suite import Bind, Suite
from benchmarks.tables import beside_peers, cell, grid, table, verdict
from benchmarks.timing import Call, Timer
from benchmarks.workloads import EPS, LARGE_ROWS, Arguments, Case, New, Workload
from tests.support.asserts import relative_error

# Rounding a gradient to bfloat16 gives about a fifth of this.
ERROR_BOUND = 0.01
# Microseconds and bytes on an H100. The other workloads are held to a share of the floor.
TARGETS = {"rms_norm": (165, 150e6), "silu_and_mul": (500, 540e6)}
SHARE_OF_FLOOR = 0.8

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def _eager_act_and_mul(x: Tensor, activation: str) -> Tensor:
    if activation == "swiglu_oai":
        gate, up = x.unflatten(-1, (-1, 2)).unbind(-1)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = x.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up


# Each takes its operator's arguments.
_EAGER: dict[str, Callable[..., Tensor]] = {
    "rms_norm": lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
    "layer_norm": lambda x, weight, eps, bias: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "act": lambda x, activation: _ACTIVATIONS[activation](x),
    "act_and_mul": _eager_act_and_mul,
}


def _norm(operator: str, has_bias: bool) -> Workload:
    def arguments(new: New) -> Arguments:
        x = new()
        weight, bias = 1 + 0.1 * torch.randn_like(x[0]), 0.1 * torch.randn_like(x[0])
        return (x, weight, EPS, *[bias] * has_bias, new())

    return Workload(operator, operator, arguments, 4096)


def _gated(activation: str) -> Workload:
    def arguments(new: New) -> Arguments:
        return new(), activation, new().chunk(2, -1)[0].contiguous()

    return Workload(f"{activation}_and_mul", "act_and_mul", arguments, 16384)


def _plain(activation: str) -> Workload:
    return Workload(activation, "act", lambda new: (new(), activation, new()), 8192)


_WORKLOADS = (
    _norm("rms_norm", has_bias=False),
    _norm("layer_norm", has_bias=True),
    *map(_gated, ("silu", "gelu", "gelu_tanh", "swiglu_oai")),
    *map(_plain, _ACTIVATIONS),
)


def _backward(function: Callable[..., Any], arguments: Arguments) -> Call:
    """Runs the forward pass, and returns a call that gives the gradients of all its tensors."""
    *given, gradient = arguments
    leaves = tuple(each.detach().requires_grad_() if isinstance(each, Tensor) else each for each in given)
    with torch.enable_grad():
        output = function(*leaves)
    return functools.partial(
        torch.autograd.grad, output, tuple(tensors_in(leaves)), gradient, retain_graph=True
    )


def _peak_bytes(call: Call) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


class CpuBackward(Suite):
    name = "cpu-backward"
    cases = tuple(Case(workload, 2048) for workload in _WORKLOADS)
    peers = (Peer("eager", lambda case, arguments: _backward(_EAGER[case.workload.operator], arguments)),)
    device = "cpu"

    def call(self, workload: Workload, arguments: Arguments) -> Call:
        return _backward(getattr(quantops, workload.operator), arguments)

    def checker(self, workload: Workload, arguments: Arguments) -> Check:
        def check(results: Tensors) -> None:
            wide = tuple(each.float() if isinstance(each, Tensor) else each for each in arguments)
            for result, expected in zip(
                results, tensors_in(_backward(_EAGER[workload.operator], wide)()), strict=True
            ):
                error = relative_error(result, expected)
                assert error < ERROR_BOUND, f"relative error {error:.3f} against float32"

        return check

    def tables(self, records: list[Record]) -> dict[str, str]:
        return {self.name: beside_peers(records, 1e3)}

    def summary(self, records: list[Record]) -> Iterator[str]:
        yield from super().summary(records)
        yield verdict("never behind eager torch", {r.name: 1 / r.lead for r in records if r.lead})


class Backward(CpuBackward):
    name = "backward"
    cases = tuple(Case(workload, LARGE_ROWS) for workload in _WORKLOADS)
    device = "cuda"
    has_floor = True

    def figures(self, timer: Timer, case: Case, bind: Bind) -> Figures:
        peak_bytes = _peak_bytes(bind(case.arguments(self.device)))
        return {"us": self.time(timer, case, bind), "peak_bytes": peak_bytes}

    def tables(self, records: list[Record]) -> dict[str, str]:
        rows = [
            (
                r.name,
                r.width,
                *(cell(r, who) for who in (OURS, FLOOR, "eager")),
                *(cell(r, who, 1e6, "peak_bytes") for who in (OURS, "eager")),
            )
            for r in records
        ]
        return {
            self.name: table(("Workload", "Width", OURS, "Floor", "eager", "quantops, MB", "eager, MB"), rows)
        }

    def summary(self, records: list[Record]) -> Iterator[str]:
        yield from grid("backward, peak MB,", records, (OURS, "eager"), "peak_bytes", 1e6)
        yield from super().summary(records)
        for record in records:
            if record.name in TARGETS and OURS in record.us:
                us, size = TARGETS[record.name]
                shares = {"time": record.us[OURS] / us, "memory": record.peak_bytes[OURS] / size}
                yield verdict(f"{record.name} takes {us} us and {size / 1e6:.0f} MB", shares)
        others = {
            r.name: SHARE_OF_FLOOR / share
            for r in records
            if r.name not in TARGETS and (share := r.ratio(FLOOR))
        }
        yield verdict(f"the others reach {SHARE_OF_FLOOR} of the floor", others)
