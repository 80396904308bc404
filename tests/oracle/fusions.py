"""A producer followed by a group quantizer.

A producer only meets a bound, so its bits cannot be predicted. Each function here takes `produced`, what
the unfused producer returned on the device under test, and quantizes that.
"""

import numpy as np

from . import layouts
from .elements import zero_where
from .groups import FORMATS, group_count, quantize_groups
from .norms import rounded_sum
from .skipping import skipped_rows

PRODUCERS = {
    "act_quantize": "act",
    "act_and_mul_quantize": "act_and_mul",
    "rms_norm_quantize": "rms_norm",
    "add_rms_norm_quantize": "add_rms_norm",
    "layer_norm_quantize": "layer_norm",
    "add_layer_norm_quantize": "add_layer_norm",
}


def scale_mask(rows, width, format, group_size, layout):
    """The elements of a scale tensor that belong to the rows marked in `rows`."""
    groups = group_count(width, group_size or FORMATS[format].group_size)
    marked = np.broadcast_to(rows[..., None], (*rows.shape, groups)).astype(np.uint8)
    return layouts.lay_out(marked, layout) != 0


def act_quantize(
    x, activation, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, static_scale=None, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    return quantize_groups(produced, *options, static_scale=static_scale)


def act_and_mul_quantize(
    x, activation, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    limit=None, expert_ids=None, expert_step=1, row_counts=None, *, static_scale=None, up=None, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    q, scale = quantize_groups(produced, *options, static_scale=static_scale)
    skipped = skipped_rows(x.shape[:-1], expert_ids, expert_step, row_counts)
    if static_scale is None:
        scale[scale_mask(skipped, produced.shape[-1], format, group_size, layout)] = 0
    return zero_where(skipped[..., None], q), scale


def rms_norm_quantize(
    x, weight, eps, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None, static_scale=None, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    return quantize_groups(produced, *options, static_scale=static_scale)


def add_rms_norm_quantize(
    x, residual, weight, eps, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None, gate=None, static_scale=None, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    return *quantize_groups(produced, *options, static_scale=static_scale), rounded_sum(x, residual, gate)


layer_norm_quantize, add_layer_norm_quantize = rms_norm_quantize, add_rms_norm_quantize
