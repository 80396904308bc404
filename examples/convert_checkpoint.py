"""Convert a Hugging Face causal model to a compressed-tensors checkpoint with quantized weights.

It reads a tensor at a time, and holds one shard of the result.
Needs `transformers`, `compressed-tensors` and `accelerate`.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import signal
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

import quantops

# compressed-tensors' name for each format, and its description of the weights.
SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
    "fp8": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
}
FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True}
# Serving engines join the layers of a module that read the same input. These read another.
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj", "dense", "w2")
ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
# Checkpoints store experts as linear layers, though transformers stacks them when it loads.
EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# Other copies of the weights, and the state of training, git and the hub. All other files are copied.
OTHER_WEIGHTS = ("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "*.gguf")
EXPORTS = ("original", "onnx", "openvino", "coreml", "metal", "*.onnx", "*.tflite")
LEFT_OUT = (*OTHER_WEIGHTS, *EXPORTS, "checkpoint-*", "optimizer.*", ".git", ".cache")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if isinstance(content, dict):
        return content
    raise ValueError(f"{path} holds no JSON object")


class Checkpoint:
    """The float model in `folder`, as transformers would read it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        if any(
            each.get("quantization_config") for each in (self.config, self.config.get("text_config") or {})
        ):
            raise ValueError("it is quantized already")
        if (folder / "adapter_config.json").exists():
            raise ValueError("it holds an adapter, which must first be merged into the model")
        default = INDEX if (folder / INDEX).exists() and not (folder / WEIGHTS).exists() else WEIGHTS
        entry = folder / self.config.pop("transformers_weights", default)
        names = read_json(entry)["weight_map"].values() if entry.suffix == ".json" else [entry.name]
        self.files: dict[str, Path] = {}
        self.meta_tensors: dict[str, Tensor] = {}
        for path in (folder / name for name in sorted({*names})):
            try:
                with safe_open(path, "pt") as file:
                    self.files |= dict.fromkeys(file.offset_keys(), path)
                    self.meta_tensors |= {key: file.get_tensor(key).to("meta") for key in file.offset_keys()}
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
        self.weight_files = {entry, *self.files.values()}

    def read(self, key: str) -> Tensor:
        # Opened each time, so that what was read does not stay mapped.
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key)

    def meta_models(self) -> list[PreTrainedModel]:
        """The causal model, and then the class that was saved if it differs, as a multimodal one may."""
        config = AutoConfig.from_pretrained(self.folder)
        with torch.device("meta"):
            causal = AutoModelForCausalLM.from_config(config)
            names = {*(config.architectures or ())} - {type(causal).__name__}
            return [
                causal,
                *(getattr(transformers, each)(config) for each in names if hasattr(transformers, each)),
            ]

    def destinations(self, model: PreTrainedModel) -> dict[str, tuple[str, bool]]:
        """The parameter that each tensor loads into, and whether it is rearranged on the way."""
        transforms, state = get_model_conversion_mapping(model), model.state_dict()
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        found = {}
        for key in self.files:
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name in state or key in state:
                found[key] = (name, pattern is not None) if name in state else (key, False)
        return found

    def copy_other_files(self, target: Path) -> list[str]:
        """Returns the names of those that it left out."""
        patterns = (*LEFT_OUT, "model*.safetensors", "model*.index*.json")
        left_out = {path for pattern in patterns for path in self.folder.glob(pattern)} - self.weight_files
        for path in {*self.folder.iterdir()} - left_out - self.weight_files:
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target / path.name)
        return sorted(path.name for path in left_out)


