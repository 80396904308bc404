"""TorchScript's entry points. Torch 2.16 took them out of `torch.jit`, and kept them in these modules."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]
