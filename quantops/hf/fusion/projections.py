"""Multiplying one input by several linear layers: in one GEMM, and quantized once, wherever that is safe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantops._quantized import Quantized
from quantops.hf.fusion import joined_gemm
from quantops.hf.fusion.fused import can_bypass
from quantops.nn import Linear, fp8
from quantops.nn.module import check_not_cast
from quantops.nn.stored import StoredParameter

# What a norm or an activation hands to the layers after it.
Input = Tensor | Quantized
_FORWARD, _FLOAT_FORWARD = Linear.forward, torch.nn.Linear.forward


def _is_unpatched(layer: Any) -> bool:
    forward = type(layer).forward
    return forward is _FORWARD or forward is _FLOAT_FORWARD


def fp8_group_size(layers: Sequence[Any], x: Tensor) -> int | None:
    """The size of the groups in which all of these layers would quantize an input with the rows of `x`."""
    if not layers or type(layers[0]) is not Linear or layers[0].activations is None:
        return None
    if torch.is_grad_enabled():  # any operand of the operator before them might need a gradient
        return None
    sizes = [
        fp8.group_size(each, x) if type(each) is Linear and can_bypass(each) else None for each in layers
    ]
    return sizes[0] if all(size == sizes[0] for size in sizes) else None


def quantized_for(layers: Sequence[Any], x: Input) -> Input:
    size = None if type(x) is Quantized else fp8_group_size(layers, x)  # type: ignore[arg-type]
    return x if size is None else fp8.quantize(torch.ops.quantops.quantize_groups, (x,), size)


def product(layer: Any, x: Tensor) -> Any:
    """`layer(x)` outside autocast, without the microseconds that calling a module takes."""
    if (
        type(layer) is not Linear
        or layer.activations is not None
        or not can_bypass(layer)
        or not _is_unpatched(layer)
    ):
        return layer(x)
    q, scale, global_scale, zero_point, bias = layer._tensors()
    if type(q) is not StoredParameter or zero_point is not None:
        return layer(x)
    check_not_cast(q, scale, layer.q_dtype, layer.scale_dtype)
    return joined_gemm.LINEAR(
        x, q, scale, layer.format, layer.group_size, global_scale, bias, layer.tile_rows
    )


def joined_product(layers: Sequence[Any], x: Input) -> Tensor | None:
    """The layers' outputs side by side, if one GEMM can give them."""
    if torch.is_grad_enabled() or not all(map(can_bypass, layers)) or not _is_unpatched(layers[0]):
        return None
    return (joined_gemm.traced if torch.compiler.is_compiling() else joined_gemm.eager)(layers, x)


def heads_of(layers: Sequence[Any], x: Input, head_dim: int) -> Sequence[Tensor]:
    """Each layer's output, as `[..., heads, head_dim]`."""
    x = quantized_for(layers, x)
    joined = joined_product(layers, x)
    if joined is None:
        return [layer(x).unflatten(-1, (-1, head_dim)) for layer in layers]
    counts = [layer.out_features // head_dim for layer in layers]
    return joined.view(*joined.shape[:-1], sum(counts), head_dim).split_with_sizes(counts, -2)