class Converter:
    """Plans which layers of `source` to convert, and notes in `kept` why each other matrix is left."""

    def __init__(self, source: Checkpoint, format: str | None, scale_rule: str | None, device: str) -> None:
        self.source, self.device = source, device
        self.models = {model: source.destinations(model) for model in source.meta_models()}
        self.model = next(iter(self.models))
        self.has_experts = any(name.endswith(".experts") for name, _ in self.model.named_modules())
        self.format = format or ("mxfp4" if self.has_experts else "nvfp4")
        self.scale_rule = scale_rule or (None if self.format == "fp8" else "search")
        self.group_size = SCHEMES[self.format][1].get("group_size", 1)
        decoder = self.model.get_decoder() if hasattr(self.model.config, "text_config") else self.model
        self.language_modules = {*decoder.modules()}
        self.float32_patterns = {*(self.model._keep_in_fp32_modules_strict or ())}
        if self.format == "fp8" and self.model.config.dtype != torch.bfloat16:
            self.float32_patterns |= {*(self.model._keep_in_fp32_modules or ())}

        layers = [key.removesuffix(".weight") for key, each in source.meta_tensors.items() if each.dim() > 1]
        self.kept = {layer: reason for layer in layers if (reason := self.why_kept(layer))}
        for layer, reason in self.kept.items():
            if self.format != "fp8" and EXPERT.match(layer) and f"{layer}.weight" in self.models[self.model]:
                raise ValueError(f"{layer}: {reason}, and transformers loses experts kept in an FP4 model")
        # A loader reads a joined matrix, or a block of experts, all in one format.
        spoiled = {self.unit(layer): layer for layer in self.kept if self.is_projection(layer)}
        for layer in layers:
            if layer not in self.kept and (cause := spoiled.get(self.unit(layer))):
                self.kept[layer] = f"it loads with {cause}"
        self.converted = {*layers} - {*self.kept}
        if not self.converted:
            raise ValueError(
                f"it has no layer that can be converted ({'; '.join(sorted({*self.kept.values()}))})"
            )
        self.joined = defaultdict(list)
        for layer in self.converted:
            self.joined[self.joined_matrix(layer)].append(layer)

    def is_projection(self, layer: str) -> bool:
        return f"{layer}.weight" in self.source.files and not ROUTER.search(layer)

    def joined_matrix(self, layer: str) -> tuple[str, int]:
        parent, _, name = layer.rpartition(".")
        width = self.source.meta_tensors[f"{layer}.weight"].shape[1]
        return layer if name in OUTPUT_PROJECTIONS else parent, width

    def unit(self, layer: str) -> str | tuple[str, int]:
        return expert[1] if (expert := EXPERT.match(layer)) else self.joined_matrix(layer)

    def why_kept(self, layer: str) -> str | None:
        key, destinations = f"{layer}.weight", self.models[self.model]
        if key not in destinations:
            return "not part of the language model" if key in self.source.files else "not a linear layer"
        parameter, rearranged = destinations[key]
        module = self.model.get_submodule(parameter.rpartition(".")[0])
        if ROUTER.search(layer) or module is self.model.get_output_embeddings():
            return "the output head or a router"
        if module not in self.language_modules:
            return "not part of the language model"
        if not isinstance(module, torch.nn.Linear) and not EXPERT.match(layer):
            return "not a linear layer"
        if rearranged and not EXPERT.match(layer):
            return "transformers rearranges it when it loads"
        if any(parameter in pair for pair in self.model.all_tied_weights_keys.items()):
            return "tied to another layer"
        # FP8 is decoded to the dtype of its scale, so a pattern that matches only the scale counts too.
        stored_name = f"{parameter}_scale" if self.format == "fp8" else parameter
        if any(re.search(each, stored_name) for each in self.float32_patterns):
            return "the model would load it in float32"
        weight = self.source.read(key)
        if weight.itemsize == 1:
            raise ValueError(f"it is quantized already: {key} is {weight.dtype}")
        if weight.shape[1] % self.group_size:
            return f"its width of {weight.shape[1]} is no multiple of {self.group_size}"
        return None if weight.isfinite().all() else "not finite"

    def global_scale(self, layer: str) -> Tensor:
        weights = (self.source.read(f"{each}.weight") for each in self.joined[self.joined_matrix(layer)])
        return torch.cat([quantops.calculate_nvfp4_global_scale(weight) for weight in weights]).amin()

    def convert(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """What to store in place of `tensor`. A meta tensor gives the keys, shapes and dtypes alone."""
        layer = key.removesuffix(".weight")
        if layer not in self.converted:
            return {key: tensor}
        device, result_device = ("meta", "meta") if tensor.is_meta else (self.device, "cpu")
        size, global_scale, stored = -1 if self.format == "fp8" else None, None, {}
        if self.format == "nvfp4":
            global_scale = (torch.ones(()) if tensor.is_meta else self.global_scale(layer)).to(device)
            stored[f"{key}_global_scale"] = global_scale[None]
        q, scale = quantops.quantize_groups(
            tensor.to(device), self.format, size, "row", self.scale_rule, global_scale
        )
        stored |= {key if self.format == "fp8" else f"{key}_packed": q, f"{key}_scale": scale}
        return {name: each.to(result_device) for name, each in stored.items()}

    def shards(self, shard_bytes: float) -> Iterator[dict[str, Tensor]]:
        shard: dict[str, Tensor] = {}
        for key in tqdm(self.source.files, unit="tensor"):
            if sum(tensor.nbytes for tensor in shard.values()) >= shard_bytes:
                yield shard
                shard.clear()
            shard |= self.convert(key, self.source.read(key))
        yield shard

    def ignored(self) -> list[str]:
        """What is not converted, under transformers' names for it and under the file's, which engines use."""
        names = []
        for model, destinations in self.models.items():
            packed = {
                name
                for key, (name, _) in destinations.items()
                if key.removesuffix(".weight") in self.converted
            }
            linears = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
            names += [name for name in linears if f"{name}.weight" not in packed]
        names += self.kept
        if self.has_experts and not any(map(EXPERT.match, self.converted)):
            # Engines look a stack up under the names that its experts would have.
            names.append(r"re:.*\.experts(\.|$)")
        return list(dict.fromkeys(names))

    def config(self) -> dict[str, Any]:
        name, weights = SCHEMES[self.format]
        weights = weights | {"type": "float", "symmetric": True, "dynamic": False}
        group = {"targets": ["Linear"], "format": name, "weights": weights}
        if self.format == "fp8" and any(map(EXPERT.match, self.converted)):
            group["input_activations"] = FP8_INPUTS  # vLLM and SGLang need them for FP8 experts
        quantization = {
            "quant_method": "compressed-tensors",
            "format": name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": self.ignored(),
        }
        config = self.source.config | {"quantization_config": quantization}
        # transformers decodes FP4 to bfloat16, whatever the dtype of the rest of the model.
        return config if self.format == "fp8" else in_bfloat16(config) | {"dtype": "bfloat16"}

    def rehearse_loading(self, folder: Path) -> None:
        """Has transformers load the result, whose config is in `folder`, from tensors that hold no data."""
        stored: dict[str, Tensor] = {}
        for key, tensor in self.source.meta_tensors.items():
            stored |= self.convert(key, tensor)
        for model, destinations in self.models.items():
            model_class: Any = type(model)
            failure = f"transformers could not load {model_class.__name__} in {self.format}"
            config = AutoConfig.from_pretrained(folder)
            if type(config) is not type(model.config):
                config.text_config.quantization_config = config.quantization_config
                config = config.text_config
            try:
                loaded, report = model_class.from_pretrained(
                    None,
                    config=config,
                    state_dict=dict(stored),
                    device_map="meta",
                    use_kernels=False,
                    output_loading_info=True,
                )
            except Exception as error:  # each model's own code runs here
                raise ValueError(f"{failure}: {error}") from error
            if config.model_type == "ctrl" and loaded.dtype != torch.float32:
                raise ValueError(f"{failure}: it casts a buffer as it runs, which compressed-tensors undoes")
            # A class that was not the one saved may lack a head, as it does with the source.
            absent = {*model.state_dict()} - {name for name, _ in destinations.values()}
            excused = absent if model is self.model and len(self.models) > 1 else set()
            if missing := {*report["missing_keys"]} - excused:
                raise ValueError(f"{failure}: {min(missing)} would be missing")


def in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    parts = {key: in_bfloat16(part) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}


def write_weights(converter: Converter, folder: Path, shard_bytes: float) -> None:
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(converter.shards(shard_bytes), 1):
        name = f"model-{number:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2)
    )


