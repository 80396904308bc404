"""Chooses the convention that a weight is stored in, and makes sure that no tensor of it goes unread."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from quantops.checkpoints import (
    awq,
    bfl,
    comfyui,
    compressed_tensors,
    deepseek,
    fbgemm,
    gpt_oss,
    gptq,
    mistral,
    modelopt,
    quark,
    without_config,
)
from quantops.checkpoints.elements import has_any
from quantops.checkpoints.stored import (
    Config,
    ConfigObject,
    Reading,
    StoredWeight,
    Tensors,
    Unreadable,
    unsupported,
)

Reader = Callable[[StoredWeight, Config], Reading]

_READERS: dict[str, Reader] = {
    "awq": awq.read,
    "bfl": bfl.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fbgemm.read,
    "fp8": deepseek.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": gpt_oss.read,
    "mxfp8": deepseek.read,
    "quark": quark.read,
}
# For what a config shows of every weight.
_CHECKS: dict[Reader, Callable[[Config], None]] = {
    awq.read: awq.check,
    compressed_tensors.read: compressed_tensors.check,
    gptq.read: gptq.check,
    modelopt.read: modelopt.check,
}
_UNSUPPORTED_KEYS = {
    ".weight_g_idx": "groups that are reordered by weight_g_idx",
    ".svdquant_lora_a": "SVDQuant's low-rank branch",
    ".pre_quant_scale": "a pre_quant_scale on its input",
}
# What describes the quantization of activations and of the KV cache.
_ACTIVATION_KEY = (
    r"([._](input|output)|\.(kv|[qkv]))_(scale|scale_2|scale_ub|global_scale|zero_point)|\.[kv]_bias"
    r"|[._](activation_scale|qscale_act|scale_input)"
)
_HARMLESS_KEY = re.compile(rf"[._]bias|{_ACTIVATION_KEY}")
# Configs and markers are other people's JSON, in which any field can be missing or of another type.
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError, re.error)


def describes_activations(name: str) -> bool:
    return re.search(f"({_ACTIVATION_KEY})$", name) is not None


def _as_mapping(config: Any) -> Config | None:
    # A transform's matrix may lie in another shard, so only the config can show that there is one.
    if type(config).__name__ == "CompressedTensorsConfig" and "transform_config" not in config.to_dict():
        raise TypeError(
            "quantops.Quantized.from_checkpoint: expected the quantization_config dict of config.json, got "
            "transformers' CompressedTensorsConfig, which drops the checkpoint's transform_config"
        )
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(
            "quantops.Quantized.from_checkpoint: expected config to be a dict or a config object, "
            f"got {type(config).__name__}"
        )
    return config


def _reader(stored: StoredWeight, config: Config | None) -> Reader:
    # ModelOpt can write ComfyUI's header too, over bytes in its own order.
    if comfyui.MARKER in stored or (comfyui.HEADER in stored.header and not modelopt.rewrote_file(stored)):
        return comfyui.read
    return without_config.read if config is None else _configured_reader(config)


def _configured_reader(config: Config) -> Reader:
    if "quant_algo" in config.get("quantization", config):
        return modelopt.read
    if "qformat_weight" in config:
        return mistral.read
    method = config.get("quant_method")
    method = getattr(method, "value", method)
    if method is None:
        raise Unreadable("has a config without a quant_method. Pass the `quantization_config` of config.json")
    if method not in _READERS:
        raise unsupported(f"the quant_method '{method}'")
    return _READERS[method]


def check_config(config: Config) -> None:
    """Raises if a checkpoint's `quantization_config` alone shows that it cannot be read."""
    try:
        if check := _CHECKS.get(_configured_reader(config)):
            check(config)
    except _MALFORMED as error:
        raise ValueError(f"the checkpoint has a malformed quantization_config ({error!r})") from error
    except Unreadable as problem:
        raise ValueError(f"the checkpoint {problem}") from None


def _refuse_unsupported_keys(stored: StoredWeight) -> None:
    for key, feature in _UNSUPPORTED_KEYS.items():
        if key in stored:
            raise unsupported(feature)
    compressed_tensors.refuse_stored_transforms(stored)


def _check_unread_keys(stored: StoredWeight, reading: Reading) -> None:
    for key in stored.keys:
        if key == ".weight_zero_point":
            if "zero_point" not in reading and has_any(stored[key].float() != 0):
                raise unsupported("zero points other than 0")
        elif key == ".weight_shape":
            rows, width = reading["q"].shape[-2:]
            shape = [rows, 2 * width if reading["format"].endswith(("fp4", "int4")) else width]
            if has_any(stored[key][..., -2:] != stored[key].new_tensor(shape)):
                raise Unreadable(f"has codes for {shape}, but a weight_shape of {stored[key].tolist()}")
        elif key not in stored.loaded and not _HARMLESS_KEY.fullmatch(key):
            raise Unreadable(f"has the unknown key '{stored.prefix}{key}', which may change its values")


def _without_padded_rows(stored: StoredWeight, reading: Reading) -> Reading:
    """ComfyUI and ModelOpt pad block-scaled codes with rows of zeros. Only a bias shows how many."""
    q = reading["q"]
    if reading["format"] not in ("nvfp4", "mxfp8") or q.dim() != 2 or ".bias" not in stored:
        return reading
    rows = stored[".bias"].numel()
    if not 0 < len(q) - rows < 32 or has_any(q[rows:].view(torch.uint8)):
        return reading
    return reading | {"q": q[:rows], "scale": reading["scale"][:rows]}


def _read(stored: StoredWeight, config: Config | None) -> Reading:
    _refuse_unsupported_keys(stored)
    try:
        reading = _reader(stored, config)(stored, config or {})
    except _MALFORMED as error:
        raise Unreadable(f"has a malformed config or marker ({error!r})") from error
    _check_unread_keys(stored, reading)
    return _without_padded_rows(stored, reading)


def read_weight(tensors: Tensors, prefix: str, config: Config | ConfigObject | None = None) -> Reading:
    """The arguments of `Quantized` for the weight at `prefix`."""
    if not isinstance(tensors, Mapping) and not hasattr(tensors, "get_tensor"):
        raise TypeError(
            "quantops.Quantized.from_checkpoint: expected a mapping of tensors or an open safetensors file, "
            f"got {type(tensors).__name__}"
        )
    stored = StoredWeight(tensors, prefix)
    try:
        return _read(stored, _as_mapping(config))
    except Unreadable as problem:
        raise RuntimeError(
            f"quantops.Quantized.from_checkpoint: '{prefix}' {problem}. Found {stored.describe()}"
        ) from problem.__cause__
