"""Workloads of a mixture-of-experts layer: almost empty expert buffers, and gathering their tokens."""

from __future__ import annotations

import torch

import quantops
from benchmarks.checks import Check, oracle_call
from benchmarks.peers import Peer
from benchmarks.peers.sglang import SGLANG_EXPERTS
from benchmarks.results import Record
from benchmarks.suite import Suite
from benchmarks.tables import beside_peers
from benchmarks.timing import Call
from benchmarks.workloads import GROUP_FP8, MXFP8, TOKEN_FP8, Arguments, Case, Format, New, Workload

EXPERT_ROWS, DECODING_ROWS, EXPERTS, TOP_K = 256, 4, 256, 8


def _buffer(name: str, form: Format, width: int, is_full: bool) -> Workload:
    def arguments(new: New) -> Arguments:
        x = new()
        x = x.unflatten(0, (max(1, len(x) // EXPERT_ROWS), -1))
        # As a router spreads them, unevenly.
        chosen = torch.randint(len(x), (len(x) * DECODING_ROWS,), device=x.device)
        counts = chosen.bincount(minlength=len(x)).int()
        return (x, "silu", *form, None, None, None, 1, counts.fill_(x.shape[1]) if is_full else counts)

    name = f"SiLU-mul + {name}, {'all' if is_full else DECODING_ROWS} of {EXPERT_ROWS} rows"
    return Workload(
        name, "act_and_mul_quantize", arguments, width, live=1.0 if is_full else DECODING_ROWS / EXPERT_ROWS
    )


def _routed_tokens(new: New) -> Arguments:
    x = new()
    chosen = torch.rand(len(x), EXPERTS, device=x.device).topk(TOP_K).indices
    return (x, (chosen.flatten().argsort(stable=True) // TOP_K).int(), *GROUP_FP8)


def _unfused(_: Case, arguments: Arguments) -> Call:
    x, row_indices, *form = arguments
    return lambda: quantops.quantize_groups(x[row_indices], *form)


_BUFFERS = (
    ("FP8, column_tma", ("fp8", 128, "column_tma", None), EXPERTS, 4096),
    ("FP8, packed_tma", ("fp8", 128, "packed_tma", "ceil"), EXPERTS, 4096),
    ("per-token FP8", TOKEN_FP8, EXPERTS, 4096),
    ("MXFP8, swizzled", MXFP8, EXPERTS // 2, 5760),
)
_GATHER = Workload(f"gather top-{TOP_K} + group FP8", "gather_quantize", _routed_tokens)


class Experts(Suite):
    name = "experts"
    cases = (
        *(
            Case(_buffer(name, form, width, is_full), experts * EXPERT_ROWS)
            for is_full in (False, True)
            for name, form, experts, width in _BUFFERS
        ),
        Case(_GATHER, 4096),
    )
    peers = (SGLANG_EXPERTS, Peer("unfused", _unfused, lambda case: case.name == _GATHER.name))
    has_floor = True

    def checker(self, workload: Workload, arguments: Arguments) -> Check:
        """Checks the first experts or gathered rows, which have the first entries of each result."""
        whole = oracle_call(workload, arguments)
        names = ("row_indices",) if "row_indices" in whole.arguments else ("x", "row_counts")
        sample = whole.replace(**{name: whole.arguments[name][:2] for name in names})
        lengths = [len(expected) for expected in sample.expected]
        return lambda results: sample.verify([each[:n] for each, n in zip(results, lengths, strict=True)])

    def tables(self, records: list[Record]) -> dict[str, str]:
        return {"experts": beside_peers(records)}
