"""Laying the weights of several linear layers end to end, so that one GEMM reads them all.

Each layer keeps its own parameters, as views of the joined memory. So a write to one is seen, and one that
has been replaced is no longer adjacent to the others.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from quantops.nn import Linear
from quantops.nn.stored import StoredParameter

# The parameters that have something for each output.
BY_ROW: dict[type, tuple[str, ...]] = {
    torch.nn.Linear: ("weight", "bias"),
    Linear: ("q", "scale", "zero_point", "bias"),
}


def adjacent(parts: Sequence[Any]) -> Tensor | None:
    """A view of all their rows in turn, if that is how they lie in one storage. It has no gradient."""
    first = parts[0]
    if first is None or not first.dim():
        return None
    strides, dtype, size = first.stride(), first.dtype, first.itemsize
    offset, rows = first.storage_offset(), 0
    storage = first.data_ptr() - offset * size
    for part in parts:
        if part is None or part.storage_offset() != offset or part.data_ptr() != storage + offset * size:
            return None
        if part.dtype != dtype or part.stride() != strides or not part.is_contiguous():
            return None
        offset, rows = offset + part.numel(), rows + part.shape[0]
    return first.detach().as_strided((rows, *first.shape[1:]), strides) if storage else None  # type: ignore[no-any-return]


def have_one_format(layers: Sequence[Any]) -> bool:
    first = layers[0]
    kind = type(first)
    for layer in layers:
        if type(layer) is not kind or kind not in BY_ROW or layer.in_features != first.in_features:
            return False
        if kind is Linear and not (
            layer.format == first.format
            and layer.group_size == first.group_size
            and layer.tile_rows == first.tile_rows
            and layer.out_features % layer.tile_rows == 0
            and layer.activations == first.activations
        ):
            return False
    return True


def _can_be_joined(parts: Sequence[Any]) -> bool:
    if not all(
        type(part) in (Parameter, StoredParameter) and part.dim() and (part.is_cpu or part.is_cuda)
        for part in parts
    ):
        return False
    if any(part.is_cpu and part.is_shared() for part in parts):  # other processes would not follow
        return False
    kinds = {(part.dtype, part.device, part.shape[1:]) for part in parts}
    return len(kinds) == 1 and len({*map(id, parts)}) == len(parts)


def _has_scales_by_row(layer: Any) -> bool:
    return type(layer) is not Linear or layer.scale.shape[:-1] == (layer.out_features // layer.tile_rows,)


def join(layers: Sequence[Module]) -> None:
    """Moves their parameters, which stay the same objects. It does nothing unless all of them can move."""
    if len(layers) < 2 or not have_one_format(layers) or not all(map(_has_scales_by_row, layers)):
        return
    columns: list[Any] = [
        [layer._parameters.get(name) for layer in layers] for name in BY_ROW[type(layers[0])]
    ]
    columns = [parts for parts in columns if any(part is not None for part in parts)]
    if not all(map(_can_be_joined, columns)):
        return
    for parts in columns:
        with (
            torch.inference_mode(parts[0].is_inference()),
            torch.no_grad(),
            torch.autocast(parts[0].device.type, enabled=False),
        ):
            if adjacent(parts) is None:
                for part, rows in zip(parts, torch.cat(parts).split([*map(len, parts)]), strict=True):
                    part.data = rows


def with_own_storage(tensor: Any) -> Any:
    """The same memory, in a storage of just its size. Savers take tensors of one storage for tied weights."""
    if type(tensor) is not Tensor or not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided:
        return tensor
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    if not tensor.is_contiguous() or tensor.nbytes in (0, storage.nbytes()):
        return tensor
    return tensor.new_empty(0).set_(storage[start : start + tensor.nbytes], 0, tensor.shape, tensor.stride())
