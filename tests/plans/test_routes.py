"""Which kernels a call gets, and what is copied on the way."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, seed, settings

from quantops import _info
from tests.support import strategies
from tests.support.calls import GEMMS, OPERATORS, call
from tests.support.catalog import E4M3, SAMPLES
from tests.support.memory import Guarded, place
from tests.support.plans import kernels_in, outline, plan_of

SYMMETRIC, TWO_STEPS = "dynamic_quantize_symmetric", "fallback: no fused kernel, so two steps"


def x(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def misaligned(*shape):
    return Guarded.placed(shape, torch.bfloat16, "cpu", "misaligned").tensor


def heads(count):
    return x(64, 48, 128)[:, :count]


def norm(values, *format):
    weight = x(values.shape[-1], dtype=values.dtype)
    return call("rms_norm_quantize" if format else "rms_norm", values, weight, 1e-6, *format)


def modulation(batch, width):
    return dict(zip(("mod_scale", "mod_shift", "gate"), x(batch, 3, width).chunk(3, 1), strict=True))


ROUTES = {
    "group FP8": (
        lambda: call("quantize_groups", x(64, 7168), "fp8"),
        ["chunks, dense bfloat16: load -> fp8 default groups"],
    ),
    "column slice": (
        lambda: call("quantize_groups", x(64, 2112)[:, :1536], "fp8", 64),
        ["chunks, dense bfloat16: load -> fp8 small groups"],
    ),
    "swizzled scales": (
        lambda: call("quantize_groups", x(64, 7168), "nvfp4", layout="swizzled"),
        ["stacked chunks, dense bfloat16: load -> nvfp4 default groups"],
    ),
    "misaligned": (
        lambda: call("quantize_groups", misaligned(64, 7168), "fp8"),
        ["chunks, unaligned bfloat16: load -> fp8 small groups"],
    ),
    "odd width, merged into one row": (
        lambda: call("relu2", x(64, 999)),
        ["chunks, dense bfloat16: activate relu2 -> store"],
    ),
    "per token, few rows": (
        lambda: call(SYMMETRIC, x(4, 4096), [-1]),
        ["spread rows, dense bfloat16: load -> int8 segments"],
    ),
    "per token, many rows": (
        lambda: call(SYMMETRIC, x(4096, 4096), [-1]),
        ["full rows, dense bfloat16: load -> int8 segments"],
    ),
    "gated": (
        lambda: call("act_and_mul_quantize", x(64, 8192), "silu", "fp8"),
        ["chunks, dense bfloat16: gated silu -> fp8 default groups"],
    ),
    "gated float32": (
        lambda: call("act_and_mul_quantize", x(64, 8192, dtype=torch.float32), "silu", "fp8"),
        ["chunks, any float32: gated (any function) -> fp8 small groups"],
    ),
    "norm": (
        lambda: norm(x(4, 4096), "mxfp8"),
        ["spread rows, dense bfloat16: norm -> mxfp8 default groups"],
    ),
    "float32 norm": (
        lambda: norm(x(4, 1024, dtype=torch.float32), "fp8"),
        [
            TWO_STEPS,
            "spread rows, dense float32: norm -> store",
            "chunks, dense float32: load -> fp8 default groups",
        ],
    ),
    "misaligned activation": (
        lambda: call("act_quantize", misaligned(4, 256), "gelu", "fp8"),
        [
            TWO_STEPS,
            "chunks, any bfloat16: activate gelu -> store",
            "chunks, dense bfloat16: load -> fp8 default groups",
        ],
    ),
    "tiles": (lambda: call("quantize_tiles", x(256, 256)), ["tiles, dense bfloat16: load -> fp8 segments"]),
    "norm of a head slice": (lambda: norm(heads(32)), ["narrow rows, strided bfloat16: norm -> store"]),
    "norm with three strides": (
        lambda: norm(x(4, 64, 32, 128).transpose(1, 2)),
        ["narrow rows, strided bfloat16: norm -> store"],
    ),
    "norm of image tokens": (
        lambda: norm(x(2, 72, 3072)[:, 8:], "fp8", -1),
        ["spread rows, strided bfloat16: norm (any) -> fp8 segments"],
    ),
    "norm with a static scale": (
        lambda: norm(x(4, 4096), "fp8").replace(static_scale=x(1, dtype=torch.float32)),
        ["spread rows, dense bfloat16: norm -> E4M3 static"],
    ),
    "modulated layer norm": (
        lambda: call(
            "add_layer_norm_quantize", *x(2, 2, 64, 3072), None, 1e-6, "fp8", -1, **modulation(2, 3072)
        ),
        ["spread rows, dense bfloat16: add and norm with modulation -> fp8 default segments"],
    ),
    "modulated layer norm with a weight": (
        lambda: call("add_layer_norm", *x(2, 2, 64, 3072), x(3072), 1e-6, **modulation(2, 3072)),
        ["spread rows, strided bfloat16: add and norm (any) -> store"],
    ),
    "QK norm and rope": (
        lambda: call("qk_norm_rope", heads(32), heads(8), x(128), x(128), 1e-6, *x(2, 64, 64)),
        ["heads, strided bfloat16: norm -> rope by bfloat16 -> store"],
    ),
    "rope of three pairs": (
        lambda: call("rope", heads(32), heads(8), *x(2, 64, 3)),
        ["pairs, any bfloat16: load -> rope -> store"],
    ),
    "heads of a slice, merged": (
        lambda: call(SYMMETRIC, heads(8), [-1]),
        ["chunks, dense bfloat16: load -> int8 small groups"],
    ),
    "residual of image tokens": (
        lambda: call("residual_gate_add", x(2, 72, 3072)[:, 8:], x(2, 64, 3072), x(2, 1, 3072)),
        ["chunks, strided bfloat16: gated residual bfloat16 -> store"],
    ),
    "transposed weight": (
        lambda: call("quantize_tiles", x(256, 512).T),
        ["copy: x", "transpose, dense 16-bit", "tiles, dense bfloat16: load -> fp8 segments"],
    ),
    "every other column": (
        lambda: call("relu2", x(64, 512)[:, ::2]),
        ["copy: input", "chunks, dense bfloat16: activate relu2 -> store"],
    ),
    "a kept axis between reduced ones": (
        lambda: call(SYMMETRIC, x(32, 16, 56, 56), [0, 2, 3]),
        ["measure spans, dense bfloat16: load -> ranges", "spans, dense bfloat16: load -> int8 segments"],
    ),
    "tall columns": (
        lambda: call(SYMMETRIC, x(2048, 7168), [0]),
        ["measure columns, dense bfloat16: load -> ranges", "columns, dense bfloat16: load -> int8 segments"],
    ),
    "short bands": (
        lambda: call(SYMMETRIC, x(1024, 4, 64), [1]),
        ["thin columns, dense bfloat16: load -> int8 segments"],
    ),
    "a narrow band": (
        lambda: call(SYMMETRIC, x(100000, 3), [0]),
        [
            "measure thin columns, dense bfloat16: load -> ranges",
            "merge columns",
            "thin columns, dense bfloat16: load -> int8 segments",
        ],
    ),
    "a few long rows": (
        lambda: norm(x(4, 1 << 20)),
        [
            "square long rows, dense bfloat16: norm -> store",
            "add squares",
            "long rows, dense bfloat16: norm -> store",
        ],
    ),
    "many long rows": (lambda: norm(x(100, 40000)), ["long rows, dense bfloat16: norm -> store"]),
}


@pytest.mark.parametrize("name", ROUTES)
def test_route(name):
    make, expected = ROUTES[name]
    assert outline(plan_of(make())) == expected


def test_views_are_written_in_place():
    queries, cache, image = heads(32), x(64, 2, 8, 128, dtype=E4M3), x(2, 8, 8, 256).permute(0, 3, 1, 2)
    plans = [
        plan_of(norm(queries), [queries]),
        plan_of(call("quantize", heads(8), x(1), None, E4M3), [cache[:, 0]]),
        plan_of(call("residual_gate_add", image, image, x(256, 1, 1)), [image]),
    ]
    assert [outline(plan) for plan in plans] == [
        ["narrow rows, strided bfloat16: norm -> store"],
        ["chunks, dense bfloat16: load -> E4M3 static"],
        ["chunks, dense bfloat16: gated residual bfloat16 -> store"],
    ]


# Swizzled scales are contiguous by definition, and a GEMM's x and output have one stride.
@pytest.mark.parametrize(
    "sample",
    [
        s
        for s in SAMPLES
        if s.call().arguments.get("layout") != "swizzled_batched" and s.operator != "expert_linear"
    ],
    ids=str,
)
def test_rows_with_two_strides_are_never_copied(sample):
    dense = sample.call(rows=16)
    strided = dense.replace(**{k: place(v, "batch_gaps") for k, v in dense.inputs.items() if v.dim() > 2})
    buffers = [buffer.tensor for buffer in dense.buffers("batch_gaps")]
    assert [line for line in plan_of(strided, buffers) if line.startswith("copy")] == []


@pytest.mark.parametrize("width", [1152, 1536, 3072, 4096, 5120, 7168])
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_norm_with_every_option_is_one_launch_into_every_format(width, residual_dtype):
    arguments = (x(2, 8, width), x(2, 8, width, dtype=residual_dtype), x(width), 1e-6)
    options = modulation(2, width) | {"bias": x(width), "weight_offset": 1.0}
    sinks = [{"format": format} for format in _info.formats() if format != "int4"]
    for format in ("fp8", "int8"):
        sinks += [
            {"format": format, "group_size": -1},
            {"format": format, "static_scale": x(1, dtype=torch.float32)},
        ]
    for operator, sink in itertools.product(("add_rms_norm_quantize", "add_layer_norm_quantize"), sinks):
        assert len(plan_of(call(operator, *arguments, **options, **sink))) == 1, (operator, sink)


# Torch's copies do all of convert_layout.
@pytest.mark.parametrize("operator", [name for name in OPERATORS if name != "convert_layout"])
def test_every_valid_call_has_a_plan(request, operator):
    @seed(request.config.getoption("--examples-seed"))
    @settings(max_examples=request.config.getoption("--examples"))
    @given(strategies.calls(operator, "cpu"))
    def has_a_plan(valid):
        # With no values to read, torch copies a static scale or a bias.
        results = valid.run() if valid.arguments.get("static_scale") is None else valid.run()[:1]
        if operator in (*GEMMS, "combine_experts") and valid.args[0].numel() == 0:
            results = ()
        assert bool(kernels_in(plan_of(valid))) == any(result.numel() for result in results)

    has_a_plan()


def test_a_grid_follows_the_size_of_the_gpu():
    per_tensor = call(SYMMETRIC, x(4096, 4096), [])
    plans = [_info.rehearse(per_tensor.run, multiprocessors) for multiprocessors in (16, 128)]
    assert [plan[1].split("; ")[1] for plan in plans] == [
        "1 x 16777216 in 64 blocks of 256",
        "1 x 16777216 in 512 blocks of 256",
    ]


def test_more_slots_than_32_bits_hold_take_several_launches():
    rows = x(1, 4096).expand(1 << 21, -1)
    buffers = x(1, 4096, dtype=torch.int8), x(1, 2048, dtype=torch.float32)
    # Expanded buffers are refused, and a rehearsal touches no memory, so these only claim to be large.
    large = [
        torch.empty(0, dtype=t.dtype).set_(
            torch._C._construct_storage_from_data_pointer(address, t.device, 1 << 40),
            0,
            (len(rows), t.shape[1]),
        )
        for address, t in zip((1 << 50, 1 << 51), buffers, strict=True)
    ]
    assert len(kernels_in(plan_of(call("quantize_groups", rows, "int8", 2), large))) == 2


@pytest.mark.parametrize("is_on", [False, True])
def test_only_early_launch_lets_another_operator_start_early(is_on):
    before = _info.early_launch()
    _info.set_early_launch(is_on)
    try:
        plans = [plan_of(make()) for make, _ in ROUTES.values()]
    finally:
        _info.set_early_launch(before)
    last_steps = [[line for line in plan if " blocks of " in line][-1] for plan in plans]
    assert any("next starts early" in step for step in last_steps) == is_on


LOGGED = """
import sys, torch, quantops
quantops.quantize_groups(torch.ones(4, 512, device=sys.argv[1])[:, ::2], "fp8")
"""


@pytest.mark.parametrize("setting", ["", "1"])
def test_the_log_names_the_operator_its_copies_and_its_plan(device, setting):
    environment = os.environ | {"QUANTOPS_LOG": setting}
    errors = subprocess.run(
        [sys.executable, "-c", LOGGED, device], env=environment, capture_output=True, text=True, check=True
    ).stderr
    steps = {
        "cpu": f"{_info.cpu_instruction_set()} loops: groups of 1 x 1024 float32",
        "cuda": "chunks, dense float32: load -> fp8 default groups; 4 x 256 in 1 blocks of 128",
    }
    expected = ["copy: x, of shape [4, 256] and strides [512, 2], is made contiguous", steps[device]]
    logged = [
        line.removeprefix("quantops::quantize_groups: ")
        for line in errors.splitlines()
        if "quantops::" in line
    ]
    assert [line.removesuffix("; next starts early") for line in logged] == (expected if setting else [])


@pytest.mark.parametrize(("group_size", "steps"), [(64, 2), (192, 2), (256, 1), (-1, 1)])
def test_a_hadamard_block_that_crosses_groups_is_rotated_first(group_size, steps):
    assert (
        len(kernels_in(plan_of(call("quantize_groups", x(4, 768), "fp8", group_size, hadamard=128)))) == steps
    )
