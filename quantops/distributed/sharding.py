"""How each operator's values may be divided among devices. One that declares nothing here is replicated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from quantops import _info

Arguments = dict[str, Any]

_FORMATS = _info.formats()


@dataclass(frozen=True)
class Sharding:
    """Rows are independent, except where results show that they share a scale."""

    # False if a value depends on columns outside its group.
    splits_columns: bool = True
    # False if the results' rows are not those of the first argument.
    splits_rows: bool = True
    # The values that are quantized or returned for each column of the first argument.
    values_per_column: Fraction = Fraction(1)
    # Values are only divided at multiples of this many.
    block: int = 1
    # The values in each element of a result named `q`.
    values_per_code: int = 1
    # The tensor with a scale for each tile of `tile_rows` by `group_size`, where -1 is the whole row.
    # A `zero_point` is divided alike. Without a group size, scales broadcast as any other tensor does.
    scale: str = "scale"
    group_size: int | None = None
    tile_rows: int = 1
    is_swizzled: bool = False
    # Tensors that every shard reads, or returns, in full.
    whole: tuple[str, ...] = ()
    # For a first argument of [tokens..., heads, D]: the tensors that have heads of their own, and those that
    # have none, each with the number of its dimensions that follow the tokens.
    own_heads: tuple[str, ...] = ()
    per_token: Mapping[str, int] = field(default_factory=dict)


_ELEMENTWISE = Sharding()
_WHOLE_ROWS = Sharding(splits_columns=False)
_GATHERED = Sharding(splits_rows=False, whole=("row_indices", "global_scale"))
_HALVES = Sharding(splits_columns=False, values_per_column=Fraction(1, 2))


def _gated(arguments: Arguments) -> Sharding:
    if arguments["up"] is not None:
        return _ELEMENTWISE
    return replace(_HALVES, splits_columns=arguments["activation"] == "swiglu_oai")


def _grouped(producer: Sharding, format: str, group_size: int | None, is_swizzled: bool) -> Sharding:
    spec = _FORMATS[format]
    return replace(
        producer,
        values_per_code=8 // spec.bits,
        group_size=group_size or spec.group_size,
        is_swizzled=is_swizzled,
    )


def _formatted(producer: Sharding, arguments: Arguments) -> Sharding:
    producer = replace(producer, block=arguments.get("hadamard") or 1)
    if arguments.get("static_scale") is not None:
        return replace(producer, whole=(*producer.whole, "scale"))
    is_swizzled = arguments["layout"] in ("swizzled", "swizzled_batched")
    return _grouped(producer, arguments["format"], arguments["group_size"], is_swizzled)


def _fp4(arguments: Arguments) -> Sharding:
    format = "mxfp4" if arguments["sfUseUE8M0"] else "nvfp4"
    return _grouped(_ELEMENTWISE, format, None, arguments["isSfSwizzledLayout"])


def _per_token(arguments: Arguments) -> Sharding:
    return replace(
        _HALVES if arguments["fuse_silu_and_mul"] else _ELEMENTWISE,
        splits_rows=arguments["sorted_token_ids"] is None,
        scale="output_s",
        group_size=arguments["group_size"],
        whole=("sorted_token_ids", "num_tokens_post_padded"),
    )


def _tiled(arguments: Arguments) -> Sharding:
    return Sharding(group_size=arguments["tile_cols"], tile_rows=arguments["tile_rows"])


def _rotary(arguments: Arguments) -> Sharding:
    heads = replace(_WHOLE_ROWS, own_heads=("k", "k_out"))
    if arguments["positions"] is None:
        return replace(heads, per_token={"cos": 1, "sin": 1})
    return replace(heads, per_token={"positions": 0}, whole=("cos", "sin"))


def _decoding(quantizer: Sharding) -> Sharding:
    return replace(quantizer, values_per_column=Fraction(quantizer.values_per_code), values_per_code=1)


SHARDINGS: dict[str, Callable[[Arguments], Sharding]] = {
    "act": lambda _: _ELEMENTWISE,
    "act_and_mul": _gated,
    "act_and_mul_quantize": lambda given: _formatted(_gated(given), given),
    "act_quantize": lambda given: _formatted(_ELEMENTWISE, given),
    "add_layer_norm": lambda _: _WHOLE_ROWS,
    "add_layer_norm_quantize": lambda given: _formatted(_WHOLE_ROWS, given),
    "add_rms_norm": lambda _: _WHOLE_ROWS,
    "add_rms_norm_quantize": lambda given: _formatted(_WHOLE_ROWS, given),
    "calculate_nvfp4_global_scale": lambda _: _WHOLE_ROWS,
    "convert_layout": lambda _: Sharding(splits_columns=False, splits_rows=False),
    "dequantize": lambda _: _ELEMENTWISE,
    "dequantize_groups": lambda given: _decoding(_formatted(_ELEMENTWISE, given)),
    "dequantize_tiles": _tiled,
    "diffusion_residual_gate_add": lambda _: _ELEMENTWISE,
    "dynamic_quantize_asymmetric": lambda _: _ELEMENTWISE,
    "dynamic_quantize_mxfp4": lambda given: _grouped(_ELEMENTWISE, "mxfp4", given["group_size"], False),
    "dynamic_quantize_symmetric": lambda _: _ELEMENTWISE,
    "fp4_dequantize": lambda given: _decoding(_fp4(given)),
    "fp4_quantize": _fp4,
    "gather_quantize": lambda given: _formatted(_GATHERED, given),
    "gelu_and_mul": lambda _: _HALVES,
    "gelu_tanh_and_mul": lambda _: _HALVES,
    "hadamard_transform": lambda given: Sharding(block=given["size"]),
    "layer_norm": lambda _: _WHOLE_ROWS,
    "layer_norm_quantize": lambda given: _formatted(_WHOLE_ROWS, given),
    # For replicated weights. Sharded ones decide the placements themselves, in linear.py.
    "linear": lambda _: replace(_WHOLE_ROWS, whole=("q", "scale", "global_scale", "bias", "zero_point")),
    "per_token_group_quant": _per_token,
    "per_token_group_quant_8bit": lambda given: Sharding(scale="output_s", group_size=given["group_size"]),
    "qk_norm_rope": _rotary,
    "quantize": lambda _: _ELEMENTWISE,
    "quantize_groups": lambda given: _formatted(_ELEMENTWISE, given),
    "quantize_tiles": _tiled,
    "relu2": lambda _: _ELEMENTWISE,
    "residual_gate_add": lambda _: _ELEMENTWISE,
    "rms_norm": lambda _: _WHOLE_ROWS,
    "rms_norm_quantize": lambda given: _formatted(_WHOLE_ROWS, given),
    "rope": _rotary,
    "route_topk": lambda _: replace(_WHOLE_ROWS, whole=("bias",)),
    "silu_and_mul": lambda _: _HALVES,
}
