"""RMS norms: plain ones, Gemma's, which add 1 to the weight, and gated ones."""

import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from typing_extensions import Self

from quantops.hf.fusion import probes
from quantops.hf.fusion.fused import Fusion, Probe, are_alike, fusion_of, is_plain, stock_class
from quantops.hf.fusion.projections import fp8_group_size
from quantops.nn import fp8

_OPS = torch.ops.quantops
# Eager decoding waits for Python, so the calls of every layer skip the choice of overload and any keyword.
_RMS_NORM, _ADD_RMS_NORM = _OPS.rms_norm.default, _OPS.add_rms_norm.default
_PROBE_WIDTH = 64


@dataclass(frozen=True)
class RmsNorm(Fusion):
    names = re.compile("Norm")

    eps: float
    has_weight: bool
    weight_offset: float
    gate_activation: str | None

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        if module._modules or tensors.keys() - {"weight"} or isinstance(module, torch.nn.LayerNorm):
            return
        epsilons = {value for name, value in vars(module).items() if "eps" in name and type(value) is float}
        takes_gate = "gate" in inspect.signature(stock_class(module).forward).parameters
        activations = ("silu", "sigmoid") if takes_gate else (None,)
        for eps, offset, activation in itertools.product(epsilons, (0.0, 1.0), activations):
            yield cls(eps, bool(tensors), offset, activation)

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        width = (
            len(module.weight) if self.has_weight else getattr(module, "normalized_shape", [_PROBE_WIDTH])[-1]
        )
        x = probes.rows(dtype, width)
        # Each gate meets other magnitudes of `x`.
        gates = () if self.gate_activation is None else (probes.rows(dtype, width).flip(1),)
        return probes.stand_in(module, dtype), (x, *gates), {}

    def weight_for(self, module: Module, x: Tensor) -> tuple[Any] | None:
        """None unless it fits `x`. With a weight of another dtype, stock norms return different dtypes."""
        weight = module._parameters.get("weight")
        if not self.has_weight:
            return (None,) if weight is None else None
        fits = type(weight) is Parameter and weight.dtype == x.dtype and weight.shape == x.shape[-1:]
        return (weight,) if fits else None

    def __call__(self, module: Any, x: Any = None, gate: Any = None, /, *others: Any, **options: Any) -> Any:
        if others or options or not is_plain(x) or not x.dim() or not (weight := self.weight_for(module, x)):
            return None
        arguments = *weight, self.eps
        if self.gate_activation is not None:
            gating = {"output_gate": gate, "output_activation": self.gate_activation}
            is_usable = are_alike(x, gate)
            return (
                _OPS.rms_norm(x, *arguments, weight_offset=self.weight_offset, **gating)
                if is_usable
                else None
            )
        if gate is not None:
            return None
        if x.is_contiguous():
            return _OPS.rms_norm.default(x, *arguments, weight_offset=self.weight_offset)
        # torch keeps the order in which the dimensions lie in memory, and a later `view` may rely on that.
        if x.dim() == 4 and x.stride(0) >= x.stride(2) > x.stride(1) > x.stride(3):
            return _OPS.rms_norm(x.transpose(1, 2), *arguments, weight_offset=self.weight_offset).transpose(
                1, 2
            )
        is_in_order = all(x.stride(dim) >= x.stride(dim + 1) for dim in range(x.dim() - 1))
        return _OPS.rms_norm(x, *arguments, weight_offset=self.weight_offset) if is_in_order else None


def plain_norm(norm: Any, x: Tensor) -> tuple[Any, float, float] | None:
    """The weight, epsilon and weight offset of an ungated norm, if a parent may apply it to `x`."""
    fusion = fusion_of(norm, RmsNorm)
    weight = fusion and fusion.gate_activation is None and fusion.weight_for(norm, x)
    return (weight[0], fusion.eps, fusion.weight_offset) if fusion and weight else None


def head_norm_operands(
    norms: Sequence[Module], q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor, float, float] | None:
    """Both weights, the epsilon and the weight offset, if `qk_norm_rope` can stand in for the two norms."""
    first, second = plain_norm(norms[0], q), plain_norm(norms[1], k)
    if first is None or second is None or first[0] is None or second[0] is None or first[1:] != second[1:]:
        return None
    return first[0], second[0], first[1], first[2]


def normed(norm: Module, x: Tensor, readers: Sequence[Module]) -> Any:
    """`norm(x)`, quantized if the layers that read it would all do that."""
    if (operands := plain_norm(norm, x)) is None:
        return norm(x)
    weight, eps, offset = operands
    if (size := fp8_group_size(readers, x)) is not None:
        return fp8.quantize(_OPS.rms_norm_quantize, (x, weight, eps), size, weight_offset=offset)
    return _RMS_NORM(x, weight, eps, weight_offset=offset) if offset else _RMS_NORM(x, weight, eps)


def added_and_normed(norm: Module, update: Tensor, x: Tensor, readers: Sequence[Module]) -> Any:
    """`normed` of `x + update`, and that sum."""
    if (operands := plain_norm(norm, x)) is None or not are_alike(x, update):
        total = x + update
        return norm(total), total
    arguments, offset = (update, x, *operands[:2]), operands[2]
    if (size := fp8_group_size(readers, x)) is not None:
        return fp8.quantize_sum(_OPS.add_rms_norm_quantize, arguments, size, weight_offset=offset)
    return _ADD_RMS_NORM(*arguments, weight_offset=offset) if offset else _ADD_RMS_NORM(*arguments)
