"""Tells from its keys, dtypes and shapes how a checkpoint stores a weight."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_CODES = (".weight_packed", ".weight", "_blocks")
_SCALES = (".weight_scale", ".weight_scale_inv", "_scales")
_GLOBAL_SCALES = (".weight_global_scale", ".weight_scale_2")
# These change the values in ways that no format here has.
_UNSUPPORTED = (".weight_zero_point", ".weight_g_idx", ".pre_quant_scale")

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP4 = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_TILE = 128

# Arguments of Quantized.
Reading = dict[str, Any]
Tensors = Mapping[str, Tensor]


def _tile_count(size: int) -> int:
    return -(-size // _TILE)


def _tile_size(size: int, count: int) -> int | None:
    if count == 1:
        return size
    if count == _tile_count(size):
        return _TILE
    return size // count if count and size % count == 0 else None


def _fp4(q: Tensor, scale: Tensor, format: str, group_size: int) -> Reading | None:
    if q.dtype not in _FP4 or scale.shape != (*q.shape[:-1], -(-2 * q.shape[-1] // group_size)):
        return None
    return {"q": q.view(torch.uint8), "scale": scale, "format": format, "group_size": group_size}


def _nvfp4(q: Tensor, scale: Tensor, key: str, stored: Tensor) -> Reading | None:
    if scale.dtype not in (torch.float8_e4m3fn, torch.uint8) or stored.dtype not in _FLOATS:
        return None
    if stored.numel() == 1:
        stored = stored.reshape(())
    elif q.dim() == 3 and stored.numel() == len(q):
        stored = stored.reshape(-1, 1, 1)
    else:
        return None
    reading = _fp4(q, scale, "nvfp4", 16)
    return reading and reading | {
        "global_scale": 1 / stored.float() if key == ".weight_scale_2" else stored.float()
    }


def _mxfp4(q: Tensor, scale: Tensor) -> Reading | None:
    return _fp4(q, scale, "mxfp4", 32) if scale.dtype in _E8M0 else None


def _eight_bit(q: Tensor, scale: Tensor) -> Reading | None:
    if q.dtype not in (*_FP8, torch.int8) or scale.dtype not in (*_FLOATS, *_E8M0):
        return None
    *batch, rows, cols = q.shape
    if scale.shape == q.shape[:-1]:
        scale = scale[..., None]
    elif scale.numel() == 1 or list(scale.shape) == batch:
        scale = (
            scale.reshape(*(batch if scale.numel() > 1 else ()), 1, 1).expand(*batch, rows, 1).contiguous()
        )
    if scale.dim() != q.dim() or list(scale.shape[:-2]) != batch:
        return None
    tile = _tile_size(rows, scale.shape[-2]), _tile_size(cols, scale.shape[-1])
    if scale.shape[-2:] == (_tile_count(rows), _tile_count(cols)) and scale.shape[-2] < rows:
        tile = _TILE, _TILE
    if None in tile or (q.dtype == torch.int8 and tile[0] != 1):
        return None
    is_mx = q.dtype == torch.float8_e4m3fn and scale.dtype in _E8M0 and tile == (1, 32)
    return {
        "q": q,
        # Kernels would widen a 16-bit scale on every call.
        "scale": scale.float() if scale.dtype in _FLOATS else scale,
        "format": "int8" if q.dtype == torch.int8 else "mxfp8" if is_mx else "fp8",
        "group_size": tile[1],
        "tile_rows": tile[0],
    }


def _readings(found: dict[str, Tensor]) -> list[Reading | None]:
    match tuple(found):
        case ("_blocks", "_scales"):
            blocks, scale = found.values()
            return [_mxfp4(blocks.flatten(-2), scale)] if blocks.dim() > 2 and blocks.shape[-1] == 16 else []
        case _ if not found or next(iter(found.values())).dim() < 2:
            return []
        case (".weight_packed", ".weight_scale", ".weight_global_scale" as key) | (
            ".weight",
            ".weight_scale",
            ".weight_scale_2" as key,
        ):
            q, scale, stored = found.values()
            return [_nvfp4(q, scale, key, stored)]
        case (".weight_packed", ".weight_scale"):
            return [_mxfp4(*found.values())]
        case (".weight", ".weight_scale" | ".weight_scale_inv"):
            return [_mxfp4(*found.values()), _eight_bit(*found.values())]
    return []


def read_weight(tensors: Tensors, prefix: str, config: Mapping[str, Any] | None) -> Reading:
    keys = (*_CODES, *_SCALES, *_GLOBAL_SCALES, *_UNSUPPORTED)
    found = {key: tensors[prefix + key] for key in keys if prefix + key in tensors}
    readings = [reading for reading in _readings(found) if reading]
    if len(readings) == 1:
        return readings[0]
    listed = ", ".join(f"{key} ({tensor.dtype}, {list(tensor.shape)})" for key, tensor in found.items())
    listed = listed or f"no key such as '{prefix}.weight'"
    problem = (
        f"can be read as {' or as '.join(reading['format'] for reading in readings)}"
        if readings
        else "is no quantized weight of compressed-tensors, ModelOpt, DeepSeek, Qwen or gpt-oss"
    )
    raise RuntimeError(f"quantops.Quantized.from_checkpoint: '{prefix}' {problem}. Found {listed}")
