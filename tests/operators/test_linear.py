"""The weight-only GEMM: its bound on every path, and what else it promises."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import quantops
from tests.oracle.linear import SMALLEST_GLOBAL_SCALE
from tests.support import data
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.linears import HALVES, STORED, check_bound, each_format, gemm, has_a_kernel, quantized
from tests.support.memory import NewTensors, place
from tests.support.misuse import assert_refused
from tests.support.plans import launched_as_for, plan_of


@pytest.mark.sanitize
@each_format
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("tokens", [1, 7, 13, 32, 70])
def test_few_tokens_on_tensor_cores(device, stored, dtype, tokens):
    linear = gemm(stored, tokens, 52, 576, dtype, device, dtype if tokens % 2 else None)
    if has_a_kernel(linear):
        assert plan_of(linear)[0].startswith("GEMM by mma.sync" if tokens <= 8 else "GEMM by")
    check_bound(linear)


@pytest.mark.sanitize
@pytest.mark.parametrize("stored", ["nvfp4", "mxfp4", "fp8 tiles"])
@pytest.mark.parametrize(
    ("tokens", "rows_per_sm"),
    [(8, 34), (16, 129), (9, 258), (16, 34), (128, 34), (25, 34), (25, 129), (32, 258), (100, 129)],
)
def test_blocks_for_many_rows(device, stored, tokens, rows_per_sm):
    multiprocessors = 7  # few, because racecheck's time grows with the matrix
    linear = gemm(
        stored, tokens, rows_per_sm * multiprocessors + 4, 192, torch.bfloat16, device, torch.float32
    )
    with launched_as_for(multiprocessors=multiprocessors):
        check_bound(linear)


@each_format
@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "rows", "cols"),
    [
        (1, 1, 32),
        (3, 17, 96),
        (2, 3, 50),
        (16, 260, 2880),
        (64, 36, 4096),
        (5, 8, 28672),
        (128, 20, 1088),
        (129, 131, 320),
    ],
)
def test_any_shape(device, stored, dtype, tokens, rows, cols):
    check_bound(gemm(stored, tokens, rows, cols, dtype, device, dtype))


@each_format
@pytest.mark.parametrize("tokens", [2, 200])
def test_slices_of_weights_and_tokens(device, stored, tokens):
    whole = gemm(stored, tokens, 131, 2880, torch.bfloat16, device)
    x, stored_rows = whole.args[0], whole.inputs.keys() & {"q", "scale", "zero_point"}
    for first in (0, 1, 2) if whole.arguments["tile_rows"] == 1 else (0,):
        check_bound(whole.replace(**{name: whole.arguments[name][first:] for name in stored_rows}))
    check_bound(whole.replace(x=place(x, "misaligned")))
    check_bound(whole.replace(x=x.expand(3, -1, -1).transpose(0, 1)))


def test_weights_that_take_several_slabs(device):
    rows = 33000 if device == "cuda" else 1100
    weight = torch.randn(
        rows, 4096, dtype=torch.bfloat16, device=device, generator=torch.Generator(device).manual_seed(0)
    )
    x = data.noise((130, 4096), torch.bfloat16, device)
    for options in STORED["nvfp4"], STORED["fp8 tiles"] | {"tile_rows": 96}, STORED["int4 with zero points"]:
        layer = quantops.nn.Linear(quantized(weight, x.dtype, **options), weight[:, 0])
        decoded, bias = layer.weight.dequantize(torch.float32).double(), layer.bias.double()
        true, size = x.double() @ decoded.T + bias, x.double().abs() @ decoded.abs().T + bias.abs()
        assert ((layer(x) - true).abs() <= 2**-8 * size).all()


@pytest.mark.cuda
def test_scratch_is_at_most_256_mb():
    q, scale = (torch.zeros(40000, width, dtype=torch.uint8, device="cuda") for width in (4096, 256))
    x = torch.ones(200, 8192, dtype=torch.bfloat16, device="cuda")
    output = quantops.linear(x, q, scale, "mxfp4")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.ops.quantops.linear.out(x, q, scale, "mxfp4", output=output)
    assert torch.cuda.max_memory_allocated() - before <= 256 << 20


@each_format
@pytest.mark.parametrize("tokens", [1, 20, 200])
def test_a_nan_scale_reaches_only_its_columns_and_calls_repeat(device, stored, tokens):
    linear = gemm(stored, tokens, 300, 2880, torch.bfloat16, device)
    (clean,), scale = linear.run(), linear.arguments["scale"]
    assert_same_bytes(linear.run()[0], clean)
    scale.view(torch.uint8)[1, : scale.element_size()] = 0xFF
    covered = torch.arange(300, device=device) // linear.arguments["tile_rows"] == 1
    (marked,) = linear.run()
    assert marked[:, covered].isnan().all() and torch.equal(marked[:, ~covered], clean[:, ~covered])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("tokens", [1, 200])
def test_zero_weights_give_zero_down_to_the_smallest_global_scale(device, dtype, tokens):
    largest = torch.full((1, 128), torch.finfo(torch.bfloat16).max, dtype=torch.bfloat16, device=device)
    of_largest = quantops.calculate_nvfp4_global_scale(largest).amin()
    assert of_largest >= SMALLEST_GLOBAL_SCALE
    x = data.noise((tokens, 128), dtype, device)
    for global_scale in (of_largest, torch.full_like(of_largest, SMALLEST_GLOBAL_SCALE)):
        q, scale = quantops.quantize_groups(torch.zeros_like(largest), "nvfp4", global_scale=global_scale)
        assert (quantops.linear(x, q, scale, "nvfp4", global_scale=global_scale) == 0).all()


@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
def test_sums_are_float32_whatever_torch_allows(device, dtype):
    linear = gemm("fp8", 200, 16, 16384, dtype, device)
    (strict,), flags = linear.run(), torch.backends.cuda.matmul
    before = torch.get_float32_matmul_precision(), flags.allow_fp16_accumulation
    torch.set_float32_matmul_precision("medium")
    flags.allow_fp16_accumulation = True
    try:
        with torch.autocast(device):
            (lax,) = linear.check()
        # The CPU then multiplies in float64, and a GPU widens float16.
        assert device == "cpu" or dtype == torch.float16 or torch.equal(lax, strict)
        assert (torch.get_float32_matmul_precision(), flags.allow_fp16_accumulation) == ("medium", True)
    finally:
        torch.set_float32_matmul_precision(before[0])
        flags.allow_fp16_accumulation = before[1]


@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [2, 200])
def test_autocast_changes_nothing(device, dtype, tokens):
    linear = gemm("fp8", tokens, 48, 512, dtype, device, torch.float32)
    with torch.autocast(device):
        (under_autocast,) = linear.run()
    assert_same_bytes(under_autocast, linear.run()[0])


@pytest.mark.parametrize(("tokens", "rows"), [(2, 8), (30, 1), (30, 8), (200, 300)])
def test_bfloat16_is_rounded_once_after_all_of_a_float32_bias(device, tokens, rows):
    x = torch.ones(tokens, 4128, dtype=torch.bfloat16, device=device)
    q, scale = quantops.quantize_groups(torch.ones(rows, 4128, device=device), "mxfp4")
    x[:, 0] = 2  # so that the sum is not a bfloat16
    expected = (torch.arange(rows, device=device) % 100 + 1) / 2048
    output = quantops.linear(x, q, scale, "mxfp4", bias=expected - 4129)
    assert torch.equal(output.float(), expected.expand(tokens, -1))


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [2, 200])
def test_a_bias_that_is_not_finite_reaches_only_its_column(device, bias_dtype, tokens):
    linear = gemm("int4", tokens, 40, 256, torch.bfloat16, device, bias_dtype)
    (expected,), special = linear.run(), torch.tensor([torch.inf, -torch.inf, torch.nan], device=device)
    linear.arguments["bias"][:3], expected[:, :3] = special, special
    torch.testing.assert_close(linear.run()[0], expected, rtol=0, atol=0, equal_nan=True)


def test_bfloat16_on_a_cpu_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    check_bound(gemm("nvfp4", 40, 48, 512, torch.bfloat16, "cpu", torch.float32))


@pytest.mark.slow
def test_more_tokens_than_the_cpu_copies_at_once():
    linear = gemm("mxfp4", 3, 5, 4096, torch.bfloat16, "cpu", torch.float32)
    few = linear.arguments["x"]
    (output,), (expected,) = linear.replace(x=few.repeat(5500, 1)).run(), linear.run()
    for part in output[:3], output[-3:]:
        assert relative_error(part, expected) < 2**-7


@pytest.mark.parametrize(("tokens", "rows"), [(100, 191), (100, 192), (200, 192), (2048, 2048)])
def test_a_bias_beyond_float16_can_cancel_a_sum(device, tokens, rows):
    x = torch.full((tokens, 1088), 2.0**13, dtype=torch.float16, device=device)
    q, scale = quantops.quantize_groups(torch.full((rows, 1088), 2.0**-6, device=device), "mxfp4")
    total = 1088 * 2**7
    bias = torch.full((rows,), 61024.0 - total, device=device)
    assert (quantops.linear(x, q, scale, "mxfp4", bias=bias) == 61024).all()


@pytest.mark.parametrize(("tokens", "rows"), [(1, 64), (130, 64), (256, 1024), (2048, 2048), (1100, 4000)])
def test_partial_sums_beyond_float16_cancel(device, tokens, rows):
    cols = 16384 if device == "cuda" else 256
    x = torch.full((tokens, cols), 2.0**13, dtype=torch.float16, device=device)
    x[:, cols // 2 :] *= -1
    q, scale = quantops.quantize_groups(torch.ones(rows, cols, device=device), "mxfp4")
    assert (quantops.linear(x, q, scale, "mxfp4") == 0).all()


@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 200])
def test_the_documented_bound_holds_when_all_errors_have_one_sign(device, dtype, tokens):
    manual, cols = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(), 14336
    factor = re.search(r"plus\s+`([^`]+) \* \(\|x\| @", manual)[1].replace("^", "**")
    allowed = eval(factor, {"eps": torch.finfo(dtype).eps, "K": cols}) + torch.finfo(dtype).eps
    weights = torch.linspace(0.5, 1, 64, device=device)[:, None].expand(-1, cols)
    q, scale = quantops.quantize_groups(weights, "fp8", 96)
    x = torch.linspace(0.7, 1.3, tokens, device=device)[:, None].expand(-1, cols).to(dtype).contiguous()
    true = x.double() @ quantops.dequantize_groups(q, scale, "fp8", 96, out_dtype=torch.float32).double().T
    assert ((quantops.linear(x, q, scale, "fp8", 96) - true).abs() <= allowed * true).all()


@each_format
@pytest.mark.parametrize("tokens", [1, 40, 4100])
def test_float16_weights_that_round_past_its_range_stay_finite(device, stored, tokens):
    weight = quantized(torch.full((64, 256), -65000.0, device=device), torch.float16, **STORED[stored])
    weight = replace(weight, zero_point=None)
    x = torch.zeros(tokens, 256, dtype=torch.float16, device=device)
    x[:, 0] = 0.25
    output = quantops.nn.Linear(weight)(x)
    assert ((output / -16250 - 1).abs() < 0.26).all()


def test_other_threads_never_see_a_flag_change(device):
    flags, linear = torch.backends.cuda.matmul, gemm("fp8", 200, 64, 1024, torch.bfloat16, device)
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(lambda: [linear.run() for _ in range(300)])
        while not calls.done():
            seen.add(
                (flags.allow_bf16_reduced_precision_reduction, flags.allow_fp16_reduced_precision_reduction)
            )
    assert len(calls.result()) == 300 and seen == {(True, True)}


SCALE_FORMS = {
    "by row": lambda scale: scale,
    "flat": lambda scale: scale.flatten(),
    "one for all": lambda scale: scale[0, 0],
    "shared by rows": lambda scale: scale[0],
}


@pytest.mark.parametrize(
    ("stored", "form"),
    [
        ("nvfp4", "by row"),
        ("fp8 tiles", "by row"),
        ("fp8 channels", "flat"),
        *(("mxfp4", form) for form in SCALE_FORMS),
        *(("int4 with zero points", form) for form in ("by row", "flat", "one for all")),
    ],
)
def test_the_backward_pass_decodes_in_slabs_and_only_if_it_has_to(device, stored, form):
    rows, cols = 4200, 4096
    linear = gemm(stored, 2, rows, cols, torch.float32, device, torch.float32)
    per_group = linear.inputs.keys() & {"scale", "zero_point"}
    linear = linear.replace(**{name: SCALE_FORMS[form](linear.arguments[name]) for name in per_group})
    if stored == "nvfp4":
        linear = linear.replace(global_scale=torch.linspace(1e3, 2e3, rows, device=device))
    given, upstream = linear.arguments, data.noise((2, rows), torch.float32, device, 3)
    x, bias = given["x"].requires_grad_(), given["bias"].requires_grad_()
    (output,) = linear.run()
    with NewTensors() as for_bias:
        torch.autograd.grad(output, bias, upstream, retain_graph=True)
    with NewTensors() as for_x:
        (to_x,) = torch.autograd.grad(output, x, upstream)
    assert for_bias.total_bytes < 1 << 20 and max(for_x.sizes) <= 32 << 20
    fields = ("q", "scale", "format", "group_size", "tile_rows", "global_scale", "zero_point")
    weights = quantops.Quantized(**{name: given[name] for name in fields}).dequantize(torch.float32)
    assert relative_error(to_x, upstream.double() @ weights.double()) < 2e-6


def test_no_columns_give_the_bias(device):
    linear = gemm("fp8", 3, 5, 0, torch.float32, device, torch.float32)
    assert torch.equal(linear.run()[0], linear.arguments["bias"].expand(3, 5))


def test_refusals(device):
    linear = gemm("nvfp4", 2, 8, 64, torch.bfloat16, device)
    x, q = linear.args[:2]
    assert_refused(linear, "q", x=x[:, :32])
    assert_refused(linear, "q", q=q[None])
    assert_refused(linear, "tile_rows", tile_rows=2)
    assert_refused(linear, "tile_rows", tile_rows=0)
    assert_refused(linear, "bias", bias=x[0, :8].half())
