"""Rotary embeddings, with each product and sum rounded to float32."""

import numpy as np

from .floats import NAN, ieee, widen


def _for_each_token(table, positions):
    table = widen(table)
    if positions is None:
        return table
    with_nan_row = np.concatenate([table, np.full((1, table.shape[-1]), NAN)])
    return with_nan_row[np.where((positions >= 0) & (positions < len(table)), positions, -1)]


@ieee
def _rotate(x, cos, sin, interleaved):
    half = cos.shape[-1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    a, b, rotated = widen(x[..., first]), widen(x[..., second]), x.copy()
    rotated[..., first] = (a * cos - b * sin).astype(x.dtype)
    rotated[..., second] = (b * cos + a * sin).astype(x.dtype)
    return rotated


def rope(q, k, cos, sin, positions=None, interleaved=False):
    cos, sin = (_for_each_token(table, positions)[..., None, :] for table in (cos, sin))
    return _rotate(q, cos, sin, interleaved), _rotate(k, cos, sin, interleaved)


def qk_norm_rope(
    q, k, q_weight, k_weight, eps, cos, sin, positions=None, interleaved=False, weight_offset=0.0, *, produced
):
    """`produced` is what `rms_norm` made of `q` and of `k` on the device under test."""
    return rope(*produced, cos, sin, positions, interleaved)
