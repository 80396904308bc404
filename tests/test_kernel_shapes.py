"""A few hundred small calls that reach every kernel shape, producer and sink: the sanitizers' workload.

Tensors are allocated at their exact size, without guard bytes, so that a tool sees any access past them.
"""

import pytest
import torch

from tests.support import data
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check
from tests.support.catalog import FIRST_SAMPLES, SAMPLES, samples_of
from tests.support.convert import as_bits
from tests.support.memory import Guarded

pytestmark = pytest.mark.sanitize

WHOLE_ROW = [
    sample for sample in SAMPLES if "norm" in sample.operator or sample.label in ("rows", "int8_whole_row")
]
SHARED = [sample for sample in SAMPLES if sample.shares_scales]


def misaligned(tensor, offset=1):
    """A copy that starts `offset` elements into its allocation and ends with it."""
    bits = as_bits(tensor)
    return bits.new_empty(bits.numel() + offset)[offset:].view(bits.shape).copy_(bits).view(tensor.dtype)


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_aligned_and_ragged(device, sample):
    sample.call(device, torch.bfloat16, 5, 256).check()
    sample.call(device, torch.float32, 3, 96 if sample.operator == "fp4_quantize" else 138).check()


@pytest.mark.parametrize("sample", FIRST_SAMPLES, ids=str)
def test_misaligned(device, sample):
    sample.call(device, torch.float16, 3, 160).map_tensors(misaligned).check()


@pytest.mark.parametrize("sample", WHOLE_ROW + samples_of("calculate_nvfp4_global_scale")[:1], ids=str)
def test_rows_wider_than_a_warp_and_than_a_block_holds(device, sample):
    for width in (512, 2880, 2882, 18432, 70002):
        sample.call(device, torch.bfloat16, 2, width).check()


@pytest.mark.parametrize("sample", SHARED, ids=str)
def test_reductions_over_several_blocks(device, sample):
    sample.call(device, torch.bfloat16, 300, 520).check()


@pytest.mark.parametrize("shape", [(20, 300), (600, 136), (1100, 40)], ids=str)
def test_scales_down_short_and_tall_columns(device, shape):
    x = data.noise(shape, torch.bfloat16, device)
    check("dynamic_quantize_symmetric", x, [0])
    check("dynamic_quantize_asymmetric", x.float(), [0])
    check("dynamic_quantize_mxfp4", x, 32)
    check("dynamic_quantize_mxfp4", x, 7)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(32, 32), (33, 96), (70, 416), (3, 13, 160)], ids=str)
def test_byte_scales_of_stacked_rows(device, format, shape):
    pairs = [(torch.bfloat16, "column"), (torch.float32, "column_tma"), (torch.bfloat16, "swizzled")]
    for dtype, layout in pairs + [(torch.float16, "packed_tma")] * (format != "nvfp4"):
        x = data.noise(shape, dtype, device)
        check("quantize_groups", x, format, layout=layout)
        check("act_and_mul_quantize", torch.cat([x, x.flip(-1)], -1), "silu", format, layout=layout)


@pytest.mark.parametrize("offset", range(4))
def test_short_chunks_of_every_length_at_every_alignment(device, offset):
    scale = torch.tensor(0.02, device=device)
    for width in range(1, 18):
        # Contiguous rows may be folded into one, so an even number would leave only even lengths.
        x = data.noise((3, width), torch.bfloat16, device)
        quantize = call("quantize", misaligned(x, offset), scale)
        (q,) = quantize.check()
        codes = misaligned(torch.zeros_like(q), offset)
        quantize.run_out([codes])
        assert_same_bytes(codes, q)
        quantize.check_out([Guarded(q.shape, q.dtype, device, (width + 5, 1), offset)])
        check("dequantize", codes, scale, None, torch.bfloat16)


@pytest.mark.parametrize("rows", [90, 150, 200])
def test_grids_of_about_one_wave(device, rows):
    x = data.noise((rows, 2 * 7168), torch.bfloat16, device)
    ids = torch.arange(rows, device=device) % 3 - 1
    check("quantize_groups", x, "fp8")
    call("act_and_mul_quantize", x, "silu", "fp8", expert_ids=ids).check_out()
    call("silu_and_mul", x, ids).check_out()


