"""Integer codes that are packed into int32 words."""

import torch
from torch import Tensor

from quantops.checkpoints.elements import FLOATS, expect_dtype, expect_shape, tile_count
from quantops.checkpoints.stored import Reading, Unreadable, unsupported


def bytes_of(words: Tensor, name: str) -> Tensor:
    if words.dtype != torch.int32 or words.dim() < 2:
        raise Unreadable(f"needs a .{name} that is a matrix of torch.int32")
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def nibbles_of(packed: Tensor) -> Tensor:
    """A byte for each, the lower one first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def as_int8(codes: Tensor) -> Tensor:
    """Packed bytes are the signed codes plus 128."""
    return (codes ^ 128).view(torch.int8)


def int4(q: Tensor, scale: Tensor, group_size: int, zero_point: Tensor | None = None) -> Reading:
    width = 2 * q.shape[-1]
    groups = 1 if group_size == -1 else tile_count(width, group_size)
    if groups > 1 and group_size % 2:
        raise unsupported(f"INT4 in groups of {group_size}")
    expect_dtype("scales", scale, FLOATS)
    expect_shape(scale, (*q.shape[:-1], groups), f"INT4 in {groups} groups")
    reading = {"q": q, "scale": scale, "format": "int4", "group_size": -1 if groups == 1 else group_size}
    if zero_point is None:
        return reading
    if zero_point.shape != scale.shape:
        raise Unreadable(f"needs zero points of {list(scale.shape)}, but has {list(zero_point.shape)}")
    return reading | {"zero_point": zero_point}
