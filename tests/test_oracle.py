"""The oracle and the helpers, against slow definitions and values worked out on paper."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from tests import oracle
from tests.oracle import layouts, scales
from tests.oracle.elements import E2M1, E4M3, E5M2
from tests.support import data, stress
from tests.support.asserts import assert_same_bytes
from tests.support.convert import to_numpy, to_torch
from tests.support.memory import PLACEMENTS, Guarded, place


@pytest.mark.parametrize(
    ("element", "codes"), [(E4M3, 127), (E5M2, 124), (E2M1, 8)], ids=["e4m3", "e5m2", "e2m1"]
)
def test_cast_picks_the_nearest_value_and_the_even_code_on_ties(element, codes):
    values = element.decode(np.arange(codes, dtype=np.uint8)).astype(np.float64)
    assert values[-1] == element.qmax
    x = to_numpy(stress.near_ties(np.ones(1), 5000, element, torch.float32, "cpu"))[0]
    distance = np.abs(np.minimum(np.abs(x), 1e6)[:, None] - values)
    nearest = distance == distance.min(axis=1, keepdims=True)
    expected = np.argmax(nearest * (2 - np.arange(codes) % 2), axis=1) + np.signbit(x) * (
        8 if codes == 8 else 128
    )
    assert_same_bytes(element.cast(x).view(np.uint8), expected.astype(np.uint8))


@pytest.mark.parametrize("qmax", [6, 127, 448, 57344])
def test_ceil_is_the_least_power_of_two_that_fits(qmax):
    amax = stress.magnitudes(2000, torch.float32)
    for a, p in zip(amax.tolist(), scales.power_of_two_scale(amax, "ceil", qmax).tolist(), strict=True):
        assert qmax * Fraction(p) >= Fraction(a)
        assert qmax * Fraction(p) / 2 < Fraction(a) or p == 2.0**-127


def test_floor_and_even_rules():
    amax = np.float32([0, 4, 6.99, 7, 7.99, 8, np.inf])
    floor, even = (scales.encode_e8m0(scales.power_of_two_scale(amax, r, 6, 1)) for r in ("floor", "even"))
    assert floor.tolist() == [0, 127, 127, 127, 127, 128, 255]
    assert even.tolist() == [0, 127, 127, 128, 128, 128, 255]


def test_swizzle_is_tiles_of_128_rows_and_4_groups():
    scale = np.arange(256 * 8, dtype=np.int32).reshape(256, 8)
    tiled = scale.reshape(2, 4, 32, 2, 4).transpose(0, 3, 2, 1, 4).reshape(-1)
    assert_same_bytes(layouts.lay_out(scale, "swizzled"), tiled)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_agree_with_torch_in_float64(activation):
    x = torch.linspace(-12, 12, 4001)
    functional = torch.nn.functional
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    true = (
        functional.silu(x.double())
        if activation == "silu"
        else functional.gelu(x.double(), approximate=approximate)
    )
    np.testing.assert_allclose(oracle.act(to_numpy(x), activation).true, true.numpy(), rtol=0, atol=1e-13)


def test_a_bound_rejects_two_ulps_and_a_stray_nan_or_inf():
    bound = oracle.rms_norm(np.ones(5, np.float16), np.ones(5, np.float16), 0.0)
    actual = np.float16([1, 1 + 2**-10, 1 + 2**-9, np.nan, np.inf])
    assert bound.misses(actual).tolist() == [False, False, True, True, True]


def test_byte_comparison_tells_zeros_apart_but_not_nans():
    assert_same_bytes(np.float32([np.nan]), -np.float32([np.nan]))
    with pytest.raises(AssertionError, match=r"first at \[1\] \(byte 4\)"):
        assert_same_bytes(np.float32([1, 0.0]), np.float32([1, -0.0]))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_placements_keep_values_and_guards_notice_a_stray_write(placement):
    x = data.noise((2, 3, 5), torch.bfloat16, "cpu")
    assert_same_bytes(place(x, placement), to_torch(to_numpy(x)))
    buffer = Guarded.placed(x.shape, x.dtype, "cpu", placement)
    buffer.tensor.copy_(x)
    buffer.assert_guards_intact()
    buffer.memory[buffer.tensor.storage_offset() * 2 - 1] = 0
    with pytest.raises(AssertionError, match="outside its elements"):
        buffer.assert_guards_intact()
