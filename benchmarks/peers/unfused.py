"""A quantops operator and a torch one in turn, where quantops has one operator for both."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

import quantops
from benchmarks.cases import Case
from benchmarks.timing import Call
from benchmarks.workloads import Arguments


def decoded(q: Tensor, scale: Tensor, format: str, group_size: None, global_scale: Tensor | None) -> Tensor:
    return quantops.dequantize_groups(q, scale, format, group_size, "row", global_scale)


def supports(case: Case) -> bool:
    return case.workload.operator == "gather_quantize" or (case.suite == "linear" and case.rows > 32)


def bind(case: Case, arguments: Arguments) -> Call:
    x, *others = arguments
    if case.suite == "linear":
        return lambda: F.linear(x, decoded(*others))
    return lambda: quantops.quantize_groups(x[others[0]], *others[1:])
