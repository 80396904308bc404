"""FP8 activations: when a layer quantizes its input, and torch's product of two FP8 operands."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantops._quantized import Quantized
from quantops._tracing import constant, is_exporting
from quantops.ops.linear import is_dtensor

TILE = 128
# torch's product needs both sides of a weight to be multiples of this.
ALIGNMENT = 16
# Up to here reading the weights takes longest, so quantizing the input would only add a launch.
MOST_WEIGHT_ONLY_ROWS = 64
_CUBLAS_WITH_TILES = (12, 9)


def check_weight(weight: Quantized, activations: str | None) -> None:
    if activations not in (None, "fp8"):
        raise RuntimeError(f"quantops.nn: expected activations to be 'fp8' or None, got {activations!r}")
    is_by_row = weight.tile_rows == 1 and (weight.group_size == -1 or weight.group_size >= weight.shape[-1])
    is_in_tiles = weight.tile_rows == weight.group_size == TILE
    if activations and not (
        weight.q.dtype == torch.float8_e4m3fn and weight.format == "fp8" and (is_by_row or is_in_tiles)
    ):
        raise RuntimeError(
            "quantops.nn: activations='fp8' needs 'fp8' weights that are scaled by row (group_size=-1) or in "
            f"tiles of 128 x 128, got '{weight.format}' with tile_rows={weight.tile_rows} and "
            f"group_size={weight.group_size}"
        )


@functools.cache
def _products_of(device: torch.device) -> tuple[bool, bool]:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return capability >= (8, 9), capability[0] == 9 and version >= _CUBLAS_WITH_TILES


@constant
def _has_product(device: torch.device, is_in_tiles: bool) -> bool:
    by_row, in_tiles = _products_of(device)
    return in_tiles if is_in_tiles else by_row


def has_product(layer: Any, dtype: torch.dtype) -> bool:
    """Whether torch can multiply this layer's weight by FP8 codes, for a result of `dtype`."""
    q, is_in_tiles = layer.q, layer.tile_rows != 1
    multiple = TILE if is_in_tiles else ALIGNMENT
    return (
        layer.activations is not None
        and dtype in (torch.bfloat16, torch.float16)
        and not is_dtensor(q)
        and not (is_in_tiles and is_exporting())
        and layer.in_features % multiple == layer.out_features % multiple == 0
        and _has_product(q.device, is_in_tiles)
    )


def group_size(layer: Any, x: Tensor) -> int | None:
    """That in which the layer quantizes an input with the rows of `x`, or None if it does not."""
    if not isinstance(x, Tensor):  # torch.fx is tracing
        return None
    rows = math.prod(x.shape[:-1])
    # Quantizers have no gradient.
    needs_gradient = torch.is_grad_enabled() and (
        x.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    )
    if needs_gradient or _is_few(rows) or not has_product(layer, x.dtype):
        return None
    return -1 if layer.tile_rows == 1 else TILE


def _is_few(rows: int) -> bool:
    """A symbolic number of rows gets no guard, which export would refuse."""
    if not torch.compiler.is_compiling():
        return rows <= MOST_WEIGHT_ONLY_ROWS
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(rows <= MOST_WEIGHT_ONLY_ROWS)


def quantize_sum(operator: Callable[..., Any], arguments: tuple[Any, ...], size: int, **options: Any) -> Any:
    """Calls a quantizer, and returns its codes as a layer takes them, and any further result."""
    layout: Any = "row" if size == -1 else "column"
    q, scale, *others = operator(*arguments, "fp8", group_size=size, layout=layout, **options)
    return Quantized(q, scale, "fp8", size, 1, layout, None, arguments[0].dtype), *others


def quantize(
    operator: Callable[..., Any], arguments: tuple[Any, ...], size: int, **options: Any
) -> Quantized:
    return quantize_sum(operator, arguments, size, **options)[0]  # type: ignore[no-any-return]


def fits(x: Quantized, layer: Any) -> bool:
    """Whether `scaled_mm` takes these codes with this layer's weight."""
    size = -1 if layer.tile_rows == 1 else TILE
    is_as_needed = x.q.dtype == torch.float8_e4m3fn and x.group_size == size and x.tile_rows == 1
    has_scales = x.scale.dtype == torch.float32 and x.scale.shape[:-1] == x.q.shape[:-1]
    needs_gradient = torch.is_grad_enabled() and layer.bias is not None and layer.bias.requires_grad
    return (
        is_as_needed and has_scales and x.q.numel() > 0 and not needs_gradient and has_product(layer, x.dtype)
    )


def scaled_mm(x: Quantized, q: Tensor, scale: Tensor, bias: Tensor | None, tile_rows: int) -> Tensor:
    """`x @ W.T + bias`, for a weight that is scaled by row or in tiles."""
    codes, scales = x.q.reshape(-1, x.q.shape[-1]).contiguous(), x.scale.reshape(-1, x.scale.shape[-1])
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    bias = None if bias is None else bias.to(x.dtype)
    if tile_rows == 1:
        by_column = scale.reshape(1, -1).expand(1, len(q)).contiguous()
        output = torch._scaled_mm(codes, q.T, scales.contiguous(), by_column, bias, None, x.dtype, True)
    else:
        product = _traced_product_of_tiles if torch.compiler.is_compiling() else _product_of_tiles
        output = product(codes, scales, q, scale, x.dtype)
        output = output if bias is None else output + bias
    return output.view(*x.q.shape[:-1], len(q))


def _product_of_tiles(codes: Tensor, scales: Tensor, q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """cuBLAS takes the input's rows, and each row of the weight's scales, in fours."""
    rows = codes.shape[0]
    if padding := -rows % 4:
        codes = F.pad(codes.view(torch.uint8), (0, 0, 0, padding)).view(codes.dtype)
        scales = F.pad(scales, (0, 0, 0, padding))
    if padding := -scale.shape[1] % 4:
        scale = F.pad(scale, (0, padding))
    groups, tiles = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    by_group = scales.T.contiguous().T
    return F.scaled_mm(codes, q.T, by_group, groups, scale.contiguous().T, tiles, output_dtype=dtype)[:rows]


# Dynamo cannot trace `F.scaled_mm`. An exported program could not call this, so it stays weight-only.
_traced_product_of_tiles = torch.library.custom_op(
    "quantops_nn::product_of_tiles", _product_of_tiles, mutates_args=()
)


@_traced_product_of_tiles.register_fake
def _(codes: Tensor, scales: Tensor, q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape[0], q.shape[0], dtype=dtype)
