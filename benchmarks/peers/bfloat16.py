"""The MLP block with no quantization, in eager torch."""

from __future__ import annotations

import functools

from benchmarks.cases import Case
from benchmarks.timing import Call
from benchmarks.workloads import MLP_OPERATOR, Arguments
from examples import fp8_mlp


def supports(case: Case) -> bool:
    return case.workload.operator == MLP_OPERATOR


def bind(case: Case, arguments: Arguments) -> Call:
    x, residual, norm_weight, *weights = arguments
    return functools.partial(
        fp8_mlp.plain_mlp, x, residual, norm_weight, *map(fp8_mlp.dequantize_weight, weights)
    )
