"""Quantization in groups along the last dimension, for the named formats."""

import math
from dataclasses import dataclass

import numpy as np

from . import int4, layouts, scales
from .affine import quantize
from .elements import E2M1, E4M3, E5M2, INT4, INT8, Element, pack_nibbles, unpack_nibbles, zero_where
from .floats import BF16, F32, ieee, largest_magnitude, scale_codes, widen
from .hadamard import hadamard_transform
from .search import best_scale
from .skipping import outside, skipped_rows


@dataclass(frozen=True)
class Format:
    element: Element
    group_size: int
    rules: tuple[str, ...]


SEARCHES = ("four_over_six", "search")
# Those that every quantizer takes.
FORMATS = {
    "fp8": Format(E4M3, 128, ("exact", "ceil")),
    "int8": Format(INT8, 128, ("exact", "ceil")),
    "mxfp8": Format(E4M3, 32, ("ceil", "floor", "even")),
    "mxfp4": Format(E2M1, 32, ("ceil", "floor", "even", "search")),
    "nvfp4": Format(E2M1, 16, ("nvfp4", "four_over_six", "search")),
}
ALL_FORMATS = FORMATS | {"int4": Format(INT4, 128, ("exact", "search"))}


def group_count(width, group_size):
    return 1 if group_size == -1 else layouts.ceil_div(width, group_size)


def _span(width, group_size):
    return width if group_size == -1 else min(width, group_size)


def in_groups(x, group_size):
    count, span = group_count(x.shape[-1], group_size), _span(x.shape[-1], group_size)
    return layouts.pad_last(x, count * span).reshape(*x.shape[:-1], count, span)


def group_amax(x, group_size):
    return largest_magnitude(in_groups(x, group_size), -1)


def spread(per_group, group_size, width):
    """Each group's value, repeated for each of its elements."""
    return np.repeat(per_group, _span(width, group_size), axis=-1)[..., :width]


@ieee
def encode_groups(x, scale, group_size, cast):
    """`cast(x / scale)`, with zero bytes where the scale is NaN or zero."""
    codes = cast(x / spread(scale, group_size, x.shape[-1]))
    return zero_where(spread(~(scale > 0), group_size, x.shape[-1]), codes)


def per_row_global_scale(global_scale, leading):
    if global_scale is None:
        return F32(1)
    global_scale = widen(global_scale)
    if global_scale.size == 1:
        return global_scale.reshape(())
    return global_scale.reshape(*leading, 1) if global_scale.size == math.prod(leading) else global_scale


def scale_mask(rows, width, format, group_size, layout):
    """The elements of a scale tensor that belong to the rows marked in `rows`."""
    groups = group_count(width, group_size or ALL_FORMATS[format].group_size)
    marked = np.broadcast_to(rows[..., None], (*rows.shape, groups)).astype(np.uint8)
    return layouts.lay_out(marked, layout) != 0


def quantize_groups(
    x, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, static_scale=None, hadamard=0, row_counts=None, importance=None,
):  # fmt: skip
    skipped = skipped_rows(x.shape[:-1], row_counts=row_counts)
    return quantize_live_rows(
        x, skipped, format, group_size, layout, scale_rule, global_scale, static_scale, hadamard, importance
    )


def gather_quantize(
    x, row_indices, format, group_size=None, layout="row", scale_rule=None, global_scale=None,
    *, static_scale=None, hadamard=0,
):  # fmt: skip
    skipped = outside(row_indices, len(x))
    rows = np.concatenate([x, np.zeros((1, x.shape[1]), x.dtype)])[np.where(skipped, -1, row_indices)]
    return quantize_live_rows(
        rows, skipped, format, group_size, layout, scale_rule, global_scale, static_scale, hadamard
    )


def quantize_live_rows(x, skipped, format, group_size, layout, *options):
    q, scale = _quantize(x, format, group_size, layout, *options)
    if scale.ndim:
        scale = scale.copy()
        scale[scale_mask(skipped, x.shape[-1], format, group_size, layout)] = 0
    return zero_where(skipped[..., None], q), scale


