"""Humming's weight-only GEMM, on weights that it has repacked, and its rotating quantizer."""

from __future__ import annotations

import functools
import importlib

import torch

from benchmarks.peers import Peer
from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case

# Each format as compressed-tensors describes it, and the dtype in which that stores its codes.
SCHEMAS = {
    "nvfp4": ({"format": "nvfp4-pack-quantized", "type": "float", "strategy": "tensor_group"}, torch.uint8),
    "mxfp4": ({"format": "mxfp4-pack-quantized", "type": "float", "strategy": "group"}, torch.uint8),
    "int4": ({"format": "pack-quantized", "type": "int", "strategy": "group"}, torch.int32),
}


def _linear(_: Case, arguments: Arguments) -> Call:
    x, q, scale, format, _group_size, global_scale = arguments
    description, stored_dtype = SCHEMAS[format]
    schema = importlib.import_module("humming.schema.compressed_tensors").CompressedTensorsWeightSchema(
        **description, num_bits=4, group_size=x.shape[1] // scale.shape[1]
    )
    with x.device:
        layer = importlib.import_module("humming.layer").HummingLayer(
            len(q), x.shape[1], schema, torch_dtype=x.dtype
        )
    tensors = {"weight_packed": q.view(stored_dtype), "weight_scale": scale}
    if global_scale is not None:
        tensors["weight_global_scale"] = global_scale.view(1)
    layer.load_state_dict(tensors, strict=False)
    layer.transform()
    # It would otherwise compile the kernels for every number of tokens.
    choice = importlib.import_module("humming.tune").get_heuristics_config(
        layer.humming_config, shape_m=len(x)
    )
    return functools.partial(layer, x, tuning_config=choice)


def _rotating_quantizer(_: Case, arguments: Arguments) -> Call:
    return functools.partial(
        importlib.import_module("humming.ops").process_input,
        arguments[0],
        quant_mode="dynamic_group",
        quant_dtype="float8e4m3",
        quant_group_size=128,
        group_scale_dtype="float32",
        hadamard_block_size=32,
    )


HUMMING_LINEAR = Peer("humming", _linear, lambda case: case.name.startswith(tuple(SCHEMAS)), "humming")
HUMMING_QUANTIZER = Peer(
    "humming", _rotating_quantizer, lambda case: case.name == "Hadamard 32 + group FP8", "humming"
)
