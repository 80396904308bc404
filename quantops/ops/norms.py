"""RMS and layer norms, alone or fused with any format of `quantize_groups`."""

import torch
from torch import Tensor

from quantops.ops.checks import check_global_scale
from quantops.ops.names import Format, Layout, OutputActivation, ScaleRule


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    output_gate: Tensor | None = None,
    output_activation: OutputActivation = "silu",
) -> Tensor:
    """Divide each row by `sqrt(mean(x^2) + eps)`, then apply the other operands.

    The result is `(n * (weight + weight_offset) + bias) * (1 + mod_scale) + mod_shift` for the normalized
    `n`. It has the shape and dtype of `x`. An operand that is None drops out.

    Args:
        x: `[..., K]`.
        weight, bias: `[K]`.
        mod_scale, mod_shift: broadcast to `x`, as a `[batch, 1, K]` modulation does.
        output_gate: like `x`. The result is multiplied by "silu" or "sigmoid" of it, before it is rounded.

    >>> x = torch.randn(4, 256)
    >>> quantops.rms_norm(x, torch.ones(256), 1e-6).shape
    torch.Size([4, 256])
    """
    return torch.ops.quantops.rms_norm(
        x,
        weight,
        eps,
        bias=bias,
        weight_offset=weight_offset,
        mod_scale=mod_scale,
        mod_shift=mod_shift,
        output_gate=output_gate,
        output_activation=output_activation,
    )


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
    output_gate: Tensor | None = None,
    output_activation: OutputActivation = "silu",
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(rms_norm(...), ...)` in one pass, with the same bytes.

    Each argument is that of one of the two, and `(q, scale)` are the results of `quantize_groups`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.rms_norm_quantize(x, None, 1e-6, "fp8")
    >>> list(q.shape), list(scale.shape)
    ([4, 256], [4, 2])
    """
    check_global_scale("rms_norm_quantize", format, global_scale)
    return torch.ops.quantops.rms_norm_quantize(
        x,
        weight,
        eps,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        bias=bias,
        weight_offset=weight_offset,
        mod_scale=mod_scale,
        mod_shift=mod_shift,
        static_scale=static_scale,
        hadamard=hadamard,
        output_gate=output_gate,
        output_activation=output_activation,
    )


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(sum, ...), sum)` for `sum = x + residual`, or `residual + x * gate`.

    `residual` and both results have the shape of `x`, to which `gate` broadcasts.

    >>> x = torch.randn(4, 256)
    >>> output, total = quantops.add_rms_norm(x, x, None, 1e-6)
    >>> list(output.shape), list(total.shape)
    ([4, 256], [4, 256])
    """
    return torch.ops.quantops.add_rms_norm(
        x,
        residual,
        weight,
        eps,
        bias=bias,
        weight_offset=weight_offset,
        mod_scale=mod_scale,
        mod_shift=mod_shift,
        gate=gate,
    )


def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    gate: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_rms_norm` with its output quantized in the same pass. Returns `(q, scale, sum)`.

    The arguments that it adds, and `(q, scale)`, are those of `quantize_groups`.

    >>> x = torch.randn(4, 256)
    >>> q, scale, total = quantops.add_rms_norm_quantize(x, x, None, 1e-6, "fp8")
    >>> list(q.shape), list(scale.shape), list(total.shape)
    ([4, 256], [4, 2], [4, 256])
    """
    check_global_scale("add_rms_norm_quantize", format, global_scale)
    return torch.ops.quantops.add_rms_norm_quantize(
        x,
        residual,
        weight,
        eps,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        bias=bias,
        weight_offset=weight_offset,
        mod_scale=mod_scale,
        mod_shift=mod_shift,
        gate=gate,
        static_scale=static_scale,
        hadamard=hadamard,
    )


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
) -> Tensor:
    """Centre each row and divide it by `sqrt(variance + eps)`, then apply the other operands.

    The arguments and the result are those of `rms_norm`.

    >>> x = torch.randn(4, 256)
    >>> quantops.layer_norm(x, None, 1e-6, mod_shift=x[:1]).shape
    torch.Size([4, 256])
    """
    return torch.ops.quantops.layer_norm(
        x, weight, eps, bias=bias, weight_offset=weight_offset, mod_scale=mod_scale, mod_shift=mod_shift
    )


def layer_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(layer_norm(...), ...)` in one pass, with the same bytes.

    Each argument is that of one of the two, and `(q, scale)` are the results of `quantize_groups`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.layer_norm_quantize(x, None, 1e-6, "fp8")
    >>> list(q.shape), list(scale.shape)
    ([4, 256], [4, 2])
    """
    check_global_scale("layer_norm_quantize", format, global_scale)
    return torch.ops.quantops.layer_norm_quantize(
        x,
        weight,
        eps,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        bias=bias,
        weight_offset=weight_offset,
        mod_scale=mod_scale,
        mod_shift=mod_shift,
        static_scale=static_scale,
        hadamard=hadamard,
    )


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(layer_norm(sum, ...), sum)` for `sum = x + residual`, or `residual + x * gate`.

    `residual` and both results have the shape of `x`, to which `gate` broadcasts.

    >>> x = torch.randn(4, 256)
    >>> output, total = quantops.add_layer_norm(x, x, None, 1e-6)
    >>> list(output.shape), list(total.shape)
    ([4, 256], [4, 256])
    """
    return torch.ops.quantops.add_layer_norm(
        x,
        residual,
        weight,
        eps,
        bias=bias,
        weight_offset=weight_offset,
        mod_scale=mod_scale,
        mod_shift=mod_shift,
        gate=gate,
    )


def add_layer_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    gate: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_layer_norm` with its output quantized in the same pass. Returns `(q, scale, sum)`.

    The arguments that it adds, and `(q, scale)`, are those of `quantize_groups`.

    >>> x = torch.randn(4, 256)
    >>> q, scale, total = quantops.add_layer_norm_quantize(x, x, None, 1e-6, "fp8")
    >>> list(q.shape), list(scale.shape), list(total.shape)
    ([4, 256], [4, 2], [4, 256])
    """
    check_global_scale("add_layer_norm_quantize", format, global_scale)
    return torch.ops.quantops.add_layer_norm_quantize(
        x,
        residual,
        weight,
        eps,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        bias=bias,
        weight_offset=weight_offset,
        mod_scale=mod_scale,
        mod_shift=mod_shift,
        gate=gate,
        static_scale=static_scale,
        hadamard=hadamard,
    )
