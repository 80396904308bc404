"""Which of a model's layers load packed, and how each tensor of its state is made when it is needed."""

import functools
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from quantops._quantized import Quantized
from quantops.hf.recipe import Recipe, float32_patterns, joined_matrix, reasons_to_keep, shared_global_scale
from quantops.hf.routes import Route, Routes
from quantops.hf.rows import RowTable, are_alike
from quantops.hf.stored_weights import StoredWeights
from quantops.nn import fp8, stacked
from quantops.nn.selection import Selection, is_conv1d, shortened
from quantops.nn.stored import STORED, StoredParameter
from quantops.nn.swapping import matrices_of, replacement_of
from quantops.ops.names import Format, ScaleRule

Device = torch.device | str | int
# On the meta device it reads nothing.
Maker = Callable[[Device], Quantized]


@dataclass
class Pending:
    """A tensor that is made when a loader moves it to its device. It stands in for a slice of safetensors."""

    make: Callable[[Device], Tensor]
    is_stored: bool = False

    def __getitem__(self, index: object) -> "Pending":
        return self

    def to(self, device: Device, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.make(device)
        # A copy, because it may be a view of a file.
        copied = tensor.to(
            device, None if self.is_stored else dtype, memory_format=torch.contiguous_format, copy=True
        )
        return StoredParameter(copied) if self.is_stored else copied


def _one_by_one(make: Callable[[Device], dict[str, Tensor]]) -> Callable[[str, Device], Tensor]:
    """Makes several tensors at once, and holds each until it is asked for."""
    waiting: dict[str, Tensor] = {}

    def take(name: str, device: Device) -> Tensor:
        if name not in waiting:
            waiting.update(make(device))
        return waiting.pop(name)

    return take


def _tensors_of(weight: Quantized) -> dict[str, Tensor]:
    return {name: tensor for name in STORED if (tensor := getattr(weight, name)) is not None}


def _holders(name: str, layer: Module) -> dict[str, str]:
    """For each matrix of a float layer, the module that holds it once it is quantized."""
    if stacked.holds_experts(layer):
        return {f"{name}.{each}": f"{name}.{each.removesuffix('_proj')}" for each in stacked.MATRICES}
    return {f"{name}.weight": name}


class Plan:
    """`model` is a float skeleton, which this leaves as it is."""

    def __init__(
        self,
        model: Any,
        weights: StoredWeights,
        dtype: torch.dtype,
        key_mapping: dict[str, str] | None = None,
    ) -> None:
        self.model, self.weights, self.dtype = model, weights, dtype
        self.routes = Routes(model, weights.meta_tensors, key_mapping)
        self.unused = [key for key in self.routes.unused if not weights.may_go_unused(key)]
        self._makers: dict[str, dict[str, Maker]] = {}  # by layer and matrix
        self._activations: str | None = None
        self.importance: dict[str, Tensor] = {}  # by matrix

    @property
    def layer_names(self) -> list[str]:
        """Those that will be quantized."""
        return [*self._makers]

    def _layers(self, selection: Selection) -> dict[str, Module]:
        """Those that have one name, and whose matrices are in the checkpoint."""
        layers = {name: self.model.get_submodule(name) for name in selection.names}
        names = Counter(layers.values())
        return {
            name: layer
            for name, layer in layers.items()
            if names[layer] == 1 and all(matrix in self.routes.of for matrix in _holders(name, layer))
        }

    def _float(self, parameter: str) -> Tensor:
        return self.routes.of[parameter].run(self.weights.read_float)[parameter]

    def check_shapes(self) -> None:
        state = self.model.state_dict()
        for name, shape in self.routes.shapes.items():
            if name in state and shape != state[name].shape:
                keys = shortened([*self.routes.of[name].patterns])
                raise ValueError(
                    f"{name} has to be {list(state[name].shape)}, but is {list(shape)} from {keys}"
                )

    def keep_packed(self) -> None:
        """Plans for the checkpoint's packed weights. Those that no layer of ours can hold are decoded."""
        for name, layer in self._layers(Selection(self.model, [])).items():
            makers = {matrix: self._packed_maker(matrix, layer) for matrix in _holders(name, layer)}
            if all(makers.values()):
                self._makers[name] = makers  # type: ignore[assignment]
        kept = {matrix for makers in self._makers.values() for matrix in makers}
        packed = [
            name
            for name, route in self.routes.of.items()
            if route.patterns.keys() & self.weights.packed.keys()
        ]
        for name in kept:
            del self.routes.shapes[name]
        if decoded := [name for name in packed if name not in kept]:
            warnings.warn(
                f"quantops.hf.load: decoded {shortened(decoded)} to {self.dtype}, because no quantized layer "
                "can stand in there",
                stacklevel=4,
            )

    def _packed_maker(self, matrix: str, layer: Any) -> Maker | None:
        route, packed = self.routes.of[matrix], self.weights.packed
        keys = [*route.patterns]
        if not all(key in packed for key in keys) or not are_alike([packed[key] for key in keys]):
            return None
        is_experts, first = stacked.holds_experts(layer), packed[keys[0]]
        shape = matrices_of(layer)[matrix.endswith("down_proj") if is_experts else 0].shape
        rows: Tensor | None = None
        if len(keys) > 1 or (route.converter is not None and first.q.dim() == 2):
            is_transposed = layer.is_transposed if is_experts else is_conv1d(layer)
            rows = None if is_transposed else route.rows_of(matrix, self.weights.meta_tensors)
            if rows is None:
                return None
        found = first.shape if rows is None else (*rows.shape, first.shape[-1])
        if found != shape:
            raise ValueError(f"{matrix} has to be {list(shape)}, but is {list(found)} from {shortened(keys)}")
        if matrix.endswith("gate_up_proj") and is_experts and (reordered := stacked.reordering(layer)):
            rows = reordered(torch.arange(shape[:-1].numel()).view(shape[:-1]) if rows is None else rows)

        def make(device: Device) -> Quantized:
            parts = [packed[key] if device == "meta" else self.weights.read_packed(key) for key in keys]
            return parts[0] if rows is None else RowTable(parts).take(rows)

        return make

    def quantize(
        self, format: Format, group_size: int | None, scale_rule: ScaleRule | None, skip: list[str]
    ) -> None:
        """Plans to quantize the checkpoint's float weights."""
        kept = reasons_to_keep(self.model, float32_patterns(self.model, self.dtype))
        selection = Selection(self.model, skip, kept, "quantops.hf.load")
        layers = self._layers(selection)
        widths = {name: [each.shape[-1] for each in matrices_of(layer)] for name, layer in layers.items()}
        recipe = Recipe.with_defaults(format, group_size, scale_rule, itertools.chain(*widths.values()))
        joined = defaultdict(list)
        for name, layer in layers.items():
            if not stacked.holds_experts(layer):
                joined[joined_matrix(name, widths[name][0])].append(name)

        @functools.cache
        def global_scale(group: tuple[str, int], device: Device) -> Tensor:
            matrices = (self._float_matrix(f"{name}.weight", layers[name], device) for name in joined[group])
            return shared_global_scale(matrices)

        def make(name: str, matrix: str, device: Device) -> Quantized:
            group = joined_matrix(name, widths[name][0])
            is_joined = name in joined[group] and len(joined[group]) > 1
            shared = functools.partial(global_scale, group, device) if is_joined else None
            try:
                values = self._float_matrix(matrix, layers[name], device)
                return recipe.quantize(values, self.dtype, shared, self.importance.get(matrix))
            except RuntimeError as error:
                if device != "meta":
                    raise
                raise ValueError(f"cannot quantize {name}, so name it in skip: {error}") from error

        for name, layer in layers.items():
            self._makers[name] = {
                matrix: functools.partial(make, name, matrix) for matrix in _holders(name, layer)
            }
        selection.warn_if_much_is_left()

    def _float_matrix(self, matrix: str, layer: Any, device: Device) -> Tensor:
        """As `[..., N, K]`, with its rows in the order that the quantized layer has."""
        values = (self.model.get_parameter(matrix).detach() if device == "meta" else self._float(matrix)).to(
            device
        )
        if not stacked.holds_experts(layer):
            return values.T if is_conv1d(layer) else values
        values = values.mT if layer.is_transposed else values
        reordered = stacked.reordering(layer) if matrix.endswith("gate_up_proj") else None
        return reordered(values) if reordered else values

    @functools.cached_property
    def _placeholders(self) -> dict[str, dict[str, Quantized]]:
        return {
            name: {matrix: replace(make("meta"), dtype=self.dtype) for matrix, make in makers.items()}
            for name, makers in self._makers.items()
        }

    def quantize_activations(self, activations: str | None) -> None:
        """Plans for the linear layers to quantize their inputs. Experts have no such product."""
        weights = [
            each for layer in self._placeholders.values() for each in layer.values() if each.q.dim() == 2
        ]
        if activations is not None and not weights:
            raise ValueError("quantops.hf.load: activations needs linear layers in the format 'fp8'")
        for weight in weights:
            fp8.check_weight(weight, activations)
        self._activations = activations

    def swap_layers(self, model: Module) -> None:
        """Puts quantized layers, whose tensors are on the meta device, into a skeleton like the plan's."""
        for name, weights in self._placeholders.items():
            replacement = replacement_of(
                model.get_submodule(name),
                lambda matrix, _: weights[f"{name}.{matrix}"],  # noqa: B023
                self._activations,
            )
            model.set_submodule(name, replacement)

    def state(self) -> dict[str, Pending]:
        """That of the model with its layers swapped."""

        def run(route: Route, device: Device) -> dict[str, Tensor]:
            return route.run(self.weights.read_float)

        takers = {route: _one_by_one(functools.partial(run, route)) for route in self.routes.of.values()}
        state = {
            name: Pending(functools.partial(takers[route], name)) for name, route in self.routes.of.items()
        }
        for name, makers in self._makers.items():
            layer = self.model.get_submodule(name)
            for matrix, holder in _holders(name, layer).items():
                del state[matrix]
                take = _one_by_one(lambda device, make=makers[matrix]: _tensors_of(make(device)))  # type: ignore[misc]
                for field in _tensors_of(self._placeholders[name][matrix]):
                    state[f"{holder}.{field}"] = Pending(functools.partial(take, field), is_stored=True)
                if state.pop(f"{matrix}_bias", None):
                    state[f"{holder}.bias"] = Pending(functools.partial(self._expert_bias, matrix, layer))
        return state

    def _expert_bias(self, matrix: str, layer: Module, device: Device) -> Tensor:
        reordered = stacked.reordering(layer) if matrix.endswith("gate_up_proj") else None
        bias = self._float(f"{matrix}_bias")
        return reordered(bias) if reordered else bias
