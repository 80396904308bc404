"""Some call reaches each kernel of the catalog, and each gives the oracle's results."""

import functools
import itertools

import pytest
import torch

from quantops import _info
from tests.oracle.groups import ALL_FORMATS, FORMATS
from tests.support import data
from tests.support.calls import call
from tests.support.catalog import E4M3, E5M2
from tests.support.convert import as_bits
from tests.support.formats import ACTIVATIONS, ANY_GROUP_FORMATS, FP4_FORMATS, GATED_ACTIVATIONS
from tests.support.memory import Guarded
from tests.support.plans import kernels_in, plan_of

CODES = (torch.int8, torch.uint8, E4M3, E5M2)
PARTS = 8
# With one stride or several, and aligned or not.
PLACEMENTS = [(offset, has_gaps) for offset in (0, 1) for has_gaps in (False, True)]


def format_options():
    for format in FORMATS:
        yield format, None, "row"
        yield (format, 64, "column") if format in ANY_GROUP_FORMATS else (format, None, "swizzled")
    for format in ANY_GROUP_FORMATS:
        yield format, -1, "row"


def reductions(x, dims):
    for code in CODES:
        if code != torch.uint8:
            yield call("dynamic_quantize_symmetric", x, dims, out_dtype=code)
        if not code.is_floating_point:
            yield call("dynamic_quantize_asymmetric", x, dims, out_dtype=code)


def calls_along_rows(new, rows, width):
    x, weight, gates = new(2, rows, width), new(width), new(2, rows, 2 * width)
    static_scale = new(1, dtype=torch.float32).abs()
    producers = [
        *((norm, x, weight, 1e-6) for norm in ("rms_norm", "layer_norm")),
        *((norm, x, new(2, rows, width), weight, 1e-6) for norm in ("add_rms_norm", "add_layer_norm")),
        ("add_rms_norm", x, new(2, rows, width, dtype=torch.float32), weight, 1e-6),
        *(("act", x, function) for function in ACTIVATIONS),
        *(("act_and_mul", gates, function) for function in GATED_ACTIVATIONS),
    ]
    for operator, *arguments in producers:
        yield call(operator, *arguments)
        yield from (call(f"{operator}_quantize", *arguments, *options) for options in format_options())
        for format in ("fp8", "int8"):
            yield call(f"{operator}_quantize", *arguments, format, static_scale=static_scale)
    modulation = {"mod_scale": weight, "mod_shift": new(width)}
    for operator, inputs, gate in (("layer_norm", [x], {}), ("add_layer_norm", [x, x], {"gate": new(width)})):
        yield call(operator, *inputs, None, 1e-6, **modulation, **gate)
        yield call(f"{operator}_quantize", *inputs, None, 1e-6, "fp8", -1, **modulation, **gate)
    yield call("act_and_mul_quantize", gates, "silu", "fp8", -1, scale_rule="ceil")
    yield call("rms_norm", x, None, 1e-6)
    yield call("rms_norm", x, weight, 1e-6, output_gate=new(2, rows, width))
    yield call("rms_norm_quantize", x, weight, 1e-6, "fp8", output_gate=new(2, rows, width))
    yield from (call("act_and_mul", gates, function, round_activation=True) for function in ("silu", "gelu"))
    yield from (call("per_token_group_quant", gates, 128, ue8m0, True) for ue8m0 in (False, True))
    yield call("act_and_mul", x, "swiglu_oai", up=x)
    yield from (call("quantize_groups", x, *options) for options in format_options())
    yield from reductions(x, [-1])
    yield call("calculate_nvfp4_global_scale", x)
    yield call("dynamic_quantize_mxfp4", x, width, True)


def calls_on_experts(new, rows, width):
    x, gates = new(2, rows, width), new(2, rows, 2 * width)
    counts = torch.tensor([rows - 1, 1], device=x.device)
    static_scale = new(1, dtype=torch.float32).abs()
    producers = [
        functools.partial(call, "gather_quantize", x[0], counts),
        functools.partial(call, "quantize_groups", x, row_counts=counts),
        functools.partial(call, "act_quantize", x, "gelu", row_counts=counts),
    ]
    for function in ("silu", "swiglu_oai"):
        yield call("act_and_mul", gates, function, row_counts=counts)
        producers.append(functools.partial(call, "act_and_mul_quantize", gates, function, row_counts=counts))
    yield call("per_token_group_quant", gates, 128, False, True, counts)
    for quantizer in producers:
        yield from (quantizer(*options) for options in format_options())
        yield from (quantizer(format, static_scale=static_scale) for format in ANY_GROUP_FORMATS)


def rotated_and_searched_calls(new, width):
    x, weight = new(2, 3, width), new(width)
    yield call("hadamard_transform", x, 64)
    importance = new(width, dtype=torch.float32).abs()
    yield from (
        call("quantize_groups", x, format, scale_rule="search", importance=importance)
        for format in FP4_FORMATS
    )
    producers = [
        ("quantize_groups", x),
        ("gather_quantize", x[0], torch.tensor([2, -1, 0], device=x.device)),
        ("act_quantize", x, "gelu"),
        ("act_and_mul_quantize", x, "silu"),
        ("layer_norm_quantize", x, weight, 1e-6),
        ("add_rms_norm_quantize", x, x, weight, 1e-6),
    ]
    for producer in producers:
        yield from (call(*producer, *options, hadamard=128) for options in format_options())
        yield from (call(*producer, format, scale_rule="search", hadamard=32) for format in FP4_FORMATS)


