"""Quantizers for every format and layout, and their inverses."""

import torch
from torch import Tensor

from quantops._checks import check_dtype


def quantize_groups(
    x: Tensor,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
    row_counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize groups along the last dimension, and return `(q, scale)`.

    `format` is "fp8", "int8", "mxfp8", "mxfp4" or "nvfp4". For the first two, `group_size` is 128 unless
    given, and -1 means the whole row. `layout` is "row", "column", "column_tma", "packed_tma", "swizzled"
    or "swizzled_batched". With `static_scale`, "fp8" and "int8" use that one scale in place of measured ones.
    For `x` of `[experts, rows, K]`, `row_counts` says how many of each expert's rows to read.
    """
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
    )


def gather_quantize(
    x: Tensor,
    row_indices: Tensor,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
    static_scale: Tensor | None = None,
    hadamard: int = 0,
) -> tuple[Tensor, Tensor]:
    """`quantize_groups(x[row_indices], ...)` in one pass. An index outside `x` gives a row of zero bytes."""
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
    format: str,
    group_size: int | None = None,
    layout: str | None = None,
    global_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Decode the result of any group quantizer: each code times its group's scale.

    `layout` is "row" unless given. Leaving it out warns if the scale is flat and would fit "swizzled" too.
    """
    check_dtype("dequantize_groups", "out_dtype", out_dtype)
    return torch.ops.quantops.dequantize_groups(q, scale, format, group_size, layout, global_scale, out_dtype)


def convert_layout(
    q: Tensor, scale: Tensor, format: str, source: str, target: str, group_size: int | None = None
) -> Tensor:
    """Return the scale that quantizing to the layout `target` would have given. Only `q`'s shape is read."""
    return torch.ops.quantops.convert_layout(q, scale, format, source, target, group_size)


def quantize_tiles(
    x: Tensor, tile_rows: int = 128, tile_cols: int = 128, scale_rule: str = "exact"
) -> tuple[Tensor, Tensor]:
    """Return E4M3 codes, and a float32 scale for each tile of the last two dimensions."""
    return torch.ops.quantops.quantize_tiles(x, tile_rows, tile_cols, scale_rule)


def dequantize_tiles(
    q: Tensor,
    scale: Tensor,
    tile_rows: int = 128,
    tile_cols: int = 128,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Decode the result of `quantize_tiles`."""
    check_dtype("dequantize_tiles", "out_dtype", out_dtype)
    return torch.ops.quantops.dequantize_tiles(q, scale, tile_rows, tile_cols, out_dtype)


def hadamard_transform(x: Tensor, size: int) -> Tensor:
    """Rotate each block of `size` columns, which is 16, 32, 64 or 128. Doing it twice undoes it."""
    return torch.ops.quantops.hadamard_transform(x, size)
