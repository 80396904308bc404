"""`torch.compile` of the plain formulas, with static shapes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import formulas
from benchmarks.cases import Case
from benchmarks.models import MODELS, NVFP4_LAYER
from benchmarks.timing import Call
from benchmarks.workloads import MLP_OPERATOR, Arguments
from examples import fp8_mlp
from examples.layers import Fp8Linear


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _mlp(
    x: torch.Tensor,
    residual: torch.Tensor,
    norm_weight: torch.Tensor,
    gate_up: fp8_mlp.Fp8Weight,
    down: fp8_mlp.Fp8Weight,
) -> tuple[torch.Tensor, torch.Tensor]:
    # The products stay outside the compiled code, because they need the scales' exact strides.
    form = ("fp8", 128, "column")
    q, scale, residual = compiled(formulas.add_rms_norm_quantize)(
        x, residual, norm_weight, fp8_mlp.EPS, *form
    )
    q, scale = compiled(formulas.act_and_mul_quantize)(fp8_mlp.fp8_linear(q, scale, gate_up), "silu", *form)
    return fp8_mlp.fp8_linear(q, scale, down), residual


class _QuantizingLinear(torch.nn.Module):
    """`Fp8Linear`, with its input quantized by the plain formula."""

    def __init__(self, fp8: Fp8Linear) -> None:
        super().__init__()
        self.fp8 = fp8

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, scale = formulas.quantize_groups(x.flatten(0, -2), "fp8", -1)
        # The same row-wise product as `F.scaled_mm`, under the name that Inductor knows.
        weight, weight_scale = self.fp8.weight.t(), self.fp8.scale.t()
        product = torch._scaled_mm(q, weight, scale, weight_scale, self.fp8.bias, out_dtype=x.dtype)
        return product.unflatten(0, x.shape[:-1])


def fp8_twin(operator: str, plain: torch.nn.Module) -> torch.nn.Module:
    """The plain module, with FP8 products wherever the example has them."""
    twin = copy.deepcopy(plain)
    for name, child in MODELS[operator].quantized(plain).named_children():
        if isinstance(child, Fp8Linear):
            setattr(twin, name, _QuantizingLinear(child))
    return twin


def _forward(module: torch.nn.Module, *inputs: torch.Tensor) -> Any:
    return module(*inputs)


def supports(case: Case) -> bool:
    return case.suite in ("table", "decode", "mlp", "models", "cpu") and case.workload != NVFP4_LAYER


def bind(case: Case, arguments: Arguments) -> Call:
    operator = case.workload.operator
    if operator in MODELS:
        return functools.partial(compiled(_forward), fp8_twin(operator, arguments[-1]), *arguments[:-1])
    function = _mlp if operator == MLP_OPERATOR else compiled(getattr(formulas, operator))
    return case.workload.bind(function, arguments)
