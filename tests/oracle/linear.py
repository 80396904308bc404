"""The weight-only product, in float64."""

import ml_dtypes
import numpy as np

from .bounds import Bounded
from .floats import F32, ieee, widen
from .groups import dequantize_groups
from .tiles import dequantize_tiles

SMALLEST_GLOBAL_SCALE = 2.0**-119


def _are_within(values, low, high):
    sizes = np.abs(values)
    return ((sizes == 0) | ((sizes >= low) & (sizes <= high))).all(-1)


@ieee
def linear(
    x, q, scale, format, group_size=None, global_scale=None, bias=None, tile_rows=1, *, zero_point=None
):
    if tile_rows == 1:
        weights = dequantize_groups(
            q, scale, format, group_size, "row", global_scale, F32, zero_point=zero_point
        )
    else:
        weights = dequantize_tiles(q, scale, tile_rows, group_size or 128, F32)
    info, values, weights = ml_dtypes.finfo(x.dtype), widen(x).astype(np.float64), weights.astype(np.float64)
    bias = np.zeros(len(q)) if bias is None else widen(bias).astype(np.float64)
    # einsum, because BLAS may skip the zeros that a NaN has to pass through.
    true = np.einsum("...k,nk->...n", values, weights) + bias
    size = np.abs(values) @ np.abs(weights).T + np.abs(bias)
    # Nothing is promised for weights that are not normal, or where float32's range runs out.
    is_promised = _are_within(values, 2.0**-60, 2.0**60)[..., None] & (np.abs(bias) < 2.0**100)
    is_promised = is_promised & _are_within(
        weights, max(float(info.smallest_normal), 2.0**-60), min(float(info.max), 2.0**50)
    )
    if global_scale is not None:
        is_promised = is_promised & (widen(global_scale).reshape(-1) >= SMALLEST_GLOBAL_SCALE)
    # An infinite scale decodes a zero code to NaN, but a kernel may scale a sum of several codes instead.
    has_nan = np.isnan(values).any(-1)[..., None] | (np.isnan(weights).any(-1) & ~np.isinf(weights).any(-1))
    # This leaves out the bound's term in K, which only sums whose errors all have one sign need.
    return Bounded(true, max(float(info.eps), 2.0**-18) * size, is_promised | has_nan, x.dtype)
