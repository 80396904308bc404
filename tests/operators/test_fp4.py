"""TensorRT-LLM's FP4 operators and tensor_cast's MXFP4 quantizer."""

import numpy as np
import pytest
import torch

import quantops
from tests.oracle.floats import FLT_MAX
from tests.support import data, stress
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.calls import call, check
from tests.support.catalog import E4M3, E8M0
from tests.support.convert import to_torch
from tests.support.formats import GROUP_SIZES, LARGE_SHAPES, WIDTHS, rows_for

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_input_dtype = pytest.mark.parametrize("dtype", [*data.FLOAT_DTYPES, E4M3], ids=str)
each_scale_sharing = pytest.mark.parametrize("per_row", [False, True], ids=["shared", "per_row"])


@each_input_dtype
@pytest.mark.parametrize("swizzled", [False, True], ids=["linear", "swizzled"])
def test_fp4_quantize_shapes(device, dtype, swizzled):
    for shape in (
        (1, 32),
        (3, 96),
        (127, 160),
        (128, 256),
        (129, 2880),
        (2, 3, 50, 64),
        (2, 40000),
        (4097, 256),
    ):
        x = data.spiked(shape, dtype, device, share=0.001)
        each_row = data.noise(shape[:-1], torch.float32, device).abs() * 100
        for global_scale in (
            torch.tensor(37.5, device=device),
            each_row,
            each_row.view(-1),
            each_row[..., None],
        ):
            call("fp4_quantize", x, global_scale, 16, False, swizzled).check_out()
        call("fp4_quantize", x, None, 32, True, swizzled).check_out()
    check(
        "fp4_quantize", data.noise((5, 48), dtype, device), torch.ones(1, device=device), 16, False, swizzled
    )


@pytest.mark.parametrize("dtype", [*data.HALF_DTYPES, E4M3], ids=str)
def test_fp4_quantize_over_every_value(device, dtype):
    x = data.every_value(dtype, device).view(-1, 64)
    for value in (1.0, 0.041, 448.0, 2688 / 3.1, 1e-38, 1e30, 0.0, float("nan")):
        check("fp4_quantize", x, torch.tensor([value], device=device), 16)
    check("fp4_quantize", x, None, 32, True)


def test_e4m3_input_under_global_scales_of_every_magnitude(device):
    x = data.random_bytes((8192, 64), E4M3, device)
    check("fp4_quantize", x, to_torch(stress.magnitudes(8192, torch.float32), device), 16)


def test_mxfp4_ignores_the_global_scale(device):
    check(
        "fp4_quantize", data.noise((4, 64), torch.bfloat16, device), torch.zeros(1, device=device), 32, True
    )


@pytest.mark.parametrize("layout", ["row", "swizzled"])
def test_nvfp4_recipe_round_trips(device, layout):
    x = data.noise((130, 256), torch.bfloat16, device) * 1000
    each_row = quantops.calculate_nvfp4_global_scale(x)
    for global_scale in (each_row, each_row.amin()):
        q, scale = check("fp4_quantize", x, global_scale, 16, False, layout == "swizzled")
        assert scale.max() == 0x7E
        (decoded,) = check("dequantize_groups", q, scale, "nvfp4", None, layout, global_scale)
        assert relative_error(decoded, x) < 0.11


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("swizzled", [False, True], ids=["linear", "swizzled"])
@pytest.mark.parametrize("is_mx", [False, True], ids=["nvfp4", "mxfp4"])
def test_fp4_dequantize_inverts_fp4_quantize(device, is_mx, swizzled):
    for shape in ((256, 4096), (1, 64), (2, 65, 96)):
        x = data.noise(shape, torch.bfloat16, device)
        format = quantops.calculate_nvfp4_global_scale(x).amin(), 32 if is_mx else 16, is_mx, swizzled
        q, scale = quantops.fp4_quantize(x, *format)
        (decoded,) = check("fp4_dequantize", q, scale, *format)
        assert relative_error(decoded, x) < 0.2
        viewed = q.view(torch.float4_e2m1fn_x2), scale.view(E8M0 if is_mx else E4M3)
        assert_same_bytes(quantops.fp4_dequantize(*viewed, *format), decoded)


