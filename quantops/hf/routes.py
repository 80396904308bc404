"""The way from a checkpoint's tensors to a model's parameters, and back.

transformers renames some tensors, and stacks, joins, splits or permutes others. Packed weights cannot pass
through that code, so the numbers of their rows pass through it instead, and show where each row goes.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from quantops.nn.stacked import holds_experts

Tensors = Mapping[str, Tensor]


def _row_probes(shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Tensors of two columns, which count through the rows of all of these in turn."""
    ends = itertools.accumulate(shape[:-1].numel() for shape in shapes.values())
    return {
        key: torch.arange(2 * (end - shape[:-1].numel()), 2 * end).view(*shape[:-1], 2)
        for (key, shape), end in zip(shapes.items(), ends, strict=True)
    }


def _rows_in(probe: Tensor) -> Tensor | None:
    """None unless the probe's rows are still whole."""
    if probe.dtype != torch.int64 or probe.shape[-1:] != (2,):
        return None
    first, second = probe.unbind(-1)
    return first // 2 if ((first % 2 == 0) & (second == first + 1)).all() else None


@dataclass(eq=False)
class Route:
    """Some tensors of a checkpoint, and the conversion that makes one or more parameters of them."""

    model: Any
    first_parameter: str
    converter: WeightConverter | None
    patterns: dict[str, str] = field(default_factory=dict)  # by key

    def run(self, tensor_of: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.first_parameter: tensor_of(next(iter(self.patterns)))}
        converter: Any = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.first_parameter, key, pattern, functools.partial(tensor_of, key))
        results = converter.convert(self.first_parameter, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def rows_of(self, parameter: str, meta_tensors: Tensors) -> Tensor | None:
        """For each row of the parameter, its number among the rows of the route's matrices."""
        probes = _row_probes({key: meta_tensors[key].shape for key in self.patterns})
        try:
            return _rows_in(self.run(probes.__getitem__)[parameter])
        except (RuntimeError, IndexError, ValueError):  # it needs the true columns
            return None


def _expert_converters(model: Any) -> list[WeightConverter]:
    """Quantizers store each expert apart, even for families whose float checkpoints have stacks."""
    experts = [module for module in model.modules() if holds_experts(module)]
    if not all(module.is_concatenated and not module.is_transposed for module in experts):
        return []
    gate, up, down = (f"experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], "experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(down, "experts.down_proj", [MergeModulelist(0)]),
    ]


def _in_natural_order(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdigit() else (-1, part) for part in key.split(".")]


class Routes:
    """`of` has the route of each tensor that the checkpoint fills. Its other keys are `unused`."""

    def __init__(self, model: Any, meta_tensors: Tensors, key_mapping: dict[str, str] | None = None) -> None:
        is_transformers = isinstance(model, PreTrainedModel)
        transforms = get_model_conversion_mapping(model, key_mapping) if is_transformers else []
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        own = [each for each in transforms if isinstance(each, WeightConverter)]
        converters = own + _expert_converters(model)
        by_pattern = {pattern: each for each in converters[::-1] for pattern in each.source_patterns}
        state, prefix = model.state_dict(), model.base_model_prefix if is_transformers else None

        routes: dict[str, Route] = {}
        self.unused: list[str] = []
        for key in sorted(meta_tensors, key=_in_natural_order):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state:
                name, pattern = (
                    rename_source_key(key, [], [], prefix, state) if key in state else (name, None)
                )
            if name not in state:
                self.unused.append(key)
                continue
            route = routes.setdefault(name, Route(model, name, by_pattern[pattern] if pattern else None))
            if route.patterns and not (route.converter and pattern):
                raise ValueError(f"both {next(iter(route.patterns))} and {key} would load into {name}")
            route.patterns[key] = pattern or key

        self.of: dict[str, Route] = {}
        self.shapes: dict[str, torch.Size] = {}
        for name, route in routes.items():
            try:
                results = route.run(meta_tensors.__getitem__)
            except (RuntimeError, IndexError, KeyError, ValueError) as error:
                raise ValueError(f"the tensors of {name} are incomplete or do not fit: {error}") from error
            self.of |= dict.fromkeys(results, route)
            self.shapes |= {each: tensor.shape for each, tensor in results.items()}


def in_file_layout(model: Any, state: Tensors) -> dict[str, Tensor]:
    """`model` has to be one that was never loaded, so that it has all of its family's conversions."""
    return revert_weight_conversion(model, dict(state)) if isinstance(model, PreTrainedModel) else dict(state)


def file_matrices(model: Any, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor] | None:
    """The rows of these parameters that each layer in a file has. None if files have no such layers."""
    try:
        probes = in_file_layout(model, _row_probes(shapes))
    except (RuntimeError, IndexError, ValueError):
        return None
    layers = {}
    for key, probe in probes.items():
        rows = _rows_in(probe)
        if rows is None or rows.dim() != 1 or not key.endswith(".weight"):
            return None
        layers[key.removesuffix(".weight")] = rows
    return layers
