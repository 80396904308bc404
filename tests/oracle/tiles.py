"""E4M3 weights with a scale for each tile of the last two dimensions."""

from . import scales
from .elements import E4M3, E5M2
from .floats import BF16, ieee, scale_codes, widen
from .groups import encode_groups, group_amax, spread


def _spread_down(scale, tile_rows, rows):
    return spread(scale.swapaxes(-1, -2), tile_rows, rows).swapaxes(-1, -2)


@ieee
def quantize_tiles(x, tile_rows=128, tile_cols=128, scale_rule="exact"):
    x = widen(x)
    amax = group_amax(group_amax(x, tile_cols).swapaxes(-1, -2), tile_rows).swapaxes(-1, -2)
    scale = scales.float_scale(amax, scale_rule, E4M3.qmax)
    return encode_groups(x, _spread_down(scale, tile_rows, x.shape[-2]), tile_cols, E4M3.cast), scale


@ieee
def dequantize_tiles(q, scale, tile_rows=128, tile_cols=128, out_dtype=BF16):
    scale = scales.decode_e8m0(scale) if scale.itemsize == 1 else widen(scale)
    scale = spread(_spread_down(scale, tile_rows, q.shape[-2]), tile_cols, q.shape[-1])
    return scale_codes((E5M2 if q.dtype == E5M2.dtype else E4M3).decode(q), scale, out_dtype)