@each_dtype
def test_global_scale_of_every_magnitude(device, dtype):
    values = (
        data.every_value(dtype, device) if dtype.itemsize == 2 else data.random_bytes((2**16,), dtype, device)
    )
    check("calculate_nvfp4_global_scale", values[:, None])
    check("calculate_nvfp4_global_scale", values.view(-1, 16))


@each_dtype
def test_global_scale_widths(device, dtype):
    for shape in [(rows_for(width), width) for width in WIDTHS] + list(LARGE_SHAPES):
        call("calculate_nvfp4_global_scale", data.spiked(shape, dtype, device, shape[1], 1e-6)).check_out()


@pytest.mark.parametrize("count_dtype", [torch.int32, torch.int64], ids=str)
def test_rows_past_the_token_count_are_not_read(device, count_dtype):
    counts = torch.tensor([0, 2, 5, 6, -3, torch.iinfo(count_dtype).max], dtype=count_dtype, device=device)
    for width in (7, 256, 7168, 40001):
        x = data.noise((6, 5, width), torch.bfloat16, device)
        x[0], x[1, 2:], x[4] = (float("nan"),) * 3
        (scale,) = call("calculate_nvfp4_global_scale", x, counts).check_out()
        assert (scale[1, 2:] == float(FLT_MAX)).all()
        assert scale.amin().item() == np.float32(2688) / np.float32(x.nan_to_num().abs().max().item())
        check("calculate_nvfp4_global_scale", x[1], counts[1:2])


@each_dtype
@each_scale_sharing
def test_dynamic_mxfp4_group_sizes(device, dtype, per_row):
    for shape in ((1,), (77,), (3, 1), (5, 33), (2, 3, 250), (37, 1024), (3, 8200)):
        x = data.spiked(shape, dtype, device, share=1e-4)
        for group_size in GROUP_SIZES[:-1]:
            call("dynamic_quantize_mxfp4", x, group_size, per_row).check_out()


@each_dtype
@each_scale_sharing
def test_dynamic_mxfp4_large_and_wide(device, dtype, per_row):
    for shape in (LARGE_SHAPES[0], (2, 70001), (2, 300000)):
        check("dynamic_quantize_mxfp4", data.spiked(shape, dtype, device, share=1e-6), 32, per_row)


@each_scale_sharing
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_dynamic_mxfp4_over_every_value(device, dtype, per_row):
    x = data.every_value(dtype, device).view(-1, 8).T.contiguous()
    for group_size in (1, 32):
        _, as_e8m0 = check("dynamic_quantize_mxfp4", x, group_size, per_row)
        _, as_bytes = check("dynamic_quantize_mxfp4", x, group_size, per_row, torch.uint8)
        assert_same_bytes(as_e8m0, as_bytes.view(E8M0))


@each_scale_sharing
def test_dynamic_mxfp4_decodes_to_an_even_width(device, per_row):
    for width, group_size in ((256, 32), (250, 7), (33, 32), (75, 8), (64, 1000)):
        x = data.noise((5, width), torch.bfloat16, device)
        (decoded,) = check(
            "dequantize_groups", *check("dynamic_quantize_mxfp4", x, group_size, per_row), "mxfp4", group_size
        )
        assert decoded.shape == (5, width + width % 2)
        assert relative_error(decoded[:, :width], x) < 0.35


@each_scale_sharing
def test_a_spare_nibble_after_a_full_group_decodes(device, per_row):
    x = torch.full((3, 9), 3.0, device=device)
    q, scale = check("dynamic_quantize_mxfp4", x, 3, per_row)
    assert quantops.dequantize_groups(q, scale, "mxfp4", 3).tolist() == [[3.0] * 9 + [0.0]] * 3
