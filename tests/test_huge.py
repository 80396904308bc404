"""More than 2^32 elements through each kernel shape. Run with `-m huge`, in one process."""

import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call
from tests.support.catalog import E4M3, SAMPLES
from tests.support.convert import as_bits

pytestmark = pytest.mark.huge

# A block is as tall as a tile and as a swizzled scale tile, so its results can be cut out of the whole.
BLOCK_ROWS, BLOCKS = 128, 8209


@pytest.fixture(autouse=True)
def release_gpu_memory():
    yield
    torch.cuda.empty_cache()


def checked_blocks(width):
    """The first, one filled like most others, those in which 32-bit offsets wrap, and the last."""
    return sorted({0, 1000, *(limit // (BLOCK_ROWS * width) for limit in (2**30, 2**31, 2**32)), BLOCKS - 1})


def huge_input(width, device):
    x = data.noise((BLOCK_ROWS, width), torch.bfloat16, device).repeat(BLOCKS, 1)
    for block in set(checked_blocks(width)) - {1000}:
        x.view(BLOCKS, BLOCK_ROWS, width)[block] = data.noise((BLOCK_ROWS, width), x.dtype, device, block + 1)
    # The last rows decide every scale that is shared by all rows.
    x[-2], x[-1] = 100 + x[-2].abs(), -90 - x[-1].abs()
    assert x.numel() > 2**32
    return x


def cut(tensor, blocks):
    """The part that belongs to these blocks, or all of a tensor that the rows share."""
    if tensor.dim() == 0 or len(tensor) % BLOCKS:
        return tensor
    size = len(tensor) // BLOCKS
    return torch.cat([as_bits(tensor)[b * size : (b + 1) * size] for b in blocks]).view(tensor.dtype)


def decoder(x, format, group_size, layout):
    q, scale = call("quantize_groups", x, format, group_size, layout).run()
    return call("dequantize_groups", q, scale, format, group_size, layout)


def rotation(x, size):
    heads = x.view(-1, 32, 128)[..., :size]
    return call("rope", heads[:, :30], heads[:, 30:], x[:, : size // 2], x[:, -(size // 2) :])


EVEN, ODD = 4096, 4099
CASES = {
    "elementwise": (EVEN, lambda x: call("relu2", x)),
    "elementwise_one_row": (EVEN, lambda x: call("relu2", x.view(-1))),
    "elementwise_odd_width": (ODD, lambda x: call("residual_gate_add", x, x, x[0])),
    "gated": (EVEN, lambda x: call("silu_and_mul", x)),
    "static": (EVEN, lambda x: call("quantize", x, x[:, :1].float().abs(), None, E4M3)),
    "small_group": (EVEN, lambda x: call("quantize_groups", x, "fp8", 128, "column_tma")),
    "small_group_one_row": (EVEN, lambda x: call("quantize_groups", x.view(-1), "int8")),
    "small_group_swizzled": (EVEN, lambda x: call("quantize_groups", x, "nvfp4", None, "swizzled")),
    "small_group_fused": (EVEN, lambda x: call("act_and_mul_quantize", x, "silu", "fp8")),
    "odd_group": (ODD, lambda x: call("quantize_groups", x, "int8", 97)),
    "more_groups_than_one_launch": (EVEN, lambda x: call("quantize_groups", x, "int8", 2)),
    "odd_shared_groups": (ODD, lambda x: call("dynamic_quantize_mxfp4", x, 33)),
    "long_row": (EVEN, lambda x: call("quantize_groups", x.view(-1, 16 * EVEN), "fp8", -1)),
    "long_norm": (EVEN, lambda x: call("rms_norm", x.view(-1, 16 * EVEN), x[:16].view(-1), 1e-6)),
    "whole_row": (EVEN, lambda x: call("quantize_groups", x, "fp8", -1)),
    "whole_row_asymmetric": (ODD, lambda x: call("dynamic_quantize_asymmetric", x, [1])),
    "global_scale": (EVEN, lambda x: call("calculate_nvfp4_global_scale", x)),
    "norm": (ODD, lambda x: call("rms_norm", x, x[0], 1e-6)),
    "norm_fused": (EVEN, lambda x: call("add_rms_norm_quantize", x, x, x[0], 1e-6, "fp8")),
    "modulated_norm": (
        EVEN,
        lambda x: call("layer_norm_quantize", x, None, 1e-6, "fp8", -1, mod_scale=x, mod_shift=x),
    ),
    "heads": (EVEN, lambda x: rotation(x, 128)),
    "pairs": (EVEN, lambda x: rotation(x, 126)),
    "rotated_search": (EVEN, lambda x: call("quantize_groups", x, "mxfp4", scale_rule="search", hadamard=32)),
    "per_tensor": (EVEN, lambda x: call("dynamic_quantize_symmetric", x, [], out_dtype=E4M3)),
    "per_column": (EVEN, lambda x: call("dynamic_quantize_asymmetric", x, [0])),
    "any_axes": (EVEN, lambda x: call("dynamic_quantize_symmetric", x.view(-1, 64, 64), [0, 2])),
    "short_bands": (EVEN, lambda x: call("dynamic_quantize_symmetric", x.view(-1, 64, 16), [1])),
    "strided_norm": (EVEN, lambda x: call("rms_norm", x.view(-1, 32, 128)[:, 1:], x[0, :128], 1e-6)),
    "transposed": (EVEN, lambda x: call("relu2", x.view(-1, 64, 64).mT)),
    "shared_groups": (EVEN, lambda x: call("dynamic_quantize_mxfp4", x, 32)),
    "tiles": (EVEN, lambda x: call("quantize_tiles", x)),
    "odd_tiles": (ODD, lambda x: call("quantize_tiles", x, 32, 100)),
    "small_tiles": (ODD, lambda x: call("quantize_tiles", x, 8, 5)),
    "dequantize": (EVEN, lambda x: call("dequantize", x.view(torch.int8)[:, :EVEN], x[0], None, x.dtype)),
    "dequantize_groups": (EVEN, lambda x: decoder(x, "mxfp4", None, "swizzled")),
    "dequantize_odd_groups": (ODD, lambda x: decoder(x, "fp8", 97, "row")),
    "dequantize_tiles": (EVEN, lambda x: call("dequantize_tiles", *quantops.quantize_tiles(x))),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks_equal_the_operator_on_those_blocks_alone(device, name):
    width, make = CASES[name]
    blocks, whole = checked_blocks(width), make(huge_input(width, device))
    part = whole.map_tensors(lambda tensor: cut(tensor, blocks))
    results = [cut(result, blocks) for result in whole.run()]
    del whole  # a failure's traceback would keep it alive through the next tests
    assert_same_results(results, part.check(), name)


def test_last_row_of_a_large_gated_activation(device):
    x = torch.ones(65536, 34816, dtype=torch.bfloat16, device=device)
    x[-1] = data.noise((34816,), x.dtype, device)
    assert_same_bytes(quantops.silu_and_mul(x)[-1], quantops.silu_and_mul(x[-1]))


@pytest.mark.parametrize("group_size", [128, -1])
def test_last_of_many_large_experts(device, group_size):
    x = huge_input(EVEN, device)[-1024 * 1026 :].view(1024, 1026, EVEN)
    counts = torch.full((1024,), 1025, device=device)
    results = quantops.quantize_groups(x, "fp8", group_size, row_counts=counts)
    call("quantize_groups", x[-1:], "fp8", group_size, row_counts=counts[-1:]).verify(
        [each[-1:] for each in results]
    )


def test_gathering_the_last_rows(device):
    x = huge_input(EVEN, device)
    indices = torch.tensor([len(x) - 1, 0, len(x) - 3], dtype=torch.int32, device=device)
    call("quantize_groups", x[indices], "fp8").verify(quantops.gather_quantize(x, indices, "fp8"))


@pytest.mark.parametrize("tokens", [1, 200])
def test_last_columns_of_a_product(device, tokens):
    q, scale = quantops.quantize_groups(huge_input(EVEN, device), "int8")
    x = data.noise((tokens, EVEN), torch.bfloat16, device)
    output = quantops.linear(x, q, scale, "int8")
    call("linear", x, q[-BLOCK_ROWS:], scale[-BLOCK_ROWS:], "int8").verify([output[:, -BLOCK_ROWS:]])


def test_rows_more_than_32_bits_apart(device):
    pitch = 2**32 + 64
    memory = torch.empty(2 * pitch + 2**16, dtype=torch.uint8, device=device)

    def far_apart(tensor, offset):
        if tensor.dim() < 2 or tensor.shape[-2] != 2 or tensor.element_size() > 2:
            return tensor
        strides = (1024,) * (tensor.dim() - 2) + (pitch, 1)
        view = memory.view(tensor.dtype).as_strided(tensor.shape, strides, offset // tensor.element_size())
        as_bits(view).copy_(as_bits(tensor))
        return view

    for sample in SAMPLES:
        dense = sample.call(device, rows=2)
        (name, x), (output, *others) = next(iter(dense.inputs.items())), dense.check()
        dense.verify(dense.replace(**{name: far_apart(x, 0)}).run())
        buffers = [far_apart(torch.zeros_like(as_bits(output)).view(output.dtype), 2**15), *others]
        dense.run_out(buffers)
        dense.verify(buffers)
