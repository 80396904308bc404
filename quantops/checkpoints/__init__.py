"""Reads the quantized weights that other projects store. Each convention has a file with a `read`."""

from quantops.checkpoints.reading import read_weight
from quantops.checkpoints.stored import Tensors

__all__ = ["Tensors", "read_weight"]
