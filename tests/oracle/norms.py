"""RMS and layer norms, in float64."""

import numpy as np

from .activations import bounded_product
from .bounds import Bounded
from .floats import F32, ieee, widen
from .residual import residual_gate_add

_SUBNORMAL, _HUGE = 2.0**-149, 2.0**127


def _exact(values):
    return widen(values).astype(np.float64)


def _mean(values):
    return values.sum(axis=-1, keepdims=True) / values.shape[-1]


@ieee
def _norm(v, dtype, is_centred, weight, eps, bias, weight_offset, mod_scale, mod_shift):
    v = _exact(v)
    centred = v - _mean(v) if is_centred else v
    variance = _mean(np.square(centred)) + float(F32(eps))
    true = centred / np.sqrt(variance)
    # `size` is the formula with every term in magnitude. `lost` is what subnormal intermediates may drop.
    size = (np.abs(v) + (_mean(np.abs(v)) if is_centred else 0)) / np.sqrt(variance)
    lost = _SUBNORMAL / np.sqrt(variance) if is_centred else 0.0
    # Nothing is promised once the float32 squares overflow or vanish, or an intermediate overflows.
    squares = np.square(v).sum(axis=-1, keepdims=True)
    in_range = (squares < _HUGE) & (variance > 2.0**-110)

    weight, bias = (None if each is None else each.reshape(-1) for each in (weight, bias))
    for factor, offset, term in ((weight, float(F32(weight_offset)), bias), (mod_scale, 1.0, mod_shift)):
        if factor is not None:
            factor = _exact(factor)
            gain = np.abs(factor) + abs(offset)
            in_range = in_range & ~(size >= _HUGE) & ~np.isinf(factor)
            true, size, lost = true * (factor + offset), size * gain, (lost + _SUBNORMAL) * gain
        if term is not None:
            term = _exact(term)
            in_range = in_range & ~(size >= _HUGE) & ~np.isinf(term)
            true, size = true + term, size + np.abs(term)
    return Bounded(true, 2.0**-18 * size + lost, np.isnan(squares) | in_range, dtype)


@ieee
def rounded_sum(x, residual, gate=None):
    if gate is None:
        return (widen(x) + widen(residual)).astype(residual.dtype)
    return residual_gate_add(residual, x, widen(gate) if residual.dtype == F32 else gate)


def layer_norm(x, weight, eps, *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None):
    return _norm(x, x.dtype, True, weight, eps, bias, weight_offset, mod_scale, mod_shift)


@ieee
def rms_norm(
    x, weight, eps, *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None,
    output_gate=None, output_activation="silu",
):  # fmt: skip
    norm = _norm(x, x.dtype, False, weight, eps, bias, weight_offset, mod_scale, mod_shift)
    if output_gate is None:
        return norm
    gate = _exact(output_gate)
    product = bounded_product(output_activation, gate, norm.true, x.dtype)
    factor = bounded_product(output_activation, gate, 1.0, x.dtype)
    slack = product.slack + (norm.slack + _SUBNORMAL) * (np.abs(factor.true) + factor.slack)
    in_range = ~(np.abs(norm.true) + norm.slack >= _HUGE)
    return Bounded(product.true, slack, norm.specified & product.specified & in_range, x.dtype)


def _adding(is_centred):
    def norm(
        x, residual, weight, eps, *, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None, gate=None
    ):
        total = rounded_sum(x, residual, gate)
        return _norm(
            total, x.dtype, is_centred, weight, eps, bias, weight_offset, mod_scale, mod_shift
        ), total

    return norm


add_rms_norm, add_layer_norm = _adding(is_centred=False), _adding(is_centred=True)
