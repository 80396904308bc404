"""One GEMM for linear layers whose weights lie end to end. Both forms give None if they do not."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from quantops._quantized import Quantized
from quantops.hf.fusion.joining import BY_ROW, adjacent, have_one_format
from quantops.nn import Linear, fp8
from quantops.nn.stored import StoredParameter

LINEAR = torch.ops.quantops.linear.default
_PLAIN = (StoredParameter, Parameter, Tensor)


def _joined(columns: Sequence[Sequence[Tensor | None]]) -> list[Any] | None:
    """A tensor for each column of parameters, or None in its place if the layers have no such parameter."""
    tensors: list[Any] = []
    for parts in columns:
        if all(part is None for part in parts):
            tensors.append(None)
        elif all(type(part) in _PLAIN for part in parts) and (tensor := adjacent(parts)) is not None:
            tensors.append(tensor)
        else:
            return None
    return tensors


def _are_alike(layers: Sequence[Any]) -> bool:
    if not have_one_format(layers) or not all(
        name in each._parameters for each in layers for name in BY_ROW[type(each)]
    ):
        return False
    # A layer that was cast raises an error of its own.
    return type(layers[0]) is not Linear or all(
        (each.q.dtype, each.scale.dtype) == (each.q_dtype, each.scale_dtype)
        and (each.global_scale is None) == (layers[0].global_scale is None)
        for each in layers
    )


def _global_scales_by_row(layers: Sequence[Any]) -> Tensor | None:
    if layers[0].global_scale is None:
        return None
    return torch.cat([each.global_scale.reshape(-1, 1).expand(each.out_features, 1) for each in layers])


def _placement_of(tensor: Any) -> Any:
    if type(tensor) not in _PLAIN:
        return type(tensor)
    return tensor.data_ptr(), tensor.storage_offset(), tensor.shape, tensor.is_contiguous()


def _placement(layers: Sequence[Module]) -> list[Any]:
    """All that a `_Layout` depends on, apart from the values of the global scales. Every call reads it."""
    parameters = [
        id(each) if each is None or type(each) is StoredParameter else _placement_of(each)
        for layer in layers
        for each in layer._parameters.values()
    ]
    return [StoredParameter.placements, *map(type, layers), *parameters]


class _Layout:
    """How to view the first layer's parameters as those of all. It keeps no weight alive."""

    def __init__(self, layers: Sequence[Any], placement: list[Any]) -> None:
        self.placement = placement
        names = BY_ROW[type(layers[0])] if _are_alike(layers) else ()
        tensors = _joined([[layer._parameters[name] for layer in layers] for name in names]) or ()
        self.views = [
            (name, None if each is None else (each.shape, each.stride()))
            for name, each in zip(names, tensors, strict=False)
        ]
        scales = [layer._parameters.get("global_scale") for layer in layers]
        # These aliases share the count of writes, and keep other tensors from taking the addresses.
        is_watched = self.views and all(each is not None and not each.is_inference() for each in scales)
        self._scales = [each.detach() for each in scales] if is_watched else []
        self._versions: list[int] = []
        self._are_equal = False

    def global_scale(self, layers: Sequence[Any]) -> Tensor | None:
        """The first serves all if they are equal, which is compared again after any write to them."""
        scales = self._scales
        if (versions := [each._version for each in scales]) != self._versions:
            if scales[0].is_cuda and torch.cuda.is_current_stream_capturing():
                return _global_scales_by_row(layers)
            self._are_equal = scales[0].numel() == 1 and all(torch.equal(each, scales[0]) for each in scales)
            self._versions = versions
        return scales[0] if self._are_equal else _global_scales_by_row(layers)  # type: ignore[no-any-return]


_LAYOUTS: weakref.WeakKeyDictionary[Module, _Layout] = weakref.WeakKeyDictionary()


def eager(layers: Sequence[Any], x: Any) -> Any:
    first, placement = layers[0], _placement(layers)
    layout = _LAYOUTS.get(first)
    if layout is None or layout.placement != placement:
        layout = _LAYOUTS[first] = _Layout(layers, placement)
    if not layout.views:
        return None
    held = first._parameters
    tensors = [view and held[name].as_strided(*view) for name, view in layout.views]
    if type(first) is not Linear:
        return torch.nn.functional.linear(x, *tensors)
    q, scale, zero_point, bias = tensors
    if type(x) is Quantized:
        return fp8.scaled_mm(x, q, scale, bias, first.tile_rows)
    global_scale = None if held["global_scale"] is None else layout.global_scale(layers)
    arguments = x, q, scale, first.format, first.group_size, global_scale, bias, first.tile_rows
    return LINEAR(*arguments) if zero_point is None else LINEAR(*arguments, zero_point=zero_point)


@torch.library.custom_op("quantops_hf::joined_linear", mutates_args=())
def _joined_linear(
    x: Tensor,
    q: Sequence[Tensor],
    scale: Sequence[Tensor],
    zero_point: Sequence[Tensor | None],
    bias: Sequence[Tensor | None],
    global_scale: Tensor | None,
    format: str,
    group_size: int,
    tile_rows: int,
) -> Tensor:
    """Dynamo cannot see where tensors lie, so this operator looks when it runs."""

    def product(global_scale: Tensor | None, q: Tensor, scale: Tensor, zero_point: Any, bias: Any) -> Any:
        return LINEAR(x, q, scale, format, group_size, global_scale, bias, tile_rows, zero_point=zero_point)

    if tensors := _joined((q, scale, zero_point, bias)):
        return product(global_scale, *tensors)  # type: ignore[no-any-return]
    global_scales = [None] * len(q) if global_scale is None else global_scale.split([*map(len, q)])
    return torch.cat([*map(product, global_scales, q, scale, zero_point, bias)], -1)


@_joined_linear.register_fake
def _(x: Tensor, q: Sequence[Tensor], *unused: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(each.shape[0] for each in q))


def traced(layers: Sequence[Any], x: Any) -> Any:
    """An exported program has to run without this module, so it gets a GEMM for each layer."""
    first = layers[0]
    if (
        type(first) is not Linear
        or first.activations
        or torch.compiler.is_exporting()
        or not _are_alike(layers)
    ):
        return None
    columns = [[layer._parameters[name] for layer in layers] for name in BY_ROW[Linear]]
    return _joined_linear(
        x, *columns, _global_scales_by_row(layers), first.format, first.group_size, first.tile_rows
    )
