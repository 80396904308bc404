"""Quantizers for every format and layout, and their inverses."""

import torch
from torch import Tensor

from quantops.ops.checks import check_dtype, check_global_scale, check_powers_of_two
from quantops.ops.names import Format, Layout, ScaleRule


def quantize_groups(
    x: Tensor,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
    row_counts: Tensor | None = None,
    importance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize groups along the last dimension, and return `(q, scale)`.

    Args:
        x: `[..., K]`, in bfloat16, float16 or float32.
        format: "fp8", "int8", "mxfp8", "mxfp4", "nvfp4" or, for weights, "int4".
        group_size: for "fp8", "int8" and "int4", 128 unless given, and -1 for the whole row.
        layout: how the scales lie in memory, to suit the kernel that reads them.
        scale_rule: how a scale follows from its group. "search" is the most accurate for four bits.
        global_scale: the float32 factor that "nvfp4" requires, for the tensor, each expert or each row.
        static_scale: one scale for "fp8" or "int8", in place of measured ones.
        hadamard: first applies `hadamard_transform` of this size.
        row_counts: for `x` of `[experts, rows, K]`, how many of each expert's rows to read.
        importance: for "search", float32 weights of the squared errors, which broadcast to `x`.

    Returns:
        `q` of `[..., K]`, or `[..., K / 2]` for four bits, and in the "row" layout `scale` of
        `[..., groups]`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.quantize_groups(x, "mxfp4")
    >>> list(q.shape), list(scale.shape)
    ([4, 128], [4, 8])
    """
    check_global_scale("quantize_groups", format, global_scale)
    return torch.ops.quantops.quantize_groups(
        x,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        static_scale=static_scale,
        hadamard=hadamard,
        row_counts=row_counts,
        importance=importance,
    )


def gather_quantize(
    x: Tensor,
    row_indices: Tensor,
    format: Format,
    group_size: int | None = None,
    layout: Layout = "row",
    scale_rule: ScaleRule | None = None,
    global_scale: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(x[row_indices], ...)` in one pass. An index outside `x` gives a row of zero bytes.

    `x` is `[tokens, K]`, and `row_indices` is int32 or int64.
    The other arguments, and `(q, scale)`, are those of `quantize_groups`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.gather_quantize(x, torch.tensor([3, 0, 3]), "fp8")
    >>> list(q.shape), list(scale.shape)
    ([3, 256], [3, 2])
    """
    check_global_scale("gather_quantize", format, global_scale)
    return torch.ops.quantops.gather_quantize(
        x,
        row_indices,
        format,
        group_size,
        layout,
        scale_rule,
        global_scale,
        static_scale=static_scale,
        hadamard=hadamard,
    )


def dequantize_groups(
    q: Tensor,
    scale: Tensor,
    format: Format,
    group_size: int | None = None,
    layout: Layout | None = None,
    global_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    zero_point: Tensor | None = None,
) -> Tensor:
    """Decode the result of any group quantizer: each code times its group's scale.

    The arguments are those that the quantizer was given, and the result has the shape of its input.
    `layout` is "row" unless given. It must be given if the scale is flat and would fit "swizzled" too.
    For "int4", `zero_point` is uint8 with the shape of `scale`, and takes the place of the usual 8.

    >>> q, scale = quantops.quantize_groups(torch.randn(4, 256), "mxfp4")
    >>> quantops.dequantize_groups(q, scale, "mxfp4").shape
    torch.Size([4, 256])
    """
    check_dtype("dequantize_groups", "out_dtype", out_dtype)
    check_global_scale("dequantize_groups", format, global_scale)
    return torch.ops.quantops.dequantize_groups(
        q, scale, format, group_size, layout, global_scale, out_dtype, zero_point=zero_point
    )


def convert_layout(
    q: Tensor, scale: Tensor, format: Format, source: Layout, target: Layout, group_size: int | None = None
) -> Tensor:
    """Return the scale that quantizing to the layout `target` would have given. Only `q`'s shape is read.

    `source` is the layout that `scale` has. "packed_tma" holds only powers of two.

    >>> q, scale = quantops.quantize_groups(torch.randn(4, 256), "mxfp4")
    >>> quantops.convert_layout(q, scale, "mxfp4", "row", "swizzled").shape
    torch.Size([1024])
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips the body only for this bare test)
        if target == "packed_tma" and source != target:
            check_powers_of_two("convert_layout", scale)
    return torch.ops.quantops.convert_layout(q, scale, format, source, target, group_size)


def quantize_tiles(
    x: Tensor, tile_rows: int = 128, tile_cols: int = 128, scale_rule: ScaleRule = "exact"
) -> tuple[Tensor, Tensor]:
    """Return E4M3 codes, and a float32 scale for each tile of the last two dimensions.

    For `x` of `[..., M, K]`, `scale` is `[..., ceil(M / tile_rows), ceil(K / tile_cols)]`.
    `scale_rule` is "exact" or "ceil".

    >>> q, scale = quantops.quantize_tiles(torch.randn(200, 384))
    >>> list(q.shape), list(scale.shape)
    ([200, 384], [2, 3])
    """
    return torch.ops.quantops.quantize_tiles(x, tile_rows, tile_cols, scale_rule)


def dequantize_tiles(
    q: Tensor,
    scale: Tensor,
    tile_rows: int = 128,
    tile_cols: int = 128,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Decode the result of `quantize_tiles`.

    The result has the shape of `q`.

    >>> quantops.dequantize_tiles(*quantops.quantize_tiles(torch.randn(200, 384))).shape
    torch.Size([200, 384])
    """
    check_dtype("dequantize_tiles", "out_dtype", out_dtype)
    return torch.ops.quantops.dequantize_tiles(q, scale, tile_rows, tile_cols, out_dtype)


def hadamard_transform(x: Tensor, size: int) -> Tensor:
    """Rotate each block of `size` columns, which is 16, 32, 64 or 128. Doing it twice undoes it.

    The result has the shape and dtype of `x`, whose width `size` must divide.

    >>> quantops.hadamard_transform(torch.ones(16), 16)[:3]
    tensor([4., 0., 0.])
    """
    return torch.ops.quantops.hadamard_transform(x, size)
