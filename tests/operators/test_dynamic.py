"""Symmetric and asymmetric quantization over any axes."""

import itertools

import numpy as np
import pytest
import torch

from tests import oracle
from tests.oracle.elements import element_of
from tests.support import data, stress
from tests.support.calls import call, check
from tests.support.catalog import E4M3, E5M2
from tests.support.convert import numpy_dtype
from tests.support.formats import LARGE_SHAPES, WIDTHS, rows_for

SYMMETRIC, ASYMMETRIC = "dynamic_quantize_symmetric", "dynamic_quantize_asymmetric"
KINDS = [(SYMMETRIC, code) for code in (torch.int8, E4M3, E5M2)] + [
    (ASYMMETRIC, c) for c in (torch.int8, torch.uint8)
]

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_kind = pytest.mark.parametrize(("operator", "code"), KINDS, ids=str)
both_operators = pytest.mark.parametrize(("operator", "code"), [KINDS[1], KINDS[4]], ids=str)


@each_kind
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_every_16_bit_value(device, dtype, operator, code):
    values = data.every_value(dtype, device)
    for scale_dtype in data.FLOAT_DTYPES:
        check(operator, values[:, None], [1], scale_dtype, code)
        check(operator, values.view(-1, 64), [1], scale_dtype, code)
        check(operator, values.view(2, -1).flip(0), [0], scale_dtype, code)


@each_kind
@each_dtype
def test_quotients_near_ties_at_every_magnitude(device, dtype, operator, code):
    amax, signed = stress.magnitudes(2048, dtype), code if operator == SYMMETRIC else torch.int8
    for scale_dtype in data.FLOAT_DTYPES:
        # Every row will span -amax to amax, so these are the scales that it gets.
        ends = np.stack([amax, -amax], axis=1)
        scale = getattr(oracle, operator)(ends, [1], numpy_dtype(scale_dtype), numpy_dtype(code))[1]
        x = stress.near_ties(scale, 64, element_of(numpy_dtype(signed)), dtype, device, amax)
        x[:, :2] = data.tensor(ends, dtype, device)
        check(operator, x, [1], scale_dtype, code)
        check(operator, x.T.contiguous(), [0], scale_dtype, code)


@each_kind
def test_every_set_of_axes(device, operator, code):
    for shape, dtype in zip(((3, 4, 5, 32), (5, 1, 7), (130, 3, 24)), data.FLOAT_DTYPES, strict=True):
        x = data.spiked(shape, dtype, device, share=0)
        for count in range(len(shape) + 1):
            for dims in itertools.combinations(range(len(shape)), count):
                call(operator, x, list(dims), out_dtype=code).check_out()
                check(operator, x, [dim - len(shape) for dim in reversed(dims)], dtype, code)


@both_operators
@each_dtype
def test_widths(device, dtype, operator, code):
    for width in WIDTHS:
        x = data.noise((rows_for(width), width), dtype, device, width)
        for dims in ([], [0], [1]):
            call(operator, x, dims, out_dtype=code).check_out()


@both_operators
@pytest.mark.parametrize("dims", [[], [0], [1]], ids=str)
def test_large_inputs(device, dims, operator, code):
    for shape, dtype in zip((*LARGE_SHAPES, (300001, 7)), data.FLOAT_DTYPES, strict=True):
        check(operator, data.noise(shape, dtype, device), dims, out_dtype=code)


@each_kind
def test_columns_of_every_height(device, operator, code):
    for rows in (2, 33, 256, 512, 513, 1100):
        for shape in ((rows, 40), (2, rows, 264)):
            call(
                operator, data.spiked(shape, torch.float16, device, share=1e-5), [-2], out_dtype=code
            ).check_out()


@both_operators
def test_large_input_over_scattered_axes(device, operator, code):
    x = data.noise((9, 130, 17, 104), torch.bfloat16, device)
    for dims in ([1], [0, 2], [1, 3], [0, 1, 3], [2, 3]):
        check(operator, x, dims, out_dtype=code)


@both_operators
@pytest.mark.parametrize("shape", [(7, 33), (64, 512), (1500, 1032)], ids=str)
def test_one_element_anywhere_decides_the_scale(device, shape, operator, code):
    base = data.noise(shape, torch.bfloat16, device)
    corners = ((0, 0), (-1, -1), (shape[0] // 2, -1), (-1, 1))
    for position, value in zip(corners, (1e4, -1e4, float("nan"), -float("inf")), strict=True):
        x = base.clone()
        x[position] = value
        for dims in ([], [0], [1]):
            check(operator, x, dims, out_dtype=code)


@each_kind
def test_one_sided_empty_and_scalar_inputs(device, operator, code):
    x = data.noise((4, 96), torch.float32, device).abs() + 1
    for values in (x, -x, x * 0, x * -0.0, x[:0], x[:, :0]):
        for dims in ([], [0], [1], [0, 1]):
            call(operator, values, dims, out_dtype=code).check_out()
    check(operator, x[0, 0], [], out_dtype=code)


@pytest.mark.parametrize(("shape", "dims"), [((3001, 4096), [0]), ((48, 200_000), [1])], ids=str)
def test_every_step_of_a_long_reduction_counts(device, shape, dims):
    # So large that a GPU's blocks each take several steps, with the many extremes spread over all of them.
    x = data.noise(shape, torch.bfloat16, device)
    check("dynamic_quantize_symmetric", x, dims)
    check("dynamic_quantize_asymmetric", x.float(), dims)
