"""The decoder layer and the diffusion block of `examples/`. Their arguments end with the bfloat16 module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.timing import Call
from benchmarks.workloads import Arguments, New, Workload
from examples import decoder_layer, dit_block
from examples.layers import with_random_weights


@dataclass(frozen=True)
class Model:
    plain: type[nn.Module]
    quantized: Callable[[Any], nn.Module]
    random_inputs: Callable[..., tuple[Tensor, ...]]
    error_bound: float

    def arguments(self, new: New) -> Arguments:
        x = new()
        return (
            *self.random_inputs(1, *x.shape, x.device),
            with_random_weights(self.plain, x.shape[1], x.device),
        )

    def quantized_call(self, arguments: Arguments) -> Call:
        return functools.partial(self.quantized(arguments[-1]), *arguments[:-1])


MODELS = {
    "decoder_layer": Model(
        decoder_layer.PlainLayer,
        decoder_layer.Fp8Layer,
        decoder_layer.random_inputs,
        decoder_layer.ERROR_BOUND,
    ),
    "nvfp4_layer": Model(
        decoder_layer.PlainLayer,
        decoder_layer.Nvfp4Layer,
        decoder_layer.random_inputs,
        decoder_layer.NVFP4_ERROR_BOUND,
    ),
    "dit_block": Model(
        dit_block.PlainBlock, dit_block.Fp8Block, dit_block.random_inputs, dit_block.ERROR_BOUND
    ),
}
LAYER = Workload("decoder layer", "decoder_layer", MODELS["decoder_layer"].arguments, decoder_layer.WIDTH)
NVFP4_LAYER = Workload("decoder layer, NVFP4 weights", "nvfp4_layer", LAYER.arguments, decoder_layer.WIDTH)
DIT_BLOCK = Workload("DiT block", "dit_block", MODELS["dit_block"].arguments, dit_block.WIDTH)


def bfloat16_call(arguments: Arguments) -> Call:
    return functools.partial(arguments[-1], *arguments[:-1])


class Products(TorchFunctionMode):
    """Runs a call once, and can then repeat its matrix products and attention alone, on the same operands."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.calls: list[Call] = []
        with self:
            call()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **(kwargs or {}))
        if func in (torch._scaled_mm_v2, torch.ops.quantops.linear, F.linear, F.scaled_dot_product_attention):
            self.calls.append(call)
        return call()

    def __call__(self) -> None:
        for call in self.calls:
            call()
