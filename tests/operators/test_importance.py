"""The weighted scale search: the oracle's bytes, and a float64 brute force of its limit."""

import numpy as np
import pytest
import torch

import quantops
from tests.operators.test_search import SHAPE, groups_of
from tests.oracle import int4, scales, search
from tests.oracle.elements import E2M1, E4M3
from tests.oracle.floats import ieee, widen
from tests.oracle.groups import ALL_FORMATS
from tests.support import data
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check
from tests.support.convert import to_numpy
from tests.support.misuse import assert_refused

each_format = pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])


def options_for(x, format):
    is_scaled = format == "nvfp4"
    global_scale = quantops.calculate_nvfp4_global_scale(x.nan_to_num(0, 0, 0)).amin() if is_scaled else None
    return {"scale_rule": "search", "global_scale": global_scale}


def weights_of(kind, shape, device):
    rng = np.random.default_rng(1)
    values = {
        "moderate": np.square(rng.standard_t(3, shape)),
        "30 orders": 10.0 ** rng.uniform(-15, 15, shape),
        "huge": 10.0 ** rng.uniform(36, 38.5, shape),
        "subnormal": 2.0 ** rng.uniform(-152, -130, shape),
        "mostly zero": rng.choice([0.0, -0.0, 1.0], shape, p=[0.6, 0.3, 0.1]),
    }
    return torch.from_numpy(values[kind].astype(np.float32)).to(device)


@ieee
def exact_errors(x, format, global_scale):
    """Each candidate as it is stored, its float64 squared error for each value, and each group's amax."""
    groups = widen(to_numpy(x)).reshape(len(x), -1, ALL_FORMATS[format].group_size)
    amax, factor = np.abs(groups).max(-1), None if global_scale is None else to_numpy(global_scale)
    if format == "int4":
        steps = tried = np.stack([widen(int4.scale_of(amax, to_numpy(x).dtype, down)) for down in range(9)])
    elif format == "nvfp4":
        tried = search.candidates(format, "search", scales.encode_nvfp4_scale(amax, factor), amax, factor)
        steps = E4M3.decode(tried) / factor
    else:
        first = scales.encode_e8m0(scales.power_of_two_scale(amax, "ceil", 6))
        tried = search.candidates(format, "search", first, amax, factor)
        steps = scales.decode_e8m0(tried)
    nearest = int4.nearest if format == "int4" else E2M1.cast
    codes = np.where(steps[..., None] > 0, nearest(groups / steps[..., None]).astype(np.float64), 0)
    return tried, np.square(codes * steps[..., None] - groups), amax.astype(np.float64)


@each_format
@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["moderate", "30 orders", "huge", "subnormal", "mostly zero"])
def test_the_chosen_scale_is_the_oracles_and_within_the_limit(device, format, dtype, kind):
    for values, shape in (("heavy tails", SHAPE[1:]), ("normal", SHAPE)):
        x, importance = groups_of(values, dtype, device), weights_of(kind, shape, device)
        options = options_for(x, format)
        _, stored = check("quantize_groups", x, format, **options, importance=importance)
        tried, squares, amax = exact_errors(x, format, options["global_scale"])
        weights = to_numpy(importance.expand(SHAPE)).astype(np.float64).reshape(squares.shape[1:])
        weights[~weights.any(-1)] = 1
        errors = (squares * weights / weights.max(-1, keepdims=True)).sum(-1)
        is_chosen = tried == (
            widen(to_numpy(stored)) if format == "int4" else to_numpy(stored).view(np.uint8)
        )
        chosen = np.take_along_axis(errors, is_chosen.argmax(0)[None], 0)[0]
        assert is_chosen.any(0).all()
        assert (chosen <= 1.02 * errors.min(0) + 2.0**-14 * amax**2)[np.isfinite(amax)].all()


def test_a_known_choice(device):
    """Unweighted, clipping 6.25 costs less than losing the halves."""
    x = torch.tensor([6.25, 0.5], device=device).repeat(16)
    options = {"scale_rule": "search"}
    assert check("quantize_groups", x, "mxfp4", **options)[1].item() == 127
    x = torch.tensor([8.0] + [0.5] * 31, device=device)
    for weights, byte in (([1.0] * 32, 127), ([4.0] + [1.0] * 31, 128)):
        importance = torch.tensor(weights, device=device)
        assert check("quantize_groups", x, "mxfp4", **options, importance=importance)[1].item() == byte


@each_format
@pytest.mark.parametrize("fault", [None, 0.0, -1e-30, float("inf"), float("nan")])
def test_equal_or_unusable_weights_give_the_plain_search(device, format, fault):
    x = groups_of("near ties", torch.bfloat16, device)
    size, options = ALL_FORMATS[format].group_size, options_for(x, format)
    importance = weights_of("30 orders", SHAPE[1:], device)
    if fault is None:
        importance = importance[::size].repeat_interleave(size)
    else:
        importance[slice(None) if fault == 0 else slice(size - 3, None, size)] = fault
    weighted = check("quantize_groups", x, format, **options, importance=importance)
    for actual, expected in zip(weighted, quantops.quantize_groups(x, format, **options), strict=True):
        assert_same_bytes(actual, expected)


@each_format
def test_only_the_ratios_within_a_group_matter(device, format):
    x, importance = groups_of("normal", torch.bfloat16, device), weights_of("moderate", SHAPE[1:], device)
    factors = torch.linspace(-80, 80, SHAPE[1] // 128, device=device).round().exp2().repeat_interleave(128)
    plain, weighted, scaled = (
        quantops.quantize_groups(x, format, **options_for(x, format), importance=each)[0]
        for each in (None, importance, importance * factors)
    )
    assert torch.equal(weighted, scaled) and not torch.equal(weighted, plain)


@pytest.mark.sanitize
@each_format
@pytest.mark.parametrize("width", [6, 256, 2882])
def test_every_shape_that_broadcasts(device, format, width):
    x = data.spiked((3, 4, width), torch.bfloat16, device, share=0.002)
    options, counts = options_for(x, format), torch.tensor([1, 4, 0], device=device)
    for shape in ((), (4, 1), (width,), (4, width), (3, 1, width), x.shape):
        check(
            "quantize_groups", x, format, **options, importance=weights_of("moderate", (1, *shape), device)[0]
        )
    strided = weights_of("moderate", (width + 1, 4), device)[1:].T
    call("quantize_groups", x, format, **options, row_counts=counts, importance=strided).check_out()
    if format == "int4":
        check("quantize_groups", x, format, -1, **options, importance=strided)


def test_bad_arguments(device):
    x, ones = data.noise((2, 64), torch.bfloat16, device), torch.ones(64, device=device)
    good = call("quantize_groups", x, "mxfp4", scale_rule="search", importance=ones)
    for cause, change in [
        ("importance", {"importance": ones.bfloat16()}),
        ("importance", {"importance": ones[:32]}),
        ("importance", {"importance": ones.expand(3, 2, 64)}),
        ("scale_rule", {"scale_rule": None}),
        ("scale_rule", {"scale_rule": "ceil"}),
        ("hadamard", {"hadamard": 32}),
    ]:
        assert_refused(good, cause, **change)
    with pytest.raises(RuntimeError, match="importance"):
        quantops.Quantized.from_float(x, "fp8", tile_rows=128, importance=ones)
    meta = quantops.Quantized.from_float(
        x.to("meta"), "int4", scale_rule="search", importance=ones.to("meta")
    )
    assert meta.shape == x.shape
