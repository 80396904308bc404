"""Plain and gated activations, and the rows that they skip."""

import itertools

import numpy as np
import pytest
import torch

import quantops
from tests.support import data, stress
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check
from tests.support.convert import to_torch
from tests.support.formats import (
    ACTIVATIONS,
    GATED_ACTIVATIONS,
    LARGE_SHAPES,
    ROUNDED_ACTIVATIONS,
    WIDTHS,
    rows_for,
)

SGLANG_GATED = ("silu", "gelu", "gelu_tanh")

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_gated = pytest.mark.parametrize("activation", GATED_ACTIVATIONS)


def sweep(dtype, device):
    """Every 16-bit value; for float32, every magnitude and a dense run where the curves bend."""
    if dtype in data.HALF_DTYPES:
        return data.every_value(dtype, device).view(-1, 512)
    sizes = stress.magnitudes(2**15 - 4, dtype)
    values = [
        sizes,
        -sizes,
        np.linspace(-12, 12, 2**16),
        np.linspace(-130, 130, 2**15),
        [0, -0.0, np.inf, np.nan] * 2,
    ]
    return data.tensor(np.concatenate(values), dtype, device).view(-1, 512)


def join(gate, up, activation):
    return (
        torch.stack([gate, up], -1).flatten(-2) if activation == "swiglu_oai" else torch.cat([gate, up], -1)
    )


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_act_over_every_value(device, dtype, activation):
    check("act", sweep(dtype, device), activation)


@each_dtype
def test_relu2_over_every_value(device, dtype):
    check("relu2", sweep(dtype, device))


@each_dtype
@each_gated
def test_gated_over_every_value(device, dtype, activation):
    values = sweep(dtype, device)
    noise, shuffled = data.noise(values.shape, dtype, device), values.T.reshape(values.shape).flip(0)
    for gate, up in ((values, torch.ones_like(values)), (values, noise), (noise, values), (values, shuffled)):
        check("act_and_mul", join(gate, up, activation), activation)


@each_dtype
@pytest.mark.parametrize("activation", ROUNDED_ACTIVATIONS)
def test_rounded_activation_has_the_bits_of_two_steps(device, dtype, activation):
    values = sweep(dtype, device)
    ups = data.noise(values.shape, dtype, device), values.T.reshape(values.shape).flip(0)
    # The odd width takes the general kernel, and no 16-bit dtype holds the limit.
    for up, width, limit in itertools.product(ups, (512, 509), (None, 1.7)):
        gate, factor = values[:, :width], up[:, :width]
        (result,) = check(
            "act_and_mul", join(gate, factor, activation), activation, limit, round_activation=True
        )
        if limit is not None:
            gate, factor = gate.clamp(max=limit), factor.clamp(-limit, limit)
        assert_same_bytes(result, quantops.act(gate, activation) * factor)


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_padding_does_not_reach_a_scale(device, dtype, activation):
    """Every activation of these inputs is far smaller than the sigmoid of a zero."""
    counts = torch.tensor([3, 1], device=device)
    for width, size in itertools.product((5, 16, 48, 130, 208, 1040), (24, 48, 128, 1024, -1)):
        x = -6 - data.noise((2, 3, 2 * width), dtype, device).abs().clamp(max=3)
        for row_counts in (None, counts):
            check("act_quantize", x[..., :width].contiguous(), activation, "fp8", size, row_counts=row_counts)
            if activation in GATED_ACTIVATIONS:
                check("act_and_mul_quantize", x, activation, "fp8", size, row_counts=row_counts)
    x = -6 - data.noise((3, 48), dtype, device).abs().clamp(max=3)
    for format in ("fp8", "mxfp4"):
        check("act_quantize", x, activation, format, hadamard=16)


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("written", [0, 1], ids=["gate", "up"])
def test_gated_in_place(device, dtype, written):
    for width in (7, 256, 4104):
        halves = data.noise((5, 2 * width), dtype, device).chunk(2, -1)
        expected = quantops.act_and_mul(halves[0], "sigmoid", up=halves[1])
        torch.ops.quantops.act_and_mul.out(halves[0], "sigmoid", up=halves[1], output=halves[written])
        assert_same_bytes(halves[written], expected)


@each_dtype
@each_gated
def test_limit(device, dtype, activation):
    x = data.spiked((16, 1024), dtype, device, share=0.05)
    for limit in (0.0, 0.1, 7.0, 1e30, float("inf")):
        check("act_and_mul", x, activation, limit)


@each_dtype
@pytest.mark.parametrize("activation", SGLANG_GATED)
def test_sglang_operators_equal_act_and_mul(device, dtype, activation):
    x = data.spiked((3, 5, 1040), dtype, device)
    assert_same_bytes(*check(f"{activation}_and_mul", x), *check("act_and_mul", x, activation))


@each_dtype
def test_widths(device, dtype):
    for index, width in enumerate(WIDTHS):
        x = data.spiked((rows_for(width), 2 * width), dtype, device, width)
        for activation in ("swiglu_oai", SGLANG_GATED[index % 3]):
            call("act_and_mul", x, activation).check_out()
        call("act", x[:, :width].contiguous(), ACTIVATIONS[index % len(ACTIVATIONS)]).check_out()


@each_dtype
@each_gated
def test_a_value_does_not_depend_on_where_it_is(device, dtype, activation):
    gate, up = (data.noise((840 * 16,), dtype, device, seed) for seed in (1, 2))
    whole = quantops.act_and_mul(join(gate, up, activation), activation)
    for width in (1, 3, 7, 10, 12, 24, 35, 64, 840):
        x = join(gate.view(-1, width), up.view(-1, width), activation)
        assert_same_bytes(quantops.act_and_mul(x, activation).flatten(), whole, f"width {width}")


