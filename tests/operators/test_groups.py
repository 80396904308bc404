"""`quantize_groups` and `dequantize_groups`."""

import numpy as np
import pytest
import torch

from tests.oracle import scales
from tests.oracle.groups import FORMATS, SEARCHES
from tests.support import data, stress
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.calls import call, check
from tests.support.catalog import E4M3, E5M2, E8M0, samples_of
from tests.support.convert import to_torch
from tests.support.formats import (
    ANY_GROUP_FORMATS,
    FP4_FORMATS,
    GROUP_SIZES,
    LARGE_SHAPES,
    WIDTHS,
    layouts_of,
    options_of,
    rows_for,
    width_for,
)
from tests.support.misuse import assert_refused

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_format = pytest.mark.parametrize("format", FORMATS)


def round_trip(x, format, group_size=None, layout="row", scale_rule=None, global_scale=None):
    """Checks the quantizer and then the dequantizer, each into guarded buffers."""
    q, scale = call("quantize_groups", x, format, group_size, layout, scale_rule, global_scale).check_out()
    call("dequantize_groups", q, scale, format, group_size, layout, global_scale, x.dtype).check_out()


@each_format
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_every_16_bit_value(device, dtype, format):
    values = data.every_value(dtype, device)
    as_largest = torch.stack([values, *(values * fraction for fraction in (0.7, -0.3, 0.11))], -1).repeat(
        1, 8
    )
    for rule in FORMATS[format].rules:
        round_trip(values.view(-1, 512), format, scale_rule=rule)
        check(
            "quantize_groups", as_largest.view(-1, 512), format, 16 if format == "nvfp4" else 32, "row", rule
        )


@each_dtype
@pytest.mark.parametrize("format", [*ANY_GROUP_FORMATS, "mxfp8", "mxfp4"])
def test_quotients_near_ties_at_every_magnitude(device, dtype, format):
    element, amax = FORMATS[format].element, stress.magnitudes(4096, dtype)
    for rule in (rule for rule in FORMATS[format].rules if rule not in SEARCHES):
        if format in ANY_GROUP_FORMATS:
            scale, sizes = scales.float_scale(amax.astype(np.float32), rule, element.qmax), (128, 25)
        else:
            scale = scales.power_of_two_scale(
                amax.astype(np.float32), rule, element.qmax, element.mantissa_bits
            )
            sizes = (32,)
        for size in sizes:
            round_trip(stress.near_ties(scale, size, element, dtype, device, amax), format, size, "row", rule)


