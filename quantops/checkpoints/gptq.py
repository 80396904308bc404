"""GPTQ, whose int32 words hold the codes of adjacent inputs, and the zero points of adjacent outputs."""

import re

import torch
from torch import Tensor

from quantops.checkpoints.elements import eight_bit, has_any, tile_count
from quantops.checkpoints.integers import as_int8, bytes_of, int4, nibbles_of
from quantops.checkpoints.stored import Config, Reading, StoredWeight, Unreadable, unsupported

# What each version takes off a zero point before storing it.
_ZERO_POINT_OFFSETS = {"gptq": 1, "gptq_v2": 0}


def _version(config: Config) -> str:
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def check(config: Config) -> None:
    if _version(config) not in _ZERO_POINT_OFFSETS:
        raise unsupported(f"GPTQ's format '{_version(config)}'")
    if config["bits"] != 4 and not (config["bits"] == 8 and config.get("sym", True)):
        raise unsupported(f"GPTQ with {config['bits']} bits" + " and zero points" * (config["bits"] == 8))
    # With static groups, only the order of quantizing was changed.
    if config.get("desc_act") and not config.get("static_groups") and config.get("group_size", -1) != -1:
        raise unsupported("groups that are shuffled by g_idx (desc_act)")
    if config.get("rotation"):
        raise unsupported("GPTQModel's online rotation")


def _for_layer(config: Config, layer: str) -> Config:
    """GPTQModel's `dynamic` overrides fields for the layers that a pattern matches."""
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), layer):
            if pattern.startswith("-:"):
                raise Unreadable("is not quantized, says the config's `dynamic`")
            return {**config, **overrides}
    return config


def _check_groups_in_order(g_idx: Tensor, size: int) -> None:
    if has_any(g_idx != torch.arange(len(g_idx), device=g_idx.device) // size):
        raise unsupported("groups that are shuffled by g_idx (desc_act)")


def read(stored: StoredWeight, config: Config) -> Reading:
    config = _for_layer(config, stored.prefix)
    check(config)
    bits, scale = config["bits"], stored[".scales"].T.contiguous()
    q = bytes_of(stored[".qweight"].T, "qweight")
    width = q.shape[1] * 8 // bits
    size = width if config.get("group_size", -1) == -1 else config["group_size"]
    tile_count(width, size)
    if ".g_idx" in stored:
        _check_groups_in_order(stored[".g_idx"], size)
    zeros = bytes_of(stored[".qzeros"], "qzeros")
    zeros = (nibbles_of(zeros) if bits == 4 else zeros).T + _ZERO_POINT_OFFSETS[_version(config)]
    zeros &= 2**bits - 1
    if not config.get("sym", True):
        return int4(q, scale, size, zeros[: len(q)].contiguous())
    if has_any(zeros[: len(q)] != 2 ** (bits - 1)):
        raise Unreadable(
            f"is symmetric and in the format '{_version(config)}', says the config, but has other zero points"
        )
    return int4(q, scale, size) if bits == 4 else eight_bit(as_int8(q), scale, (1, size), (torch.int8,))
