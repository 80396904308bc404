"""Scale rules: a group's largest magnitude to its scale. A magnitude that is not finite gives NaN."""

import math

import numpy as np

from .elements import E4M3
from .floats import F32, FLT_MIN, NAN, ieee

DEFAULT_EPS = 1e-10


@ieee
def exact_scale(amax, qmax):
    return np.where(np.isfinite(amax), np.maximum(amax / F32(qmax), FLT_MIN), NAN)


@ieee
def power_of_two_scale(amax, rule, qmax, mantissa_bits=None):
    fraction, exponent = np.frexp(amax)
    qmax_fraction, qmax_exponent = math.frexp(F32(qmax))
    exponent = exponent - qmax_exponent
    if rule == "ceil":
        exponent = exponent + (fraction > qmax_fraction)
    elif rule == "even":
        exponent = exponent + (fraction >= 1 - 2.0 ** -(mantissa_bits + 2))
    elif rule != "floor":
        raise ValueError(f"unknown scale rule {rule}")
    exponent = np.where(amax == 0, -127, np.clip(exponent, -127, 127))
    return np.where(np.isfinite(amax), np.ldexp(F32(1), exponent), NAN)


@ieee
def float_scale(amax, rule, qmax, eps=DEFAULT_EPS):
    """The scale of FP8 and INT8 groups and tiles, which never falls below that of `eps`."""
    amax = np.maximum(amax, F32(eps))
    return exact_scale(amax, qmax) if rule == "exact" else power_of_two_scale(amax, rule, qmax)


def encode_e8m0(scale):
    # A power of two's exponent field is its E8M0 byte: 0 for 2^-127, and 255 for NaN.
    return (scale.view(np.uint32) >> 23).astype(np.uint8)


@ieee
def decode_e8m0(stored):
    stored = stored.view(np.uint8)
    return np.where(stored == 255, NAN, np.ldexp(F32(1), stored.astype(np.int32) - 127))


def is_valid_global_scale(global_scale):
    return np.isfinite(global_scale) & (global_scale > 0)


@ieee
def encode_nvfp4_scale(amax, global_scale):
    stored = E4M3.cast(global_scale * (amax / F32(6))).view(np.uint8)
    valid = np.isfinite(amax) & is_valid_global_scale(global_scale)
    return np.where(valid, stored, np.uint8(0x7F)).view(E4M3.dtype)


@ieee
def decode_nvfp4_scale(stored, global_scale):
    return np.where(is_valid_global_scale(global_scale), E4M3.decode(stored) / global_scale, NAN)
