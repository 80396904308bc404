"""Calls of `linear` and `expert_linear` on each way to store weights."""

from dataclasses import replace

import numpy as np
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
ROUTINGS = ("even", "skewed", "few experts", "one expert", "repeated", "out of range", "no expert")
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


def _call_on_weights(operator, inputs, stored, shape, bias):
    dtype, device = inputs[0].dtype, inputs[0].device
    noise = data.noise(shape, torch.bfloat16, device, 1)
    # Away from zero, since the bound is for weights that are normal in float16.
    weight = quantized((noise + noise.sign() / 8) / 32, dtype, **STORED[stored])
    biases = None if bias is None else data.noise(shape[:-1], bias, device, 2)
    return call(
        operator,
        *inputs,
        weight.q,
        weight.scale,
        weight.format,
        weight.group_size,
        weight.global_scale,
        biases,
        weight.tile_rows,
        zero_point=weight.zero_point,
    )


def gemm(stored, tokens, rows, cols, dtype, device, bias=None):
    return _call_on_weights("linear", [data.noise((tokens, cols), dtype, device)], stored, (rows, cols), bias)


def routed(routing, tokens, k, experts, dtype, device):
    """Expert indices of `[tokens, k]`, in one of the `ROUTINGS`."""
    rng, limits = np.random.default_rng(tokens + k), torch.iinfo(dtype)
    even = rng.integers(experts, size=(tokens, k))
    # In int64, the low half of the last names an expert.
    bad = rng.choice([-1, experts, limits.max, limits.min], even.shape)
    indices = {
        "even": even,
        "skewed": (experts * rng.random(even.shape) ** 4).astype(np.int64),
        "few experts": even % 3 * (experts - 1) // 2,
        "one expert": np.full_like(even, experts - 1),
        "repeated": even[:, :1].repeat(k, 1),
        "out of range": np.where(np.arange(even.size).reshape(even.shape) % 3 == 1, bad, even),
        "no expert": bad,
    }
    return data.tensor(indices[routing], dtype, device)


def grouped_gemm(
    stored,
    tokens,
    k,
    experts,
    rows,
    cols,
    dtype,
    device,
    bias=None,
    routing="even",
    shares_x=True,
    index_dtype=torch.int32,
):
    """A call of `expert_linear`. Unless it `shares_x`, each of a token's choices has a row of its own."""
    x = data.noise((tokens, cols) if shares_x else (tokens, k, cols), dtype, device)
    indices = routed(routing, tokens, k, experts, index_dtype, device)
    return _call_on_weights("expert_linear", [x, indices], stored, (experts, rows, cols), bias)


def check_bound(linear):
    assert linear.expected[0].specified.mean() > 0.5, "too little of this result has a bound"
    linear.check_out()


def has_a_kernel(linear):
    given = linear.arguments
    return (given["format"], given["x"].dtype) != ("int4", torch.float16) or given[
        "scale"
    ].dtype == torch.float16