@each_dtype
def test_nvfp4_quotients_near_ties_with_global_scales_of_every_magnitude(device, dtype):
    amax = stress.magnitudes(2**15, dtype)
    # Most global scales put the stored scale in E4M3's range, on or beside a tie; the rest are arbitrary.
    stored = stress.near_ties(np.ones(1), amax.size, FORMATS["fp8"].element, torch.float32, "cpu")[0].abs()
    global_scale = (stored * 6 / torch.from_numpy(amax.astype(np.float32))).numpy()
    global_scale[::8] = stress.magnitudes(amax.size // 8, torch.float32, 5)
    scale = scales.decode_nvfp4_scale(
        scales.encode_nvfp4_scale(amax.astype(np.float32), global_scale), global_scale
    )
    x = stress.near_ties(scale, 16, FORMATS["nvfp4"].element, dtype, device, amax)
    round_trip(x, "nvfp4", global_scale=to_torch(global_scale, device))


@each_dtype
def test_nvfp4_with_one_extreme_or_invalid_global_scale(device, dtype):
    x = data.spiked((8, 256), dtype, device, share=0.02)
    for value in (1e-45, 2.0**-126, 1e-20, 0.37, 2688.0, 1e20, 3.4e38, 0.0, -0.0, -1.0, np.inf, np.nan):
        round_trip(x, "nvfp4", global_scale=data.tensor(value, torch.float32, device))


@each_format
@each_dtype
def test_every_layout_and_rule(device, dtype, format):
    for shape in ((1, 128), (5, 290), (129, 640), (2, 3, 67, 96), (256, 512)):
        x = data.spiked(shape, dtype, device, share=0.001)
        for options in options_of(format):
            round_trip(x, format, **options)
        for options in layouts_of(format):
            check("quantize_groups", x, format, **options)


@each_format
def test_one_dimension(device, format):
    for options in layouts_of(format):
        if options["layout"] in ("row", "swizzled"):
            round_trip(data.noise((330,), torch.bfloat16, device), format, **options)


@each_format
@each_dtype
def test_widths(device, dtype, format):
    layouts = layouts_of(format)
    for index, width in enumerate(WIDTHS):
        x = data.spiked((rows_for(width), width_for(format, width)), dtype, device, width, share=1e-4)
        round_trip(x, format, **layouts[index % len(layouts)])
        if format in ANY_GROUP_FORMATS:
            round_trip(x, format, -1)


@each_dtype
@pytest.mark.parametrize("format", ANY_GROUP_FORMATS)
def test_group_sizes(device, dtype, format):
    for width in (100, 1000, 2880, 12288):
        x = data.spiked((5, width), dtype, device, width, share=1e-4)
        for group_size in GROUP_SIZES:
            round_trip(x, format, group_size)
            round_trip(x, format, group_size, "packed_tma", "ceil")


@each_format
@each_dtype
def test_large_inputs(device, dtype, format):
    tall, wide = (data.spiked(shape, dtype, device, share=1e-5) for shape in LARGE_SHAPES)
    round_trip(tall, format, layout="column_tma" if format in ANY_GROUP_FORMATS else "swizzled")
    check("quantize_groups", wide, format, -1 if format in ANY_GROUP_FORMATS else None)


def every_code_under_each_scale(format, scale, device):
    """Rows of all 256 code bytes, and for each row one of `scale` for all of its groups."""
    dtype = {"int8": torch.int8, "fp8": E4M3, "mxfp8": E4M3}.get(format, torch.uint8)
    groups = (512 if format in FP4_FORMATS else 256) // FORMATS[format].group_size
    q = data.every_value(torch.uint8, device).repeat(len(scale), 1).view(dtype)
    return q, to_torch(np.repeat(scale[:, None], groups, 1), device)


@each_format
@each_dtype
def test_every_code_decodes_under_every_scale(device, dtype, format):
    q, scale = every_code_under_each_scale(format, np.arange(256, dtype=np.uint8), device)
    check("dequantize_groups", q, scale, format, out_dtype=dtype)
    if format == "nvfp4":
        for global_scale in stress.magnitudes(16, torch.float32):
            check("dequantize_groups", q, scale, format, None, "row", to_torch(global_scale, device), dtype)
    if format in ANY_GROUP_FORMATS:
        q, scale = every_code_under_each_scale(format, stress.magnitudes(1024, torch.float32), device)
        check("dequantize_groups", q, scale, format, out_dtype=dtype)
    if format == "fp8":
        check("dequantize_groups", q.view(E5M2), scale, format, out_dtype=dtype)


@pytest.mark.parametrize("format", ["mxfp8", *FP4_FORMATS])
def test_dequantize_takes_other_dtypes_of_the_same_bytes(device, format):
    q, scale = check("quantize_groups", data.noise((6, 160), torch.bfloat16, device), format)
    (expected,) = check("dequantize_groups", q, scale, format)
    for codes in (q, q.view(torch.float4_e2m1fn_x2) if format in FP4_FORMATS else q):
        for scale_dtype in (torch.uint8, E4M3 if format == "nvfp4" else E8M0):
            for shaped in (scale, scale.view(-1)):
                assert_same_bytes(
                    *check("dequantize_groups", codes, shaped.view(scale_dtype), format), expected
                )


@pytest.mark.parametrize("format", ["mxfp8", *FP4_FORMATS])
def test_a_flat_scale_that_fits_two_layouts_is_refused(device, format):
    q, scale = check("quantize_groups", data.noise((256, 128), torch.bfloat16, device), format)
    x = data.noise((1, 128), torch.bfloat16, device)
    for valid in (call("dequantize_groups", q, scale, format), call("linear", x, q, scale, format)):
        assert_refused(valid, "scale.*reshape.*layout", scale=scale.view(-1))


@pytest.mark.parametrize(
    ("format", "shape", "flat", "layout"),
    [
        ("nvfp4", (128, 64), True, "row"),
        ("nvfp4", (128, 64), False, None),
        ("nvfp4", (127, 64), True, None),
        ("nvfp4", (128, 48), True, None),
        ("nvfp4", (0, 64), True, None),
        ("fp8", (128, 512), True, None),
    ],
)
def test_a_scale_with_one_reading_is_read(device, format, shape, flat, layout):
    q, scale = check("quantize_groups", data.noise(shape, torch.bfloat16, device), format)
    check("dequantize_groups", q, scale.view(-1) if flat else scale, format, layout=layout)


@pytest.mark.parametrize("sample", samples_of("per_token_group_quant_8bit"), ids=str)
def test_dequantize_reads_sglang_results(device, sample):
    quantizer = sample.call(device)
    q, scale = quantizer.check()
    format, layout = (
        "int8" if q.dtype == torch.int8 else "fp8",
        "packed_tma" if scale.dtype == torch.int32 else "row",
    )
    (decoded,) = check("dequantize_groups", q, scale, format, quantizer.arguments["group_size"], layout)
    assert relative_error(decoded, quantizer.args[0]) < 0.08


@pytest.mark.parametrize(
    ("format", "largest"), [("int8", 0.015), ("fp8", 0.03), ("mxfp8", 0.03), ("nvfp4", 0.11), ("mxfp4", 0.14)]
)
def test_round_trip_is_as_accurate_as_the_format(device, format, largest):
    x = data.noise((64, 512), torch.bfloat16, device)
    (decoded,) = check("dequantize_groups", *check("quantize_groups", x, format), format)
    assert largest / 4 < relative_error(decoded, x) < largest


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_shares_a_zero_dimensional_scale(device, format):
    for shape in ((6,), (3, 250), (2, 3, 4096)):
        q, scale = check("quantize_groups", data.noise(shape, torch.bfloat16, device), format)
        check("dequantize_groups", q, scale.flatten()[0], format)
