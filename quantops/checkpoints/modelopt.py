"""NVIDIA's Model Optimizer."""

import torch

from quantops.checkpoints.elements import PER_ROW, PER_TENSOR, eight_bit, mxfp4, nvfp4, tile_count
from quantops.checkpoints.stored import Config, Reading, StoredWeight, Unreadable, ambiguous, unsupported
from quantops.checkpoints.swizzle import has_swizzled_shape, may_be_swizzled, unswizzle

# An option of the exporter, which it records nowhere. The caller adds it to the config.
_SWIZZLE_OPTION = "enable_swizzle_layout"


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


def read(stored: StoredWeight, config: Config) -> Reading:
    # hf_quant_config.json nests what config.json holds at the top.
    layer = config.get("quantization", config)
    if layer["quant_algo"] == "MIXED_PRECISION":
        layer = layer["quantized_layers"].get(stored.prefix)
        if layer is None:
            raise Unreadable("is not among the config's `quantized_layers`")
    algorithm, size = layer["quant_algo"], _group_size(layer)
    if algorithm in ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"):
        return read_nvfp4(stored, size or 16, config.get(_SWIZZLE_OPTION))
    if algorithm in ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"):
        return mxfp4(stored.codes(), stored[".weight_scale"], size or 32)
    if algorithm in ("W8A16", "W8A8_SQ_PER_CHANNEL"):
        return eight_bit(stored.codes(), stored[".weight_scale"], PER_ROW, (torch.int8,))
    fp8_tiles = {
        "FP8": PER_TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW,
        "FP8_PB_WO": (size or 128, size or 128),
        "MXFP8": (1, size or 32),
    }
    if algorithm not in fp8_tiles:
        raise unsupported(f"ModelOpt's {algorithm}")
    return eight_bit(stored.codes(), stored[".weight_scale"], fp8_tiles[algorithm])
