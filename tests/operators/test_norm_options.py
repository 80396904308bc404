"""Layer norms, and the options of all norms: bias, weight offset, modulation, gate and float32 residual."""

import itertools

import pytest
import torch

import quantops
from tests.oracle.groups import FORMATS
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, check, signature
from tests.support.catalog import NORMS
from tests.support.formats import layouts_of, width_for
from tests.support.memory import place

F32 = torch.float32
# Narrow, spread, full and long rows, then ragged ones.
WIDTHS = (64, 128, 3072, 5120, 7168, 18432, 40000, 1, 7, 250, 3073)
OPERANDS = ("weight", "bias", "mod_scale", "mod_shift", "gate")
RECIPES = {
    "bare": (),
    "weight": ("weight",),
    "affine": ("weight", "bias"),
    "modulated": ("mod_scale", "mod_shift", "gate"),
    "everything": OPERANDS,
}

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_norm = pytest.mark.parametrize("operator", NORMS)
each_adding_norm = pytest.mark.parametrize("operator", ["add_rms_norm", "add_layer_norm"])


def norm(operator, shape, dtype, device, names=OPERANDS, wide=(), modulation=None):
    """A call on `[B, M, K]` with the operands in `names`, of which those in `wide` are float32.

    Modulation and gate have the shape `modulation`, or else are `[B, 1, K]` chunks of one tensor.
    """
    batch, _, width = shape

    def operand(name):
        seed, own = ("x", "residual", *OPERANDS).index(name), F32 if name in wide else dtype
        if name in ("x", "residual", "weight", "bias"):
            return data.noise(shape if name in ("x", "residual") else (width,), own, device, seed)
        if modulation is not None:
            return data.noise(modulation, own, device, seed)
        return data.noise((batch, 1, 3 * width), own, device, 9).chunk(3, -1)[seed % 3]

    given = {
        name: operand(name) for name in ("x", "residual", *names) if name in signature(operator).parameters
    }
    return call(operator, **{"weight": None, "eps": 1e-6} | given)


def formats(device):
    yield from ({"format": format} for format in FORMATS)
    for format in ("fp8", "int8"):
        yield {"format": format, "group_size": -1}
        yield {"format": format, "static_scale": torch.tensor([0.07], device=device)}


def assert_fusing_changes_nothing(plain, choices):
    output, *total = plain.run()
    for options in choices:
        if output.shape[-1] == width_for(options["format"], output.shape[-1]):
            fused = call(f"{plain.operator}_quantize", **plain.arguments, **options)
            expected = *call("quantize_groups", output, **options).run(), *total
            assert_same_results(fused.run(), expected, repr(fused))


@each_norm
@each_dtype
def test_every_set_of_operands(device, dtype, operator):
    for count in range(len(OPERANDS) + 1):
        for names in itertools.combinations(OPERANDS, count):
            for width in (90, 1024):
                plain = norm(operator, (2, 3, width), dtype, device, names)
                plain.check_out()
                assert_fusing_changes_nothing(plain, [{"format": "fp8"}])


@each_norm
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_each_operand_as_float32(device, dtype, operator):
    everything = ("residual", *OPERANDS)
    for wide in (*((name,) for name in everything), OPERANDS, everything):
        for width in (128, 250, 3072):
            plain = norm(operator, (2, 3, width), dtype, device, wide=wide)
            plain.check_out()
            assert_fusing_changes_nothing(plain, formats(device))


@each_norm
@each_dtype
def test_every_broadcast(device, dtype, operator):
    for width in (128, 250, 3072):
        shapes = [(), (width,), (3, width), *itertools.product((1, 2), (1, 3), (1, width))]
        for index, shape in enumerate(shapes):
            plain = norm(operator, (2, 3, width), dtype, device, wide=OPERANDS[index % 5 :], modulation=shape)
            plain.check()
            assert_fusing_changes_nothing(plain, [{"format": "fp8", "group_size": -1}])


@each_norm
@each_dtype
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_width_and_format(device, dtype, operator, recipe):
    for index, width in enumerate(WIDTHS):
        wide = ("residual", "mod_scale", "mod_shift", "gate") if index % 3 == 0 else ()
        plain = norm(operator, (2, 2, width), dtype, device, RECIPES[recipe], wide)
        plain.check_out()
        assert_fusing_changes_nothing(plain, formats(device))


@each_norm
def test_every_layout(device, operator):
    for width in (90, 3072):
        plain = norm(operator, (2, 35, width), torch.bfloat16, device)
        choices = [{"format": format, **options} for format in FORMATS for options in layouts_of(format)]
        choices.append({"format": "nvfp4", "global_scale": data.noise((2, 35, 1), F32, device).abs()})
        assert_fusing_changes_nothing(plain, choices)


@each_norm
@pytest.mark.parametrize("dtype", [torch.bfloat16, F32], ids=str)
@pytest.mark.parametrize("shape", [(2, 1025, 128), (2, 301, 3072), (2, 140, 7168), (2, 35, 33000)], ids=str)
def test_a_row_is_the_same_among_many_alone_and_misaligned(device, dtype, operator, shape):
    many = norm(operator, shape, dtype, device)
    results = many.run()
    assert_fusing_changes_nothing(many, [{"format": "nvfp4"}, {"format": "fp8", "group_size": -1}])
    few = many.map_tensors(lambda tensor: tensor[1:, -2:] if tensor.dim() == 3 else tensor)
    expected = [result[1:, -2:] for result in results]
    assert_same_results(few.check(), expected, repr(few))
    assert_same_results(few.map_tensors(lambda t: place(t, "misaligned")).run(), expected, repr(few))