@pytest.mark.parametrize("tile", [(3, 5), (128, 1), (64, 64), (256, 256)], ids=str)
def test_tiles(device, tile):
    x = data.noise((260, 300), torch.float16, device)
    check("dequantize_tiles", *check("quantize_tiles", x, *tile), *tile)


@pytest.mark.parametrize(("width", "group_size"), [(100, 7), (2880, 1024), (70002, 33000)])
def test_odd_large_and_very_large_groups(device, width, group_size):
    x, counts = data.noise((2, 2, 2 * width), torch.bfloat16, device), torch.tensor([1, 0], device=device)
    row = x[0, :, :width].contiguous()
    check("dequantize_groups", *check("quantize_groups", row, "int8", group_size), "int8", group_size)
    check("dequantize_groups", *check("dynamic_quantize_mxfp4", row, group_size, True), "mxfp4", group_size)
    check("act_and_mul_quantize", x, "silu", "fp8", group_size, row_counts=counts)
    check("rms_norm_quantize", row, row[0], 1e-6, "fp8", group_size)
    check("calculate_nvfp4_global_scale", x, counts)
    check("dynamic_quantize_asymmetric", x, [])


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((700, 3, 50), [1]),
        ((1500, 5), [0]),
        ((2, 20001, 3), [1]),
        ((300, 4, 64), [0, 2]),
        ((70, 5, 9), [0, 2]),
    ],
    ids=str,
)
def test_thin_bands_and_kept_axes_between_reduced_ones(device, shape, dims):
    check("dynamic_quantize_symmetric", data.spiked(shape, torch.bfloat16, device, share=1e-5), dims)
    check("dynamic_quantize_asymmetric", data.noise(shape, torch.float32, device), dims)


@pytest.mark.parametrize("shape", [(2, 136, 264), (3, 131, 17)], ids=str)
def test_transpositions(device, shape):
    for dtype in (torch.bfloat16, torch.float32):
        check("relu2", data.noise(shape, dtype, device).mT)
    check("dequantize", data.random_bytes(shape, torch.int8, device).mT, torch.ones(1, device=device))


@pytest.mark.parametrize("width", [40, 128, 2048, 2050])
def test_rows_with_three_strides(device, width):
    x, weight = (
        data.noise((2, 3, 5, width), torch.bfloat16, device).transpose(1, 2),
        data.noise((width,), torch.bfloat16, device),
    )
    check("add_rms_norm", x, x, weight, 1e-6)
    check("rms_norm_quantize", x, weight, 1e-6, "fp8", -1, "column_tma")
    check("quantize_groups", x, "nvfp4")


def test_many_long_rows(device):
    x = data.noise((70, 33000), torch.bfloat16, device)
    check("add_rms_norm", x, x.flip(0), x[0], 1e-6)


@pytest.mark.parametrize("width", [64, 138, 3072, 18432, 40000])
def test_norms_with_every_operand(device, width):
    for dtype in (torch.bfloat16, torch.float32):
        x, residual = (data.noise((2, 3, width), each, device) for each in (torch.bfloat16, dtype))
        shapes = {"bias": (width,), "mod_scale": (2, 1, width), "mod_shift": x.shape, "gate": (3, 1)}
        operands = {name: data.noise(shape, dtype, device, 1) for name, shape in shapes.items()}
        check("add_layer_norm", x, residual, operands["bias"], 1e-6, **operands)
        check("add_rms_norm_quantize", x, residual, None, 1e-6, "fp8", -1, **operands)


@pytest.mark.parametrize(("size", "half"), [(64, 32), (80, 16), (128, 64), (1024, 512), (37, 11)])
def test_rotations_at_both_ends_of_a_table_and_outside_it(device, size, half):
    q, k = (data.noise((5, heads, size), torch.bfloat16, device) for heads in (3, 1))
    positions, weight = torch.tensor([0, 3, -1, 4, 2**40], device=device), q[0, 0].clone()
    for dtype, interleaved in ((torch.bfloat16, False), (torch.float32, True)):
        cos, sin = (data.noise((4, half), dtype, device, seed) for seed in (1, 2))
        check("rope", q, k, cos, sin, positions, interleaved)
        check("qk_norm_rope", q, k, weight, weight, 1e-6, cos, sin, positions, interleaved)
