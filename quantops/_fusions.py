"""Activations and norms, alone or fused with any format of `quantize_groups`."""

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
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(act(...), ...)` in one pass, with the same bytes."""
    return torch.ops.quantops.act_quantize(
        x, activation, format, group_size, layout, scale_rule, global_scale
    )


def act_and_mul(
    x: Tensor,
    activation: str,
    limit: float | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    row_counts: Tensor | None = None,
) -> Tensor:
    """Return `f(gate) * up` for "silu", "gelu", "gelu_tanh" or "swiglu_oai".

    `limit` clamps the gate from above and `up` on both sides. Rows whose expert id is -1, or that lie past
    their expert's entry in `row_counts`, are not read and give zeros.
    """
    return torch.ops.quantops.act_and_mul(x, activation, limit, expert_ids, expert_step, row_counts)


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
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `x * rsqrt(mean(x^2) + eps) * weight`, computed in float32 and rounded once."""
    return torch.ops.quantops.rms_norm(x, weight, eps)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(rms_norm(...), ...)` in one pass, with the same bytes."""
    return torch.ops.quantops.rms_norm_quantize(
        x, weight, eps, format, group_size, layout, scale_rule, global_scale
    )


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(sum, ...), sum)` for `sum = x + residual`."""
    return torch.ops.quantops.add_rms_norm(x, residual, weight, eps)


def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_rms_norm` with its output quantized in the same pass. Returns `(q, scale, sum)`."""
    return torch.ops.quantops.add_rms_norm_quantize(
        x, residual, weight, eps, format, group_size, layout, scale_rule, global_scale
    )
