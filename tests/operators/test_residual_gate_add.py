"""The gated residual."""

import itertools

import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check
from tests.support.formats import LARGE_SHAPES, WIDTHS, rows_for

each_pair = pytest.mark.parametrize(
    ("dtype", "gate_dtype"),
    [(d, d) for d in data.FLOAT_DTYPES] + [(d, torch.float32) for d in data.HALF_DTYPES],
    ids=str,
)


def operands(shape, gate_shape, dtype, gate_dtype, device):
    residual, update = (data.spiked(shape, dtype, device, seed) for seed in (1, 2))
    return residual, update, data.noise(gate_shape, gate_dtype, device, 3)


@each_pair
def test_every_value_in_each_operand(device, dtype, gate_dtype):
    def everything(dtype):
        return (
            data.every_value(dtype, device)
            if dtype.itemsize == 2
            else data.random_bytes((2**16,), dtype, device)
        )

    wide = everything(dtype), everything(dtype).roll(12345), everything(gate_dtype).flip(0)
    usual = operands((2**16,), (2**16,), dtype, gate_dtype, device)
    for residual, update, gate in itertools.product(*zip(wide, usual, strict=True)):
        (output,) = check("residual_gate_add", residual, update, gate)
        assert_same_bytes(output, (residual + update * gate).to(dtype), "against eager torch")


@each_pair
def test_every_way_to_broadcast_the_gate(device, dtype, gate_dtype):
    for shape in ((2, 3, 5, 64), (3, 5, 7)):
        gates = {
            kept[skip:]
            for kept in itertools.product(*((1, n) for n in shape))
            for skip in range(len(shape) + 1)
        }
        for gate_shape in sorted(gates):
            call("residual_gate_add", *operands(shape, gate_shape, dtype, gate_dtype, device)).check_out()


@each_pair
def test_gate_cut_from_a_modulation_tensor(device, dtype, gate_dtype):
    residual, update, modulation = operands((2, 33, 3072), (2, 6, 3072), dtype, gate_dtype, device)
    check("residual_gate_add", residual, update, modulation[:, 2:3])
    check("residual_gate_add", residual, update, modulation[:, 2:3].expand_as(update))


@each_pair
def test_widths(device, dtype, gate_dtype):
    for shape in [(rows_for(width), width) for width in WIDTHS] + [LARGE_SHAPES[0]]:
        call("residual_gate_add", *operands(shape, shape[1:], dtype, gate_dtype, device)).check_out()


def test_zero_dimensional_operands(device):
    check("residual_gate_add", *operands((), (), torch.bfloat16, torch.bfloat16, device))


def test_cuda_only_aliases_take_valid_cuda_calls_of_one_dtype(device):
    residual, update, gate = valid = operands((2, 5, 64), (2, 1, 64), torch.bfloat16, torch.bfloat16, device)
    refused = [
        (residual, update, gate.float()),
        (residual, update.half(), gate),
        (residual, update[:1], gate),
        (residual, update, gate[..., :3]),
        (residual, update, gate[None]),
        (residual, update, gate.cpu()),
        (residual.double(), update.double(), gate.double()),
    ]
    if device == "cuda":
        assert quantops.can_use_residual_gate_add_cuda(*valid)
        call("residual_gate_add", *valid).verify(quantops.residual_gate_add_cuda(*valid))
    for args in refused:
        assert not quantops.can_use_residual_gate_add_cuda(*args)
        with pytest.raises(RuntimeError):
            quantops.residual_gate_add_cuda(*args)
