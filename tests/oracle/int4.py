"""INT4 weights, with the search's error summed as docs/formats.md says."""

import ml_dtypes
import numpy as np

from . import layouts
from .floats import F32, NAN, ieee, largest_magnitude, widen
from .search import add_square, relative_weights

ZERO_POINT = 8
# In the order in which they win a tie.
STEPS_DOWN = (0, 8, 7, 6, 5, 4, 3, 2, 1)
_RUN, _SUMS = 8, 32


@ieee
def scale_of(amax, dtype, steps_down=0):
    scale = (amax / F32(7.5) * F32(1 - steps_down / 32)).astype(dtype)
    return np.where(np.isfinite(amax), np.maximum(scale, ml_dtypes.finfo(dtype).smallest_normal), NAN).astype(
        dtype
    )


@ieee
def nearest(quotients):
    return np.clip(np.rint(quotients), F32(-8), F32(7))


def cast(quotients):
    return (np.nan_to_num(nearest(quotients)) + ZERO_POINT).astype(np.uint8)


def _error(values, weights, scale):
    errors = (values - nearest(values * (F32(1) / scale)) * scale.astype(np.float64)).astype(F32)
    runs = layouts.ceil_div(values.shape[-1], _RUN)
    errors = layouts.pad_last(errors, runs * _RUN).reshape(*values.shape[:-1], runs, _RUN)
    weights = layouts.pad_last(weights, runs * _RUN).reshape(errors.shape)
    of_runs = np.zeros(errors.shape[:-1], F32)
    for i in range(_RUN):
        of_runs = add_square(of_runs, errors[..., i], weights[..., i])
    sums = np.zeros((*values.shape[:-1], _SUMS), F32)
    for first in range(0, runs, _SUMS):
        sums += layouts.pad_last(of_runs[..., first : first + _SUMS], _SUMS)
    while sums.shape[-1] > 1:
        sums = sums[..., 0::2] + sums[..., 1::2]
    return sums[..., 0]


@ieee
def best_scale(groups, dtype, weights):
    """The stored scale of each of `[..., C, size]` float32 groups."""
    amax = largest_magnitude(groups, -1)
    tried = np.stack([scale_of(amax, dtype, steps) for steps in STEPS_DOWN])
    unit = np.ldexp(F32(1), 1 - np.frexp(widen(tried[0]))[1])
    weights = relative_weights(weights)
    errors = np.stack(
        [_error(groups * unit[..., None], weights, (widen(each) * unit)[..., None]) for each in tried]
    )
    return np.take_along_axis(tried, errors.argmin(0)[None], 0)[0]
