"""NVIDIA's Model Optimizer."""

import re

import torch

from quantops.checkpoints.elements import PER_ROW, PER_TENSOR, eight_bit, mxfp4, nvfp4, tile_count
from quantops.checkpoints.stored import Config, Reading, StoredWeight, Unreadable, ambiguous, unsupported
from quantops.checkpoints.swizzle import has_swizzled_shape, may_be_swizzled, unswizzle

# An option of the exporter, which it records nowhere. The caller adds it to the config.
_SWIZZLE_OPTION = "enable_swizzle_layout"
# The values of `quant_algo`, by how they store weights.
_NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
_INT8 = ("W8A16", "W8A8_SQ_PER_CHANNEL")
_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")


def rewrote_file(stored: StoredWeight) -> bool:
    """The step that may pad or swizzle a diffusers export also copies the config into the file's header."""
    return '"quant_algo"' in stored.header.get("quantization_config", "")


def read_nvfp4(stored: StoredWeight, group_size: int = 16, is_swizzled: bool | None = None) -> Reading:
    q, scale = stored.codes(), stored[".weight_scale"]
    grid = q.shape[-2], tile_count(2 * q.shape[-1], group_size)
    if is_swizzled:
        scale = unswizzle(scale, *grid)
    elif is_swizzled is None and (
        may_be_swizzled(q, scale, grid[1]) or (rewrote_file(stored) and has_swizzled_shape(scale, *grid))
    ):
        raise ambiguous(
            "its scales may be swizzled",
            f"Passing ModelOpt's `config` with '{_SWIZZLE_OPTION}' set to True or False, as in the export, "
            "settles it. For a ComfyUI file, pass the open file, whose header has the format",
        )
    return nvfp4(q, scale, stored[".weight_scale_2"], multiplies=True, group_size=group_size)


def _group_size(layer: Config) -> int | None:
    """Older versions give it only inside the config's one group."""
    groups = layer.get("config_groups", {}).values()
    return layer.get("group_size") or next(
        (group.get("weights", {}).get("group_size") for group in groups), None
    )


def check(config: Config) -> None:
    whole = config.get("quantization", config)
    is_mixed = whole["quant_algo"] == "MIXED_PRECISION"
    for layer in whole["quantized_layers"].values() if is_mixed else [whole]:
        if (algorithm := layer["quant_algo"]) not in (None, *_NVFP4, *_MXFP4, *_INT8, *_FP8):
            raise unsupported(f"ModelOpt's {algorithm}")


def _as_linear(stack: StoredWeight) -> StoredWeight:
    """Llama 4's and gpt-oss's experts stay stacked, and their codes and scales are transposed."""
    keys = {"": ".weight", "_weight_scale": ".weight_scale", "_weight_scale_2": ".weight_scale_2"}
    tensors = {stack.prefix + new: stack[old] for old, new in keys.items() if old in stack}
    return StoredWeight(
        {key: each.mT if each.dim() == 3 else each for key, each in tensors.items()}, stack.prefix
    )


def _entry_for(layer: str, entries: Config) -> Config:
    """One entry may cover all of a module's experts."""
    for name in (layer, re.sub(r"(?<=\.experts)\..*", "", layer)):
        if name in entries:
            return entries[name]  # type: ignore[no-any-return]
    raise Unreadable("is not among the config's `quantized_layers`")


def read(stored: StoredWeight, config: Config) -> Reading:
    # hf_quant_config.json nests what config.json holds at the top.
    layer = config.get("quantization", config)
    if layer["quant_algo"] == "MIXED_PRECISION":
        layer = _entry_for(stored.prefix, layer["quantized_layers"])
    algorithm, size = layer["quant_algo"], _group_size(layer)
    if "" in stored:
        # In the others, it leaves a stack's groups along the outputs.
        if algorithm not in (*_NVFP4, "FP8"):
            raise unsupported(f"a stack of experts in ModelOpt's {algorithm}")
        reading = read(_as_linear(stored), {**config, _SWIZZLE_OPTION: False})
        return reading | {name: reading[name].contiguous() for name in ("q", "scale")}
    if algorithm in _NVFP4:
        return read_nvfp4(stored, size or 16, config.get(_SWIZZLE_OPTION))
    if algorithm in _MXFP4:
        return mxfp4(stored.codes(), stored[".weight_scale"], size or 32)
    if algorithm in _INT8:
        return eight_bit(stored.codes(), stored[".weight_scale"], PER_ROW, (torch.int8,))
    if algorithm not in _FP8:
        raise unsupported(f"ModelOpt's {algorithm}")
    tiles = PER_TENSOR, PER_ROW, (size or 128, size or 128), (1, size or 32)
    q, scale, tile = stored.codes(), stored[".weight_scale"], tiles[_FP8.index(algorithm)]
    is_one_tile = algorithm == "FP8_PB_WO" and scale.numel() == 1  # which it stores as a scalar
    return eight_bit(q, scale.view(1, 1) if is_one_tile else scale, tile)
