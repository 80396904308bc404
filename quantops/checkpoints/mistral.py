"""Mistral's own files, whose config is `quantization` in params.json."""

from quantops.checkpoints.elements import PER_TENSOR, eight_bit
from quantops.checkpoints.stored import Config, Reading, StoredWeight, unsupported


def read(stored: StoredWeight, config: Config) -> Reading:
    format, scheme = config["qformat_weight"], config.get("qscheme_weight") or "TENSOR"
    if format != "fp8_e4m3" or scheme not in ("TENSOR", "BLOCK"):
        raise unsupported(f"Mistral's {format} by {scheme}")
    tile = (config["block_size_out"], config["block_size_in"]) if scheme == "BLOCK" else PER_TENSOR
    return eight_bit(stored.codes(), stored[".qscale_weight"], tile)
