"""AMD's Quark."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch

from quantops.checkpoints.elements import PER_ROW, PER_TENSOR, Tile, eight_bit, mxfp4, nvfp4
from quantops.checkpoints.stored import Config, Reading, StoredWeight, Unreadable, unsupported

_EIGHT_BIT = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2, "int8": torch.int8}


def _stages(layer: str, config: Config) -> list[Config]:
    """The weight's quantizer, and after it any that quantize its result or its scales."""
    by_name = config.get("layer_quant_config") or {}
    scheme = (
        next((scheme for pattern, scheme in by_name.items() if fnmatchcase(layer, pattern)), None)
        or (config.get("layer_type_quant_config") or {}).get("Linear")
        or config["global_quant_config"]
    )
    if not (weight := scheme.get("weight")):
        raise Unreadable("is not quantized, says the config")
    return [weight] if isinstance(weight, Mapping) else weight


def _tile(stage: Config) -> Tile:
    match stage["qscheme"], stage.get("ch_axis"):
        case "per_tensor", _:
            return PER_TENSOR
        case "per_channel", 0 | -2 | None:
            return PER_ROW
        # Integers in groups are stored transposed.
        case "per_group", 1 | -1 | None if stage["dtype"] != "int8":
            return 1, stage["group_size"]
        case "per_block", _:
            rows, cols = stage["block_size"]
            return rows, cols
        case scheme, axis:
            raise unsupported(f"Quark's {stage['dtype']} {scheme} along axis {axis}")


def read(stored: StoredWeight, config: Config) -> Reading:
    # transformers' QuarkConfig wraps the library's own.
    if "quant_config" in config:
        config = config["quant_config"].to_dict()
    first, *others = stages = _stages(stored.prefix, config)
    if any(stage.get("scale_format") == "e5m3" or stage["dtype"] == "fp8_e5m3" for stage in stages):
        raise unsupported("Quark's E5M3 scales")
    dtypes, tile = [stage["dtype"] for stage in stages], _tile(first)
    if not others and dtypes[0] in _EIGHT_BIT:
        return eight_bit(stored.codes(), stored[".weight_scale"], tile, (_EIGHT_BIT[dtypes[0]],))
    if dtypes == ["fp4"] and tile[0] == 1 and first.get("scale_format") == "e8m0":
        return mxfp4(stored.codes(), stored[".weight_scale"], tile[1])
    if dtypes == ["fp4", "fp8_e4m3"] and tile[0] == 1 and others[0].get("is_scale_quant"):
        q, scale, multiplier = stored.codes(), stored[".weight_scale"], stored[".weight_scale_2"]
        return nvfp4(q, scale, multiplier, multiplies=True, group_size=tile[1])
    raise unsupported(
        f"Quark's {' then '.join(dtypes)} with scales in {first.get('scale_format') or 'float'}"
    )
