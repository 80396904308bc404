"""The gated residual, with its two roundings."""

import numpy as np

from .floats import ieee, widen


@ieee
def residual_gate_add(residual, update, gate):
    product = np.asarray(widen(update) * widen(gate)).astype(gate.dtype)
    return np.asarray(widen(residual) + widen(product)).astype(residual.dtype)


diffusion_residual_gate_add = residual_gate_add
