"""RMS norms, in float64."""

import numpy as np

from .bounds import Bounded
from .floats import F32, ieee, widen


@ieee
def rms_norm(x, weight, eps):
    values, weight = widen(x).astype(np.float64), widen(weight).astype(np.float64)
    squares = np.square(values).sum(axis=-1, keepdims=True)
    variance = squares / x.shape[-1] + float(F32(eps))
    true = values / np.sqrt(variance) * weight
    # Nothing is promised once the float32 squares overflow or vanish. A normalised value that is subnormal
    # has lost bits before the weight scales it.
    in_range = (squares < 2.0**127) & (variance > 2.0**-110)
    specified = np.isnan(squares) | (in_range & ~np.isinf(weight))
    return Bounded(true, 2.0**-18 * np.abs(true) + 2.0**-149 * np.abs(weight), specified, x.dtype)


@ieee
def rounded_sum(x, residual):
    return (widen(x) + widen(residual)).astype(x.dtype)


def add_rms_norm(x, residual, weight, eps):
    total = rounded_sum(x, residual)
    return rms_norm(total, weight, eps), total
