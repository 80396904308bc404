"""ComfyUI, which marks each quantized layer with JSON, in a tensor or in the file's header."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from quantops.checkpoints.elements import FP8, PER_ROW, PER_TENSOR, eight_bit, nvfp4, tile_count
from quantops.checkpoints.stored import Config, Reading, StoredWeight, Unreadable, unsupported
from quantops.checkpoints.swizzle import unswizzle

MARKER, HEADER = ".comfy_quant", "_quantization_metadata"
_EIGHT_BIT = {"float8_e4m3fn": FP8, "float8_e5m2": FP8, "int8_tensorwise": (torch.int8,)}
_HARMLESS_FIELDS = (
    "format",
    "params",
    "full_precision_matrix_mult",
    "convrot_groupsize",
    "group_size",
    "orig_dtype",
    "orig_shape",
)


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Unreadable(f"has a {source} that is not JSON") from error


def _marker(stored: StoredWeight) -> Any:
    if MARKER in stored:
        return _parse(bytes(stored[MARKER].flatten().tolist()), MARKER)
    layers = _parse(stored.header[HEADER], HEADER)["layers"]
    # The header may leave out what all keys start with, such as "model.diffusion_model.".
    parts = stored.prefix.split(".")
    for start in range(len(parts)):
        if (name := ".".join(parts[start:])) in layers:
            return layers[name]
    raise Unreadable(f"is not among the layers of the file's {HEADER}")


def read(stored: StoredWeight, config: Config) -> Reading:
    marker = _marker(stored)
    fields = {**marker.get("params", {}), **marker} if isinstance(marker, Mapping) else {"format": marker}
    format = fields.get("format")
    if format not in ("nvfp4", "mxfp8", *_EIGHT_BIT):
        raise unsupported(f"ComfyUI's format '{format}'")
    if fields.get("convrot"):
        raise unsupported(f"ComfyUI's {format} with rotated columns (convrot)")
    if unknown := [name for name in fields if name not in (*_HARMLESS_FIELDS, "convrot")]:
        raise unsupported(f"ComfyUI's {format} with the option '{unknown[0]}'")
    q, scale = stored.codes(), stored[stored.first_key(".weight_scale", ".scale_weight")]
    rows, width = q.shape[-2:]
    if format == "mxfp8":
        return eight_bit(q, unswizzle(scale, rows, tile_count(width, 32)), (1, 32))
    if format == "nvfp4":
        # The first column is in a byte's high half.
        swapped = q.view(torch.uint8) >> 4
        swapped |= q.view(torch.uint8) << 4
        scale = unswizzle(scale, rows, tile_count(2 * width, 16))
        return nvfp4(swapped, scale, stored[".weight_scale_2"], multiplies=True)
    return eight_bit(q, scale, PER_TENSOR if scale.numel() == 1 else PER_ROW, _EIGHT_BIT[format])
