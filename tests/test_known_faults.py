"""Kinds of fault that users of such kernels have met, each with a small input and its right result.

Wrong streams, dependent-launch races and floating-point modes are in rules/, 32-bit offsets in test_huge.py,
and faults of compiling and installing in deploy/ and packaging/.
"""

import numpy as np
import pytest
import torch

import quantops
from tests.oracle.groups import FORMATS
from tests.support import data
from tests.support.asserts import assert_same_results
from tests.support.calls import call, check
from tests.support.catalog import E4M3, samples_of
from tests.support.convert import as_bits
from tests.support.formats import layouts_of
from tests.support.memory import poison_allocator
from tests.support.misuse import assert_refused, other_device


def full(shape, value, device, dtype=torch.bfloat16):
    return torch.full(shape, value, dtype=dtype, device=device)


def test_more_rows_than_a_grid_dimension_holds(device):
    q, scale = quantops.quantize_groups(full((262141, 128), 1, device), "fp8")
    assert (as_bits(q) == 0x7E).all()  # 448
    assert (scale == float(np.float32(1) / np.float32(448))).all()


def test_no_rows(device):
    q, scale = quantops.quantize_groups(full((0, 256), 1, device), "fp8")
    assert (q.shape, scale.shape) == ((0, 256), (0, 2))


@pytest.mark.parametrize("shape", [(2, 6840), (11, 30), (3, 2)], ids=str)
def test_odd_widths(device, shape):
    assert (
        quantops.silu_and_mul(full(shape, 1, device)).tolist() == [[0.73046875] * (shape[1] // 2)] * shape[0]
    )


def test_misaligned_pointers(device):
    def misaligned(tensor):
        return tensor.new_empty(2048)[1:1025].view(4, 256).copy_(tensor)

    aligned = call(
        "residual_gate_add", *(data.noise((4, 256), torch.bfloat16, device, seed) for seed in range(3))
    )
    expected = aligned.check()
    for name, tensor in aligned.inputs.items():
        assert_same_results(aligned.replace(**{name: misaligned(tensor)}).run(), expected)
    output = misaligned(torch.zeros_like(expected[0]))
    aligned.run_out([output])
    assert_same_results([output], expected)


def test_views(device):
    x = data.noise((4, 576), torch.bfloat16, device)
    for view in (x[:, :512], x.T, x[:1].expand(4, 576)):
        assert_same_results(
            quantops.quantize_groups(view, "fp8"), quantops.quantize_groups(view.contiguous(), "fp8")
        )


def test_bad_side_tensors(device):
    x, one = full((4, 64), 1, device), torch.ones(1, device=device)
    for bad in (one.bfloat16(), one.to(other_device(device)), one.repeat(3)):
        assert_refused(call("fp4_quantize", x, one, 16), "globalScale", globalScale=bad)
    ids = torch.zeros(4, dtype=torch.int32, device=device)
    assert_refused(call("silu_and_mul", x, ids), "expert_ids", expert_ids=ids[:3])


def test_zero_groups_decode_to_zeros(device):
    x = full((2, 128), 0, device)
    sglang = (
        samples_of("per_token_group_quant_8bit")[0].call(device, rows=2, width=128).replace(input=x, eps=0.0)
    )
    global_scale = quantops.calculate_nvfp4_global_scale(x)
    decoded = [
        *(check("dequantize_groups", *check("quantize_groups", x, format), format)[0] for format in FORMATS),
        quantops.dequantize_groups(*sglang.check(), "fp8"),
        quantops.dequantize_groups(
            *check("fp4_quantize", x, global_scale, 16), "nvfp4", 16, "swizzled", global_scale
        ),
        quantops.dequantize_groups(*check("dynamic_quantize_mxfp4", x, 32), "mxfp4"),
        quantops.dequantize(*check("dynamic_quantize_symmetric", x, [1], torch.float16)),
        quantops.dequantize(*check("dynamic_quantize_asymmetric", x, [1])),
        quantops.dequantize_tiles(*check("quantize_tiles", x)),
    ]
    assert all((values == 0).all() for values in decoded)


def test_constant_rows(device):
    decoded = quantops.dequantize(*quantops.dynamic_quantize_asymmetric(full((2, 64), 5, device), [1]))
    assert (decoded - 5).abs().max() <= 2.0**-21


def test_stale_padding(device):
    x, one = full((1, 48), 6, device), torch.ones(1, device=device)
    poison_allocator(device, [24, 512])
    assert quantops.fp4_quantize(x, one, 16)[1].tolist() == [0x38] * 3 + [0] * 509


def test_nan_in_padding_rows(device):
    clean = data.noise((8, 128), torch.bfloat16, device)
    padded = clean.clone()
    padded[3:] = float("nan")
    for quantizer in (
        *(call("quantize_groups", clean, format) for format in FORMATS),
        call("dynamic_quantize_symmetric", clean, [1]),
        call("dynamic_quantize_asymmetric", clean, [1]),
        call("dynamic_quantize_mxfp4", clean, 32, True),
    ):
        assert_same_results(
            [r[:3] for r in quantizer.replace(x=padded).run()], [r[:3] for r in quantizer.run()]
        )


def test_exponents_come_from_bits_not_log2(device):
    x = data.tensor([[0.4375], [np.nextafter(np.float32(0.4375), np.float32(1))]], torch.float32, device)
    assert quantops.quantize_groups(x, "fp8", None, "packed_tma", "ceil")[1].tolist() == [[117], [118]]


def test_the_stored_scale_is_the_one_applied(device):
    for options in layouts_of("fp8"):
        q, scale = quantops.quantize_groups(
            full((1, 128), 450, device), "fp8", None, options["layout"], "ceil"
        )
        assert scale.item() == (128 if options["layout"] == "packed_tma" else 2)
        assert q.dtype == E4M3 and (q.float() == 224).all()


def test_e8m0_byte_zero_is_not_zero(device):
    x = full((1, 32), 2.0**-126, device)
    q, scale = quantops.quantize_groups(x, "mxfp4")
    assert scale.item() == 0
    assert_same_results([quantops.dequantize_groups(q, scale, "mxfp4")], [x])


def test_casts_round_and_do_not_truncate(device):
    x = torch.tensor([127, 0.5, 1.5, 2.5, -2.5, 2.7], device=device)
    assert quantops.dynamic_quantize_symmetric(x, [])[0].tolist() == [127, 0, 2, 2, -2, 3]


def test_small_values_use_the_whole_range(device):
    q, _ = quantops.dynamic_quantize_symmetric(full((1, 128), 1e-3, device), [1], torch.bfloat16)
    assert (q == 127).all()


def test_fp4_ties(device):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6] * 4], device=device)
    q, scale = quantops.quantize_groups(x, "mxfp4")
    assert (q.tolist(), scale.tolist()) == ([[0x20, 0x42, 0x64, 0x76] * 4], [[127]])


