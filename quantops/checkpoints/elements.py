"""Turns codes and scales whose meaning is known into arguments of `Quantized`, and checks that they fit."""

import torch
from torch import Tensor

from quantops.checkpoints.stored import Reading, Unreadable, unsupported

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4 = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)

# The rows and columns that share a scale. -1 stands for all of them.
Tile = tuple[int, int]
PER_TENSOR, PER_ROW = (-1, -1), (1, -1)


def tile_count(size: int, tile: int) -> int:
    if not isinstance(tile, int) or tile <= 0:
        raise Unreadable(f"has a config with a group or tile size of {tile!r}")
    return -(-size // tile)


def has_any(mask: Tensor) -> bool:
    """A tensor on the meta device has no values to object to."""
    return not mask.is_meta and bool(mask.any())


def expect_dtype(what: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise Unreadable(f"needs {what} of {' or '.join(map(str, dtypes))}, but has {tensor.dtype}")


def expect_shape(scale: Tensor, shape: tuple[int, ...], reason: str) -> None:
    if scale.shape != shape:
        raise Unreadable(f"needs scales of {list(shape)} for {reason}, but has {list(scale.shape)}")


def spread_per_tensor(scale: Tensor, q: Tensor) -> Tensor | None:
    """Broadcasts one scale for all of `q`, for each expert, or for each expert's gate and up."""
    *experts, rows, _ = q.shape
    if scale.numel() == 1:
        return scale.reshape(())
    if list(scale.shape) in (experts, [*experts, 1], [*experts, 1, 1]):
        return scale.reshape(*experts, 1, 1)
    if experts and list(scale.shape) == [*experts, 2] and rows % 2 == 0:
        return scale.repeat_interleave(rows // 2, -1)[..., None]
    return None


def as_grid(scale: Tensor, q: Tensor) -> Tensor:
    """Gives `scale` the dimensions of `q`. Row scales have one fewer, and ModelOpt's tiles two more."""
    if scale.shape == q.shape[:-1]:
        return scale[..., None]
    if scale.dim() == q.dim() + 2 and scale.shape[-3] == scale.shape[-1] == 1:
        return scale[..., 0, :, 0]
    return scale


def _without_nan_codes(q: Tensor, scale: Tensor, tile: Tile) -> Tensor:
    """Writers divide a tile of zeros by its scale of zero, and store the NaN."""
    if scale.dtype != torch.float32 or not has_any(scale == 0):
        return q
    is_zero = (scale == 0).repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)
    return q.view(torch.uint8).masked_fill(is_zero[..., : q.shape[-2], : q.shape[-1]], 0).view(q.dtype)


def eight_bit(q: Tensor, scale: Tensor, tile: Tile, dtypes: tuple[torch.dtype, ...] = FP8) -> Reading:
    expect_dtype("codes", q, dtypes)
    expect_dtype("scales", scale, (*FLOATS, *E8M0))
    *experts, rows, cols = q.shape
    if tile == PER_TENSOR and (spread := spread_per_tensor(scale, q)) is not None:
        scale, tile = spread.expand(*experts, rows, 1).contiguous(), PER_ROW
    tile_rows, tile_cols = (
        max(size, 1) if side == -1 else side for side, size in zip(tile, (rows, cols), strict=True)
    )
    scale = as_grid(scale, q)
    grid = (*experts, tile_count(rows, tile_rows), tile_count(cols, tile_cols))
    expect_shape(scale, grid, f"tiles of {tile_rows} x {tile_cols}")
    if scale.dtype in FLOATS:
        # Kernels would widen a 16-bit scale on every call.
        scale = scale.float()
    if q.dtype == torch.int8:
        format = "int8"
        if tile_rows != 1:
            scale, tile_rows = scale.repeat_interleave(tile_rows, -2)[..., :rows, :].contiguous(), 1
    else:
        is_mx = q.dtype == torch.float8_e4m3fn and scale.dtype in E8M0 and (tile_rows, tile_cols) == (1, 32)
        format = "mxfp8" if is_mx else "fp8"
        q = _without_nan_codes(q, scale, (tile_rows, tile_cols))
    return {"q": q, "scale": scale, "format": format, "group_size": tile_cols, "tile_rows": tile_rows}


def _fp4(q: Tensor, scale: Tensor, format: str, stored_group: int, group: int) -> Reading:
    expect_dtype("FP4 codes", q, FP4)
    cols = 2 * q.shape[-1]
    expect_shape(scale, (*q.shape[:-1], tile_count(cols, stored_group)), f"FP4 in groups of {stored_group}")
    if stored_group % group:
        raise unsupported(f"{format} in groups of {stored_group}")
    if stored_group != group:
        repeated = scale.view(torch.uint8).repeat_interleave(stored_group // group, -1)
        scale = repeated[..., : tile_count(cols, group)].contiguous().view(scale.dtype)
    return {"q": q.view(torch.uint8), "scale": scale, "format": format, "group_size": group}


def mxfp4(q: Tensor, scale: Tensor, group_size: int = 32) -> Reading:
    expect_dtype("MXFP4 scales", scale, E8M0)
    return _fp4(q, scale, "mxfp4", group_size, 32)


def nvfp4(
    q: Tensor, scale: Tensor, global_scale: Tensor, *, multiplies: bool, group_size: int = 16
) -> Reading:
    """The stored `global_scale` either multiplies the values or, like ours, divides them."""
    expect_dtype("NVFP4 scales", scale, (torch.float8_e4m3fn, torch.uint8))
    expect_dtype("a global scale", global_scale, FLOATS)
    reading = _fp4(q, scale, "nvfp4", group_size, 16)
    spread = spread_per_tensor(global_scale.float(), q)
    if spread is None:
        raise Unreadable("needs one global scale, or one or two for each expert")
    divisor = 1 / spread if multiplies else spread
    if has_any(~(divisor > 0)):
        raise Unreadable("has a global scale that is negative or NaN, or that makes every value infinite")
    # Only a matrix of zeros gets an infinite divisor, and its writer may have left NaN in the scales.
    is_zero = divisor.isinf()
    if has_any(is_zero):
        reading["scale"] = reading["scale"].view(torch.uint8).masked_fill(is_zero, 0).view(scale.dtype)
    return reading | {"global_scale": divisor.masked_fill(is_zero, 1)}
