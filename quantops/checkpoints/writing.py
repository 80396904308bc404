"""Writes weights as compressed-tensors stores them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from quantops.checkpoints.elements import E8M0
from quantops.checkpoints.stored import Unwritable

if TYPE_CHECKING:
    from quantops._quantized import Quantized

Scheme = dict[str, Any]

# The library's name for each of our formats, and what it says of the codes.
_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8": ("float-quantized", {"type": "float", "num_bits": 8}),
    "int8": ("pack-quantized", {"type": "int", "num_bits": 8}),
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4}),
    "mxfp8": ("mxfp8-quantized", {"type": "float", "num_bits": 8, "scale_dtype": "torch.uint8"}),
    "mxfp4": ("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "scale_dtype": "torch.uint8"}),
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "scale_dtype": "torch.float8_e4m3fn"}),
}
_FIXED_GROUPS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def _strategy(weight: "Quantized") -> dict[str, Any]:
    width = weight.shape[-1]
    size = width if weight.group_size == -1 else weight.group_size
    if weight.format not in _FIXED_GROUPS:
        size = min(size, width)
    elif size != _FIXED_GROUPS[weight.format]:
        raise Unwritable(f"is {weight.format} in groups of {size}")
    if width % size:
        raise Unwritable(
            f"has a width of {width}, which is no multiple of {size}, and other loaders refuse that"
        )
    if weight.tile_rows != 1:
        return {"strategy": "block", "block_structure": [weight.tile_rows, size]}
    # A narrow layer with one group of INT4 most likely has the scheme of the model's other layers.
    if (
        size == width
        and weight.format not in _FIXED_GROUPS
        and not (weight.format == "int4" and width <= 128)
    ):
        return {"strategy": "channel"}
    return {"strategy": "tensor_group" if weight.format == "nvfp4" else "group", "group_size": size}


def scheme_of(weight: "Quantized") -> Scheme:
    """The config group for this weight, without its targets."""
    if weight.q.dtype == torch.float8_e5m2:
        raise Unwritable("has E5M2 codes")
    format, codes = _FORMATS[weight.format]
    scales = {"symmetric": weight.zero_point is None, "dynamic": False}
    return {"format": format, "weights": codes | _strategy(weight) | scales}


def _words(packed: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(packed), -1)


def _float_scales(scale: Tensor) -> Tensor:
    return scale.view(torch.float8_e8m0fnu).float() if scale.dtype in E8M0 else scale


def _only_global_scale(weight: "Quantized") -> Tensor:
    scales = weight.q.new_ones(1, dtype=torch.float32) if weight.global_scale is None else weight.global_scale
    scales = scales.flatten()
    if not scales.is_meta and (scales != scales[0]).any():
        raise Unwritable("has more than one global scale")
    return scales[:1].clone()


def tensors_of(weight: "Quantized") -> dict[str, Tensor]:
    """By what follows the layer's name. `weight` is one matrix, with a scale for each group or tile."""
    q, scale = weight.q, weight.scale
    match weight.format:
        case "fp8":
            return {".weight": q, ".weight_scale": _float_scales(scale)}
        case "mxfp8":
            return {".weight": q, ".weight_scale": scale.view(torch.uint8)}
        case "mxfp4":
            return {".weight_packed": q, ".weight_scale": scale.view(torch.uint8)}
        case "nvfp4":
            return {
                ".weight_packed": q,
                ".weight_scale": scale.view(torch.float8_e4m3fn),
                ".weight_global_scale": _only_global_scale(weight),
            }
    tensors = {
        ".weight_packed": _words(q.view(torch.uint8) ^ 128 if weight.format == "int8" else q),
        ".weight_scale": _float_scales(scale),
        ".weight_shape": torch.tensor(weight.shape),
    }
    if weight.zero_point is not None:  # packed down the rows
        nibbles = torch.nn.functional.pad(weight.zero_point.T & 15, (0, len(q) % 2))
        tensors[".weight_zero_point"] = _words(nibbles[:, 0::2] | nibbles[:, 1::2] << 4).T.contiguous()
    return tensors
