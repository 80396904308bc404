"""One GEMM for linear layers whose weights lie end to end. Both forms give None if they do not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from quantops._quantized import Quantized
from quantops._tracing import is_exporting
from quantops.hf.fusion.joining import BY_ROW, adjacent, have_one_format
from quantops.nn import Linear, fp8
from quantops.nn.stored import VIEWS, StoredParameter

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


def _joined_parameters(layers: Sequence[Any]) -> list[Any] | None:
    if not _are_alike(layers):
        return None
    return _joined([[layer._parameters[name] for layer in layers] for name in BY_ROW[type(layers[0])]])


def _placement_of(tensor: Any) -> Any:
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if type(tensor) in _PLAIN else type(tensor)


def _placement(layers: Sequence[Module]) -> list[Any]:
    """A `StoredParameter` reports its own moves, which spares every call some tens of microseconds."""
    parameters = [
        id(each) if each is None or type(each) is StoredParameter else _placement_of(each)
        for layer in layers
        for each in layer._parameters.values()
    ]
    return [*map(type, layers), *parameters]


class _JoinedWeights:
    """Those of quantized layers, for as long as these have this `placement`."""

    def __init__(self, layers: Sequence[Any], placement: list[Any]) -> None:
        self.placement, self.tensors = placement, _joined_parameters(layers)
        scales = [layer._parameters.get("global_scale") for layer in layers]
        # Inference tensors count no writes.
        is_watched = self.tensors and all(each is not None and not each.is_inference() for each in scales)
        self._scales = scales if is_watched else []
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


def eager(layers: Sequence[Any], x: Any) -> Any:
    first = layers[0]
    if type(first) is not Linear:
        tensors = _joined_parameters(layers)
        return torch.nn.functional.linear(x, *tensors) if tensors else None
    placement, weights = _placement(layers), VIEWS.get(first)
    if weights is None or weights.placement != placement:
        weights = VIEWS[first] = _JoinedWeights(layers, placement)
    if not weights.tensors:
        return None
    q, scale, zero_point, bias = weights.tensors
    if type(x) is Quantized:
        return fp8.scaled_mm(x, q, scale, bias, first.tile_rows)
    global_scale = None if first._parameters["global_scale"] is None else weights.global_scale(layers)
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
    if type(first) is not Linear or first.activations or is_exporting() or not _are_alike(layers):
        return None
    columns = [[layer._parameters[name] for layer in layers] for name in BY_ROW[Linear]]
    return _joined_linear(
        x, *columns, _global_scales_by_row(layers), first.format, first.group_size, first.tile_rows
    )
