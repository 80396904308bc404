"""The RMS norm whose output is gated."""

import pytest
import torch

import quantops
from tests.oracle.groups import FORMATS
from tests.support import data
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check
from tests.support.formats import OUTPUT_ACTIVATIONS, WIDTHS, rows_for
from tests.support.memory import PLACEMENTS, place
from tests.support.plans import outline, plan_of

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_activation = pytest.mark.parametrize("activation", OUTPUT_ACTIVATIONS)


def gated(shape, dtype, device, activation="silu", format=None):
    x, gate = data.noise(shape, dtype, device), data.spiked(shape, dtype, device, 1)
    arguments = x, data.noise(shape[-1:], dtype, device, 2), 1e-6
    options = {"output_gate": gate, "output_activation": activation}
    if format is None:
        return call("rms_norm", *arguments, **options)
    return call("rms_norm_quantize", *arguments, format, **options)


@each_dtype
@each_activation
def test_widths(device, dtype, activation):
    for width in WIDTHS:
        gated((rows_for(width), width), dtype, device, activation).check_out()


@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
@each_activation
def test_every_gate(device, dtype, activation):
    gate = data.every_value(dtype, device).view(-1, 128)
    gated(gate.shape, dtype, device, activation).replace(output_gate=gate).check()


@pytest.mark.sanitize
@each_dtype
@each_activation
def test_bytes_do_not_depend_on_the_kernel(device, dtype, activation):
    for width in (128, 1024):
        norm = gated((3, 5, width), dtype, device, activation)
        (expected,), gate = norm.check(), norm.arguments["output_gate"]
        others = [norm.replace(output_gate=place(gate, placement)) for placement in PLACEMENTS]
        for other in (*others, norm.replace(weight=norm.arguments["weight"].float())):
            assert_same_bytes(*other.run(), expected)


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("written", ["x", "output_gate"])
def test_in_place(device, dtype, written):
    for width in (7, 128, 4096, 40000):
        norm = gated((2, width), dtype, device)
        (expected,) = norm.run()
        norm.run_out([norm.arguments[written]])
        assert_same_bytes(norm.arguments[written], expected)


@each_dtype
@pytest.mark.parametrize("format", FORMATS)
def test_quantized(device, dtype, format):
    for width, activation in ((128, "silu"), (160, "sigmoid"), (4128, "silu")):
        norm = gated((5, width), dtype, device, activation, format)
        for hadamard in (0, 32):
            norm.replace(hadamard=hadamard, output_gate=data.noise((5, width), dtype, device, 3)).check()


def test_an_activation_without_a_gate_changes_nothing(device):
    x = data.noise((5, 128), torch.bfloat16, device)
    assert_same_bytes(
        *check("rms_norm", x, x[0], 1e-6, output_activation="sigmoid"), quantops.rms_norm(x, x[0], 1e-6)
    )


def test_heads_of_a_projection_take_a_specialised_kernel():
    norm = gated((64, 32, 128), torch.bfloat16, "cpu")
    assert outline(plan_of(norm)) == ["narrow rows, dense bfloat16: norm with output gate -> store"]
    gate = torch.empty(64, 96, 128, dtype=torch.bfloat16)[:, 64:]
    assert outline(plan_of(norm.replace(output_gate=gate))) == [
        "narrow rows, strided bfloat16: norm with output gate -> store"
    ]
