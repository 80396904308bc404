"""INT4 weights: their quantizer, its search, and their decoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import quantops
from tests.oracle import int4
from tests.oracle.elements import INT4
from tests.oracle.floats import ieee, largest_magnitude, widen
from tests.oracle.groups import in_groups
from tests.support import data, stress
from tests.support.asserts import assert_same_bytes
from tests.support.calls import OPERATORS, call, check
from tests.support.catalog import samples_of
from tests.support.convert import numpy_dtype, to_numpy
from tests.support.formats import LARGE_SHAPES, LAYOUTS
from tests.support.memory import PLACEMENTS, place
from tests.support.misuse import assert_refused, raises_naming
from tests.support.plans import outline, plan_of

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_rule = pytest.mark.parametrize("rule", ["exact", "search"])


def zero_points_for(scale):
    """Any bytes, since only the low four bits count."""
    return data.random_bytes(scale.shape, torch.uint8, scale.device, 5)


def round_trip(x, group_size=None, rule=None):
    q, scale = call("quantize_groups", x, "int4", group_size, scale_rule=rule).check_out()
    for zero_point in (None, zero_points_for(scale)):
        call(
            "dequantize_groups", q, scale, "int4", group_size, out_dtype=x.dtype, zero_point=zero_point
        ).check_out()


def test_known_bytes(device):
    x = torch.tensor([15.0, -15.0, 1.0, 3.0, -1.0, -3.0, 0.0, 5.1], device=device)
    q, scale = quantops.quantize_groups(x, "int4")
    assert scale.tolist() == [2.0] and q.tolist() == [0x0F, 0xA8, 0x68, 0xB8]
    assert quantops.dequantize_groups(q, scale, "int4").tolist() == [14, -16, 0, 4, 0, -4, 0, 6]
    zero_point = torch.tensor([0xF3], dtype=torch.uint8, device=device)
    assert quantops.dequantize_groups(q, scale, "int4", zero_point=zero_point).tolist() == [
        24,
        -6,
        10,
        14,
        10,
        6,
        10,
        16,
    ]


@each_rule
@each_dtype
def test_groups_of_zeros_and_groups_that_are_not_finite(device, dtype, rule):
    x = torch.zeros(4, 128, dtype=dtype, device=device)
    x[1, 3], x[2, 127], x[3, 0] = float("nan"), float("inf"), -float("inf")
    q, scale = check("quantize_groups", x, "int4", scale_rule=rule)
    assert scale[0].item() == torch.finfo(dtype).smallest_normal and (q[0] == 0x88).all()
    assert scale[1:].isnan().all() and (q[1:] == 0).all()
    assert quantops.dequantize_groups(q, scale, "int4")[1:].isnan().all()


@each_rule
@each_dtype
def test_the_largest_values_decode_to_finite_ones(device, dtype, rule):
    x = torch.tensor([1, -1] * 64, dtype=dtype, device=device) * torch.finfo(dtype).max
    stored = check("quantize_groups", x, "int4", scale_rule=rule)
    assert check("dequantize_groups", *stored, "int4", out_dtype=dtype)[0].isfinite().all()


@pytest.mark.sanitize
@each_rule
@each_dtype
@pytest.mark.parametrize(
    ("width", "group_size"),
    [
        (256, None),
        (250, None),
        (96, 32),
        (288, 96),
        (30, 2),
        (50, 6),
        (40, 24),
        (2, -1),
        (1030, -1),
        (1408, 640),
    ],
)
def test_any_group_size(device, width, group_size, dtype, rule):
    round_trip(data.spiked((5, width), dtype, device, share=0.001), group_size, rule)


@each_rule
def test_large_inputs_and_long_groups(device, rule):
    for shape, group_size in zip(LARGE_SHAPES, (None, -1), strict=True):
        round_trip(
            data.noise(shape, torch.bfloat16, device)[: 100 if rule == "search" else None], group_size, rule
        )
    round_trip(data.spiked((2, 300002), torch.float16, device, share=0), -1, rule)


@each_rule
@pytest.mark.parametrize("shape", [(3, 0), (0, 64)], ids=str)
def test_no_values(device, shape, rule):
    for group_size in (None, -1):
        round_trip(data.noise(shape, torch.bfloat16, device), group_size, rule)


@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_every_16_bit_value_as_the_largest_of_its_group(device, dtype):
    values = data.every_value(dtype, device)
    x = torch.stack([values, *(values * fraction for fraction in (0.7, -0.3, -1))], -1)
    round_trip(x.repeat(1, 4).view(-1, 512), 16)
    round_trip(x.view(-1, 512), 4, "search")


@each_dtype
@pytest.mark.parametrize("group_size", [128, 64, 40])
def test_quotients_beside_a_tie(device, dtype, group_size):
    amax = stress.magnitudes(2048, dtype)
    scale = int4.scale_of(widen(amax), numpy_dtype(dtype))
    x = stress.near_ties(scale, group_size, INT4, dtype, device, amax)
    check("quantize_groups", x, "int4", group_size)


def groups_of(kind, dtype, device):
    rng, shape = np.random.default_rng(0), (16, 1024)
    if kind == "any bits":
        return data.random_bytes(shape, dtype, device).nan_to_num(1, 2, 3)
    sizes = np.exp2(rng.integers(-3, 6, (shape[0], 1)))
    values = {
        "normal": rng.standard_normal(shape),
        "heavy tails": rng.standard_t(1.5, shape).clip(-6e4, 6e4),
        "few values": rng.choice([0, 1, -2, 4], shape) * sizes,
        "tiny": rng.standard_normal(shape) * torch.finfo(dtype).smallest_normal * sizes,
        "huge": rng.uniform(-1, 1, shape) * torch.finfo(dtype).max,
    }
    return data.tensor(values[kind], dtype, device)


@ieee
def exact_error(groups, scale):
    scale = widen(scale)[..., None]
    return np.square(int4.nearest(groups / scale) * scale.astype(np.float64) - groups).sum(-1)


@each_dtype
@pytest.mark.parametrize("group_size", [2, 32, 128, -1])
@pytest.mark.parametrize("kind", ["normal", "heavy tails", "few values", "tiny", "huge", "any bits"])
def test_the_searched_scale_is_the_oracles_and_within_the_limit(device, kind, group_size, dtype):
    x = groups_of(kind, dtype, device)
    _, scale = check("quantize_groups", x, "int4", group_size, scale_rule="search")
    groups = in_groups(widen(to_numpy(x)), group_size)
    amax = largest_magnitude(groups, -1)
    least = np.min([exact_error(groups, int4.scale_of(amax, numpy_dtype(dtype), d)) for d in range(9)], 0)
    assert (
        exact_error(groups, to_numpy(scale)) <= 1.02 * least + 2.0**-14 * amax.astype(np.float64) ** 2
    ).all()


def test_known_choices_of_the_search(device):
    def chosen(values):
        x = torch.tensor(values, device=device)
        return check("quantize_groups", x, "int4", scale_rule="search")[1].item()

    # The exact scale is 32 each time, so each step down takes 1 from it.
    assert chosen([-240.0, 0.0]) == 30
    assert chosen([-240.0] + [96.0, 120.0, 144.0] * 41) == 24
    assert chosen([-240.0] + [224.0] * 127) == 32


@pytest.mark.sanitize
@each_rule
def test_skipped_rows_and_rotation(device, rule):
    x, counts = data.noise((2, 5, 384), torch.bfloat16, device), torch.tensor([1, 4], device=device)
    for options in ({"row_counts": counts}, {"hadamard": 32}, {"row_counts": counts, "hadamard": 32}):
        for group_size in (None, 6, -1):
            quantizer = call("quantize_groups", x, "int4", group_size, scale_rule=rule, **options)
            quantizer.check()
            quantizer.check_out()


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("scale_dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("group_size", [32, 12])
def test_any_bytes_decode_with_scales_of_any_dtype_in_place(device, group_size, scale_dtype, dtype):
    q = data.random_bytes((3, 7, 96), torch.uint8, device)
    scale = data.random_bytes((3, 7, 192 // group_size), scale_dtype, device, 1)
    decoder = call(
        "dequantize_groups", q, scale, "int4", group_size, out_dtype=dtype, zero_point=zero_points_for(scale)
    )
    assert len(plan_of(decoder)) == 1
    decoder.check()
    for placement in PLACEMENTS:
        for name in ("q", "scale", "zero_point"):
            decoder.replace(**{name: place(decoder.arguments[name], placement)}).check()


def test_zero_points_take_every_shape_that_scales_do(device):
    q, scale = check("quantize_groups", data.noise((2, 3, 64), torch.bfloat16, device), "int4", -1)
    for form in (scale.flatten(), scale[..., 0], scale[0, 0], scale[0, 0, 0]):
        check("dequantize_groups", q, form, "int4", -1, zero_point=zero_points_for(form))


def test_strided_scales_and_zero_points_multiply_as_contiguous_ones(device):
    (linear,) = (sample.call(device) for sample in samples_of("linear") if sample.label == "int4")
    for name in ("scale", "zero_point"):
        linear.replace(**{name: linear.arguments[name].T.contiguous().T}).check()


def test_the_commonest_calls_have_kernels_of_their_own():
    x = torch.zeros(64, 4096, dtype=torch.bfloat16)
    assert outline(plan_of(call("quantize_groups", x, "int4"))) == [
        "chunks, dense bfloat16: load -> int4 default groups"
    ]
    for dtype, name in ((torch.bfloat16, "bfloat16"), (torch.float16, "float16")):
        decoder = call("dequantize_groups", *quantops.quantize_groups(x, "int4"), "int4", out_dtype=dtype)
        assert outline(plan_of(decoder)) == [f"chunks, dense {name}: decode uint4 -> store"]


@pytest.mark.parametrize(
    "operator", [name for name in OPERATORS if name.endswith("_quantize") and name != "fp4_quantize"]
)
def test_fused_quantizers_refuse_it(device, operator):
    fused = samples_of(operator)[0].call(device)
    assert_refused(fused, "for weights", format="int4")


def test_refusals(device):
    x = data.noise((4, 64), torch.bfloat16, device)
    quantizer, one = call("quantize_groups", x, "int4", 32), torch.ones(1, device=device)
    q, scale = quantizer.run()
    zero_point = zero_points_for(scale)
    decoder = call("dequantize_groups", q, scale, "int4", 32, zero_point=zero_point)
    linear = call("linear", x, q, scale, "int4", 32, zero_point=zero_point)
    assert_refused(quantizer, "x", x=x[:, :63])
    assert_refused(quantizer, "scale_rule", scale_rule="ceil")
    assert_refused(quantizer, "static_scale", static_scale=one, group_size=None)
    assert_refused(linear, "tile_rows", tile_rows=2)
    for each in (quantizer, decoder, linear):
        assert_refused(each, "group_size", group_size=33)
        assert_refused(each, "global_scale", global_scale=one)
    for layout in LAYOUTS[1:]:
        assert_refused(quantizer, "layout", layout=layout)
        assert_refused(decoder, "layout", layout=layout)
    for each in (decoder, linear):
        assert_refused(each, "q", q=q.view(torch.int8))
        assert_refused(each, "scale", scale=zero_point)
        assert_refused(each, "zero_point", zero_point=zero_point.view(torch.int8))
        assert_refused(each, "zero_point", zero_point=zero_point[:1])
        assert_refused(each, "zero_point", format="mxfp4", scale=zero_point)
    with raises_naming("linear", "zero_point"):
        quantops.linear(x, *quantops.quantize_tiles(x), "fp8", tile_rows=128, zero_point=zero_point[:1, :1])
    with raises_naming("convert_layout", "int4"):
        quantops.convert_layout(q, scale, "int4", "row", "column", 32)


def test_quantized_keeps_its_zero_point(device):
    plain = quantops.Quantized.from_float(data.noise((4, 64), torch.float16, "cpu"), "int4", 32)
    weight = replace(plain, zero_point=zero_points_for(plain.scale))
    assert plain.shape == (4, 64) and plain.scale.dtype == torch.float16 and plain.zero_point is None
    assert [len(pytree.tree_leaves(each)) for each in (plain, weight)] == [2, 3]
    expected = quantops.dequantize_groups(
        weight.q, weight.scale, "int4", 32, out_dtype=torch.float16, zero_point=weight.zero_point
    )
    assert_same_bytes(weight.to(device).to_layout("row").dequantize(), expected)
    with pytest.raises(RuntimeError, match="layout 'row' for format 'int4'"):
        weight.to_layout("column")
