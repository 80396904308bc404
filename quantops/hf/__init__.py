"""Loads, quantizes and saves Hugging Face models. It needs the extra `[hf]`."""

from quantops.hf.loading import load

__all__ = ["load"]
