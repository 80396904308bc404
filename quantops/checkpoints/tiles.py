"""Tells from the number of scales how many values share one, where no config says."""

from torch import Tensor

from quantops.checkpoints.elements import PER_TENSOR, Tile, as_grid, spread_per_tensor, tile_count
from quantops.checkpoints.stored import Unreadable, ambiguous


def _even_side(size: int, count: int) -> int | None:
    return size // count if size % count == 0 else None


def _side(size: int, count: int, axis: str) -> int:
    even = _even_side(size, count)
    if even and (count == 1 or even.bit_count() == 1):
        return even
    # Where the last tile is short, writers use round sizes.
    round_sizes = (2, 4, 8, 16, *range(32, size, 32))
    sides = sorted({side for side in (even, *round_sizes) if side and tile_count(size, side) == count})
    if len(sides) != 1:
        choices = f", such as {sides[0]} or {sides[1]}" if sides else ""
        raise ambiguous(f"{count} scales for {size} {axis} do not tell how many {axis} share one{choices}")
    return sides[0]


def infer_tile(q: Tensor, scale: Tensor) -> Tile:
    if spread_per_tensor(scale, q) is not None:
        return PER_TENSOR
    scale = as_grid(scale, q)
    fits = scale.dim() == q.dim() and scale.shape[:-2] == q.shape[:-2]
    if not fits or not all(
        0 < count <= size for count, size in zip(scale.shape[-2:], q.shape[-2:], strict=True)
    ):
        raise Unreadable("has scales that do not fit its codes")
    (rows, cols), (down, across) = q.shape[-2:], scale.shape[-2:]
    if down < rows and (down, across) == (tile_count(rows, 128), tile_count(cols, 128)):
        # The usual tile, unless the matrix also divides evenly into tiles that a writer might choose.
        evens = [_even_side(size, count) for size, count in ((rows, down), (cols, across)) if count > 1]
        is_square = len(set(evens)) == 1
        if not any(even and even != 128 and (is_square or even % 16 == 0) for even in evens):
            return 128, 128
    return _side(rows, down, "rows"), _side(cols, across, "columns")
