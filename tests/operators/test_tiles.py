"""`quantize_tiles` and `dequantize_tiles`."""

import numpy as np
import pytest
import torch

from tests.oracle import elements, scales
from tests.support import data, stress
from tests.support.calls import call, check

TILES = ((1, 1), (3, 5), (1, 128), (128, 1), (16, 32), (64, 64), (128, 128), (256, 256))

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_rule = pytest.mark.parametrize("rule", ["exact", "ceil"])


def round_trip(x, tile, rule="exact"):
    q, scale = call("quantize_tiles", x, *tile, rule).check_out()
    call("dequantize_tiles", q, scale, *tile, x.dtype).check_out()


@each_dtype
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_ragged_edges_and_stacked_experts(device, dtype, tile):
    for index, shape in enumerate(((1, 1), (7, 13), (256, 512), (129, 257), (300, 576), (2, 3, 130, 136))):
        round_trip(data.spiked(shape, dtype, device, index, share=1e-5), tile, ("exact", "ceil")[index % 2])


@each_rule
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_every_16_bit_value(device, dtype, rule):
    values = data.every_value(dtype, device)
    for tile in ((1, 1), (2, 16)):
        round_trip(values.view(-1, 32), tile, rule)
    round_trip(values.nan_to_num().view(-1, 128), (128, 128), rule)


@each_rule
@each_dtype
def test_quotients_near_ties_at_every_magnitude(device, dtype, rule):
    for tile, count in (((128, 128), 48), ((4, 16), 2048)):
        amax = stress.magnitudes(count, dtype)
        scale = scales.float_scale(amax.astype(np.float32), rule, 448)
        x = stress.near_ties(scale, tile[0] * tile[1], elements.E4M3, dtype, device, amax)
        round_trip(x.view(count, *tile), tile, rule)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_spoils_only_its_tile(device, value):
    x = data.noise((300, 384), torch.bfloat16, device)
    x[255, 128] = value
    q, scale = check("quantize_tiles", x)
    assert scale.isnan().nonzero().tolist() == [[1, 1]]
    assert check("dequantize_tiles", q, scale)[0].isnan().sum() == 128 * 128


@each_dtype
def test_large_weight(device, dtype):
    round_trip(data.noise((1100, 2880), dtype, device), (128, 128))
