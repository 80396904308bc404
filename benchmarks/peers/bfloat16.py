"""The examples with no quantization, in eager torch."""

from __future__ import annotations

import functools

from benchmarks.cases import Case
from benchmarks.models import MODELS, bfloat16_call
from benchmarks.timing import Call
from benchmarks.workloads import MLP_OPERATOR, Arguments
from examples import fp8_mlp


def supports(case: Case) -> bool:
    return case.workload.operator in (MLP_OPERATOR, *MODELS)


def bind(case: Case, arguments: Arguments) -> Call:
    if case.workload.operator in MODELS:
        return bfloat16_call(arguments)
    x, residual, norm_weight, *weights = arguments
    return functools.partial(
        fp8_mlp.plain_mlp, x, residual, norm_weight, *map(fp8_mlp.dequantize_weight, weights)
    )
