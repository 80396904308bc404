"""Converts a transformers model to a compressed-tensors checkpoint with quantized weights.

It reads a tensor at a time, and holds one shard of the result.
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file

from quantops import _info
from quantops.hf.converter import Converter
from quantops.hf.files import Checkpoint, fetch

# Other copies of the weights, and the state of training, git and the hub. All other files are copied.
_OTHER_WEIGHTS = ("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "*.gguf")
_EXPORTS = ("original", "onnx", "openvino", "coreml", "metal", "*.onnx", "*.tflite")
_LEFT_OUT = (*_OTHER_WEIGHTS, *_EXPORTS, "checkpoint-*", "optimizer.*", ".git", ".cache")


def _copy_other_files(source: Checkpoint, target: Path) -> list[str]:
    """Returns the names of those that it left out."""
    patterns = (*_LEFT_OUT, "model*.safetensors", "model*.index*.json")
    left_out = {path for pattern in patterns for path in source.folder.glob(pattern)} - source.weight_files
    for path in {*source.folder.iterdir()} - left_out - source.weight_files:
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target / path.name)
    return sorted(path.name for path in left_out)


def _write_weights(converter: Converter, folder: Path, shard_bytes: float) -> None:
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(converter.shards(shard_bytes), 1):
        name = f"model-{number:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def _convert(options: argparse.Namespace) -> None:
    target = options.target.resolve()
    if target.exists() or target.is_relative_to(Path(options.model).resolve()):
        raise ValueError(f"{target} must be a new folder outside the model's")
    if not target.parent.is_dir():
        raise ValueError(f"{target.parent} is not a folder")
    device = torch.device(options.device)
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise ValueError(f"the device {device} is not available")
    text = None if options.calibration is None else _read_text(options.calibration)
    source = Checkpoint(
        fetch(options.model, ignore_patterns=[*_LEFT_OUT, *(f"{each}/*" for each in _LEFT_OUT)])
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        converter = Converter(source, options.format, options.group_size, options.scale_rule, options.device)
    for warning in caught:
        print(f"warning: {warning.message}")
    converter.rehearse_loading()
    if text is not None:
        converter.calibrate(text)
    # The result gets its name only once it is whole.
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
        folder = Path(scratch, "checkpoint")
        folder.mkdir()
        left_out = _copy_other_files(source, folder)
        (folder / "config.json").write_text(json.dumps(converter.config(), indent=2))
        _write_weights(converter, folder, options.shard_mb * 1e6)
        folder.rename(target)
    for name in left_out:
        print(f"left out {name}")
    for layer, reason in converter.kept.items():
        print(f"kept {layer}: {reason}")
    print(f"converted {len(converter.converted)} layers to {converter.format} in {options.target}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m quantops.hf", description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("target", type=Path, help="the folder to create")
    add("--format", choices=_info.formats(), help="default: nvfp4, or for a model with experts mxfp4")
    add(
        "--group-size", type=int, help="default: for int4 the largest of 128, 64 and 32 that fits every layer"
    )
    add("--scale-rule", help="default: search for four bits")
    add("--calibration", type=Path, metavar="FILE", help="UTF-8 text that guides the choice of scales")
    add("--shard-mb", type=float, default=1000, help="a shard is written once it holds this much")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.shard_mb <= 0:
        parser.error("--shard-mb must be positive")
    # As an exception, SIGTERM lets the partial result be removed.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _convert(options)
    except Exception as error:  # noqa: BLE001, since transformers rejects a config with errors of many types
        sys.exit(f"cannot convert {options.model}: {' '.join(str(error).split())[:500]}")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


if __name__ == "__main__":
    main()
