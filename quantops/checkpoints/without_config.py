"""Reads what keys, dtypes and shapes settle."""

import torch
from torch import Tensor

from quantops.checkpoints import compressed_tensors, deepseek, gpt_oss, modelopt, pack_quantized
from quantops.checkpoints.elements import E8M0, FP4, FP8, eight_bit, has_any, mxfp4, tile_count
from quantops.checkpoints.stored import Config, Reading, StoredWeight, ambiguous
from quantops.checkpoints.swizzle import may_be_swizzled
from quantops.checkpoints.tiles import infer_tile

_SCALE_KEYS = (".weight_scale", ".weight_scale_inv", ".scale", ".qscale_weight", ".scale_weight")
# As E8M0 this byte is 2^-24, far below any trained weight. As E5M3 it is about 1/4, above nearly all.
_SMALLEST_LIKELY_E8M0 = 103


def _looks_like_e5m3(scale: Tensor) -> bool:
    if scale.dtype != torch.uint8:
        return False
    is_large = scale >= _SMALLEST_LIKELY_E8M0
    return has_any(((scale > 0) & ~is_large).sum() > is_large.sum())


def _read_fp4_or_eight_bit(q: Tensor, scale: Tensor) -> Reading:
    width = q.shape[-1]
    if q.dtype in FP4 and scale.dtype in E8M0:
        if q.dtype != torch.int8:
            if _looks_like_e5m3(scale):
                raise ambiguous("its uint8 scales may be E8M0 or Quark's E5M3")
            return mxfp4(q, scale)
        if scale.shape == (*q.shape[:-1], tile_count(2 * width, 32)):
            raise ambiguous("it can be read as mxfp4 or as int8")
    if q.dtype in FP8 and scale.dtype in E8M0 and may_be_swizzled(q, scale, tile_count(width, 32)):
        raise ambiguous(
            "its scales may be swizzled",
            "Passing the checkpoint's `config` settles it. For a ComfyUI file, pass the open file, whose "
            "header has the format",
        )
    tile = infer_tile(q, scale)
    if q.dtype == torch.int8 and tile[0] > 1:
        raise ambiguous("it may be INT8 in tiles, or in groups and transposed")
    return eight_bit(q, scale, tile, (*FP8, torch.int8))


def read(stored: StoredWeight, config: Config) -> Reading:
    if ".qweight" in stored:
        raise ambiguous("it may be in any version of GPTQ's or AWQ's layouts")
    match stored.first_key(".weight_packed", ".weight", "_blocks"):
        case "_blocks":
            return gpt_oss.read(stored, config)
        case ".weight_packed" if stored[".weight_packed"].dtype == torch.int32:
            return pack_quantized.read_without_config(stored)
        case ".weight_packed":
            return compressed_tensors.read_fp4(stored, is_nvfp4=".weight_global_scale" in stored)
    q, scale_key = stored.codes(), stored.first_key(*_SCALE_KEYS)
    scale = stored[scale_key]
    if ".weight_scale_2" in stored:
        if scale.dtype == torch.uint8:
            raise ambiguous("its uint8 scales may be E4M3 or Quark's E5M3")
        has_wide_groups = scale.shape[-1:] == (q.shape[-1] / 16,)
        return modelopt.read_nvfp4(stored, 32 if has_wide_groups else 16)
    if scale_key == ".scale" or (scale_key == ".weight_scale_inv" and scale.dtype in E8M0):
        return deepseek.read(stored, config)
    return _read_fp4_or_eight_bit(q, scale)
