"""Gated MLPs, whose gate and up projections are two layers or one."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from typing_extensions import Self

from quantops.hf.fusion import probes
from quantops.hf.fusion.fused import Fusion, Probe, are_alike, can_bypass, is_plain
from quantops.hf.fusion.projections import Input, fp8_group_size, joined_product, product, quantized_for
from quantops.nn import fp8

_OPS = torch.ops.quantops
_ACT_AND_MUL = _OPS.act_and_mul.default
_PROBE_WIDTH, _PROBE_INNER = 24, 40


def _is_linear(module: Module) -> bool:
    """peft's adapters have these too."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


@dataclass(frozen=True)
class GatedMlp(Fusion):
    names = re.compile(r"MLP|Mlp|FeedForward|FFN|GLU|Expert$")

    inputs: tuple[str, ...]
    output: str
    activation: str
    # The child that computes the activation, if any, and its `forward`.
    bypassed: tuple[tuple[str, Any], ...]

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        children = dict(module.named_children())
        linears = [name for name, child in children.items() if _is_linear(child)]
        others = {name: child for name, child in children.items() if name not in linears}
        if len(linears) not in (2, 3) or len(others) > 1 or module._parameters or module._buffers:
            return
        if not all(map(probes.can_be_probed, others.values())):
            return
        if any(
            child._modules or child.state_dict() or isinstance(child, torch.nn.Dropout)
            for child in others.values()
        ):
            return
        for *inputs, output in itertools.permutations(linears):
            if sum(children[name].out_features for name in inputs) == 2 * children[output].in_features:
                for activation in ("silu", "gelu_tanh", "gelu"):
                    yield cls(
                        tuple(inputs),
                        output,
                        activation,
                        tuple((name, type(each).forward) for name, each in others.items()),
                    )

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        outputs = 2 * _PROBE_INNER // len(self.inputs)
        layers = {name: probes.linear(_PROBE_WIDTH, outputs, dtype) for name in self.inputs}
        layers[self.output] = probes.linear(_PROBE_INNER, _PROBE_WIDTH, dtype)
        return probes.stand_in(module, dtype, **layers), (probes.rows(dtype, _PROBE_WIDTH),), {}

    def projections(self, module: Any) -> list[Sequence[Module]]:
        return [[module._modules[name] for name in self.inputs]]

    def is_intact(self, module: Any) -> bool:
        for name, forward in self.bypassed:
            child = module._modules.get(name)
            if child is None or type(child).forward is not forward or not can_bypass(child):
                return False
        return True

    def __call__(self, module: Any, x: Any = None, /, *others: Any, **options: Any) -> Any:
        return (
            None
            if others or options or not is_plain(x) or not self.is_intact(module)
            else self.run(module, x)
        )

    def run(self, module: Any, x: Input) -> Any:
        (layers,), down = self.projections(module), module._modules[self.output]
        x = quantized_for(layers, x)
        gate, up = joined_product(layers, x), None
        if gate is None:
            gate, up = layers[0](x), layers[1](x) if len(layers) == 2 else None
            if not are_alike(gate, gate if up is None else up):
                return down(self._in_torch(gate, up))
        if (size := fp8_group_size([down], gate)) is not None:
            return down(fp8.quantize(_OPS.act_and_mul_quantize, (gate, self.activation), size, up=up))
        return product(
            down,
            _ACT_AND_MUL(gate, self.activation) if up is None else _ACT_AND_MUL(gate, self.activation, up=up),
        )

    def _in_torch(self, gate: Tensor, up: Tensor | None) -> Tensor:
        gate, up = gate.chunk(2, -1) if up is None else (gate, up)
        if self.activation == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none") * up
