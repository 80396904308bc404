"""Scale layouts: where the scale of row `r`, group `c` is stored."""

import math

import numpy as np

COLUMN_LAYOUTS = ("column", "column_tma", "packed_tma")
MATRIX_LAYOUTS = (*COLUMN_LAYOUTS, "swizzled_batched")


def ceil_div(n, k):
    return -(-n // k)


def round_up(n, k):
    return ceil_div(n, k) * k


def pad_last(array, size):
    if size == array.shape[-1]:
        return array
    padded = np.zeros((*array.shape[:-1], size), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def swizzled_positions(rows, groups):
    r, c = np.ogrid[:rows, :groups]
    return 512 * (ceil_div(groups, 4) * (r // 128) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4


def lay_out(scales, layout):
    """The scale tensor's elements for `[..., C]` scales; `column_strides` gives a column layout's strides."""
    rows, groups = math.prod(scales.shape[:-1]), scales.shape[-1]
    if layout == "packed_tma":
        return np.ascontiguousarray(pad_last(scales, round_up(groups, 4))).view(np.int32)
    if layout == "swizzled":
        flat = np.zeros(round_up(rows, 128) * round_up(groups, 4), scales.dtype)
        flat[swizzled_positions(rows, groups)] = scales.reshape(rows, groups)
        return flat
    if layout == "swizzled_batched":
        *batch, rows, _ = scales.shape
        padded = np.zeros((*batch, round_up(rows, 128) * round_up(groups, 4)), scales.dtype)
        padded[..., swizzled_positions(rows, groups)] = scales
        return padded.reshape(*batch, round_up(rows, 128), round_up(groups, 4))
    return scales


def gather(stored, layout, leading, groups):
    """Undoes `lay_out`. Row scales may also be flat, or one `[C]` vector for all rows."""
    rows = math.prod(leading)
    if layout == "packed_tma":
        return np.ascontiguousarray(stored).view(np.uint8)[..., :groups]
    if layout.startswith("swizzled") and stored.ndim > 1:
        matrices = stored.reshape(*leading[:-1], math.prod(stored.shape[-2:]))
        return matrices[..., swizzled_positions(leading[-1], groups)]
    if layout == "swizzled":
        return stored[swizzled_positions(rows, groups)].reshape(*leading, groups)
    if stored.ndim == 1 and stored.size == rows * groups:
        return stored.reshape(*leading, groups)
    return stored


def column_strides(layout, shape):
    *batch, rows, columns = shape
    pitch = rows if layout == "column" else round_up(rows, 4)
    return (*(math.prod(batch[i + 1 :]) * columns * pitch for i in range(len(batch))), 1, pitch)
