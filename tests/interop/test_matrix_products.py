"""Results go straight into torch's 8-bit matrix products."""

import pytest
import torch
from torch.nn import functional

import quantops
from tests.support import data
from tests.support.asserts import relative_error
from tests.support.catalog import E4M3

pytestmark = pytest.mark.cuda

each_depth = pytest.mark.parametrize("depth", [512, 576, 768, 4096])


def operands(depth):
    return data.noise((256, depth), torch.bfloat16, "cuda", 1), data.noise(
        (384, depth), torch.bfloat16, "cuda", 2
    )


def assert_product(product, decoded, original, accuracy):
    """The product is that of the decoded operands, and near that of the original ones."""
    # Hopper's FP8 tensor cores accumulate with fewer bits than float32, and the output is bfloat16.
    assert relative_error(product, decoded[0].double() @ decoded[1].double().T) < 0.005
    assert relative_error(product, original[0].double() @ original[1].double().T) < accuracy


@pytest.mark.hopper
@each_depth
def test_row_wise_scaled_mm(depth):
    x, weight = operands(depth)
    x_q, x_scale = quantops.quantize_groups(x, "fp8", -1)
    w_q, w_scale = quantops.dynamic_quantize_symmetric(weight, [1], out_dtype=E4M3)
    rows = functional.ScalingType.RowWise
    product = functional.scaled_mm(x_q, w_q.T, x_scale, rows, w_scale.T, rows)
    assert_product(
        product, (quantops.dequantize(x_q, x_scale), quantops.dequantize(w_q, w_scale)), (x, weight), 0.05
    )


@pytest.mark.hopper
@each_depth
def test_block_wise_scaled_mm(depth):
    x, weight = operands(depth)
    x_q, x_scale = quantops.quantize_groups(x, "fp8", 128, "column")
    w_q, w_scale = quantops.quantize_tiles(weight)
    padded = functional.pad(w_scale, (0, -w_scale.shape[1] % 4))
    kinds = functional.ScalingType
    product = functional.scaled_mm(
        x_q, w_q.T, x_scale, kinds.BlockWise1x128, padded.T, kinds.BlockWise128x128
    )
    decoded = (
        quantops.dequantize_groups(x_q, x_scale, "fp8", 128, "column", None, torch.float32),
        quantops.dequantize_tiles(w_q, w_scale, out_dtype=torch.float32),
    )
    assert_product(product, decoded, (x, weight), 0.05)


@each_depth
def test_int_mm(depth):
    x, weight = operands(depth)
    x_q, x_scale = quantops.quantize_groups(x, "int8", -1)
    w_q, w_scale = quantops.dynamic_quantize_symmetric(weight, [1])
    sums = torch._int_mm(x_q, w_q.T)
    assert torch.equal(sums.double(), x_q.double() @ w_q.double().T)
    decoded = quantops.dequantize(x_q, x_scale), quantops.dequantize(w_q, w_scale)
    assert_product(sums * x_scale * w_scale.T, decoded, (x, weight), 0.04)
