"""The Hadamard transform, with each sum and the last product rounded to float32."""

import numpy as np

from .floats import F32, ieee, widen


@ieee
def hadamard_transform(x, size):
    values, distance = widen(x), 1
    while distance < size:
        a, b = values.reshape(-1, 2, distance).swapaxes(0, 1)
        values, distance = np.stack([a + b, a - b], 1), 2 * distance
    return (values * F32(size**-0.5)).reshape(x.shape).astype(x.dtype)
