"""The examples and `linear` with no quantization, in eager torch."""

from __future__ import annotations

import functools

import torch.nn.functional as F

from benchmarks.cases import Case
from benchmarks.models import MODELS, bfloat16_call
from benchmarks.peers.unfused import decoded
from benchmarks.timing import Call
from benchmarks.workloads import MLP_OPERATOR, Arguments
from examples import fp8_mlp


def supports(case: Case) -> bool:
    return case.workload.operator in (MLP_OPERATOR, "linear", *MODELS)


def bind(case: Case, arguments: Arguments) -> Call:
    if case.workload.operator in MODELS:
        return bfloat16_call(arguments)
    if case.workload.operator == "linear":
        return functools.partial(F.linear, arguments[0], decoded(*arguments[1:]))
    x, residual, norm_weight, *weights = arguments
    return functools.partial(
        fp8_mlp.plain_mlp, x, residual, norm_weight, *map(fp8_mlp.dequantize_weight, weights)
    )
