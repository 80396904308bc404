"""Reads the quantized weights that other projects store."""

from quantops.checkpoints.reading import Tensors, read_weight

__all__ = ["Tensors", "read_weight"]
