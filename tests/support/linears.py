"""Calls of `linear` on each way to store weights."""

from dataclasses import replace

import pytest
import torch

import quantops

from . import data
from .calls import call

HALVES = (torch.bfloat16, torch.float16)
STORED = {
    "nvfp4": {"format": "nvfp4"},
    "mxfp4": {"format": "mxfp4"},
    "mxfp8": {"format": "mxfp8"},
    "fp8": {"format": "fp8"},
    "fp8 tiles": {"format": "fp8", "tile_rows": 128},
    "fp8 channels": {"format": "fp8", "group_size": -1},
    "int8": {"format": "int8", "group_size": 96},
    "int4": {"format": "int4"},
    "int4 in 32s": {"format": "int4", "group_size": 32},
    "int4 channels": {"format": "int4", "group_size": -1},
    "int4 with zero points": {"format": "int4", "has_zero_points": True},
    "int4 in 32s with zero points": {"format": "int4", "group_size": 32, "has_zero_points": True},
    "int4 channels with zero points": {"format": "int4", "group_size": -1, "has_zero_points": True},
    "int4 with float32 scales": {"format": "int4", "scale_dtype": torch.float32, "has_zero_points": True},
    "int4 with the other 16-bit scales": {"format": "int4", "group_size": 64, "scale_dtype": "other"},
}
each_format = pytest.mark.parametrize("stored", STORED)


def quantized(values, dtype, has_zero_points=False, scale_dtype=None, **options):
    """INT4's scales have `dtype`, which is that of `x`, unless told otherwise."""
    if scale_dtype == "other":
        scale_dtype = torch.bfloat16 if dtype == torch.float16 else torch.float16
    if options["format"] == "int4":
        values = values.to(scale_dtype or dtype)
    weight = quantops.Quantized.from_float(values, **options)
    if not has_zero_points:
        return weight
    return replace(weight, zero_point=data.random_bytes(weight.scale.shape, torch.uint8, values.device))


def gemm(stored, tokens, rows, cols, dtype, device, bias=None):
    noise = data.noise((rows, cols), torch.bfloat16, device, 1)
    # Away from zero, since the bound is for weights that are normal in float16.
    weight = quantized((noise + noise.sign() / 8) / 32, dtype, **STORED[stored])
    biases = None if bias is None else data.noise((rows,), bias, device, 2)
    x = data.noise((tokens, cols), dtype, device)
    return call(
        "linear",
        x,
        weight.q,
        weight.scale,
        weight.format,
        weight.group_size,
        weight.global_scale,
        biases,
        weight.tile_rows,
        zero_point=weight.zero_point,
    )


def check_bound(linear):
    assert linear.expected[0].specified.mean() > 0.5, "too little of this result has a bound"
    linear.check_out()


def has_a_kernel(linear):
    given = linear.arguments
    return (given["format"], given["x"].dtype) != ("int4", torch.float16) or given[
        "scale"
    ].dtype == torch.float16
