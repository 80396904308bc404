"""The operators in plain torch, as a user would write them for `torch.compile`.

Each takes its operator's arguments, but covers only the options that are benchmarked, and spends
nothing on NaN groups or on exact division.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from examples.layers import rotate

E4M3 = torch.float8_e4m3fn
LARGEST = {E4M3: 448.0, torch.int8: 127.0}
GROUP_SIZES = {"fp8": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.round().clamp(-128, 127).to(dtype) if dtype == torch.int8 else x.clamp(-448, 448).to(dtype)


def _encode_e2m1(x: Tensor) -> Tensor:
    size = x.abs()
    # The codes are evenly spaced below 2, from 2 to 4, and above 4.
    steps = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    code = steps.round().clamp(max=7) + torch.where(x < 0, 8.0, 0.0)
    return (code[..., 0::2] + 16 * code[..., 1::2]).to(torch.uint8)


def _decode_e2m1(q: Tensor) -> Tensor:
    code = torch.stack([q & 15, q >> 4], -1).flatten(-2).int()
    step = (code & 7).float()
    size = torch.where(step < 4, step * 0.5, torch.where(step < 7, step - 2, 6.0))
    return torch.where(code & 8 != 0, -size, size)


def _power_of_two_above(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least power of two that is at least `x`, as a float and as an E8M0 byte."""
    exponent = ((x.view(torch.int32) + 0x7FFFFF) >> 23).clamp(1, 254)
    return (exponent << 23).view(torch.float32), exponent.to(torch.uint8)


def _arrange(scale: Tensor, layout: str) -> Tensor:
    if layout == "row":
        return scale
    if layout != "swizzled":
        return scale.t().contiguous().t()
    rows, columns = scale.shape
    padded = F.pad(scale.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).flatten()


