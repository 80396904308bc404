"""tensor_cast's static and dynamic quantizers."""

import torch
from torch import Tensor

from quantops.ops.checks import check_dtype


def quantize(
    x: Tensor, scale: Tensor, offset: Tensor | None = None, out_dtype: torch.dtype = torch.int8
) -> Tensor:
    """Return `clamp(round(x / scale) + offset)` as int8 or uint8, or `x / scale` cast to FP8.

    `scale` and `offset` broadcast to `x`, whose shape the result has.

    >>> quantops.quantize(torch.tensor([1.0, 99.0]), torch.tensor(0.5))
    tensor([  2, 127], dtype=torch.int8)
    """
    check_dtype("quantize", "out_dtype", out_dtype)
    return torch.ops.quantops.quantize(x, scale, offset, out_dtype)


def dequantize(
    q: Tensor, scale: Tensor, offset: Tensor | None = None, out_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return `(q - offset) * scale`.

    `scale` and `offset` broadcast to `q`, whose shape the result has.

    >>> quantops.dequantize(torch.tensor([2, 6], dtype=torch.int8), torch.tensor(0.5))
    tensor([1., 3.])
    """
    check_dtype("dequantize", "out_dtype", out_dtype)
    return torch.ops.quantops.dequantize(q, scale, offset, out_dtype)


def dynamic_quantize_symmetric(
    x: Tensor, dims: list[int], scale_dtype: torch.dtype = torch.float32, out_dtype: torch.dtype = torch.int8
) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)`, with scales from the largest magnitude along `dims` (`[]` means all).

    `q` has the shape of `x`, and so has `scale`, but for a size of 1 along `dims`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.dynamic_quantize_symmetric(x, [-1])
    >>> list(q.shape), list(scale.shape)
    ([4, 256], [4, 1])
    """
    check_dtype("dynamic_quantize_symmetric", "scale_dtype", scale_dtype)
    check_dtype("dynamic_quantize_symmetric", "out_dtype", out_dtype)
    return torch.ops.quantops.dynamic_quantize_symmetric(x, dims, scale_dtype, out_dtype)


def dynamic_quantize_asymmetric(
    x: Tensor, dims: list[int], scale_dtype: torch.dtype = torch.float32, out_dtype: torch.dtype = torch.int8
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(q, scale, offset)`, from the least and largest values along `dims` (`[]` means all).

    `q` has the shape of `x`, and so have the others, but for a size of 1 along `dims`.

    >>> x = torch.randn(4, 256)
    >>> q, scale, offset = quantops.dynamic_quantize_asymmetric(x, [0])
    >>> list(q.shape), list(scale.shape), list(offset.shape)
    ([4, 256], [1, 256], [1, 256])
    """
    check_dtype("dynamic_quantize_asymmetric", "scale_dtype", scale_dtype)
    check_dtype("dynamic_quantize_asymmetric", "out_dtype", out_dtype)
    return torch.ops.quantops.dynamic_quantize_asymmetric(x, dims, scale_dtype, out_dtype)


def dynamic_quantize_mxfp4(
    x: Tensor, group_size: int, per_row: bool = False, scale_dtype: torch.dtype = torch.float8_e8m0fnu
) -> tuple[Tensor, Tensor]:
    """Return E2M1 codes, two to a byte, and a power-of-two scale for each group of channels.

    By default all rows share the scales. `per_row=True` gives each row its own: that is the MX standard,
    more accurate, and what matrix kernels and tensor_cast's newest version use. `scale_dtype=torch.uint8`
    gives the same bytes in a type that torch 2.11 can export and compile.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.dynamic_quantize_mxfp4(x, 32, per_row=True)
    >>> list(q.shape), list(scale.shape)
    ([4, 128], [4, 8])
    """
    check_dtype("dynamic_quantize_mxfp4", "scale_dtype", scale_dtype)
    return torch.ops.quantops.dynamic_quantize_mxfp4(x, group_size, per_row, scale_dtype)
