"""Static quantization with a given scale and offset, and dynamic quantization over any axes."""

import ml_dtypes
import numpy as np

from .elements import element_of, zero_where
from .floats import F32, FLT_MIN, NAN, clamp, ieee, largest_magnitude, scale_codes, widen


@ieee
def quantize(x, scale, offset=None, out_dtype=np.int8):
    element, quotient = element_of(out_dtype), widen(x) / widen(scale)
    if element.is_integer:
        quotient = np.rint(np.where(np.isnan(quotient), F32(0), quotient))
        if offset is not None:
            quotient = quotient + widen(offset)
    return element.cast(quotient)


@ieee
def dequantize(q, scale, offset=None, out_dtype=np.float32):
    values = element_of(q.dtype).decode(q)
    if offset is not None:
        values = values - widen(offset)
    return scale_codes(values, scale, out_dtype)


def _reduction(dims):
    return {"axis": tuple(dims) or None, "keepdims": bool(dims)}


def _stored_scale(scale, amax, dtype):
    lowest = F32(2.0**-24) if np.dtype(dtype) == np.float16 else FLT_MIN
    rounded = widen(np.asarray(scale).astype(dtype))
    return np.where(np.isfinite(amax), clamp(rounded, lowest, F32(ml_dtypes.finfo(dtype).max)), NAN).astype(
        dtype
    )


@ieee
def dynamic_quantize_symmetric(x, dims, scale_dtype=np.float32, out_dtype=np.int8):
    x = widen(x)
    amax = largest_magnitude(x, **_reduction(dims))
    scale = _stored_scale(amax / F32(element_of(out_dtype).qmax), amax, scale_dtype)
    return zero_where(~np.isfinite(amax), quantize(x, scale, None, out_dtype)), scale


@ieee
def dynamic_quantize_asymmetric(x, dims, scale_dtype=np.float32, out_dtype=np.int8):
    x, element = widen(x), element_of(out_dtype)
    amax = largest_magnitude(x, **_reduction(dims))
    low, high = x.min(initial=0, **_reduction(dims)), x.max(initial=0, **_reduction(dims))
    scale = _stored_scale((high - low) / F32(255), amax, scale_dtype)
    offset = element.cast(F32(element.lowest) - low / widen(scale))
    offset = np.where(np.isfinite(amax), offset, 0).astype(np.int32)
    return zero_where(~np.isfinite(amax), quantize(x, scale, offset, out_dtype)), scale, offset