def _unswizzle(scale: Tensor, rows: int, columns: int) -> Tensor:
    tiles = scale.view(-1, -(-columns // 4), 32, 4, 4)
    return tiles.transpose(1, 3).flatten(0, 2).flatten(1)[:rows, :columns]


def quantize_groups(
    x: Tensor,
    format: str,
    group_size: int | None = None,
    layout: str = "row",
    scale_rule: str | None = None,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    size = x.shape[-1] if group_size == -1 else group_size or GROUP_SIZES[format]
    groups = x.float().unflatten(-1, (-1, size))
    largest = groups.abs().amax(-1, keepdim=True)
    if format == "fp8":
        scale = stored = largest.clamp(min=1e-10) / 448
    elif global_scale is not None:
        stored = _cast(largest / 6 * global_scale, E4M3)
        scale = stored.float() / global_scale
    else:
        scale, stored = _power_of_two_above(largest / (448 if format == "mxfp8" else 6))
    scaled = groups / scale
    q = _encode_e2m1(scaled) if format.endswith("fp4") else _cast(scaled, E4M3)
    return q.flatten(-2), _arrange(stored.squeeze(-1), layout)


def nvfp4_search(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (-1, 16))
    sizes = groups.abs() * global_scale
    first = _cast(sizes.amax(-1, keepdim=True) / 6, E4M3).view(torch.uint8)
    best, least = first, torch.full(first.shape, torch.inf, device=x.device)
    for step in (0, -2, -1, 1, 2, 3, 4, 5, 6):
        stored = (first.int() + step).clamp(1, 126).to(torch.uint8)
        scale = stored.view(E4M3).float()
        quotients = (sizes / scale).clamp_(max=6)
        # Adding this rounds to E2M1's steps.
        rounder = (quotients.clamp(min=1).view(torch.int32) & 0x7F800000).view(torch.float32).mul_(2**22)
        error = quotients.add_(rounder).sub_(rounder).mul_(scale).sub_(sizes).square_().sum(-1, keepdim=True)
        best, least = stored.where(error < least, best), least.minimum(error)
    scale = best.view(E4M3)
    return _encode_e2m1(groups / (scale.float() / global_scale)).flatten(-2), scale.squeeze(-1)


def dequantize_groups(
    q: Tensor,
    scale: Tensor,
    format: str,
    group_size: int | None,
    layout: str,
    global_scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    values = _decode_e2m1(q) if format == "nvfp4" else q.float()
    groups = values.unflatten(-1, (-1, group_size or GROUP_SIZES[format]))
    scale = _unswizzle(scale, len(groups), groups.shape[1]) if layout == "swizzled" else scale
    scale = scale if global_scale is None else scale.float() / global_scale
    return (groups * scale.unsqueeze(-1)).flatten(-2).to(out_dtype)


def per_token_group_quant_8bit(
    x: Tensor, q: Tensor, scale: Tensor, group_size: int, *limits: float
) -> tuple[Tensor, Tensor]:
    return quantize_groups(x, "fp8", group_size, "row" if scale.stride(-1) == 1 else "column")


def fp4_quantize(x: Tensor, global_scale: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    return quantize_groups(x, "nvfp4", group_size, "swizzled", None, global_scale)


def calculate_nvfp4_global_scale(x: Tensor) -> Tensor:
    return 448 * 6 / x.abs().amax(-1, keepdim=True).float()


def dynamic_quantize_mxfp4(
    x: Tensor, group_size: int, per_row: bool, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if per_row:
        return quantize_groups(x, "mxfp4", group_size)
    groups = x.float().unflatten(-1, (-1, group_size))
    scale, stored = _power_of_two_above(groups.abs().amax(0).amax(-1, keepdim=True) / 6)
    return _encode_e2m1(groups / scale).flatten(-2), stored.squeeze(-1)


def quantize(x: Tensor, scale: Tensor, offset: None, out_dtype: torch.dtype) -> Tensor:
    return _cast(x.float() / scale, out_dtype)


def dequantize(q: Tensor, scale: Tensor, offset: None, out_dtype: torch.dtype) -> Tensor:
    return (q.float() * scale).to(out_dtype)


def dynamic_quantize_symmetric(
    x: Tensor, dims: list[int], scale_dtype: torch.dtype, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    largest = x.abs().amax(dims, keepdim=True) if dims else x.abs().amax()
    scale = (largest.float() / LARGEST[out_dtype]).clamp(min=2**-126)
    return quantize(x, scale, None, out_dtype), scale


def dynamic_quantize_asymmetric(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    low = x.amin(dims, keepdim=True).float().clamp(max=0)
    high = x.amax(dims, keepdim=True).float().clamp(min=0)
    scale = ((high - low) / 255).clamp(min=2**-126)
    offset = (-128 - low / scale).round().clamp(-128, 127)
    return ((x.float() / scale).round() + offset).clamp(-128, 127).to(torch.int8), scale, offset.int()


def _tiles(x: Tensor, tile_rows: int, tile_cols: int) -> Tensor:
    return x.float().view(-1, min(tile_rows, len(x)), x.shape[1] // tile_cols, tile_cols)


def quantize_tiles(x: Tensor, tile_rows: int, tile_cols: int) -> tuple[Tensor, Tensor]:
    tiles = _tiles(x, tile_rows, tile_cols)
    scale = tiles.abs().amax((1, 3)).clamp(min=1e-10) / 448
    return _cast(tiles / scale[:, None, :, None], E4M3).view(x.shape), scale


def dequantize_tiles(
    q: Tensor, scale: Tensor, tile_rows: int, tile_cols: int, out_dtype: torch.dtype
) -> Tensor:
    return (_tiles(q, tile_rows, tile_cols) * scale[:, None, :, None]).view(q.shape).to(out_dtype)


def act_and_mul(x: Tensor, activation: str) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    if activation == "silu":
        return (F.silu(gate) * up).to(x.dtype)
    return (F.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up).to(x.dtype)


def silu_and_mul(x: Tensor) -> Tensor:
    return act_and_mul(x, "silu")


def gelu_and_mul(x: Tensor) -> Tensor:
    return act_and_mul(x, "gelu")


def gelu_tanh_and_mul(x: Tensor) -> Tensor:
    return act_and_mul(x, "gelu_tanh")


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


def residual_gate_add(residual: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return residual + update * gate


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


def layer_norm(x: Tensor, weight: None, eps: float, mod_scale: Tensor, mod_shift: Tensor) -> Tensor:
    return (F.layer_norm(x.float(), x.shape[-1:], eps=eps) * (1 + mod_scale.float()) + mod_shift).to(x.dtype)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: None, eps: float, gate: Tensor, **modulation: Tensor
) -> tuple[Tensor, Tensor]:
    total = residual_gate_add(residual, x, gate)
    return layer_norm(total, weight, eps, **modulation), total


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:
    # Not in place, which would cost Inductor a copy, since each result depends on other columns.
    cos, sin = cos[positions].float(), sin[positions].float()
    return rotate(rms_norm(q, q_weight, eps), cos, sin), rotate(rms_norm(k, k_weight, eps), cos, sin)


def _quantized(
    x: Tensor, format: tuple[Any, ...], static_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if static_scale is None:
        return quantize_groups(x, *format)
    return quantize(x, static_scale, None, E4M3), static_scale.view(())


def act_and_mul_quantize(
    x: Tensor, activation: str, *format: Any, static_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _quantized(act_and_mul(x, activation), format, static_scale)


def rms_norm_quantize(
    x: Tensor, weight: Tensor, eps: float, *format: Any, static_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _quantized(rms_norm(x, weight, eps), format, static_scale)


def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, *format: Any, static_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = add_rms_norm(x, residual, weight, eps)
    return *_quantized(normed, format, static_scale), total


def layer_norm_quantize(
    x: Tensor, weight: None, eps: float, *format: Any, **modulation: Tensor
) -> tuple[Tensor, Tensor]:
    return quantize_groups(layer_norm(x, weight, eps, **modulation), *format)


def add_layer_norm_quantize(
    x: Tensor, residual: Tensor, weight: None, eps: float, *format: Any, **options: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = add_layer_norm(x, residual, weight, eps, **options)
    return *quantize_groups(normed, *format), total
