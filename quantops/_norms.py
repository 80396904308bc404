"""RMS and layer norms, alone or fused with any format of `quantize_groups`.

Each returns `(n * (weight + weight_offset) + bias) * (1 + mod_scale) + mod_shift` for the normalized `n`,
computed in float32 and rounded once. An operand that is None drops out.
"""

import torch
from torch import Tensor


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
) -> Tensor:
    """Divide each row by `sqrt(mean(x^2) + eps)`, then apply the other operands."""
    return torch.ops.quantops.rms_norm(
        x, weight, eps, bias=bias, weight_offset=weight_offset, mod_scale=mod_scale, mod_shift=mod_shift
    )


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(rms_norm(...), ...)` in one pass, with the same bytes."""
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
    """Return `(rms_norm(sum, ...), sum)` for `sum = x + residual`, or `residual + x * gate`."""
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
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    gate: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_rms_norm` with its output quantized in the same pass. Returns `(q, scale, sum)`."""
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
    """Centre each row and divide it by `sqrt(variance + eps)`, then apply the other operands."""
    return torch.ops.quantops.layer_norm(
        x, weight, eps, bias=bias, weight_offset=weight_offset, mod_scale=mod_scale, mod_shift=mod_shift
    )


def layer_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(layer_norm(...), ...)` in one pass, with the same bytes."""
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
    """Return `(layer_norm(sum, ...), sum)` for `sum = x + residual`, or `residual + x * gate`."""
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
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    gate: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_layer_norm` with its output quantized in the same pass. Returns `(q, scale, sum)`."""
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