@each_dtype
def test_large_input(device, dtype):
    x = data.spiked(LARGE_SHAPES[1], dtype, device)
    check("silu_and_mul", x)
    check("relu2", x)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("activation", SGLANG_GATED)
def test_expert_ids(device, activation, id_dtype):
    # Only -1 skips; the 64-bit ids that end in the same 32 bits do not.
    choices = [-1, -1, 0, 5, -2] + ([2**32 - 1, -(2**32) - 1] if id_dtype == torch.int64 else [])
    ids = data.tensor(np.random.default_rng(0).choice(choices, 40), id_dtype, device)
    for width in (6, 256, 2050):
        x = data.noise((3, 11, 2 * width), torch.bfloat16, device)
        for step, given in ((1, ids), (1, ids.view(5, 8).T), (2, ids[::2]), (16, ids[:3]), (100, ids[:1])):
            gated = call(f"{activation}_and_mul", x, given, step)
            gated.check()
            gated.check_out()


@each_gated
@pytest.mark.parametrize("count_dtype", [torch.int32, torch.int64], ids=str)
def test_row_counts(device, activation, count_dtype):
    extremes = torch.iinfo(count_dtype)
    counts = [0, 3, 9, 10, -1, extremes.min, extremes.max, 2**32 if count_dtype == torch.int64 else 1]
    counts = torch.tensor(counts, dtype=count_dtype, device=device)
    for width in (5, 256, 2880):
        x = data.noise((8, 9, 2 * width), torch.float16, device)
        for given in (counts, counts.repeat_interleave(2)[::2]):
            gated = call("act_and_mul", x, activation, row_counts=given)
            gated.check()
            gated.check_out()


def test_many_rows_of_which_most_are_skipped(device):
    x = data.noise((8, 512, 512), torch.bfloat16, device)
    counts = to_torch(np.int32([0, 512, 1, 64, 0, 33, 7, 0]), device)
    call("act_and_mul", x, "silu", row_counts=counts).check_out()
    call("silu_and_mul", x, to_torch(np.int32([-1, -1, 2, -1] * 16), device), 64).check_out()


@pytest.mark.parametrize("activation", SGLANG_GATED)
def test_sglang_gated_aliases(device, activation):
    x, ids = data.noise((2, 3, 64), torch.bfloat16, device), torch.tensor([0, -1, 1], device=device)
    alias, reference = getattr(quantops, f"{activation}_and_mul"), call(f"{activation}_and_mul", x, ids, 2)
    reference.verify(alias(x, None, ids, 2))
    reference.verify(quantops.run_activation(activation, x, None, ids, 2))
    for shape in ((2, 3, 32), (6, 32), (192,)):
        for run in (alias, lambda *args: quantops.run_activation(activation, *args)):
            out = x.new_zeros(shape)
            assert run(x, out, ids, 2).data_ptr() == out.data_ptr()
            reference.verify(out.view(2, 3, 32))


@each_dtype
def test_sglang_rounding_functions(device, dtype):
    x = data.noise((2, 3, 144), dtype, device)
    assert_same_bytes(quantops.silu_and_mul_with_fp32_gate(x), quantops.silu_and_mul(x))
    for activation, limit, options in (
        ("gelu", None, {}),
        ("silu", None, {}),
        ("silu", None, {"clamp_limit": -1.0}),
        ("silu", 0.7, {"clamp_limit": 0.7}),
    ):
        function = getattr(quantops, f"{activation}_and_mul_with_activation_rounding")
        expected, out = quantops.act_and_mul(x, activation, limit, round_activation=True), x.new_zeros(6, 72)
        assert_same_bytes(function(x, **options), expected)
        assert function(x, out, **options) is out
        assert_same_bytes(out.view(2, 3, 72), expected)


@each_dtype
def test_sglang_rounding_in_place(device, dtype):
    for x in (
        *(data.noise(shape, dtype, device) for shape in ((2, 3, 144), (14,), (0, 8))),
        data.noise((64, 32), dtype, device).T,
    ):
        expected = torch.cat([quantops.silu_and_mul_with_activation_rounding(x), x.chunk(2, -1)[1]], -1)
        result = quantops.silu_and_mul_with_activation_rounding_(x)
        assert_same_bytes(x, expected)
        assert result.is_set_to(x.chunk(2, -1)[0])
    with pytest.raises(RuntimeError, match="input to have an even last size"):
        quantops.silu_and_mul_with_activation_rounding_(torch.ones(2, 5))


def test_sglang_unary_aliases(device):
    x = data.noise((2, 3, 64), torch.float16, device)
    for run in (quantops.relu2, lambda *args: quantops.run_unary_activation("relu2", *args)):
        out = x.new_zeros(6, 64)
        assert run(x, out).data_ptr() == out.data_ptr()
        call("relu2", x).verify(out.view(x.shape))
        call("relu2", x).verify(run(x))


def test_sglang_activation_names():
    assert set(SGLANG_GATED) == quantops.SUPPORTED_ACTIVATIONS
    assert {"relu2"} == quantops.SUPPORTED_UNARY_ACTIVATIONS
    with pytest.raises((ValueError, RuntimeError), match="gelu_tanh"):
        quantops.run_activation("swish", torch.ones(2, 4), None)
    with pytest.raises((ValueError, RuntimeError), match="relu2"):
        quantops.run_unary_activation("silu", torch.ones(2, 4))
