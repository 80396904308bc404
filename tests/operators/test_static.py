"""`quantize` and `dequantize`, with given scales and offsets."""

import itertools

import numpy as np
import pytest
import torch

from tests.oracle.elements import element_of
from tests.support import data, stress
from tests.support.calls import call, check
from tests.support.catalog import E4M3, E5M2
from tests.support.convert import numpy_dtype, to_torch
from tests.support.formats import LARGE_SHAPES, WIDTHS, rows_for

INTEGER_CODES = (torch.int8, torch.uint8)
ODD_SCALES = (1.0, 0.1, 3.0, -0.7, 2.0**-126, 1e-40, 2.0**127, 3.3e38, 0.0, -0.0, np.inf, np.nan)

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_code = pytest.mark.parametrize("code", [*INTEGER_CODES, E4M3, E5M2], ids=str)


def offsets(shape, code, device, dtype=torch.int32):
    values = np.random.default_rng(1).integers(-100, 100, shape)
    return data.tensor(values, dtype, device) if code in INTEGER_CODES else None


def round_trip(x, scale, offset, code):
    (q,) = call("quantize", x, scale, offset, code).check_out()
    call("dequantize", q, scale, offset, x.dtype).check_out()


@each_code
@each_dtype
def test_every_value_under_ordinary_and_odd_scales(device, dtype, code):
    x = data.every_value(dtype, device) if dtype.itemsize == 2 else data.random_bytes((2**16,), dtype, device)
    for value in ODD_SCALES:
        scale = data.tensor(value, torch.float32, device)
        check("quantize", x, scale, None, code)
        check("quantize", x.view(-1, 256), scale.repeat(256), offsets((256,), code, device), code)


@each_code
@each_dtype
def test_quotients_near_ties_under_scales_of_every_magnitude(device, dtype, code):
    scale = stress.magnitudes(4096, torch.float32)
    x = stress.near_ties(scale, 128, element_of(numpy_dtype(code)), dtype, device)
    scale = to_torch(scale, device)
    check("quantize", x, scale[:, None], offsets((4096, 1), code, device), code)
    check("quantize", x.T.contiguous(), scale, None, code)


@each_code
@each_dtype
def test_every_code_decodes(device, dtype, code):
    scale = to_torch(np.concatenate([stress.magnitudes(500, torch.float32), np.float32(ODD_SCALES)]), device)
    q = data.every_value(torch.uint8, device).repeat(len(scale), 1).view(code)
    check("dequantize", q, scale[:, None], None, dtype)
    check("dequantize", q, scale[:, None], offsets((len(scale), 1), code, device), dtype)


@each_code
def test_every_way_to_broadcast(device, code):
    for shape in ((3, 4, 64), (2, 5, 7)):
        x = data.spiked(shape, torch.bfloat16, device)
        shapes = sorted(
            {kept[skip:] for kept in itertools.product(*((1, n) for n in shape)) for skip in range(4)}
        )
        for scale_shape, other_shape in zip(shapes, reversed(shapes), strict=True):
            scale = data.noise(scale_shape, torch.float32, device).abs() / 8
            round_trip(x, scale, offsets(scale_shape, code, device), code)
            round_trip(x, scale, offsets(other_shape, code, device), code)


@each_dtype
def test_scale_and_offset_dtypes(device, dtype):
    x = data.noise((6, 80), dtype, device)
    integers = (*INTEGER_CODES, torch.int16, torch.int32, torch.int64)
    for scale_dtype, offset_dtype, shape in itertools.product(
        data.FLOAT_DTYPES, integers, ((), (6, 1), (80,))
    ):
        scale = data.noise(shape, scale_dtype, device).abs()
        round_trip(x, scale, offsets(shape, torch.int8, device, offset_dtype), torch.int8)


def test_offsets_too_large_for_float32_round_first(device):
    offset = torch.tensor([2**24 + 1, -(2**24) - 3, 2**31 - 1, 2**40 + 1, -(2**62), 2**63 - 1], device=device)
    x = torch.arange(-64, 64, device=device)[:, None] - offset.float()
    round_trip(x, torch.ones((), device=device), offset, torch.int8)


@each_code
@each_dtype
def test_widths(device, dtype, code):
    for index, shape in enumerate([(rows_for(width), width) for width in WIDTHS]):
        scale_shape = ((), (shape[0], 1), shape[1:])[(index + dtype.itemsize) % 3]
        scale = data.noise(scale_shape, torch.float32, device).abs() / 8
        round_trip(data.spiked(shape, dtype, device), scale, offsets(scale_shape, code, device), code)


@pytest.mark.parametrize("code", [torch.uint8, E4M3], ids=str)
def test_large_input(device, code):
    x = data.spiked(LARGE_SHAPES[0], torch.bfloat16, device)
    for shape in ((), (x.shape[0], 1), x.shape[1:]):
        round_trip(x, data.noise(shape, torch.float32, device).abs() / 8, offsets(shape, code, device), code)


def test_zero_dimensional_input(device):
    round_trip(torch.tensor(2.5, device=device), torch.tensor(0.2, device=device), None, torch.int8)
