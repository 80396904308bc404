"""Fused operators give the bytes of their producer followed by `quantize_groups`."""

import numpy as np
import pytest
import torch

import quantops
from tests.oracle.groups import FORMATS
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, signature
from tests.support.catalog import E4M3
from tests.support.convert import as_bits
from tests.support.formats import (
    ACTIVATIONS,
    ANY_GROUP_FORMATS,
    GATED_ACTIVATIONS,
    GROUP_SIZES,
    WIDTHS,
    layouts_of,
    options_of,
    rows_for,
    width_for,
)
from tests.support.memory import PLACEMENTS, place

PRODUCERS = (
    *(f"act:{name}" for name in ACTIVATIONS),
    *(f"act_and_mul:{name}" for name in GATED_ACTIVATIONS),
    "rms_norm:",
    "add_rms_norm:",
)
PRODUCER_FAMILIES = ("act:gelu", "act_and_mul:silu", "act_and_mul:swiglu_oai", "rms_norm:", "add_rms_norm:")

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_format = pytest.mark.parametrize("format", FORMATS)
each_producer = pytest.mark.parametrize("producer", PRODUCERS)
each_family = pytest.mark.parametrize("producer", PRODUCER_FAMILIES)


def fusion(producer, shape, dtype, device, share=1e-4):
    """A fused call into FP8 whose intermediate has `shape`."""
    operator, activation = producer.split(":")
    *leading, width = shape
    x = data.spiked(
        (*leading, 2 * width) if operator == "act_and_mul" else shape, dtype, device, width, share
    )
    if activation:
        return call(f"{operator}_quantize", x, activation, "fp8")
    residual = [data.noise(shape, dtype, device, 1)] if operator == "add_rms_norm" else []
    return call(f"{operator}_quantize", x, *residual, data.noise((width,), dtype, device, 2), 1e-6, "fp8")


def unfused(fused):
    intermediate, *others = fused.producer().run()
    options = {name: fused.arguments.get(name) for name in list(signature("quantize_groups").parameters)[1:]}
    return *call("quantize_groups", intermediate, **options).run(), *others


@each_producer
@each_dtype
def test_every_format_layout_and_rule(device, dtype, producer):
    for shape in ((2, 5, 384), (3, 90)):
        base = fusion(producer, shape, dtype, device)
        for format in FORMATS:
            for options in options_of(format):
                fused = base.replace(format=format, **options)
                assert_same_results(fused.check_out(), unfused(fused), repr(fused))


@each_family
@each_dtype
def test_widths(device, dtype, producer):
    choices = [("fp8", None), ("fp8", -1), ("int8", -1), ("mxfp8", None), ("mxfp4", None), ("nvfp4", None)]
    for width in WIDTHS:
        base = fusion(producer, (rows_for(width), width), dtype, device, share=0)
        for format, group_size in choices:
            if width == width_for(format, width):
                fused = base.replace(format=format, group_size=group_size)
                assert_same_results(fused.run(), unfused(fused), repr(fused))


@each_family
@each_dtype
def test_group_sizes(device, dtype, producer):
    for width in (250, 2880, 8192):
        base = fusion(producer, (3, width), dtype, device, share=0)
        for index, group_size in enumerate(GROUP_SIZES):
            base.replace(format=ANY_GROUP_FORMATS[index % 2], group_size=group_size).check_out()


@pytest.mark.parametrize("producer", PRODUCERS[:8])
@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_every_16_bit_value(device, dtype, producer):
    base = fusion(producer, (1, 1), dtype, device).replace(x=data.every_value(dtype, device).view(-1, 64))
    for format in FORMATS:
        base.replace(format=format).check()


@each_producer
def test_nvfp4_global_scales(device, producer):
    base = fusion(producer, (2, 65, 96), torch.bfloat16, device).replace(format="nvfp4", layout="swizzled")
    for shape in ((), (130,), (2, 65, 1)):
        base.replace(global_scale=data.spiked(shape, torch.float32, device, share=0.1).abs() * 50).check_out()


