"""`torch.compile` of the plain formulas, with static shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import formulas
from benchmarks.cases import Case
from benchmarks.timing import Call
from benchmarks.workloads import MLP_OPERATOR, Arguments
from examples import fp8_mlp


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


def supports(case: Case) -> bool:
    return True


def bind(case: Case, arguments: Arguments) -> Call:
    operator = case.workload.operator
    return functools.partial(
        _mlp if operator == MLP_OPERATOR else compiled(getattr(formulas, operator)), *arguments
    )
