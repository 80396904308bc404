"""Plain and gated activations, and the rows that they skip."""

import numpy as np
import pytest
import torch

import quantops
from tests.support import data, stress
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check
from tests.support.convert import to_torch
from tests.support.formats import ACTIVATIONS, GATED_ACTIVATIONS, LARGE_SHAPES, WIDTHS, rows_for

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
        call("act", x[:, :width].contiguous(), ACTIVATIONS[index % 4]).check_out()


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
