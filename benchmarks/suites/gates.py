"""The sigmoid gate, the gated norm, and the activations that round as eager torch does."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from benchmarks.peers import Peer
from benchmarks.peers.sglang_import import kernel_module
from benchmarks.results import FLOOR, Record
from benchmarks.suite import Suite
from benchmarks.tables import beside_peers, verdict
from benchmarks.timing import Call
from benchmarks.workloads import (
    GROUP_FP8,
    LARGE_ROWS,
    RMS_NORM,
    Arguments,
    Case,
    New,
    Workload,
    on_input,
    quantized,
)

SHARE_OF_FLOOR = 0.9
HEADS, HEAD_SIZE = 32, 128


def _gated_norm(activation: str) -> Workload:
    def arguments(new: New) -> Arguments:
        return (*RMS_NORM.arguments(new), new(), activation)

    keywords = ("output_gate", "output_activation")
    return Workload(f"norm gated by {activation}", "rms_norm", arguments, HEAD_SIZE, keywords=keywords)


def _rounded(activation: str) -> Workload:
    name = f"{activation}_and_mul_with_activation_rounding"
    return on_input(name, "act_and_mul", activation, True, width=28672, keywords=("round_activation",))


_SIGMOID_GATE = Workload(
    "sigmoid gate", "act_and_mul", lambda new: (new(), "sigmoid", new()), 4096, keywords=("up",)
)
_ON_TOKENS = (
    on_input("sigmoid", "act", "sigmoid"),
    _SIGMOID_GATE,
    quantized(_SIGMOID_GATE, "sigmoid gate + group FP8", GROUP_FP8),
    _rounded("silu"),
    _rounded("gelu"),
    on_input("per_token_group_quant, fused", "per_token_group_quant", 128, False, True, width=28672),
    on_input("per_token_group_quant, fused, UE8M0", "per_token_group_quant", 128, True, True, width=28672),
)
_ON_HEADS = (
    _gated_norm("silu"),
    _gated_norm("sigmoid"),
    quantized(_gated_norm("silu"), "norm gated by silu + group FP8", GROUP_FP8),
)


def _sglang(case: Case, arguments: Arguments) -> Call:
    if case.workload.operator == "per_token_group_quant":
        quantizer = kernel_module("ops.quantization.per_token_group_quant").per_token_group_quant
        return functools.partial(quantizer, arguments[0], None, None, *arguments[1:])
    return functools.partial(getattr(kernel_module("ops.activation.activation"), case.name), arguments[0])


class Gates(Suite):
    name = "gates"
    cases = (
        *(Case(workload, LARGE_ROWS) for workload in _ON_TOKENS),
        *(Case(workload, LARGE_ROWS * HEADS) for workload in _ON_HEADS),
    )
    peers = (Peer("sglang", _sglang, lambda case: "rounding" in case.name or "fused" in case.name, "sglang"),)
    has_floor = True

    def tables(self, records: list[Record]) -> dict[str, str]:
        return {"gates": beside_peers(records)}

    def summary(self, records: list[Record]) -> Iterator[str]:
        yield from super().summary(records)
        shares = {r.name: SHARE_OF_FLOOR / share for r in records if (share := r.ratio(FLOOR))}
        yield verdict(f"each reaches {SHARE_OF_FLOOR} of the floor", shares)
