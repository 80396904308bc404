"""The scale search in eager torch."""

from __future__ import annotations

import functools

from benchmarks import formulas
from benchmarks.cases import Case
from benchmarks.timing import Call
from benchmarks.workloads import NVFP4_SEARCH, Arguments


def supports(case: Case) -> bool:
    return case.suite == "cpu-fp4" and case.workload == NVFP4_SEARCH


def bind(case: Case, arguments: Arguments) -> Call:
    return functools.partial(formulas.nvfp4_search, arguments[0], arguments[-1])