@each_family
@each_dtype
def test_a_row_has_the_same_bytes_alone_and_among_4097(device, dtype, producer):
    base = fusion(producer, (4097, 640), dtype, device, share=1e-6)
    for format, group_size in [*((format, None) for format in FORMATS), ("fp8", -1)]:
        batch = base.replace(format=format, group_size=group_size)
        results = batch.run()
        assert_same_results(results, unfused(batch), repr(batch))
        for row in (0, 2049, 4096):
            alone = batch.map_tensors(lambda t, row=row: t[row : row + 1] if t.dim() == 2 else t)
            assert_same_results(
                alone.run(), [result[row : row + 1] for result in results], f"row {row} of {batch}"
            )


@each_family
def test_many_wide_rows(device, producer):
    base = fusion(producer, (601, 7168), torch.bfloat16, device, share=1e-6)
    for changes in ({"layout": "column_tma"}, {"group_size": -1}, {"format": "nvfp4", "layout": "swizzled"}):
        fused = base.replace(**changes)
        assert_same_results(fused.run(), unfused(fused), repr(fused))


@each_format
@pytest.mark.parametrize("activation", ["silu", "swiglu_oai"])
def test_skipped_rows_and_limit(device, format, activation):
    counts = torch.tensor([0, 5, 47, 100, -1], device=device)
    ids = data.tensor(np.resize([-1, 0, 0, -1, -1, 7, 2], 79), torch.int32, device)
    for width in (90, 512):
        base = fusion(f"act_and_mul:{activation}", (5, 47, width), torch.bfloat16, device)
        whole_row = [{"group_size": -1}] if format in ANY_GROUP_FORMATS else []
        for options in layouts_of(format) + whole_row:
            for gating in ({"row_counts": counts}, {"expert_ids": ids, "expert_step": 3, "limit": 2.5}):
                fused = base.replace(format=format, **options, **gating)
                fused.check()
                fused.check_out()


@each_dtype
def test_sum_may_overwrite_the_residual(device, dtype):
    for width in (6, 256, 3420, 7168, 40000, 70002):
        base = fusion("add_rms_norm:", (3, width), dtype, device, share=0)
        for changes in ({}, {"group_size": -1}, {"group_size": 7}, {"format": "nvfp4"}):
            fused = base.replace(**changes)
            q, scale, _ = (buffer.tensor for buffer in fused.buffers())
            residual = fused.arguments["residual"].clone()
            fused.replace(residual=residual).run_out((q, scale, residual))
            fused.verify((q, scale, residual))


@pytest.mark.parametrize("width", [2880, 40000])
def test_skipped_rows_with_large_groups(device, width):
    base = fusion("act_and_mul:silu", (3, 2, width), torch.bfloat16, device, share=0)
    for group_size in (1024, 33000, -1):
        for options in layouts_of("fp8"):
            fused = base.replace(
                group_size=group_size, row_counts=torch.tensor([1, 0, 2], device=device), **options
            )
            fused.check()
            fused.check_out()


def test_millions_of_elements_with_skipped_rows(device):
    # Past 2^24 outputs, the GPU's threads take several chunks each when rows may be skipped.
    x = data.noise((1, 515, 2 * 4104), torch.bfloat16, device).repeat(8, 1, 1)
    counts = [0, 515, 1, 64, 0, 333, 7, 514]
    for operator, *options in (
        ("act_and_mul",),
        ("act_and_mul_quantize", "fp8"),
        ("act_and_mul_quantize", "nvfp4"),
    ):
        masked = call(operator, x, "silu", *options, row_counts=torch.tensor(counts, device=device)).run()
        for result, whole in zip(masked, call(operator, x[0], "silu", *options).run(), strict=True):
            for expert, count in zip(as_bits(result), counts, strict=True):
                assert torch.equal(expert[:count], as_bits(whole)[:count]), f"{operator} {options}"
                assert not expert[count:].any(), f"{operator} {options}"


