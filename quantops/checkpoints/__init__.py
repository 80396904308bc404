"""Reads the quantized weights that other projects store. Each convention has a file with a `read`."""

from quantops.checkpoints.reading import check_config, describes_activations, read_weight
from quantops.checkpoints.stored import Config, ConfigObject, Tensors, is_key_of_weight

__all__ = [
    "Config",
    "ConfigObject",
    "Tensors",
    "check_config",
    "describes_activations",
    "is_key_of_weight",
    "read_weight",
]
