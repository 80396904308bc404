"""Workloads of a mixture-of-experts layer: almost empty expert buffers, and gathering their tokens."""

from __future__ import annotations

import torch

from benchmarks.workloads import GROUP_FP8, MXFP8, TOKEN_FP8, Arguments, Format, New, Workload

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


# Each with the rows of its input.
EXPERT_WORKLOADS = {
    **{
        _buffer(name, form, width, is_full): experts * EXPERT_ROWS
        for is_full in (False, True)
        for name, form, experts, width in (
            ("FP8, column_tma", ("fp8", 128, "column_tma", None), EXPERTS, 4096),
            ("FP8, packed_tma", ("fp8", 128, "packed_tma", "ceil"), EXPERTS, 4096),
            ("per-token FP8", TOKEN_FP8, EXPERTS, 4096),
            ("MXFP8, swizzled", MXFP8, EXPERTS // 2, 5760),
        )
    },
    Workload(f"gather top-{TOP_K} + group FP8", "gather_quantize", _routed_tokens): 4096,
}
