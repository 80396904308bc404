"""Where the weights of `linear` can be cut, and how their scales follow."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from quantops import _info
from quantops.distributed.cuts import shard_edges
from quantops.distributed.shards import shard_of

ROWS, COLUMNS = 0, 1

_CODES_PER_BYTE = {name: 8 // spec.bits for name, spec in _info.formats().items()}
_GROUP_SIZES = {name: spec.group_size for name, spec in _info.formats().items()}


def _whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return shard_of(tensor, tensor.device_mesh, [Replicate()] * tensor.device_mesh.ndim)


class WeightCuts:
    """The tensors of a valid call of `linear`, other than `x`, in shapes that can be cut as `q` is."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        q, format = arguments["q"], arguments["format"]
        self.codes_per_byte = _CODES_PER_BYTE[format]
        self.shape = q.shape[ROWS], q.shape[COLUMNS] * self.codes_per_byte
        group_size = arguments["group_size"] or _GROUP_SIZES[format]
        self.tile = arguments["tile_rows"], max(self.shape[COLUMNS], 1) if group_size == -1 else group_size

        self.tensors = {"q": q}
        for name in ("scale", "zero_point"):
            if arguments[name] is not None:
                self.tensors[name] = self._by_row_and_group(arguments[name])
        for name in ("global_scale", "bias"):
            if (tensor := arguments[name]) is not None:
                is_by_row = tensor.numel() == 1 or tensor.shape[0] == self.shape[ROWS]
                self.tensors[name] = tensor if is_by_row else _whole(tensor).flatten()

    def is_cut(self, name: str, dim: int) -> bool:
        """Whether this tensor is cut along `dim` when the weights are. If not, it is needed whole."""
        tensor = self.tensors[name]
        return dim < tensor.ndim and tensor.shape[dim] > 1

    def obstacle(self, dim: int, ways: Sequence[int]) -> str | None:
        """Why DTensor's shards along `dim` are not weights of their own, if they are not."""
        size, step, unit = self.shape[dim], self.tile[dim], "rows" if dim == ROWS else "columns"
        edges = shard_edges(size, ways)
        if any(start == end for start, end in pairwise(edges)):
            return f"{size} {unit} leave a rank with none"
        per_element = 1 if dim == ROWS else self.codes_per_byte
        if [edge * per_element for edge in shard_edges(size // per_element, ways)] != edges:
            return f"{size} {unit} would be cut within a byte"
        if self.is_cut("scale", dim):
            scale_edges = shard_edges(self.tensors["scale"].shape[dim], ways)
            if [edge * step for edge in scale_edges[:-1]] != edges[:-1]:
                kind = "group" if self.tile[ROWS] == 1 else "tile"
                return f"{size} {unit} would be cut at {edges[1:-1]}, within a {kind} of {step}"
        return None

    def _by_row_and_group(self, scale: Tensor) -> Tensor:
        rows, groups = self.shape[ROWS], (self.shape[COLUMNS] - 1) // self.tile[COLUMNS] + 1
        if scale.ndim != 1 or scale.shape[0] == 1 or groups == 1:
            return scale
        if scale.shape[0] != rows * groups:  # MXFP4's rows can share their scales
            return _whole(scale).expand(rows, -1)
        has_whole_rows = isinstance(scale, DTensor) and rows % scale.device_mesh.size() == 0
        return (scale if has_whole_rows else _whole(scale)).reshape(rows, groups)
