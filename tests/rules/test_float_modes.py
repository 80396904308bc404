"""The caller's rounding and flush-to-zero modes change no result, and are left as they were."""

import contextlib
import ctypes
import platform

import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_results
from tests.support.catalog import SAMPLES

LIBM = ctypes.CDLL("libm.so.6")
# FE_DOWNWARD, FE_UPWARD and FE_TOWARDZERO.
ROUNDINGS = {"x86_64": (0x400, 0x800, 0xC00), "aarch64": (0x800000, 0x400000, 0xC00000)}[platform.machine()]


@contextlib.contextmanager
def rounding(mode):
    assert LIBM.fesetround(mode) == 0
    try:
        yield
    finally:
        LIBM.fesetround(0)


@contextlib.contextmanager
def flushing():
    assert torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def current_modes():
    """Python's own arithmetic shows them."""
    one, tiny, subnormal = map(float, ("1", "1e-30", "5e-324"))
    return one + tiny > one, one - tiny < one, tiny - one > -one, (subnormal + subnormal).hex()


def test_static_quantization_rounds_to_nearest_in_any_mode(device):
    x, scale = torch.tensor([0.9, 1.9, -0.1], device=device), torch.ones(1, device=device)
    with rounding(ROUNDINGS[0]):
        q = quantops.quantize(x, scale)
    assert q.tolist() == [1, 2, 0]


def test_a_subnormal_eps_is_not_flushed(device):
    x = torch.zeros(2, 64, device=device)
    weight = torch.ones(64, device=device)
    with flushing():
        output = quantops.rms_norm(x, weight, 1e-40)
    assert (output == 0).all()


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_every_operator_ignores_the_modes_and_restores_them(device, sample):
    call = sample.call(device, torch.float32, 150, 288)
    name, x = next(iter(call.inputs.items()))
    subnormal = call.replace(**{name: x * 2.0**-130}) if x.dtype in data.FLOAT_DTYPES else call
    for each, mode in ((subnormal, flushing()), *((call, rounding(mode)) for mode in ROUNDINGS)):
        expected = each.run()
        with mode:
            before, results, after = current_modes(), each.run(), current_modes()
        assert before == after != current_modes()
        assert_same_results(results, expected, repr(each))
