"""The Hadamard transform, alone and before every quantizer."""

import pytest
import torch

import quantops
from tests.oracle.groups import FORMATS
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, check
from tests.support.formats import HADAMARD_SIZES
from tests.support.misuse import assert_refused

each_size = pytest.mark.parametrize("size", HADAMARD_SIZES)


@each_size
@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
def test_bytes(device, size, dtype):
    for shape in ((size,), (3, 5 * size), (2, 70, 2304)):
        check("hadamard_transform", data.spiked(shape, dtype, device, share=0.001), size)
    check("hadamard_transform", data.random_bytes((9, 1024), dtype, device), size)


@each_size
def test_it_is_sylvesters_matrix(device, size):
    index = torch.arange(size)
    signs = torch.tensor([(-1.0) ** bits.bit_count() for bits in range(size)])[index[:, None] & index]
    assert_same_bytes(quantops.hadamard_transform(torch.eye(size, device=device), size), signs * size**-0.5)


@each_size
def test_rotating_both_sides_keeps_a_product(device, size):
    x, weight = (data.noise((8, 256), torch.float32, device, seed) for seed in (0, 1))
    rotated = [quantops.hadamard_transform(each, size).double() for each in (x, weight)]
    torch.testing.assert_close(rotated[0] @ rotated[1].T, x.double() @ weight.double().T, rtol=0, atol=1e-3)


def test_in_place(device):
    x = data.noise((5, 2304), torch.bfloat16, device)
    expected = quantops.hadamard_transform(x, 128)
    torch.ops.quantops.hadamard_transform.out(x, 128, output=x)
    assert_same_bytes(x, expected)


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("width", [64, 2880, 18432])
def test_fused_equals_unfused(device, size, width):
    x, counts = data.noise((2, 3, width), torch.bfloat16, device), torch.tensor([2, 3], device=device)
    options = [{"format": format} for format in FORMATS]
    options += [{"format": "int8", "group_size": group_size} for group_size in (-1, 24, 32, 96, 192, 1000)]
    options += [{"format": "fp8", "static_scale": torch.tensor(0.1, device=device)}]
    for format in options:
        assert_same_results(
            check("quantize_groups", x, **format, hadamard=size),
            call("quantize_groups", quantops.hadamard_transform(x, size), **format).run(),
        )
        call("act_quantize", x, "relu2", **format, hadamard=size, row_counts=counts).check_out()
        check("gather_quantize", x[0], counts, **format, hadamard=size)
        check("act_and_mul_quantize", x, "silu", **format, hadamard=size, up=x.flip(0), row_counts=counts)
        check("add_rms_norm_quantize", x, x.flip(0), x[0, 0], 1e-6, **format, hadamard=size)
        check("layer_norm_quantize", x.float(), None, 1e-6, **format, hadamard=size)


def test_a_group_longer_than_a_block_holds(device):
    check("quantize_groups", data.noise((2, 1 << 18), torch.bfloat16, device), "fp8", -1, hadamard=128)


@pytest.mark.parametrize("size", [-16, 1, 8, 48, 128, 256])
def test_bad_sizes(device, size):
    x = data.noise((2, 192), torch.bfloat16, device)
    assert_refused(call("hadamard_transform", x, 32), "size", size=size)
    assert_refused(call("quantize_groups", x, "fp8"), "hadamard", hadamard=size)
