"""Convert a Hugging Face causal model to a compressed-tensors checkpoint with quantized weights.

It reads a tensor at a time, and holds one shard of the result. Needs `transformers`.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM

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
# Serving engines join these into one matrix, which has one global scale.
JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
ROUTERS = ("gate", "router", "shared_expert_gate")
# Checkpoints store experts as linear layers, though transformers stacks them when it loads.
EXPERT = re.compile(r"\.experts\.\d+\.")
COPIED = ("*.json", "*.txt", "*.model", "*.jinja", "LICENSE*")
INDEX = "model.safetensors.index.json"


class Converter:
    """Reads the checkpoint in `folder`, and notes in `kept` why each matrix that it leaves is left."""

    def __init__(self, folder: Path, format: str, scale_rule: str | None, device: str) -> None:
        self.format, self.scale_rule, self.device = format, scale_rule, device
        config = AutoConfig.from_pretrained(folder)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized already")
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        self.linears = {
            name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)
        }
        self.head = model.get_output_embeddings()
        has_index = (folder / INDEX).exists()
        shards = (
            json.loads((folder / INDEX).read_text())["weight_map"].values()
            if has_index
            else ["model.safetensors"]
        )
        self.files = {
            key: folder / shard
            for shard in sorted({*shards})
            for key in safe_open(folder / shard, "pt").offset_keys()
        }
        self.converted: set[str] = set()
        self.kept: dict[str, str] = {}

    def read(self, key: str) -> Tensor:
        # Opened each time, so that what was read does not stay mapped.
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key)

    def why_kept(self, layer: str, weight: Tensor) -> str | None:
        group_size = SCHEMES[self.format][1].get("group_size", 1)
        if layer.rpartition(".")[2] in ROUTERS or self.linears.get(layer) is self.head:
            return "the output head or a router"
        if layer not in self.linears and not EXPERT.search(layer):
            return "not a linear layer"
        if weight.shape[1] % group_size:
            return f"its width of {weight.shape[1]} is no multiple of {group_size}"
        return None if weight.isfinite().all() else "not finite"

    def global_scale(self, layer: str) -> Tensor:
        parent, dot, name = layer.rpartition(".")
        keys = (
            f"{parent}{dot}{each}.weight" for each in next((each for each in JOINED if name in each), [name])
        )
        scales = torch.cat(
            [quantops.calculate_nvfp4_global_scale(self.read(key)) for key in keys if key in self.files]
        )
        return scales[scales.isfinite()].amin().to(self.device)

    def convert(self, key: str) -> dict[str, Tensor]:
        tensor, layer = self.read(key), key.removesuffix(".weight")
        if tensor.dim() < 2:
            return {key: tensor}
        if reason := self.why_kept(layer, tensor):
            self.kept[layer] = reason
            return {key: tensor}
        self.converted.add(layer)
        size = -1 if self.format == "fp8" else None
        global_scale = self.global_scale(layer) if self.format == "nvfp4" else None
        q, scale = quantops.quantize_groups(
            tensor.to(self.device), self.format, size, "row", self.scale_rule, global_scale
        )
        stored = {key if self.format == "fp8" else f"{key}_packed": q.cpu(), f"{key}_scale": scale.cpu()}
        return stored if global_scale is None else stored | {f"{key}_global_scale": global_scale.cpu()[None]}

    def shards(self, shard_bytes: float) -> Iterator[dict[str, Tensor]]:
        shard: dict[str, Tensor] = {}
        for key in tqdm(self.files, unit="tensor"):
            if sum(tensor.nbytes for tensor in shard.values()) >= shard_bytes:
                yield shard
                shard.clear()
            shard |= self.convert(key)
        yield shard

    def quantization_config(self) -> dict[str, Any]:
        name, weights = SCHEMES[self.format]
        weights = weights | {"type": "float", "symmetric": True, "dynamic": False}
        return {
            "quant_method": "compressed-tensors",
            "format": name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "format": name, "weights": weights}},
            "ignore": [layer for layer in {**self.linears, **self.kept} if layer not in self.converted],
        }


def write_checkpoint(converter: Converter, source: Path, folder: Path, shard_bytes: float) -> None:
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(converter.shards(shard_bytes), 1):
        name = f"model-{number:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
    if not converter.converted:
        raise ValueError("it has no layer that can be converted")
    for path in (path for pattern in COPIED for path in source.glob(pattern)):
        if not path.name.endswith(".index.json") and path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    config = json.loads((source / "config.json").read_text()) | {
        "quantization_config": converter.quantization_config()
    }
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2)
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def convert(options: argparse.Namespace) -> Converter:
    source, target = Path(options.model), options.target.resolve()
    if target.exists() or target.is_relative_to(source.resolve()):
        raise ValueError(f"{target} must be a new folder outside the model's")
    if not target.parent.is_dir():
        raise ValueError(f"{target.parent} is not a folder")
    if not source.is_dir():
        source = Path(snapshot_download(options.model, allow_patterns=["model*.safetensors", *COPIED]))
    rule = options.scale_rule or (None if options.format == "fp8" else "search")
    converter = Converter(source, options.format, rule, options.device)
    # The result gets its name only once it is whole.
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
        folder = Path(scratch, "checkpoint")
        folder.mkdir()
        write_checkpoint(converter, source, folder, options.shard_mb * 1e6)
        folder.rename(target)
    return converter


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("target", type=Path, help="the folder to create")
    add("--format", choices=SCHEMES, default="nvfp4")
    add("--scale-rule", help="default: search, or for FP8 exact")
    add("--shard-mb", type=float, default=1000, help="a shard is written once it holds this much")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.shard_mb <= 0:
        parser.error("--shard-mb must be positive")
    try:
        converter = convert(options)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        sys.exit(f"cannot convert {options.model}: {error}")
    for layer, reason in converter.kept.items():
        print(f"kept {layer}: {reason}")
    if options.format == "nvfp4" and any(map(EXPERT.search, converter.converted)):
        print("warning: transformers 5.27 ignores the global scales of experts, so for it use mxfp4 or fp8")
    print(f"converted {len(converter.converted)} layers to {options.format} in {options.target}")


if __name__ == "__main__":
    main()
