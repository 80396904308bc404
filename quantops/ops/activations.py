"""Activations, alone or fused with any format of `quantize_groups`."""

import torch
from torch import Tensor

from quantops.ops.checks import check_global_scale
from quantops.ops.names import Activation, Format, GatedActivation, Layout, ScaleRule


def act(x: Tensor, activation: Activation) -> Tensor:
    """Apply "silu", "gelu", "gelu_tanh", "relu2" or "sigmoid".

    The result has the shape and dtype of `x`.

    >>> x = torch.randn(4, 256)
    >>> quantops.act(x, "gelu").shape
    torch.Size([4, 256])
    """
    return torch.ops.quantops.act(x, activation)


def act_quantize(
    x: Tensor,
    activation: Activation,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
    row_counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(act(...), ...)` in one pass, with the same bytes.

    `activation` is that of `act`. The other arguments, and `(q, scale)`, are those of `quantize_groups`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.act_quantize(x, "gelu", "fp8")
    >>> list(q.shape), list(scale.shape)
    ([4, 256], [4, 2])
    """
    check_global_scale("act_quantize", format, global_scale)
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
    activation: GatedActivation,
    limit: float | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    row_counts: Tensor | None = None,
    up: Tensor | None = None,
    round_activation: bool = False,
) -> Tensor:
    """Return `f(gate) * up` for "silu", "gelu", "gelu_tanh", "sigmoid" or "swiglu_oai".

    Args:
        x: `[..., 2 * K]`, gates first, or alternating with `up` for "swiglu_oai". The result is `[..., K]`.
        limit: clamps the gate from above, and `up` on both sides.
        expert_ids: one for each `expert_step` rows. Rows whose id is -1 are not read, and give zeros.
        row_counts: for `x` of `[experts, rows, ...]`, how many of each expert's rows to read.
        up: `[..., K]`, where `x` holds the gates alone.
        round_activation: rounds `f(gate)` to the dtype of `x` before the product, as eager torch does.

    >>> x = torch.randn(4, 256)
    >>> quantops.act_and_mul(x, "silu").shape
    torch.Size([4, 128])
    """
    return torch.ops.quantops.act_and_mul(
        x, activation, limit, expert_ids, expert_step, row_counts, up=up, round_activation=round_activation
    )


def act_and_mul_quantize(
    x: Tensor,
    activation: GatedActivation,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    limit: float | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    row_counts: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
    up: Tensor | None = None,
    round_activation: bool = False,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(act_and_mul(...), ...)` in one pass, with the same bytes.

    Each argument is that of one of the two, and `(q, scale)` are the results of `quantize_groups`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.act_and_mul_quantize(x, "silu", "fp8")
    >>> list(q.shape), list(scale.shape)
    ([4, 128], [4, 1])
    """
    check_global_scale("act_and_mul_quantize", format, global_scale)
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
        round_activation=round_activation,
    )
