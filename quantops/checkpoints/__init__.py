"""Reads the quantized weights that other projects store. Each convention has a file with a `read`."""

from quantops.checkpoints.reading import read_weight
from quantops.checkpoints.stored import Config, ConfigObject, Tensors

__all__ = ["Config", "ConfigObject", "Tensors", "read_weight"]
