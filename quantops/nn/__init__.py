"""Layers whose weights stay quantized, and swapping them into a model."""

from quantops.nn.experts import Experts
from quantops.nn.linear import Linear
from quantops.nn.swapping import quantize_linears

__all__ = ["Experts", "Linear", "quantize_linears"]