def test_no_fused_multiply_add(device):
    update = full((2, 64), 1.0078125, device)
    assert (quantops.residual_gate_add(full((2, 64), -1.015625, device), update, update) == 0).all()


def test_gradients_are_not_lost(device):
    residual, other = torch.ones(2, 64, device=device, requires_grad=True), torch.ones(2, 64, device=device)
    (quantops.residual_gate_add(residual, other, other) + residual).sum().backward()
    assert (residual.grad == 2).all()


@pytest.mark.parametrize("fast_math", [False, True])
def test_fast_math_keeps_subnormal_results(device, fast_math):
    x, expected = full((2, 64), 2.0**-65, device), full((2, 64), 2.0**-130, device)
    out = torch.empty_like(x)
    quantops.run_unary_activation("relu2", x, out, fast_math=fast_math)
    assert_same_results([quantops.relu2(x, fast_math=fast_math), out], [expected] * 2)


def round_trips(x):
    """Every way to quantize a matrix with measured scales, decoded to its own dtype."""
    for format, spec in FORMATS.items():
        for rule in spec.rules:
            yield quantops.Quantized.from_float(x, format, scale_rule=rule).dequantize()
    for exponent in range(-14, -4):
        # Under so small a global scale, group scales are subnormal, and coarse.
        small = torch.tensor(2.0**exponent, device=x.device) / x.abs().max().float()
        yield quantops.Quantized.from_float(x, "nvfp4", None, "row", "search", small).dequantize()
    yield quantops.dequantize_tiles(*quantops.quantize_tiles(x, 2, 6, "ceil"), 2, 6, x.dtype)
    for scale_dtype in (torch.float32, torch.bfloat16):
        yield quantops.dequantize(*quantops.dynamic_quantize_symmetric(x, [1], scale_dtype), None, x.dtype)
        yield quantops.dequantize(*quantops.dynamic_quantize_asymmetric(x.abs(), [0], scale_dtype), x.dtype)


@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
def test_the_largest_values_decode_to_finite_ones(device, dtype):
    shares = torch.linspace(0.4, 1, 64, device=device)[:, None] * torch.tensor([1, -1, 0.6, 0], device=device)
    x = (shares.clamp(-1, 1) * torch.finfo(dtype).max).to(dtype).repeat(1, 32)
    assert [index for index, values in enumerate(round_trips(x)) if not values.isfinite().all()] == []


def test_decoding_saturates_near_the_range_and_overflows_far_from_it(device):
    x = torch.tensor([[60000], [-60000], [1e5], [1.3e5], [-1e6]], device=device).expand(5, 32)
    (decoded,) = check(
        "dequantize_groups", *check("quantize_groups", x, "mxfp4"), "mxfp4", out_dtype=torch.float16
    )
    assert decoded[:, 0].tolist() == [65504, -65504, 65504, float("inf"), -float("inf")]


@pytest.mark.parametrize("width", [64, 4096, 40000])
def test_a_norm_whose_squares_overflow_is_nan_and_not_zeros(device, width):
    x = data.noise((2, width), torch.bfloat16, device)
    x[0] *= 2.0**70
    for norm in (quantops.rms_norm, quantops.layer_norm):
        for options in ({"weight": x[1]}, {"weight": None, "mod_scale": x[1], "mod_shift": x[1]}):
            output = norm(x, eps=1e-6, **options)
            assert output[0].isnan().all() and output[1].isfinite().all()
