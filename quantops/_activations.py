"""Activations, alone or fused with any format of `quantize_groups`."""

import torch
from torch import Tensor


def act(x: Tensor, activation: str) -> Tensor:
    """Apply "silu", "gelu", "gelu_tanh" or "relu2"."""
    return torch.ops.quantops.act(x, activation)


def act_quantize(
    x: Tensor,
    activation: str,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
    row_counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(act(...), ...)` in one pass, with the same bytes."""
    return torch.ops.quantops.act_quantize(
        x,
        activation,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        static_scale=static_scale,
        hadamard=hadamard,
        row_counts=row_counts,
    )


def act_and_mul(
    x: Tensor,
    activation: str,
    limit: float | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    row_counts: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    """Return `f(gate) * up` for "silu", "gelu", "gelu_tanh" or "swiglu_oai".

    `limit` clamps the gate from above and `up` on both sides. Rows whose expert id is -1, or that lie past
    their expert's entry in `row_counts`, are not read and give zeros. With `up`, `x` holds the gates alone.
    """
    return torch.ops.quantops.act_and_mul(x, activation, limit, expert_ids, expert_step, row_counts, up=up)


def act_and_mul_quantize(
    x: Tensor,
    activation: str,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    limit: float | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    row_counts: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
    up: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(act_and_mul(...), ...)` in one pass, with the same bytes."""
    return torch.ops.quantops.act_and_mul_quantize(
        x,
        activation,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        limit,
        expert_ids,
        expert_step,
        row_counts,
        static_scale=static_scale,
        hadamard=hadamard,
        up=up,
    )
