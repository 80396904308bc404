"""Element formats: a float32 value to a code, and back."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .floats import F32, ieee


@dataclass(frozen=True)
class Element:
    dtype: type
    lowest: float
    qmax: float
    mantissa_bits: int | None = None

    @property
    def is_integer(self):
        return self.mantissa_bits is None

    @ieee
    def cast(self, values):
        """Rounds to nearest, ties to even, and saturates. E2M1 codes come one to a byte."""
        values = np.rint(values) if self.is_integer else values
        return np.asarray(np.clip(values, F32(self.lowest), F32(self.qmax))).astype(self.dtype)

    @ieee
    def decode(self, codes):
        values = np.arange(16 if self is E2M1 else 256, dtype=np.uint8).view(self.dtype).astype(F32)
        return values[np.asarray(codes).view(np.uint8)]


E4M3 = Element(ml_dtypes.float8_e4m3fn, -448, 448, 3)
E5M2 = Element(ml_dtypes.float8_e5m2, -57344, 57344, 2)
E2M1 = Element(ml_dtypes.float4_e2m1fn, -6, 6, 1)
INT8 = Element(np.int8, -128, 127)
# Its nibbles, before the zero point is taken off.
INT4 = Element(np.uint8, 0, 15)
UINT8 = Element(np.uint8, 0, 255)


def element_of(dtype):
    return {np.dtype(element.dtype): element for element in (E4M3, E5M2, INT8, UINT8)}[np.dtype(dtype)]


def zero_where(mask, codes):
    return np.where(mask, np.uint8(0), codes.view(np.uint8)).view(codes.dtype)


def pack_nibbles(codes):
    nibbles = codes.view(np.uint8)
    packed = nibbles[..., 0::2].copy()
    packed[..., : nibbles.shape[-1] // 2] |= nibbles[..., 1::2] << 4
    return packed


def unpack_nibbles(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])
