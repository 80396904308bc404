"""Results that have to lie near a true value, rather than equal given bytes."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .floats import ieee


@dataclass(frozen=True)
class Bounded:
    """Within `slack` and one `dtype` ulp of the float64 `true`, wherever `specified`; NaN where it is NaN."""

    true: np.ndarray
    slack: np.ndarray
    specified: np.ndarray
    dtype: np.dtype

    @property
    def shape(self):
        return self.true.shape

    @ieee
    def misses(self, actual):
        """A mask of the elements of `actual` that break the bound."""
        info = ml_dtypes.finfo(self.dtype)
        largest, actual = float(info.max), actual.astype(np.float32).astype(np.float64)
        _, exponent = np.frexp(np.clip(np.abs(self.true), float(info.smallest_normal), largest))
        allowed = np.ldexp(1.0, exponent - 1 - info.nmant) + self.slack
        near = np.abs(actual - self.true) <= allowed
        both_overflow = np.isinf(actual) & (np.sign(actual) * self.true + self.slack > largest)
        return self.specified & np.where(np.isnan(self.true), ~np.isnan(actual), ~(near | both_overflow))
