"""Plans the conversion of a float checkpoint to compressed-tensors, and converts it a tensor at a time."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from quantops._quantized import Quantized
from quantops.checkpoints.stored import Unwritable
from quantops.checkpoints.writing import scheme_of, tensors_of
from quantops.hf import stock
from quantops.hf.files import Checkpoint
from quantops.hf.loading import load
from quantops.hf.recipe import (
    FP4_FORMATS,
    Recipe,
    float32_patterns,
    joined_matrix,
    reasons_to_keep,
    shared_global_scale,
)
from quantops.hf.routes import Routes, file_matrices
from quantops.hf.texts import tokenized
from quantops.hf.transformers_models import skeleton_of
from quantops.nn import stacked
from quantops.nn.calibration import calibrated_rule, measure_importance
from quantops.ops.names import Format, ScaleRule


def _skeletons(source: Checkpoint) -> list[Any]:
    """The class that was saved, and then the causal model if that differs, as for a multimodal one."""
    config = transformers.AutoConfig.from_pretrained(source.folder)
    classes = [
        getattr(transformers, each) for each in config.architectures or () if hasattr(transformers, each)
    ][:1]
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if is_causal or not classes:
        classes.append(transformers.AutoModelForCausalLM)
    models = (skeleton_of(each, config, config.dtype or torch.float32) for each in classes)
    return [*{type(model): model for model in models}.values()]


def _in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    parts = {key: _in_bfloat16(part) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}


class Converter:
    """Plans which layers of `source` to convert, and notes in `kept` why each other matrix is left."""

    def __init__(
        self,
        source: Checkpoint,
        format: Format | None,
        group_size: int | None,
        scale_rule: ScaleRule | None,
        device: str,
    ) -> None:
        if source.is_diffusers:
            raise ValueError("it is a diffusers model. Use quantops.hf.load and save_pretrained")
        if source.quantization:
            raise ValueError("it is quantized already")
        self.source, self.device = source, device
        self.importance: dict[str, Tensor] = {}  # by the model's names for its matrices
        self.models = _skeletons(source)
        self.model = self.models[0]
        self.has_experts = any(name.endswith(".experts") for name, _ in self.model.named_modules())
        self.format = format or ("mxfp4" if self.has_experts else "nvfp4")
        # transformers decodes FP4 to bfloat16, whatever the dtype of the rest of the model.
        self.dtype = torch.bfloat16 if self.format in FP4_FORMATS else self.model.dtype

        self.tensors = dict(source.meta_tensors)
        self.readers: dict[str, Callable[[], Tensor]] = {
            key: functools.partial(source.read, key) for key in self.tensors
        }
        self.float32 = float32_patterns(
            self.model, torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float16
        )
        self.reasons = reasons_to_keep(self.model, self.float32)
        self._split_stacks()
        self.destinations = {model: self._destinations(model) for model in self.models}

        layers = [key.removesuffix(".weight") for key, each in self.tensors.items() if each.dim() > 1]
        self.kept = {layer: reason for layer in layers if (reason := self._why_unsuited(layer))}
        suited = [layer for layer in layers if layer not in self.kept]
        self.recipe = Recipe.with_defaults(self.format, group_size, scale_rule, map(self._width, suited))
        self.kept |= {layer: reason for layer in suited if (reason := self._why_unfit(layer))}
        self._keep_what_loads_together(layers)
        self.converted = [layer for layer in layers if layer not in self.kept]
        if not self.converted:
            raise ValueError(
                f"it has no layer that can be converted ({'; '.join(sorted({*self.kept.values()}))})"
            )
        self.schemes = {layer: scheme_of(self._planned(layer)) for layer in self.converted}
        stock.check_experts(self.schemes)
        self.joined = defaultdict(list)
        for layer in self.converted:
            self.joined[joined_matrix(layer, self._width(layer))].append(layer)

    def _split_stacks(self) -> None:
        """Stacked experts become a layer each, where transformers can stack those again."""
        for name, route in Routes(self.model, self.tensors).of.items():
            key, module = next(iter(route.patterns)), self.model.get_submodule(name.rpartition(".")[0])
            is_stack = (
                self.tensors[key].dim() == 3 and name.endswith(stacked.MATRICES) and route.converter is None
            )
            if (
                not (is_stack and stacked.holds_experts(module))
                or module.is_transposed
                or module in self.reasons
            ):
                continue
            if layers := file_matrices(self.model, {name: self.tensors[key].shape}):
                stack = self.tensors.pop(key).flatten(0, 1)
                for layer, rows in layers.items():
                    self.tensors[f"{layer}.weight"] = stack[: len(rows)]
                    self.readers[f"{layer}.weight"] = functools.partial(self._read_rows, key, rows)

    def _read_rows(self, key: str, rows: Tensor) -> Tensor:
        return self.source.read(key).flatten(0, 1)[rows]

    def _destinations(self, model: Any) -> dict[str, tuple[str, bool]]:
        """The parameter that each tensor loads into, and whether it is rearranged on the way."""
        routes = dict.fromkeys(Routes(model, self.tensors).of.values())
        return {
            key: (each.first_parameter, each.converter is not None)
            for each in routes
            for key in each.patterns
        }

    def _width(self, layer: str) -> int:
        return self.tensors[f"{layer}.weight"].shape[1]

    def _planned(self, layer: str) -> Quantized:
        return self.recipe.quantize(self.tensors[f"{layer}.weight"], self.dtype)

    def _module_of(self, layer: str) -> Any:
        parameter, _ = self.destinations[self.model].get(f"{layer}.weight", (None, False))
        return None if parameter is None else self.model.get_submodule(parameter.rpartition(".")[0])

    def _why_unsuited(self, layer: str) -> str | None:
        module = self._module_of(layer)
        if module is None:
            return "not part of the model" if f"{layer}.weight" in self.tensors else "not a linear layer"
        if not isinstance(module, torch.nn.Linear) and not stock.EXPERT.match(layer):
            return "not a linear layer"
        if module in self.reasons:
            return self.reasons[module]
        parameter, is_rearranged = self.destinations[self.model][f"{layer}.weight"]
        if is_rearranged and not stock.EXPERT.match(layer):
            return "transformers rearranges it when it loads"
        if any(parameter in pair for pair in self.model.all_tied_weights_keys.items()):
            return "tied to another layer"
        # The other formats are decoded to the dtype of their scale.
        if self.format not in FP4_FORMATS and any(
            re.search(each, f"{parameter}_scale") for each in self.float32
        ):
            return "the model would load it in float32"
        return None

    def _why_unfit(self, layer: str) -> str | None:
        weight = self.readers[f"{layer}.weight"]()
        if weight.itemsize == 1:
            raise ValueError(f"it is quantized already: {layer}.weight is {weight.dtype}")
        if self._width(layer) % 2 and self.format in (*FP4_FORMATS, "int4"):
            return "it has an odd width"
        try:
            scheme_of(self._planned(layer))
        except Unwritable as problem:
            return f"it {problem}"
        return None if weight.isfinite().all() else "not finite"

    def _keep_what_loads_together(self, layers: list[str]) -> None:
        """A loader reads a joined matrix, or a block of experts, all in one format."""

        def unit(layer: str) -> str | tuple[str, int]:
            return (
                expert[1]
                if (expert := stock.EXPERT.match(layer))
                else joined_matrix(layer, self._width(layer))
            )

        spoiled = {}
        for layer, reason in self.kept.items():
            module = self._module_of(layer)
            if module is not None and stock.EXPERT.match(layer) and self.format != "fp8":
                raise ValueError(
                    f"{layer}: {reason}, and transformers loses experts that are kept beside packed layers"
                )
            if module is not None and module not in self.reasons:
                spoiled[unit(layer)] = layer
        for layer in layers:
            if layer not in self.kept and (cause := spoiled.get(unit(layer))):
                self.kept[layer] = f"it loads with {cause}"

    def calibrate(self, text: str) -> None:
        """Runs the float model on the text, which holds all of it in memory for that long."""
        calibrated_rule(self.format, self.recipe.scale_rule)
        parameters = (self.destinations[self.model][f"{layer}.weight"][0] for layer in self.converted)
        names = {name.rpartition(".")[0] for name in parameters}
        options: dict[str, Any] = {
            "model_class": type(self.model),
            "dtype": self.dtype,
            "device_map": self.device,
        }
        plain = load(self.source.folder, fuse=False, **options)
        self.importance = measure_importance(plain, names, tokenized(text, plain.config, self.source.folder))

    def _importance_of(self, layer: str) -> Tensor | None:
        importance = self.importance.get(self.destinations[self.model][f"{layer}.weight"][0])
        expert = stock.EXPERT.match(layer)
        return (
            importance[int(expert[2])]
            if expert and importance is not None and importance.dim() == 3
            else importance
        )

    def _global_scale(self, layer: str) -> Tensor:
        layers = self.joined[joined_matrix(layer, self._width(layer))]
        return shared_global_scale(self.readers[f"{each}.weight"]() for each in layers)

    def _convert(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """What to store in place of `tensor`. A meta tensor gives the keys, shapes and dtypes alone."""
        layer = key.removesuffix(".weight")
        if layer not in self.schemes:
            return {key: tensor}
        values = tensor if tensor.is_meta else tensor.to(self.device)
        global_scale = functools.partial(self._global_scale, layer)
        weight = self.recipe.quantize(values, self.dtype, global_scale, self._importance_of(layer))
        return {layer + name: each for name, each in tensors_of(weight.to(tensor.device)).items()}

    def shards(self, shard_bytes: float) -> Iterator[dict[str, Tensor]]:
        shard: dict[str, Tensor] = {}
        for key in tqdm(self.tensors, unit="tensor"):
            if sum(tensor.nbytes for tensor in shard.values()) >= shard_bytes:
                yield shard
                shard.clear()
            shard |= self._convert(key, self.readers[key]())
        yield shard

    @functools.cached_property
    def _quantization_config(self) -> dict[str, Any]:
        ignored, schemes = [], dict(self.schemes)
        for model, destinations in self.destinations.items():
            packed = {name: key.removesuffix(".weight") for key, (name, _) in destinations.items()}
            for name, module in model.named_modules():
                if isinstance(module, torch.nn.Linear):
                    if scheme := self.schemes.get(packed.get(f"{name}.weight", "")):
                        schemes[name] = scheme
                    else:
                        ignored.append(name)
        has_float_experts = self.has_experts and not any(map(stock.EXPERT.match, self.converted))
        return stock.quantization_config(schemes, [*ignored, *self.kept], has_float_experts)

    def config(self) -> dict[str, Any]:
        config = self.source.config | {"quantization_config": self._quantization_config}
        config.pop("transformers_weights", None)
        return _in_bfloat16(config) | {"dtype": "bfloat16"} if self.format in FP4_FORMATS else config

    def rehearse_loading(self) -> None:
        stored = {
            name: each for key in self.tensors for name, each in self._convert(key, self.tensors[key]).items()
        }
        for model, destinations in self.destinations.items():
            config = copy.deepcopy(model.config)
            config.dtype, config.quantization_config = self.dtype, copy.deepcopy(self._quantization_config)
            # A class that was not the one saved may lack a head, as it does with the source.
            absent = {*model.state_dict()} - {name for name, _ in destinations.values()}
            stock.rehearse_loading(type(model), config, stored, () if model is self.model else absent)
