"""Loads, quantizes, fuses and saves Hugging Face models. It needs the extra `[hf]`."""

from quantops.hf.fusion import fuse
from quantops.hf.loading import load

__all__ = ["fuse", "load"]
