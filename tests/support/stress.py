"""Inputs that catch a quotient or a scale that is one rounding off."""

import numpy as np

from tests.oracle.elements import E2M1, INT4
from tests.oracle.floats import ieee, widen

from .convert import numpy_dtype, to_torch


def _bits_dtype(dtype):
    return np.dtype(f"u{dtype.itemsize}")


@ieee
def _nudge(values, rng):
    """Moves non-negative values by up to two ulps, keeping them finite."""
    bits = values.view(_bits_dtype(values.dtype))
    infinity = int(np.array(np.inf, values.dtype).view(bits.dtype))
    moved = bits.astype(np.int64) + rng.choice([-2, -1, 0, 0, 1, 2], values.shape)
    return np.clip(moved, 0, infinity - 1).astype(bits.dtype).view(values.dtype)


@ieee
def magnitudes(count, dtype, seed=0):
    """Positive values of every exponent. Half of them lie where some scale rule changes its answer."""
    rng, dtype = np.random.default_rng(seed), numpy_dtype(dtype)
    lowest, highest = (-24, 16) if dtype == np.float16 else (-149, 128)
    edges = rng.choice([1, 1.5, 1.75, 1.9375, 127 / 64, 2], count)
    fractions = np.where(rng.random(count) < 0.5, edges, rng.uniform(1, 2, count))
    return _nudge(
        np.ldexp(fractions, rng.integers(lowest, highest, count)).astype(np.float32).astype(dtype), rng
    )


@ieee
def _ties(element):
    codes = {E2M1: 16, INT4: 9}.get(element, 256)  # enough for every magnitude
    values = np.unique(np.abs(element.decode(np.arange(codes, dtype=np.uint8))))
    values = values[np.isfinite(values)].astype(np.float64)
    return (values[1:] + values[:-1]) / 2


@ieee
def near_ties(scales, width, element, dtype, device, amax=None, seed=0):
    """For each scale, a row whose quotients are on or beside rounding ties, with a few of any size.

    With `amax`, each row has exactly that largest magnitude.
    """
    rng, shape = np.random.default_rng(seed), (len(scales), width)
    products = rng.choice(_ties(element), shape) * widen(scales).astype(np.float64).reshape(-1, 1)
    values = widen(_nudge(np.nan_to_num(products).astype(np.float32).astype(numpy_dtype(dtype)), rng)).copy()
    anywhere = rng.random(shape) < 0.1
    values[anywhere] = widen(magnitudes(anywhere.sum(), dtype, seed + 1))
    values[rng.random(shape) < 0.02] = 0
    if amax is not None:
        values = np.minimum(values, widen(amax)[:, None])
        values[np.arange(len(scales)), rng.integers(width, size=len(scales))] = widen(amax)
    return to_torch(
        np.copysign(values, rng.choice(np.float32([-1, 1]), shape)).astype(numpy_dtype(dtype)), device
    )