def find_source(model: str) -> Path:
    path = Path(model)
    if path.is_dir():
        return path
    if not re.fullmatch(r"\w[^/]*/[^/]+", model):
        raise ValueError("it is neither a folder nor a hub name of the form owner/name")
    if path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} has no folder {path.name}")
    return Path(snapshot_download(model, ignore_patterns=[*LEFT_OUT, *(f"{each}/*" for each in LEFT_OUT)]))


def convert(options: argparse.Namespace) -> None:
    target = options.target.resolve()
    if target.exists() or target.is_relative_to(Path(options.model).resolve()):
        raise ValueError(f"{target} must be a new folder outside the model's")
    if not target.parent.is_dir():
        raise ValueError(f"{target.parent} is not a folder")
    device = torch.device(options.device)
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise ValueError(f"the device {device} is not available")
    source = Checkpoint(find_source(options.model))
    converter = Converter(source, options.format, options.scale_rule, options.device)
    if converter.format == "nvfp4" and any(map(EXPERT.match, converter.converted)):
        print("warning: transformers 5.27 ignores the global scales of experts, so for it use mxfp4 or fp8")
    # The result gets its name only once it is whole.
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
        folder = Path(scratch, "checkpoint")
        folder.mkdir()
        left_out = source.copy_other_files(folder)
        (folder / "config.json").write_text(json.dumps(converter.config(), indent=2))
        converter.rehearse_loading(folder)
        write_weights(converter, folder, options.shard_mb * 1e6)
        folder.rename(target)
    for name in left_out:
        print(f"left out {name}")
    for layer, reason in converter.kept.items():
        print(f"kept {layer}: {reason}")
    print(f"converted {len(converter.converted)} layers to {converter.format} in {options.target}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("target", type=Path, help="the folder to create")
    add("--format", choices=SCHEMES, help="default: nvfp4, or for a model with experts mxfp4")
    add("--scale-rule", help="default: search, or for FP8 exact")
    add("--shard-mb", type=float, default=1000, help="a shard is written once it holds this much")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.shard_mb <= 0:
        parser.error("--shard-mb must be positive")
    # As an exception, SIGTERM lets the partial result be removed.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        convert(options)
    except Exception as error:  # noqa: BLE001, since transformers rejects a config with errors of many types
        sys.exit(f"cannot convert {options.model}: {' '.join(str(error).split())[:500]}")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


if __name__ == "__main__":
    main()
