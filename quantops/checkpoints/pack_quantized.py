"""compressed-tensors' INT4 and INT8, whose int32 words hold the codes of adjacent inputs."""

import torch
from torch import Tensor

from quantops.checkpoints.elements import (
    FLOATS,
    PER_ROW,
    PER_TENSOR,
    Tile,
    as_grid,
    eight_bit,
    expect_dtype,
    has_any,
    spread_per_tensor,
    tile_count,
)
from quantops.checkpoints.integers import as_int8, bytes_of, int4
from quantops.checkpoints.stored import Reading, StoredWeight, Unreadable, ambiguous, unsupported
from quantops.checkpoints.tiles import infer_tile

_CODES_PER_WORD = 8
_ZERO = 8
# Up to this many columns, codes of another width can fill as many words.
_WIDEST_AMBIGUOUS_ROW = 32


def _stated_width(stored: StoredWeight) -> int | None:
    if ".weight_shape" not in stored or stored[".weight_shape"].is_meta:
        return None
    sizes = stored[".weight_shape"].flatten().tolist()
    if len(sizes) < 2:
        raise Unreadable(f"has a weight_shape of {sizes}")
    return int(sizes[-1])


def _codes(stored: StoredWeight, bits: int = 4) -> Tensor:
    """The words as bytes, without those that pad a row."""
    packed, width = bytes_of(stored[".weight_packed"], "weight_packed"), _stated_width(stored)
    words = packed.shape[-1] // 4
    if width is None:
        return packed
    if tile_count(width * bits, 32) != words:
        raise unsupported(f"packed integers other than INT{bits} ({width} columns in {words} words)")
    if width * bits % 8:
        raise unsupported(f"INT4 with an odd number of columns ({width})")
    return packed[..., : width * bits // 8]


def _zero_points(stored: Tensor, scale: Tensor) -> Tensor:
    """As nibbles. Packed ones run down the rows and hold the nibbles already, and others are signed."""
    expect_dtype("zero points", stored, (torch.int32, torch.int8))
    shape = list(scale.shape)
    is_packed = stored.dtype == torch.int32 and len(shape) > 1
    if is_packed:
        shape[-2] = tile_count(shape[-2], _CODES_PER_WORD)
    if list(stored.shape) != shape:
        raise Unreadable(f"needs zero points of {shape}, but has {list(stored.shape)}")
    if is_packed:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=stored.device)[:, None]
        nibbles = (stored.unsqueeze(-2) >> shifts & 15).flatten(-3, -2)
        return nibbles[..., : scale.shape[-2], :].to(torch.uint8)
    if has_any((stored < -_ZERO) | (stored >= _ZERO)):
        raise Unreadable("has zero points outside -8 to 7")
    return (stored + _ZERO).to(torch.uint8)


def read(stored: StoredWeight, tile: Tile, has_zero_points: bool) -> Reading:
    q, scale = _codes(stored), stored[".weight_scale"]
    expect_dtype("scales", scale, FLOATS)
    sides = {"scale": scale}
    if has_zero_points:
        sides["zero_point"] = _zero_points(stored[".weight_zero_point"], scale)
    width = 2 * q.shape[-1]
    if tile == PER_TENSOR:
        for name, tensor in sides.items():
            spread = spread_per_tensor(tensor, q)
            if spread is None:
                raise Unreadable("needs one scale, or one or two for each expert")
            sides[name] = spread.expand(*q.shape[:-1], 1).contiguous()
        tile = PER_ROW
    if tile[0] != 1 or (0 < tile[1] < width and tile[1] % 2):
        raise unsupported(f"INT4 in tiles of {list(tile)}")
    return int4(q, group_size=tile[1], **{name: as_grid(tensor, q) for name, tensor in sides.items()})


def read_int8(stored: StoredWeight, tile: Tile) -> Reading:
    return eight_bit(as_int8(_codes(stored, 8)), stored[".weight_scale"], tile, (torch.int8,))


def read_without_config(stored: StoredWeight) -> Reading:
    width = _stated_width(stored)
    if width is None or width <= _WIDEST_AMBIGUOUS_ROW:
        raise ambiguous("its pack-quantized integers may be INT4, or have another number of bits")
    values = torch.empty(*_codes(stored).shape[:-1], width, device="meta")
    return read(stored, infer_tile(values, stored[".weight_scale"]), ".weight_zero_point" in stored)
