"""SGLang's group quantizer."""

import itertools

import numpy as np
import pytest
import torch

import quantops
from tests.oracle import scales
from tests.oracle.elements import element_of
from tests.oracle.layouts import ceil_div
from tests.support import data, stress
from tests.support.asserts import assert_same_results
from tests.support.calls import call
from tests.support.catalog import E4M3, E5M2, E8M0, scale_buffer
from tests.support.convert import numpy_dtype
from tests.support.formats import GROUP_SIZES, LARGE_SHAPES, WIDTHS, rows_for
from tests.support.memory import PLACEMENTS

CODES = (E4M3, E5M2, torch.int8)
SCALE_FORMS = ((torch.float32, False), *((d, True) for d in (torch.float32, torch.uint8, E8M0, torch.int32)))

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_code = pytest.mark.parametrize("code", CODES, ids=str)


def group_quant(x, code, group_size, form=SCALE_FORMS[0], layout="row", eps=1e-10, limits=None):
    (scale_dtype, ue8m0), element = form, element_of(numpy_dtype(code))
    groups = ceil_div(x.shape[-1], group_size * (4 if scale_dtype == torch.int32 else 1))
    scale = scale_buffer((*x.shape[:-1], groups), scale_dtype, x.device, layout)
    q = torch.empty(x.shape, dtype=code, device=x.device)
    limits = limits or (float(element.lowest), float(element.qmax))
    return call("per_token_group_quant_8bit", x, q, scale, group_size, eps, *limits, ue8m0)


@each_code
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_every_16_bit_value(device, dtype, code):
    x = data.every_value(dtype, device).view(-1, 512)
    for group_size in (1, 16, 128):
        for form in SCALE_FORMS[:2]:
            group_quant(x, code, group_size, form, eps=0.0).check()


@each_code
@each_dtype
def test_quotients_near_ties_at_every_magnitude(device, dtype, code):
    element, amax = element_of(numpy_dtype(code)), stress.magnitudes(4096, dtype)
    for rule, form in zip(("exact", "ceil"), SCALE_FORMS, strict=False):
        scale = scales.float_scale(amax.astype(np.float32), rule, element.qmax, 0)
        x = stress.near_ties(scale, 128, element, dtype, device, amax)
        group_quant(x.view(-1, 1024), code, 128, form, eps=0.0).check()


@each_code
@each_dtype
def test_every_scale_form_and_stride(device, dtype, code):
    x = data.spiked((2, 7, 704), dtype, device)
    for form in SCALE_FORMS:
        for layout in ("row", "column", "column_tma"):
            group_quant(x, code, 128, form, layout).check_out()
        quantizer = group_quant(x, code, 64, form)
        for placement in PLACEMENTS:
            quantizer.check_out([quantizer.buffers()[0], quantizer.buffers(placement)[1]])


@each_code
def test_widths_and_group_sizes(device, code):
    for width in WIDTHS:
        x = data.spiked((rows_for(width), width), torch.bfloat16, device, width, share=1e-4)
        group_quant(x, code, 128).check_out()
    x = data.spiked((5, 3072), torch.float16, device, share=1e-4)
    for group_size in GROUP_SIZES[:-1]:
        group_quant(x, code, group_size).check_out()
        group_quant(x, code, group_size, SCALE_FORMS[-1], "packed_tma").check_out()


@each_code
def test_large_input(device, code):
    x = data.spiked(LARGE_SHAPES[0], torch.bfloat16, device, share=1e-5)
    group_quant(x, code, 128, layout="column_tma").check()


@each_code
@each_dtype
def test_limits_and_eps(device, dtype, code):
    x = data.spiked((9, 512), dtype, device, finite=True)
    for limits in ((-224.0, 224.0), (-1.0, 100.3), (-0.3, 0.3), (-1e5, 1e5), (-500.0, 17.0), (-1e-30, 1e30)):
        for eps in (0.0, 1e-10, 3.7, 1e30):
            for form in SCALE_FORMS[:2]:
                group_quant(x, code, 64, form, eps=eps, limits=limits).check()


@each_code
@each_dtype
def test_eps_of_every_magnitude_with_the_usual_options(device, dtype, code):
    element, amax = element_of(numpy_dtype(code)), stress.magnitudes(512, dtype)
    for eps in (1e-45, 2.0**-100, 2.0**-49, 2.0**-48, 1e-10, 2.0**48, 2.0**49, 2.0**100):
        scale = scales.float_scale(amax.astype(np.float32), "exact", element.qmax, eps)
        x = stress.near_ties(scale, 128, element, dtype, device, amax)
        x[0] = 0
        group_quant(x, code, 128, eps=eps).check()


def test_a_lower_limit_of_zero_drops_negative_values(device):
    x = data.noise((4, 256), torch.bfloat16, device)
    q, _ = group_quant(x, torch.int8, 128, limits=(0.0, 127.0)).check()
    assert q.min() == 0


def test_alias_returns_its_buffers(device):
    quantizer = group_quant(data.noise((4, 256), torch.bfloat16, device), E4M3, 128)
    q, scale = quantops.per_token_group_quant_8bit(*quantizer.args[:-1])
    assert q is quantizer.arguments["output_q"] and scale is quantizer.arguments["output_s"]
    quantizer.verify((q, scale))


@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("mode", [None, "legacy", "dense"])
def test_the_newer_signature_in_each_layout_and_with_skipped_rows(device, dtype, mode):
    x, ids = data.spiked((2, 7, 1536), dtype, device), torch.arange(14, device=device) % 5
    skipping = (
        {},
        {"masked_m": ids[2:4]},
        {"sorted_token_ids": ids, "num_tokens_post_padded": ids[4:5] + 7, "num_valid_tokens": 4},
    )
    scales = ({}, {"scale_ue8m0": True}, {"out_dtype": torch.int8})
    fusing = {"fuse_silu_and_mul": True, "silu_and_mul_mode": mode} if mode else {}
    for size, columns, rows, scale in itertools.product((16, 128, 256), (False, True), skipping, scales):
        quantizer = call(
            "per_token_group_quant", x, size, column_major_scales=columns, **rows, **scale, **fusing
        )
        quantizer.check()
        quantizer.check_out()


def test_the_newer_function_takes_its_format_from_the_buffers(device):
    x = data.noise((5, 768), torch.bfloat16, device)
    for format, rule, layout in (
        ("int8", "exact", "column"),
        ("fp8", "ceil", "row"),
        ("fp8", "ceil", "packed_tma"),
    ):
        expected = quantops.quantize_groups(x, format, 128, layout, rule)
        q, scale = (torch.empty_like(each) for each in expected)
        returned = quantops.per_token_group_quant(x, q, scale, scale_ue8m0=rule == "ceil", expected_m=3)
        assert returned[0] is q and returned[1] is scale
        assert_same_results(returned, expected)
    with pytest.raises(RuntimeError, match="output_s, without scale_ue8m0"):
        quantops.per_token_group_quant(x, q, scale)
    with pytest.raises(RuntimeError, match="output_q to be int8"):
        quantops.per_token_group_quant(x, q, scale, scale_ue8m0=True, out_dtype=torch.int8)
    for one in ({"output_q": q}, {"output_s": scale}):
        with pytest.raises(RuntimeError, match="output_q and output_s or neither"):
            quantops.per_token_group_quant(x, **one)
