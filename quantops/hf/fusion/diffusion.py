"""What the blocks of diffusers' transformers have in common."""

import copy
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import Self

from quantops.hf.fusion.fused import Fusion, can_bypass, fused_class, install, is_plain, stock_class
from quantops.hf.fusion.norms import RmsNorm
from quantops.hf.fusion.projections import Input, fp8_group_size
from quantops.hf.fusion.rotary import globals_of
from quantops.nn import fp8

_OPS = torch.ops.quantops
PROBE_WIDTH, PROBE_HEADS = 32, 2


def _outline(module: Module) -> tuple[Any, ...]:
    """What a fusion assumes of a module that it does not call."""
    is_dropping = isinstance(module, torch.nn.Dropout) and module.training and module.p > 0
    processor = type(vars(module).get("processor"))
    code = type(module), type(module).forward, processor, vars(processor).get("__call__")
    return *code, vars(module).get("approximate"), bool(vars(module).get("fused_projections")), is_dropping


@dataclass(frozen=True)
class DiffusionBlock(Fusion):
    """Its class is probed through a small instance, whose outline the real one has to keep.

    It serves inference without a compiler. With gradients or under `torch.compile`, the stock code runs.
    """

    # The children that it does not call, by path.
    bypassed: ClassVar[tuple[str, ...]]
    outlines: dict[str, tuple[Any, ...]]
    stock_names: dict[str, Any]

    @classmethod
    def small(cls, module: Any) -> Any:
        """A new block of the same class."""
        raise NotImplementedError

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        if stock_class(module).__module__.startswith("diffusers."):
            block = cls.small(module)
            yield cls(
                {path: _outline(block.get_submodule(path)) for path in cls.bypassed}, globals_of(module)
            )

    @classmethod
    def matching(cls, module: Module) -> Self | None:
        try:
            fusion = super().matching(module)
        except (AttributeError, TypeError):  # the class has changed
            return None
        if fusion:
            # diffusers' caches look a block up by its exact class.
            registry = importlib.import_module("diffusers.hooks._helpers").TransformerBlockRegistry
            registry.register(fused_class(stock_class(module)), copy.copy(registry.get(stock_class(module))))
        return fusion

    def probe_block(self, module: Any, dtype: torch.dtype) -> Any:
        block = self.small(module).to(dtype)
        for child in block.modules():
            for parameter in child.parameters(False):
                parameter.add_(torch.randn_like(parameter) / 8)
            install(child, RmsNorm.matching(child) if isinstance(child, torch.nn.RMSNorm) else None)
        return block

    def takes(self, module: Module, x: Any, *others: Any) -> bool:
        """`others` are the other streams and the conditioning."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not is_plain(x) or x.dim() != 3:
            return False
        if not all(type(each) is Tensor and len(each) == len(x) for each in others):
            return False
        children = ((module.get_submodule(path), outline) for path, outline in self.outlines.items())
        return all(can_bypass(child) and _outline(child) == outline for child, outline in children)

    def attend(self, attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        processor = attention.processor
        output = self.stock_names["dispatch_attention_fn"](
            q, k, v, backend=processor._attention_backend, parallel_config=processor._parallel_config
        )
        return output.flatten(2).to(q.dtype)  # type: ignore[no-any-return]


def modulated(norm: Any, x: Tensor, scale: Tensor, shift: Tensor, readers: Sequence[Module]) -> Input:
    """`norm(x) * (1 + scale) + shift`, quantized if the layers that read it would all do that."""
    arguments, options = (
        (x, norm.weight, norm.eps),
        {"bias": norm.bias, "mod_scale": scale, "mod_shift": shift},
    )
    if (size := fp8_group_size(readers, x)) is None:
        return _OPS.layer_norm(*arguments, **options)  # type: ignore[no-any-return]
    return fp8.quantize(_OPS.layer_norm_quantize, arguments, size, **options)


def feed_forward_paths(name: str) -> tuple[str, ...]:
    return name, f"{name}.net.0", f"{name}.net.1"


def activated(x: Tensor, reader: Module) -> Input:
    if (size := fp8_group_size([reader], x)) is None:
        return _OPS.act(x, "gelu_tanh")  # type: ignore[no-any-return]
    return fp8.quantize(_OPS.act_quantize, (x, "gelu_tanh"), size)


def with_feed_forward(
    x: Tensor, update: Tensor, update_gate: Tensor | None, norm: Any, mlp: Any, modulation: Sequence[Tensor]
) -> Tensor:
    """Adds the gated update, and then the gated MLP of that sum's modulated norm."""
    (shift, scale, gate), up = modulation, mlp.net[0].proj
    arguments = update, x, norm.weight, norm.eps
    options = {"bias": norm.bias, "mod_scale": scale, "mod_shift": shift, "gate": update_gate}
    if (size := fp8_group_size([up], x)) is None:
        hidden, x = _OPS.add_layer_norm(*arguments, **options)
    else:
        hidden, x = fp8.quantize_sum(_OPS.add_layer_norm_quantize, arguments, size, **options)
    hidden = activated(up(hidden), mlp.net[2])
    for layer in mlp.net[2:]:
        hidden = layer(hidden)
    return _OPS.residual_gate_add(x, hidden, gate)  # type: ignore[no-any-return]
