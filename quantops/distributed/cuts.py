"""Where a call can be cut into independent calls, judged from shapes and its declared sharding.

A cut runs across one dimension of the first argument. Every other tensor is either cut at the matching
places or needed whole. Sizes are symbolic under torch.compile, so arithmetic on them keeps to integers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from quantops.distributed.sharding import SHARDINGS, Sharding

# One value for each row. `quantops.distributed` shapes these to broadcast to [..., 1].
PER_ROW = ("expert_ids", "global_scale", "globalScale")
# For each batch entry, how many of its rows to read.
ROW_COUNTS = ("row_counts", "tokensPerBatch", "masked_m")

_SWIZZLE_ROWS, _SWIZZLE_COLUMNS = 128, 4


def _ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def shard_edges(size: int, ways: Sequence[int]) -> list[int]:
    """Where DTensor cuts `size` elements into `ways[0]` parts, each of those into `ways[1]`, and so on."""
    edges = [0, size]
    for count in ways:
        parts = [(start, end, _ceil_div(end - start, count)) for start, end in pairwise(edges)]
        edges = [min(start + index * step, end) for start, end, step in parts for index in range(count)] + [
            size
        ]
    return edges


@dataclass(frozen=True)
class _Axis:
    """The dimension of another tensor that runs along the dimension being cut."""

    dim: int
    elements: int = 1  # it has this many elements
    per: int = 1  # for this many of the first argument's
    block: int = 1  # it can only be cut at multiples of this
    is_free: bool = False  # it can be cut anywhere, whatever the first argument's cut


def _broadcast_axis(tensor: torch.Tensor, dim: int) -> _Axis | None:
    return _Axis(dim) if dim >= 0 and tensor.shape[dim] != 1 else None


class _CannotCut(Exception):
    pass


@dataclass(frozen=True)
class Call:
    operator: str
    values: dict[str, Any]  # arguments in schema order, then results; tensors have their global shapes
    results: tuple[str, ...]

    def cut(self, dim: int, ways: Sequence[int]) -> dict[str, int] | None:
        """The dimension to shard for each tensor that is not needed whole, or None if no cut is right."""
        size = self._x.shape[dim]
        if self.operator not in SHARDINGS or size <= 1:
            return None
        if not (self._sharding.splits_columns if dim == self._x.ndim - 1 else self._sharding.splits_rows):
            return None
        tensors = {name: value for name, value in self.values.items() if isinstance(value, torch.Tensor)}
        try:
            axes = {name: axis for name, tensor in tensors.items() if (axis := self._axis(name, tensor, dim))}
        except _CannotCut:
            return None
        edges = shard_edges(size, ways)
        for name, axis in axes.items():
            if axis.is_free:
                continue
            length = tensors[name].shape[axis.dim]
            for edge, actual in zip(edges, shard_edges(length, ways), strict=True):
                fits = (
                    actual == length
                    if edge == size
                    else actual * axis.per == edge * axis.elements and actual % axis.block == 0
                )
                if not fits:
                    return None
        return {name: axis.dim for name, axis in axes.items()}

    def follows_rows(self, name: str) -> bool:
        """Whether this argument is given, and has values for the rows of the first."""
        is_given = self.values.get(name) is not None
        return is_given and self.operator in SHARDINGS and name not in self._sharding.whole

    @property
    def _x(self) -> torch.Tensor:
        return next(iter(self.values.values()))

    @property
    def _sharding(self) -> Sharding:
        return SHARDINGS[self.operator](self.values)

    @property
    def _width(self) -> int:
        """How many values are quantized or returned for each row."""
        values, columns = self._sharding.values_per_column.as_integer_ratio()
        return self._x.shape[-1] * values // columns

    def _axis(self, name: str, tensor: torch.Tensor, dim: int) -> _Axis | None:
        """None if the tensor is needed whole."""
        x = self._x
        if tensor is x:
            columns_per_value = self._sharding.values_per_column.denominator
            return _Axis(dim, block=self._sharding.block * columns_per_value if dim == x.ndim - 1 else 1)
        if name in self._sharding.whole:
            return None
        if name in self._sharding.own_heads and dim == x.ndim - 2:
            return _Axis(dim, is_free=True) if tensor.shape[dim] > 1 else None
        if name in self._sharding.per_token:
            token_dims = tensor.ndim - self._sharding.per_token[name]
            return _broadcast_axis(tensor, dim - (x.ndim - 2) + token_dims) if dim < x.ndim - 2 else None
        if name in ROW_COUNTS:
            return _Axis(0) if x.ndim == 3 and dim == 0 else None
        if name in PER_ROW and (tensor.ndim < 2 or dim == x.ndim - 1):
            return None
        if name in (self._sharding.scale, "zero_point") and (size := self._sharding.group_size):
            if name not in self.results and not self._sharding.is_swizzled and 1 < tensor.ndim < x.ndim:
                # Checkpoints leave out the last dimension of a scale that has one group in a row.
                if dim == x.ndim - 1:
                    raise _CannotCut
                return _broadcast_axis(tensor, dim) if tensor.ndim == x.ndim - 1 else None
            if name not in self.results and tensor.numel() == 1:
                return None
            group_size = size if size > 0 else max(1, self._width)
            return self._scale_axis(name, tensor, dim, group_size)

        own_dim = dim - x.ndim + tensor.ndim
        if name not in self.results:
            return _broadcast_axis(tensor, own_dim)
        if own_dim < 0:
            raise _CannotCut
        if dim < x.ndim - 1:
            return _Axis(own_dim)
        return self._column_axis(own_dim, self._sharding.values_per_code if name == "q" else 1)

    def _column_axis(self, dim: int, values_per_element: int) -> _Axis:
        values, columns = self._sharding.values_per_column.as_integer_ratio()
        return _Axis(dim, values, columns * values_per_element)

    def _scale_axis(self, name: str, scale: torch.Tensor, dim: int, group_size: int) -> _Axis | None:
        x = self._x
        groups = _ceil_div(self._width, group_size)
        swizzled = self._sharding.is_swizzled

        if swizzled and scale.ndim > 1:
            if dim == x.ndim - 1:
                raise _CannotCut
            return _Axis(dim, block=_SWIZZLE_ROWS if dim == x.ndim - 2 else 1)
        if swizzled or (scale.ndim == 1 and scale.shape[0] != groups):
            # A flat tensor can only be cut across the outermost rows, and a swizzled one between its tiles.
            if dim == x.ndim - 1 or math.prod(x.shape[:dim]) != 1:
                raise _CannotCut
            row_bytes = _ceil_div(groups, _SWIZZLE_COLUMNS) * _SWIZZLE_COLUMNS if swizzled else groups
            elements = math.prod(x.shape[dim + 1 : -1]) * row_bytes
            return _Axis(0, elements, block=max(1, _SWIZZLE_ROWS * row_bytes) if swizzled else 1)

        own_dim = dim - x.ndim + scale.ndim
        if own_dim < 0:  # all rows share the scales
            if name in self.results:
                raise _CannotCut
            return None
        if dim == x.ndim - 1:
            return self._column_axis(own_dim, group_size * (4 if scale.dtype == torch.int32 else 1))
        return _Axis(own_dim, per=self._sharding.tile_rows if dim == x.ndim - 2 else 1)
