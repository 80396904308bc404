"""compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterable, Mapping

import torch

from quantops.checkpoints import pack_quantized
from quantops.checkpoints.elements import FP8, PER_ROW, PER_TENSOR, Tile, eight_bit, mxfp4, nvfp4
from quantops.checkpoints.stored import Config, Reading, StoredWeight, Unreadable, ambiguous, unsupported

_FORMATS = (
    "dense",
    "mixed-precision",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)
_FOLDED_LOCATIONS = ("weight_input", "weight_output")
_TRANSFORM_ENDINGS = ("_input.weight", "_output.weight")


def refuse_stored_transforms(stored: StoredWeight) -> None:
    """Layers share a transform's matrix, and a file holds it once, so any layer's key counts for all."""
    for name in [name for name in stored.all_names if name.endswith(_TRANSFORM_ENDINGS)]:
        layer = name.rsplit(".", 2)[0]
        if layer == stored.prefix or f"{layer}.weight_scale" in stored.all_names:
            raise unsupported(f"a checkpoint with an online transform ('{name}')")


def check(config: Config) -> None:
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(f"the sparse format '{sparsity}'")
    for group in config["config_groups"].values():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        if weights and weights.get("actorder") in ("group", "dynamic", True):
            raise unsupported("groups that are reordered by weight_g_idx (actorder)")
    for name, scheme in (config.get("transform_config") or {}).get("config_groups", {}).items():
        for applied in scheme.get("apply", ()):
            if applied["location"] not in _FOLDED_LOCATIONS:
                details = f"'{name}', {scheme.get('type')}, at {applied['location']}"
                raise unsupported(f"a checkpoint with an online transform ({details})")


def _naming(layer: str, targets: Iterable[str]) -> list[str]:
    """The targets that name `layer`, in the library's order of precedence."""
    matches = (t for t in targets if (re.match(t[3:], layer) if t.startswith("re:") else t == layer))
    return sorted(matches, key=lambda target: (target.startswith("re:"), target))


def _groups_of(layer: str, config: Config) -> list[Config]:
    groups = config["config_groups"].values()
    if not all(isinstance(group, Mapping) for group in groups):
        raise Unreadable(
            "has a config that names a preset. Pass the library's config object, which expands it"
        )
    by_target = {target: group for group in groups if group.get("weights") for target in group["targets"]}
    if _naming(layer, config.get("ignore") or ()):
        raise Unreadable("is not quantized, says the config's `ignore`")
    if names := _naming(layer, by_target):
        return [by_target[names[0]]]
    # A checkpoint does not record a layer's class, so any target that is one may apply.
    if classes := [target for target in by_target if target.isidentifier() and target[0].isupper()]:
        return [by_target[target] for target in classes]
    raise Unreadable("is in the `targets` of no config group")


def _tile(weights: Config) -> Tile:
    size = weights.get("group_size")
    match weights.get("strategy") or ("tensor" if size is None else "group"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_ROW
        case "group" | "tensor_group":
            return 1, weights["group_size"]
        case "block":
            block = weights["block_structure"]
            rows, cols = map(int, block.split("x")) if isinstance(block, str) else block
            return rows, cols
        case strategy:
            raise unsupported(f"the strategy '{strategy}'")


def read_fp4(stored: StoredWeight, is_nvfp4: bool) -> Reading:
    q, scale = stored.codes(".weight_packed"), stored[".weight_scale"]
    return nvfp4(q, scale, stored[".weight_global_scale"], multiplies=False) if is_nvfp4 else mxfp4(q, scale)


def _read_group(stored: StoredWeight, group: Config, format: str) -> Reading:
    weights = group["weights"]
    kind, bits, tile = weights.get("type", "int"), weights.get("num_bits", 8), _tile(weights)
    if format not in _FORMATS:
        raise unsupported(f"the format '{format}' ({kind.upper()}{bits})")
    is_asymmetric = not weights.get("symmetric", True)
    if is_asymmetric and ".weight_zero_point" not in stored:
        raise Unreadable("is asymmetric, says the config, but has no .weight_zero_point")
    if format == "pack-quantized" or (kind == "int" and ".weight_packed" in stored):
        if (kind, bits, is_asymmetric) == ("int", 8, False):
            return pack_quantized.read_int8(stored, tile)
        if (kind, bits) != ("int", 4):
            raise unsupported(
                f"the format 'pack-quantized' with {'asymmetric ' * is_asymmetric}{kind.upper()}{bits}"
            )
        return pack_quantized.read(stored, tile, is_asymmetric)
    if (kind, bits) == ("float", 4) and tile in ((1, 16), (1, 32)):
        return read_fp4(stored, is_nvfp4=tile == (1, 16))
    # Integers of fewer bits take a byte each unless they are packed.
    if (kind, bits) != ("float", 8) and not (kind == "int" and bits <= 8):
        raise unsupported(f"{bits}-bit {kind} codes in tiles of {list(tile)}")
    q = stored.codes()
    if q.dim() > 2 and stored.prefix.endswith("gate_up_proj") and tile[0] > 1 and q.shape[-2] // 2 % tile[0]:
        raise unsupported("gate and up projections that were joined after a short last tile")
    return eight_bit(q, stored[".weight_scale"], tile, FP8 if kind == "float" else (torch.int8,))


def read(stored: StoredWeight, config: Config) -> Reading:
    check(config)
    readings, errors = {}, []
    for group in _groups_of(stored.prefix, config):
        try:
            reading = _read_group(stored, group, group.get("format") or config.get("format", "dense"))
            readings[reading["format"], reading["group_size"], reading.get("tile_rows")] = reading
        except Unreadable as error:
            errors.append(error)
    if len(readings) > 1:
        raise ambiguous("it fits the groups of several classes", "Name the layer in one group's `targets`")
    if not readings:
        raise errors[0]
    return readings.popitem()[1]
