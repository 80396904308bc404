"""Float32 arithmetic as the operators define it."""

import ml_dtypes
import numpy as np

F32 = np.float32
BF16 = ml_dtypes.bfloat16
FLT_MAX = np.finfo(F32).max
FLT_MIN = F32(2.0**-126)
NAN = F32("nan")


def ieee(function):
    """Overflow, underflow and NaN are ordinary results here, so NumPy must not warn of them."""
    return np.errstate(all="ignore")(function)


def widen(values):
    return np.asarray(values).astype(F32, copy=False)


def largest_magnitude(values, axis, keepdims=False):
    """Zero for no values; not finite if any value is not."""
    # Without its sign a float sorts as its bits do, and NaN sorts last.
    bits = widen(values).view(np.uint32) & np.uint32(0x7FFFFFFF)
    return np.asarray(bits.max(axis=axis, keepdims=keepdims, initial=0)).view(F32)


def clamp(values, low, high):
    """Keeps NaN and the sign of zero."""
    return np.where(values < low, low, np.where(values > high, high, values))


@ieee
def scale_codes(codes, scale, dtype):
    """Their float32 product as `dtype`, which stops at the largest number until it passes twice that."""
    product, largest = widen(codes) * widen(scale), F32(ml_dtypes.finfo(dtype).max)
    is_near = np.abs(widen(codes) * F32(0.5) * widen(scale)) <= largest
    return np.where(is_near, clamp(product, -largest, largest), product).astype(dtype)