@ieee
def _quantize(
    x, format, group_size, layout, scale_rule, global_scale, static_scale, hadamard, importance=None
):
    spec, x = ALL_FORMATS[format], hadamard_transform(x, hadamard) if hadamard else x
    if static_scale is not None:
        scale = widen(static_scale).reshape(()).copy()
        return quantize(x, scale, None, spec.element.dtype), scale
    element, group_size, rule = spec.element, group_size or spec.group_size, scale_rule or spec.rules[0]
    dtype, x = x.dtype, widen(x)
    amax = group_amax(x, group_size)
    weights = np.broadcast_to(F32(1) if importance is None else importance, x.shape)
    if format == "int4":
        stored = (
            int4.best_scale(in_groups(x, group_size), dtype, in_groups(weights, group_size))
            if rule == "search"
            else int4.scale_of(amax, dtype)
        )
        return pack_nibbles(encode_groups(x, widen(stored), group_size, int4.cast)), stored

    def searched(first):
        if rule not in SEARCHES:
            return first
        groups, of_groups = (
            layouts.pad_last(each, first.shape[-1] * group_size).reshape(*first.shape, group_size)
            for each in (x, weights)
        )
        return best_scale(groups, format, rule, first, global_scale, of_groups)

    if format == "nvfp4":
        global_scale = per_row_global_scale(global_scale, x.shape[:-1])
        stored = scales.encode_nvfp4_scale(amax, global_scale)
        stored = searched(stored)
        scale = scales.decode_nvfp4_scale(stored, global_scale)
    elif format.startswith("mx"):
        rounding = "ceil" if rule in SEARCHES else rule
        scale = scales.power_of_two_scale(amax, rounding, element.qmax, element.mantissa_bits)
        stored = searched(scales.encode_e8m0(scale))
        scale = scales.decode_e8m0(stored)
    else:
        scale = scales.float_scale(amax, rule, element.qmax)
        stored = scales.encode_e8m0(scale) if layout == "packed_tma" else scale
    codes = encode_groups(x, scale, group_size, element.cast)
    if layout == "packed_tma":
        stored = stored.view(np.uint8)
    return pack_nibbles(codes) if element is E2M1 else codes, layouts.lay_out(stored, layout)


def _scales_by_row(scale, layout, leading, groups):
    scale = widen(scale) if scale.itemsize == 2 else scale
    if layout == "row" and (scale.ndim == 0 or (scale.size == 1 and scale.dtype == F32)):
        return np.full((*leading, groups), scale.reshape(()))
    if layout == "row" and groups == 1 and scale.shape == tuple(leading):
        return scale[..., None]
    return layouts.gather(scale, layout, leading, groups)


def convert_layout(q, scale, format, source, target, group_size=None):
    spec = FORMATS[format]
    *leading, width = q.shape
    groups = group_count(width * (2 if spec.element is E2M1 else 1), group_size or spec.group_size)
    stored = np.broadcast_to(_scales_by_row(scale, source, leading, groups), (*leading, groups))
    if format in ("fp8", "int8") and target != "packed_tma":
        stored = stored if stored.dtype == F32 else scales.decode_e8m0(stored)
    elif stored.dtype == F32:
        nearest = scales.encode_e8m0(np.ascontiguousarray(stored)).reshape(stored.shape)
        stored = np.where(scales.decode_e8m0(nearest) == stored, nearest, np.uint8(255))
    else:
        stored = stored.view(E4M3.dtype if format == "nvfp4" else np.uint8)
    return layouts.lay_out(stored, target)


@ieee
def dequantize_groups(
    q, scale, format, group_size=None, layout=None, global_scale=None, out_dtype=BF16, *, zero_point=None
):
    spec = ALL_FORMATS[format]
    element = E5M2 if q.dtype == E5M2.dtype else spec.element
    group_size = group_size or spec.group_size
    values = element.decode(unpack_nibbles(q.view(np.uint8)) if element in (E2M1, INT4) else q)
    *leading, width = values.shape
    groups = group_count(width, group_size)
    stored = _scales_by_row(scale, layout or "row", leading, groups)
    if format == "int4":
        nibbles = np.full(scale.shape, int4.ZERO_POINT) if zero_point is None else zero_point & 15
        values = values - spread(_scales_by_row(widen(nibbles), "row", leading, groups), group_size, width)
    if format == "nvfp4":
        scale = scales.decode_nvfp4_scale(stored, per_row_global_scale(global_scale, leading))
    else:
        scale = stored if stored.dtype == F32 else scales.decode_e8m0(stored)
    return scale_codes(values, spread(scale, group_size, width), out_dtype)