@each_producer
@each_dtype
def test_a_static_scale_gives_the_codes_of_quantize(device, dtype, producer):
    for index, width in enumerate((7, 64, 250, 3072, 7168, 18432, 40000)):
        base = fusion(producer, (3, width), dtype, device, share=1e-3 if "act" in producer else 0)
        scale = torch.full((1,) * (index % 3), 0.03, dtype=data.FLOAT_DTYPES[index % 3], device=device)
        for format, code in (("fp8", E4M3), ("int8", torch.int8)):
            q, copy, *_ = base.replace(format=format, static_scale=scale).check_out()
            assert_same_bytes(q, quantops.quantize(base.producer().run()[0], scale, None, code))
            assert_same_bytes(copy, scale.float().reshape(()))


@each_family
def test_a_static_scale_of_any_value(device, producer):
    base = fusion(producer, (3, 256), torch.bfloat16, device)
    for value in data.special_values(torch.float32):
        for format in ANY_GROUP_FORMATS:
            base.replace(format=format, static_scale=data.tensor(value, torch.float32, device)).check()


@each_family
def test_a_static_scale_is_copied_when_nothing_is_quantized(device, producer):
    scale = torch.tensor([0.25], dtype=torch.float16, device=device)
    calls = [fusion(producer, shape, torch.bfloat16, device) for shape in ((0, 256), (3, 0))]
    if producer.startswith("act_and_mul"):
        for width in (90, 4096):
            base = fusion(producer, (2, 3, width), torch.bfloat16, device)
            calls.append(base.replace(row_counts=torch.tensor([0, 0], device=device)))
            calls.append(base.replace(expert_ids=torch.full((6,), -1, device=device)))
    for each in calls:
        static = each.replace(static_scale=scale)
        assert static.check()[1].item() == static.check_out()[1].item() == 0.25


@pytest.mark.parametrize("format", ANY_GROUP_FORMATS)
@each_dtype
def test_a_static_scale_decodes_as_dequantize_does(device, dtype, format):
    for shape in ((250,), (3, 4096), (2, 3, 7)):
        x, given = data.spiked(shape, dtype, device), torch.tensor([0.03], device=device)
        q, scale = call("quantize_groups", x, format, static_scale=given).check()
        (decoded,) = call("dequantize_groups", q, scale, format, out_dtype=dtype).check()
        assert_same_bytes(decoded, quantops.dequantize(q, given, None, dtype))
        assert scale.data_ptr() != given.data_ptr()


@pytest.mark.parametrize("activation", GATED_ACTIVATIONS)
@each_dtype
def test_a_separate_up_gives_the_bytes_of_one_tensor(device, dtype, activation):
    ids = torch.tensor([0, -1, 2, 1, -1, 0], device=device)
    choices = [{"format": format} for format in FORMATS]
    choices += [{"format": "fp8", "group_size": -1}, {"format": "fp8", "static_scale": ids[2].float()}]
    for width, gating in ((90, {}), (4096, {}), (512, {"limit": 2.5, "expert_ids": ids}), (40000, {})):
        # The halves of a projection that puts `up` first.
        up, gate = data.spiked((2, 3, 2 * width), dtype, device, share=1e-5).chunk(2, -1)
        x = torch.stack([gate, up], -1 if activation == "swiglu_oai" else -2).flatten(-2)
        for operator, options in (("act_and_mul", {}), *(("act_and_mul_quantize", each) for each in choices)):
            joined = call(operator, x, activation, **options, **gating)
            for placement in PLACEMENTS if options.get("format", "nvfp4") == "nvfp4" else PLACEMENTS[:1]:
                apart = joined.replace(x=gate, up=place(up, placement))
                assert_same_results(apart.run(), joined.run(), repr(apart))


@pytest.mark.parametrize("activation", GATED_ACTIVATIONS)
def test_a_separate_up_allows_odd_widths(device, activation):
    for width in (1, 7, 129):
        gate, up = (data.noise((3, width), torch.bfloat16, device, seed) for seed in (1, 2))
        call("act_and_mul", gate, activation, up=up).check_out()
        call("act_and_mul_quantize", gate, activation, "int8", 16, up=up).check_out()
