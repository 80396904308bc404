"""Seeded inputs. The same arguments give the same bytes on every device."""

import ml_dtypes
import numpy as np
import torch

from .convert import numpy_dtype, to_torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)


def tensor(values, dtype, device):
    with np.errstate(all="ignore"):
        return to_torch(np.asarray(values).astype(numpy_dtype(dtype)), device)


def _noise(shape, rng):
    """Normal values whose size changes every few columns and rows, so that neighbouring scales differ."""
    count = int(np.prod(shape))
    sizes = np.exp2(rng.uniform(-3, 3, count // 23 + 1)).astype(np.float32)
    return (rng.standard_normal(count, np.float32) * np.repeat(sizes, 23)[:count]).reshape(shape)


def noise(shape, dtype, device, seed=0):
    return tensor(_noise(shape, np.random.default_rng(seed)), dtype, device)


def special_values(dtype, finite=False):
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    sizes = [0, float(info.smallest_subnormal), float(info.smallest_normal), float(info.max), 1, 6, 127, 448]
    sizes += [] if finite else [np.inf, np.nan]
    return np.array(sizes + [-size for size in sizes], np.float32)


def spiked(shape, dtype, device, seed=0, share=0.003, finite=False):
    """Noise in which a `share` of the values are zeros, extremes and, unless `finite`, Inf and NaN."""
    rng = np.random.default_rng(seed)
    values = _noise(shape, rng)
    if values.size:
        where = rng.integers(values.size, size=1 + int(share * values.size))
        values.reshape(-1)[where] = rng.choice(special_values(dtype, finite), where.size)
    return tensor(values, dtype, device)


def random_bytes(shape, dtype, device, seed=0):
    count = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(256, size=count, dtype=np.uint8)
    return to_torch(bits.view(numpy_dtype(dtype)).reshape(shape), device)


def every_value(dtype, device):
    """Every bit pattern of a one- or two-byte dtype, in order."""
    bits = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return to_torch(bits.view(numpy_dtype(dtype)), device)