def other_calls(new, dtype):
    x = new(2, 9, 256)
    yield from (call("residual_gate_add", x, x, new(256, dtype=gate)) for gate in (dtype, torch.float32))
    for code, scale in itertools.product(CODES, (new(1), new(256))):
        yield call("quantize", x, scale, None, code)
        yield call("dequantize", new(2, 9, 256, dtype=code), scale, None, dtype)
    for (format, code), size in itertools.product(
        (("fp8", E4M3), ("fp8", E5M2), ("int8", torch.int8), ("mxfp4", torch.uint8)), (32, 2)
    ):
        scale = new(2, 9, (512 if format == "mxfp4" else 256) // size, dtype=torch.uint8)
        yield call("dequantize_groups", new(2, 9, 256, dtype=code), scale, format, size, out_dtype=dtype)
    for size in (128, 32, 6):
        yield call("quantize_groups", x, "int4", size)
        q, scale = new(2, 9, 192, dtype=torch.uint8), new(2, 9, 384 // size)
        zero_point = new(*scale.shape, dtype=torch.uint8)
        yield call("dequantize_groups", q, scale, "int4", size, out_dtype=dtype, zero_point=zero_point)
    for size in (16, 32):
        yield call(
            "fp4_quantize", new(2, 9, 256, dtype=E4M3), new(1, dtype=torch.float32).abs(), size, size == 32
        )
    for table in (dtype, torch.float32):
        angles = new(2, 128, dtype=table), new(2, 128, dtype=table)
        yield call("rope", x, x, *angles)
        for offset in (0.0, 1.0):
            yield call("qk_norm_rope", x, x, new(256), new(256), 1e-6, *angles, weight_offset=offset)
    yield call("quantize_tiles", x)
    yield call("dynamic_quantize_mxfp4", x, 32)
    for shape, dims in (((600, 64), [0]), ((40000, 3), [0])):
        yield from reductions(new(*shape), dims)
    for shape in ((64, 48), (61, 47)):
        yield call("relu2", new(*shape).T)
        yield call("dequantize", new(*shape, dtype=torch.int8).T, new(1))


def recipes():
    """Functions from a maker of tensors to calls, with the dtype and the placement of those tensors."""
    sizes = ((9, 4), (9, 256), (2, 1024), (2, 9216), (1, 40000))
    for dtype, placement in itertools.product(data.FLOAT_DTYPES, PLACEMENTS):
        for rows, width in sizes:
            yield functools.partial(calls_along_rows, rows=rows, width=width), dtype, placement
        yield functools.partial(calls_on_experts, rows=3, width=1024), dtype, placement
        yield functools.partial(rotated_and_searched_calls, width=1024), dtype, placement
        yield functools.partial(other_calls, dtype=dtype), dtype, placement


def maker(default, placement, device=None):
    """Without a device, the tensors are only good for planning."""
    seeds, (offset, has_gaps) = itertools.count(), placement

    def new(*shape, dtype=default):
        strides = (
            ((shape[1] + 1) * (shape[2] + 32), shape[2] + 32, 1) if has_gaps and len(shape) == 3 else None
        )
        tensor = Guarded(shape, dtype, device or "cpu", strides, offset).tensor
        if device:
            make = data.noise if dtype.is_floating_point else data.random_bytes
            as_bits(tensor).copy_(as_bits(make(shape, dtype, device, next(seeds))))
        return tensor

    return new


@functools.cache
def first_calls():
    """The numbers of each recipe's calls that are the first to reach some kernel, and those kernels."""
    reached, chosen = set(), []
    for recipe, dtype, placement in recipes():
        numbers = set()
        for number, each in enumerate(recipe(maker(dtype, placement))):
            if new := set(kernels_in(plan_of(each))) - reached:
                reached |= new
                numbers.add(number)
        chosen.append((recipe, dtype, placement, numbers))
    return chosen, reached


def test_every_kernel_is_listed_once_and_reached():
    assert sorted(first_calls()[1]) == sorted(_info.kernel_names()["row-wise"])


@pytest.mark.parametrize("part", range(PARTS))
def test_every_kernel_matches_the_oracle(device, part):
    for recipe, dtype, placement, numbers in first_calls()[0][part::PARTS]:
        for number, each in enumerate(recipe(maker(dtype, placement, device)) if numbers else ()):
            if number in numbers:
                each.check()


def test_the_formats_are_described_as_the_oracle_has_them():
    described = {
        name: (spec.group_size, tuple(spec.rules), spec.bits) for name, spec in _info.formats().items()
    }
    assert described == {
        name: (spec.group_size, spec.rules, 4 if name.endswith("4") else 8)
        for name, spec in ALL_FORMATS.items()
    }
