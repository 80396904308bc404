"""Humming's weight-only product, on weights that it has repacked, and its rotating quantizer."""

from __future__ import annotations

import functools
import importlib

from torch import Tensor

from benchmarks.cases import Case
from benchmarks.timing import Call
from benchmarks.workloads import Arguments

ROTATING = "Hadamard 32 + group FP8"


def _linear(x: Tensor, q: Tensor, scale: Tensor, format: str, _: None, global_scale: Tensor | None) -> Call:
    schema = importlib.import_module("humming.schema.compressed_tensors").CompressedTensorsWeightSchema(
        format=f"{format}-pack-quantized",
        type="float",
        num_bits=4,
        strategy="group" if global_scale is None else "tensor_group",
        group_size=x.shape[1] // scale.shape[1],
    )
    with x.device:
        layer = importlib.import_module("humming.layer").HummingLayer(
            len(q), x.shape[1], schema, torch_dtype=x.dtype
        )
    tensors = {"weight_packed": q, "weight_scale": scale}
    if global_scale is not None:
        tensors["weight_global_scale"] = global_scale.view(1)
    layer.load_state_dict(tensors, strict=False)
    layer.transform()
    # It would otherwise compile the kernels for every number of tokens.
    choices = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config)
    choice = next(config for fewest, most, config in choices if fewest < len(x) <= most)
    return functools.partial(layer, x, tuning_config=choice)


def supports(case: Case) -> bool:
    return case.name == ROTATING or (case.suite == "linear" and "fp4" in case.name and case.rows <= 64)


def bind(case: Case, arguments: Arguments) -> Call:
    if case.name != ROTATING:
        return _linear(*arguments)
    return functools.partial(
        importlib.import_module("humming.ops").process_input,
        arguments[0],
        quant_mode="dynamic_group",
        quant_dtype="float8e4m3",
        quant_group_size=128,
        group_scale_dtype="float32",
        hadamard_block_size=32,
    )
