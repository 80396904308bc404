"""The decoder layer and the diffusion block of `examples/`. Their arguments end with the bfloat16 module."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks import formulas
from benchmarks.calls import Tensors, tensors_in
from benchmarks.checks import Check
from benchmarks.peers import Peer
from benchmarks.peers.inductor import compiled
from benchmarks.results import BFLOAT16_PRODUCTS, EARLY, FP8_PRODUCTS, OURS, Record
from benchmarks.suite import Suite
from benchmarks.tables import cell, figure, table
from benchmarks.timing import Call, Timer
from benchmarks.workloads import Arguments, Case, New, Workload
from examples import decoder_layer, dit_block
from examples.layers import by_token, with_random_weights
from quantops.nn import Linear
from tests.support.asserts import relative_error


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
        if func in (torch._scaled_mm, torch.ops.quantops.linear, F.linear, F.scaled_dot_product_attention):
            self.calls.append(call)
        return call()

    def __call__(self) -> None:
        for call in self.calls:
            call()


class _QuantizingLinear(torch.nn.Module):
    """An FP8 layer, with its input quantized by the plain formula."""

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> Any:
        return self.layer(by_token(*formulas.quantize_groups(x, "fp8", -1)))


def fp8_twin(operator: str, plain: torch.nn.Module) -> torch.nn.Module:
    """The plain module, with FP8 products wherever the example has them."""
    twin = copy.deepcopy(plain)
    for name, child in MODELS[operator].quantized(plain).named_children():
        if isinstance(child, Linear):
            setattr(twin, name, _QuantizingLinear(child))
    return twin


def _forward(module: torch.nn.Module, *inputs: torch.Tensor) -> Any:
    return module(*inputs)


def _compiled(case: Case, arguments: Arguments) -> Call:
    return functools.partial(
        compiled(_forward), fp8_twin(case.workload.operator, arguments[-1]), *arguments[:-1]
    )


def _outside(record: Record, who: str, products: str) -> str:
    return figure(record.us[who] - record.us[products] if {who, products} <= record.us.keys() else None)


class Models(Suite):
    name = "models"
    cases = (
        *(Case(LAYER, rows) for rows in (1, 16, 256, 8192)),
        *(Case(NVFP4_LAYER, rows) for rows in (1, 16)),
        Case(DIT_BLOCK, dit_block.TOKENS),
    )
    peers = (
        Peer("torch.compile", _compiled, lambda case: case.name != NVFP4_LAYER.name),
        Peer("bfloat16", lambda _, arguments: bfloat16_call(arguments)),
    )
    times_early_launch = True

    def call(self, workload: Workload, arguments: Arguments) -> Call:
        return functools.partial(MODELS[workload.operator].quantized(arguments[-1]), *arguments[:-1])

    def checker(self, workload: Workload, arguments: Arguments) -> Check:
        def check(results: Tensors) -> None:
            for result, expected in zip(results, tensors_in(bfloat16_call(arguments)()), strict=True):
                error = relative_error(result, expected)
                assert error < MODELS[workload.operator].error_bound, (
                    f"relative error {error:.3f} against bfloat16"
                )

        return check

    def measure(self, timer: Timer, case: Case, record: Record) -> None:
        super().measure(timer, case, record)
        record.us[FP8_PRODUCTS] = self.time(
            timer, case, lambda given: Products(self.call(case.workload, given))
        )
        record.us[BFLOAT16_PRODUCTS] = self.time(timer, case, lambda given: Products(bfloat16_call(given)))

    def tables(self, records: list[Record]) -> dict[str, str]:
        whole = [
            (r.name, r.rows, *(cell(r, who) for who in (OURS, EARLY, "torch.compile", "bfloat16")))
            for r in records
        ]
        columns = ((OURS, FP8_PRODUCTS), ("torch.compile", FP8_PRODUCTS), ("bfloat16", BFLOAT16_PRODUCTS))
        outside = [(r.name, r.rows, *(_outside(r, *column) for column in columns)) for r in records]
        peers = ("FP8, `torch.compile`", "bfloat16")
        return {
            "models": table(("Example", "Tokens", OURS, "With early launch", *peers), whole),
            "outside-products": table(("Example", "Tokens", OURS, *peers), outside),
        }
