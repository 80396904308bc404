"""A producer followed by a group quantizer.

A producer only meets a bound, so its bits cannot be predicted. Each function here takes `produced`, what
the unfused producer returned on the device under test, and quantizes that.
"""

from .groups import quantize_groups, quantize_live_rows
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


def act_quantize(
    x, activation, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, static_scale=None, hadamard=0, row_counts=None, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    return quantize_groups(
        produced, *options, static_scale=static_scale, hadamard=hadamard, row_counts=row_counts
    )


def act_and_mul_quantize(
    x, activation, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    limit=None, expert_ids=None, expert_step=1, row_counts=None,
    *, static_scale=None, hadamard=0, up=None, round_activation=False, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    skipped = skipped_rows(x.shape[:-1], expert_ids, expert_step, row_counts)
    return quantize_live_rows(produced, skipped, *options, static_scale, hadamard)


def rms_norm_quantize(
    x, weight, eps, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None,
    static_scale=None, hadamard=0, output_gate=None, output_activation="silu", produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    return quantize_groups(produced, *options, static_scale=static_scale, hadamard=hadamard)


def layer_norm_quantize(
    x, weight, eps, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None,
    static_scale=None, hadamard=0, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    return quantize_groups(produced, *options, static_scale=static_scale, hadamard=hadamard)


def add_rms_norm_quantize(
    x, residual, weight, eps, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None, gate=None,
    static_scale=None, hadamard=0, produced,
):  # fmt: skip
    options = format, group_size, layout, scale_rule, global_scale
    q, scale = quantize_groups(produced, *options, static_scale=static_scale, hadamard=hadamard)
    return q, scale, rounded_sum(x, residual, gate)


add_layer_norm_quantize = add_rms_norm_quantize