@each_norm
@each_dtype
def test_weight_offset(device, dtype, operator):
    for width, wide in itertools.product((128, 250, 3072, 40000), ((), ("weight",))):
        plain = norm(operator, (1, 3, width), dtype, device, ["weight"], wide)
        for offset in (1.0, -0.3):
            shifted = plain.replace(weight_offset=offset)
            added = plain.replace(weight=plain.arguments["weight"].float() + offset)
            assert_same_results(shifted.check(), added.run(), repr(shifted))
        assert_fusing_changes_nothing(shifted, formats(device))


@each_dtype
def test_weight_and_bias_may_have_leading_ones(device, dtype):
    plain = norm("layer_norm", (2, 3, 128), dtype, device, RECIPES["affine"])
    for shape in ((1, -1), (1, 1, -1)):
        leading = plain.replace(**{name: plain.arguments[name].view(shape) for name in RECIPES["affine"]})
        assert_same_results(leading.run(), plain.run(), repr(leading))


@pytest.mark.parametrize("dtype", [torch.float16, F32], ids=str)
def test_a_large_mean_does_not_swamp_the_variance(device, dtype):
    for width in (64, 250, 3072, 18432, 40000):
        x = 1000 + torch.randn(3, width, generator=torch.Generator().manual_seed(width))
        (output,) = check("layer_norm", x.to(device, dtype), None, 1e-6)
        assert (output.double().std(-1, correction=0) - 1).abs().max() < 1e-3


@each_dtype
def test_a_constant_row_gives_the_bias_and_nan_fills_only_its_row(device, dtype):
    x, bias = data.noise((3, 256), dtype, device), data.noise((256,), dtype, device, 1)
    x[0], x[1, 200] = 3, float("nan")
    (output,) = check("layer_norm", x, None, 1e-6, bias=bias)
    assert torch.equal(output[0], bias) and output[1].isnan().all() and output[2].isfinite().all()


@each_dtype
@pytest.mark.parametrize("width", [96, 250, 3072, 7168, 40000])
def test_constant_rows_center_to_zero_where_one_over_the_width_is_inexact(device, dtype, width):
    x = torch.arange(1, 64, dtype=dtype, device=device).unsqueeze(1).repeat(1, width)
    assert not quantops.layer_norm(x, None, 1e-6).any()


@each_norm
@each_dtype
def test_absent_operands_keep_negative_zero(device, dtype, operator):
    for width in (128, 250, 3072, 40000):
        # The mean is exactly +0, so centring keeps the sign too.
        x = torch.full((2, width), -0.0, dtype=dtype, device=device)
        x[:, 0], x[:, 1] = 1, -1
        ones, tensors = torch.ones_like(x[0]), (x, x) if operator.startswith("add") else (x,)
        for weight, options in (
            (None, {}),
            (ones, {}),
            (None, {"mod_scale": ones}),
            (ones, {"mod_scale": ones}),
        ):
            (output, *_) = check(operator, *tensors, weight, 1e-6, **options)
            assert_same_bytes(output[:, 2:], x[:, 2:], f"width {width}, {list(options)}")
        (output, *_) = check(operator, *tensors, -0.0 * ones, 1e-6)
        assert output[:, 0].signbit().all(), f"a zero offset changed a weight of -0 at width {width}"


@each_adding_norm
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_the_gated_sum_is_exact_over_every_value(device, dtype, operator):
    x = data.every_value(dtype, device).view(-1, 128)
    for residual_dtype, gate_dtype in itertools.product((dtype, F32), repeat=2):
        residual, gate = (
            data.noise(x.shape, residual_dtype, device),
            data.noise((128,), gate_dtype, device, 1),
        )
        output, total = check(operator, x, residual, None, 1e-6, gate=gate)
        widened = (x.float(), gate.float()) if residual_dtype == F32 else (x, gate)
        assert_same_bytes(total, quantops.residual_gate_add(residual, *widened))
        assert_same_bytes(output, call(operator.removeprefix("add_"), total, None, 1e-6).run()[0].to(dtype))


@each_adding_norm
@each_dtype
def test_results_may_overwrite_any_input_of_their_shape(device, dtype, operator):
    names = ("x", "residual", "mod_scale", "mod_shift", "gate")
    pairs = [*zip(names, names[1:] + names[:1], strict=True), ("residual", "x")]
    for width in (7, 128, 3072, 18432, 40000):
        plain = norm(operator, (1, 3, width), dtype, device, modulation=(1, 3, width))
        expected = plain.check()
        for written in pairs:
            copy = plain.map_tensors(torch.clone)
            buffers = [copy.arguments[name] for name in written]
            copy.run_out(buffers)
            assert_same_results(buffers, expected, f"{written} of {plain}")


@each_adding_norm
@each_dtype
def test_a_fused_sum_may_overwrite_any_input_of_its_shape(device, dtype, operator):
    for width in (6, 128, 3072, 40000):
        # With one row, the weight and the bias can be such inputs too.
        plain = norm(operator, (1, 1, width), dtype, device).map_tensors(torch.flatten)
        for options in ({}, {"group_size": 7}, {"static_scale": torch.ones((), device=device)}):
            fused = call(f"{operator}_quantize", **plain.arguments, format="fp8", **options)
            expected = fused.run()
            for name in plain.inputs:
                copy = fused.map_tensors(torch.clone)
                buffers = [*map(torch.empty_like, expected[:2]), copy.arguments[name]]
                copy.run_out(buffers)
                assert_same_results(buffers, expected, f"{name} of {fused}")


@each_adding_norm
def test_a_float32_residual_in_place(device, operator):
    for width in (7, 128, 3072, 40000):
        plain = norm(operator, (2, 3, width), torch.bfloat16, device, wide=["residual"])
        expected, buffers = plain.check(), plain.args[:2]
        plain.run_out(buffers)
        assert_same_results(buffers, expected, repr(plain))
