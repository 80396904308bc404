"""Each family of kernels compiles on its own, and float16 keeps the single launches that callers count on."""

import functools
import itertools
import re
from pathlib import Path

import pytest
import torch

import quantops
from quantops import _info
from tests.support.catalog import E4M3
from tests.support.plans import kernels_in

ROOT = Path(__file__).parents[2]


def headers_of(source, found):
    for name in re.findall(r'#include "(.+)"', source.read_text()):
        (header,) = (path for folder in ("csrc", "include") if (path := ROOT / folder / name).exists())
        if name not in found:
            found.add(name)
            headers_of(header, found)
    return found


def test_no_row_wise_kernel_includes_the_gemm():
    headers = headers_of(ROOT / "csrc/cuda/rowwise/launch/launchers.cuh", set())
    assert "quantops/jobs.h" in headers and [name for name in headers if "gemm" in name] == []


def test_no_gemm_kernel_includes_the_row_wise_family():
    sources = list((ROOT / "csrc/cuda/gemm").rglob("*.cu"))
    headers = set().union(*(headers_of(source, set()) for source in sources))
    assert "quantops/gemm.h" in headers
    assert [name for name in headers if "rowwise" in name or name.endswith("jobs.h")] == []


@pytest.mark.parametrize(
    ("family", "its_headers"), [("backward", "backward|derivatives"), ("routing", "routing|scores")]
)
def test_the_small_families_compile_apart(family, its_headers):
    ours, others = (
        set().union(
            *(
                headers_of(source, set())
                for folder in folders
                for source in (ROOT / "csrc/cuda" / folder).rglob("*.cu*")
            )
        )
        for folders in ([family], ["rowwise", "gemm"])
    )
    assert f"quantops/{family}.h" in ours
    assert [name for name in ours if re.search("rowwise|gemm|jobs", name)] == []
    assert [name for name in others if re.search(its_headers, name)] == []


def float16_calls():
    x, weight = torch.empty(64, 4096, dtype=torch.float16), torch.empty(4096, dtype=torch.float16)
    one, ids = torch.ones(1), torch.zeros(64, dtype=torch.int32)
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        yield name, (x,), {}
        yield name, (x, None, ids), {}
    yield "relu2", (x,), {}
    yield "act_and_mul", (x, "sigmoid"), {"up": x}
    yield "rms_norm", (x, weight, 1e-6), {"output_gate": x}
    yield "residual_gate_add", (x, x, weight), {}
    for code in (E4M3, torch.int8):
        for size in (16, 64, 128):
            buffers = torch.empty(64, 4096, dtype=code), torch.empty(64, 4096 // size)
            yield "per_token_group_quant_8bit", (x, *buffers, size, 1e-10, -127.0, 127.0), {}
    yield "fp4_quantize", (x, one, 16), {}
    for format in ("fp8", "int8", "mxfp8", "mxfp4"):
        yield "quantize_groups", (x, format), {}
        yield "act_and_mul_quantize", (x, "silu", format), {}
    for size in (128, 64, -1):
        yield "act_and_mul_quantize", (x, "gelu_tanh", "fp8", size), {}
        yield "act_quantize", (x, "gelu_tanh", "fp8", size), {}
        yield "gather_quantize", (x, ids, "fp8", size), {}
        yield "rms_norm_quantize", (x, weight, 1e-6, "fp8", size), {}
        yield "add_rms_norm_quantize", (x, x, weight, 1e-6, "fp8", size), {}
        yield "layer_norm_quantize", (x, None, 1e-6, "fp8", size), {"mod_scale": weight, "mod_shift": weight}
        counts = {"row_counts": ids[:2]}
        yield "act_and_mul_quantize", (x.view(2, 32, -1), "silu", "fp8", size), counts


@pytest.mark.parametrize(("name", "arguments", "keywords"), list(float16_calls()))
def test_float16_takes_one_launch(name, arguments, keywords):
    plan = _info.rehearse(lambda: getattr(quantops, name)(*arguments, **keywords))
    assert len(plan) == len(kernels_in(plan)) == 1


def sglang_calls(dtype):
    x, ids = torch.empty(2, 32, 4096, dtype=dtype), torch.zeros(64, dtype=torch.int32)
    yield "silu_and_mul_with_fp32_gate", x, {}
    yield "silu_and_mul_with_activation_rounding", x, {}
    yield "silu_and_mul_with_activation_rounding", x, {"clamp_limit": 7.0}
    yield "silu_and_mul_with_activation_rounding_", x, {}
    yield "gelu_and_mul_with_activation_rounding", x, {}
    choices = itertools.product(
        ({"group_size": size} for size in (16, 32, 64, 128, 256)),
        ({}, {"scale_ue8m0": True}, {"out_dtype": torch.int8}),
        ({}, {"column_major_scales": True}),
        ({}, *({"fuse_silu_and_mul": True, "silu_and_mul_mode": mode} for mode in ("legacy", "dense"))),
        ({}, {"masked_m": ids[:2]}, {"sorted_token_ids": ids, "num_tokens_post_padded": ids[:1]}),
    )
    for parts in choices:
        yield "per_token_group_quant", x, {name: value for part in parts for name, value in part.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sglang_functions_take_one_launch(dtype):
    for name, x, keywords in sglang_calls(dtype):
        plan = _info.rehearse(functools.partial(getattr(quantops, name), x, **keywords))
        assert len(plan) == len(kernels_in(plan)) == 1, (name, list(keywords.items()), plan)
