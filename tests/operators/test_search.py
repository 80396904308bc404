"""The FP4 rules that try several scales: the oracle's bytes, and a float64 brute force of their limit."""

import numpy as np
import pytest
import torch

import quantops
from tests.oracle import scales, search
from tests.oracle.elements import E2M1, E4M3
from tests.oracle.floats import ieee, widen
from tests.oracle.groups import FORMATS
from tests.support import data, stress
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check
from tests.support.convert import to_numpy
from tests.support.misuse import assert_refused

RULES = [("nvfp4", "four_over_six"), ("nvfp4", "search"), ("mxfp4", "search")]
each_rule = pytest.mark.parametrize(("format", "rule"), RULES)
SHAPE = (64, 1024)


def groups_of(kind, dtype, device):
    rng = np.random.default_rng(0)
    smallest = torch.finfo(dtype).smallest_normal
    if kind == "near ties":
        return stress.near_ties(np.exp2(rng.integers(-16, 16, SHAPE[0]) / 8), SHAPE[1], E2M1, dtype, device)
    if kind == "special":
        return data.spiked(SHAPE, dtype, device, share=0.02)
    if kind == "any bits":
        return data.random_bytes(SHAPE, dtype, device)
    values = {
        "normal": rng.standard_normal(SHAPE),
        "heavy tails": rng.standard_t(1.5, SHAPE),
        # Several candidates hold these exactly.
        "tied": rng.choice([0, 1, -2, 4], SHAPE) * np.exp2(rng.integers(-3, 3, (SHAPE[0], 1))),
        "constant": np.repeat(rng.uniform(0.1, 4, (SHAPE[0], SHAPE[1] // 32)), 32, 1),
        "subnormal": rng.standard_normal(SHAPE) * smallest * np.exp2(rng.integers(-8, 2, (SHAPE[0], 1))),
    }
    return data.tensor(values[kind], dtype, device)


def global_scales(x, format):
    """The usual one for each row, and ones that push scales into E4M3's subnormals and beyond its largest."""
    if format == "mxfp4":
        return [None]
    usual = quantops.calculate_nvfp4_global_scale(x.nan_to_num(0, 0, 0))
    return [(usual * factor).clamp(2.0**-126, 3e38) for factor in (1, 2.0**-16, 5)]


@ieee
def exact_errors(x, format, rule, global_scale):
    """Each candidate's byte and its squared error in float64, and each group's amax."""
    groups = widen(to_numpy(x)).reshape(len(x), -1, FORMATS[format].group_size)
    amax, factor = np.abs(groups).max(-1), None if global_scale is None else to_numpy(global_scale)
    if format == "nvfp4":
        tried = search.candidates(format, rule, scales.encode_nvfp4_scale(amax, factor), amax, factor)
        steps = (E4M3.decode(tried) / factor)[..., None]
    else:
        first = scales.encode_e8m0(scales.power_of_two_scale(amax, "ceil", 6))
        tried = search.candidates(format, rule, first, amax, factor)
        steps = scales.decode_e8m0(tried)[..., None]
    codes = np.where(steps > 0, E2M1.cast(groups / steps).astype(np.float64), 0)
    return tried, np.square(codes * steps - groups).sum(-1), amax.astype(np.float64)


@each_rule
@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    "kind", ["normal", "heavy tails", "tied", "constant", "near ties", "subnormal", "special", "any bits"]
)
def test_the_chosen_scale_is_the_oracles_and_within_the_limit(device, format, rule, dtype, kind):
    x = groups_of(kind, dtype, device)
    for global_scale in global_scales(x, format):
        _, stored = check("quantize_groups", x, format, scale_rule=rule, global_scale=global_scale)
        tried, errors, amax = exact_errors(x, format, rule, global_scale)
        is_chosen, is_finite = tried == to_numpy(stored).view(np.uint8), np.isfinite(amax)
        assert is_chosen.any(0).all() and is_chosen[0][~is_finite].all()
        chosen = np.take_along_axis(errors, is_chosen.argmax(0)[None], 0)[0]
        assert (chosen <= 1.02 * errors.min(0) + 2.0**-14 * amax**2)[is_finite].all()


def test_known_choices(device):
    def stored(values, format, rule):
        x = torch.tensor(values, device=device).repeat(32 // len(values))
        return check("quantize_groups", x, format, scale_rule=rule)[1].view(torch.uint8)[0].item()

    one, one_and_a_half, two = 0x38, 0x3C, 0x40
    # 4.5 is a code under the scale 1.5, and falls between two under 1.
    assert stored([6.0, 4.5], "nvfp4", "four_over_six") == one_and_a_half
    # Both hold these exactly, and so the default stays.
    assert stored([6.0, 3.0], "nvfp4", "four_over_six") == stored([6.0, 3.0], "nvfp4", "search") == one
    assert stored([8.0, 3.0], "nvfp4", "search") == two
    # Clipping 6.25 costs less than losing the halves.
    assert stored([6.25, 0.5], "mxfp4", "search") == 127 == stored([6.25, 0.5], "mxfp4", "ceil") - 1
    assert stored([0.0], "mxfp4", "search") == stored([0.0], "nvfp4", "search") == 0


@pytest.mark.parametrize("global_scale", [0.0, -1.0, float("inf"), float("nan"), 1e-39])
def test_nothing_is_searched_under_an_invalid_or_subnormal_global_scale(device, global_scale):
    x, factor = data.noise((4, 64), torch.float32, device) * 1e37, torch.tensor(global_scale, device=device)
    _, searched = check("quantize_groups", x, "nvfp4", scale_rule="search", global_scale=factor)
    assert_same_bytes(searched, quantops.quantize_groups(x, "nvfp4", global_scale=factor)[1])


@pytest.mark.sanitize
@each_rule
@pytest.mark.parametrize("width", [6, 64, 2882, 18432])
def test_after_every_producer(device, format, rule, width):
    x, counts = data.noise((2, 2, width), torch.bfloat16, device), torch.tensor([1, 2], device=device)
    options = {"layout": "swizzled", "scale_rule": rule}
    call("quantize_groups", x, format, **options, row_counts=counts).check_out()
    check("gather_quantize", x[0], counts, format, **options)
    check("act_quantize", x, "gelu", format, **options)
    check("act_and_mul_quantize", x, "silu", format, **options, up=x.flip(0), row_counts=counts)
    check("rms_norm_quantize", x, x[0, 0], 1e-6, format, **options)
    check("add_layer_norm_quantize", x, x.float(), None, 1e-6, format, **options, mod_scale=x[:, :1])


def test_other_formats_refuse_them(device):
    x = data.noise((2, 64), torch.bfloat16, device)
    for format, rule in (("mxfp8", "search"), ("fp8", "search"), ("mxfp4", "four_over_six")):
        assert_refused(call("quantize_groups", x, format), "scale_rule", scale_rule=rule)
