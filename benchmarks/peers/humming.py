"""Humming's weight-only GEMMs, on weights that it has repacked, and its rotating quantizer."""

from __future__ import annotations

import functools
import importlib
import json
from typing import Any

import torch

from benchmarks.mixtures import PRODUCT, once_for_each_stack
from benchmarks.peers import Peer
from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case
from quantops import Quantized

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


@once_for_each_stack
def _repacked_experts(stack: Quantized) -> Any:
    experts, outputs, width = stack.shape
    description, stored_dtype = SCHEMAS[stack.format]
    schema = importlib.import_module("humming.schema.compressed_tensors").CompressedTensorsWeightSchema(
        **description, num_bits=4, group_size=stack.group_size
    )
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # as in vLLM
    with stack.device:
        layer = importlib.import_module("humming.layer").HummingLayer(
            outputs, width, schema, **padding, num_experts=experts, torch_dtype=stack.dtype
        )
    tensors = {"weight_packed": stack.q.view(stored_dtype), "weight_scale": stack.scale}
    if stack.global_scale is not None:
        tensors["weight_global_scale"] = stack.global_scale.flatten()
    layer.load_state_dict(tensors, strict=False)
    layer.transform()
    return layer


def _expert_linear(_: Case, arguments: Arguments) -> Call:
    """Its indexed form. The sorting of the tokens is not timed, though ours is."""
    x, indices, _weights, (stack,) = arguments
    layer, slots = _repacked_experts(stack), indices.numel()
    choice = importlib.import_module("humming.tune").get_heuristics_config(
        layer.humming_config, shape_m=slots, gemm_type="indexed"
    )
    *_layouts, sorted_ids, expert_ids, padded = importlib.import_module(
        "humming.testing.data"
    ).generate_moe_tensors(
        indices, stack.shape[0], "indexed", block_size_config=int(choice["block_shape"][0])
    )
    return functools.partial(
        layer.forward,
        x.flatten(0, -2),
        outputs=x.new_zeros(slots, stack.shape[1]),
        sorted_ids=sorted_ids,
        expert_ids=expert_ids,
        num_tokens_padded=padded,
        top_k=1 if x.dim() == 3 else indices.shape[1],
        valid_shape_m=slots,
        compute_config=json.dumps({"gemm_type": "indexed"}),
        tuning_config=json.dumps(choice),
    )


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
HUMMING_EXPERTS = Peer("humming", _expert_linear, lambda case: case.workload.operator == PRODUCT, "humming")
HUMMING_QUANTIZER = Peer(
    "humming", _rotating_quantizer, lambda case: case.name == "Hadamard 32 + group FP8", "humming"
)
