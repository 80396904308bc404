"""The FP4 rules that try several scales, with the error summed as docs/formats.md says."""

import numpy as np

from . import scales
from .elements import E4M3
from .floats import F32, FLT_MIN, ieee

LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_HEADROOM = F32(2.0**-9)


def candidates(format, rule, first, amax, global_scale):
    """Bytes along a new first axis, the default rule's first."""
    first = first.view(np.uint8).astype(np.int32)
    if format == "mxfp4":
        return np.stack([first, np.maximum(first - 1, 0)]).astype(np.uint8)
    if rule == "four_over_six":
        return np.stack([first, E4M3.cast(global_scale * (amax / F32(4))).view(np.uint8)]).astype(np.uint8)
    return np.stack([first, *(np.clip(first + step, 0, 126) for step in (-2, -1, 1, 2, 3, 4, 5, 6))]).astype(
        np.uint8
    )


@ieee
def relative_weights(weights):
    """Those of `[..., C, size]` groups, from 0 to 1."""
    largest = weights.max(-1, keepdims=True, initial=0)
    applies = (largest > 0) & np.isfinite(largest) & (weights >= 0).all(-1, keepdims=True)
    unit = np.where(largest < 1, F32(2.0**32), F32(2.0**-8))
    inverse = np.nextafter(F32(1) / (largest * unit), F32(np.inf))
    return np.where(applies, np.minimum(weights * unit * inverse, F32(1)), F32(1))


def add_square(total, value, weight):
    """With one rounding. An inexact float64 sum is moved to its odd neighbour, where it cannot tie again."""
    total, square = total.astype(np.float64), (value * weight).astype(np.float64) * value
    rounded = total + square
    lost = np.minimum(total, square) - (rounded - np.maximum(total, square))
    is_moved = (np.abs(lost) > 0) & (rounded.view(np.int64) % 2 == 0)
    return np.where(is_moved, np.nextafter(rounded, np.copysign(np.inf, lost)), rounded).astype(F32)


def _error(magnitudes, weights, scale):
    quotients = magnitudes.astype(np.float64) * (F32(1) / scale)
    quotients = np.where(quotients < 1, np.rint(quotients * 2**23) / 2**23, quotients.astype(F32))
    levels = LEVELS[np.searchsorted((LEVELS[1:] + LEVELS[:-1]) / 2, quotients, "right")]
    errors = (magnitudes - (levels * scale).astype(F32)).reshape(
        *scale.shape[:-1], magnitudes.shape[-1] // 8, 8
    )
    sums = np.zeros(errors.shape[:-1], F32)
    for i in range(8):
        sums = add_square(sums, errors[..., i], weights.reshape(errors.shape)[..., i])
    while sums.shape[-1] > 1:
        sums = sums[..., 0::2] + sums[..., 1::2]
    return sums[..., 0]


@ieee
def best_scale(groups, format, rule, first, global_scale, weights):
    """The stored scale of each of `[..., C, size]` groups, given the default rule's."""
    tried = candidates(format, rule, first, np.abs(groups).max(-1, initial=0), global_scale)
    if format == "mxfp4":
        unit, in_units = F32(1) / scales.decode_e8m0(first), np.where(tried == tried[0], F32(1), F32(0.5))
        applies = first != 255
    else:
        unit, in_units = np.broadcast_to(global_scale, first.shape), E4M3.decode(tried)
        applies = (tried[0] != 0x7F) & (global_scale >= FLT_MIN)
    magnitudes = np.abs(groups) * (unit * _HEADROOM)[..., None]
    errors = np.stack(
        [_error(magnitudes, relative_weights(weights), (each * _HEADROOM)[..., None]) for each in in_units]
    )
    best = np.take_along_axis(tried, errors.argmin(0)[None], 0)[0]
    return np.where(applies, best, tried[0]).view(first.dtype)
