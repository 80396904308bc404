"""Checks a result against the NumPy oracle, on a few rows of it, before it is timed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.calls import Tensors
from benchmarks.cases import Case
from benchmarks.workloads import MLP_OPERATOR, Arguments, Workload
from examples import fp8_mlp
from tests.oracle import layouts
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call
from tests.support.convert import as_bits, to_numpy, to_torch


def check(workload: Workload, arguments: Arguments, results: Tensors) -> None:
    """Raises AssertionError if the results are wrong."""
    if workload.operator == MLP_OPERATOR:
        _check_mlp(arguments, results)
    elif workload.reads > 1:
        _check_shared_scales(workload, arguments, results)
    else:
        sample = _Sample(call(workload.operator, *arguments))
        sample.call.verify(tuple(map(sample.cut, results)))


def checker(case: Case, arguments: Arguments) -> Callable[[Tensors], None]:
    """Made before the call, which may work in place. A view is checked whole, and not by rows."""
    if "views" not in case.suite:
        return functools.partial(check, case.workload, arguments)
    return call(case.workload.operator, *arguments).map_tensors(torch.clone).verify


def _some_rows(rows: int) -> list[int]:
    return sorted({0, min(1, rows - 1), rows * 5 // 8, rows - 1})


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    return as_bits(tensor)[..., rows, :].view(tensor.dtype)


class _Sample:
    """A call whose rows are independent, cut down to a few of them."""

    def __init__(self, whole: Any) -> None:
        options = whole.arguments
        self.total = whole.args[0].shape[-2]
        self.tile_rows = options.get("tile_rows")
        self.rows = _some_rows(self.total)
        if self.tile_rows:
            self.rows = list(range((self.total - 1) // self.tile_rows * self.tile_rows, self.total))
        self.swizzled = options.get("layout") == "swizzled" or options.get("isSfSwizzledLayout")
        routing: dict[str, Any] = {}
        if options.get("expert_ids") is not None:
            blocks = [row // options["expert_step"] for row in self.rows]
            routing = {"expert_ids": options["expert_ids"][blocks], "expert_step": 1}
        if options.get("row_counts") is not None:
            routing = {"row_counts": sum(row < options["row_counts"] for row in self.rows)}
        self.call = whole.map_tensors(self.cut).replace(**routing)

    def cut(self, tensor: Tensor) -> Tensor:
        if tensor.dim() > 1 and tensor.shape[-2] == self.total:
            return _select(tensor, self.rows)
        if self.tile_rows:
            return tensor[-1:]
        if self.swizzled and tensor.element_size() == 1:
            return self._cut_swizzled(tensor)
        return tensor

    def _cut_swizzled(self, scale: Tensor) -> Tensor:
        # Each band of 128 rows is swizzled on its own.
        bands = scale.view(layouts.ceil_div(self.total, 128), -1)
        groups = bands.shape[1] // 128
        positions = layouts.swizzled_positions(128, groups)
        picked = torch.stack([as_bits(bands)[row // 128][positions[row % 128]] for row in self.rows])
        return to_torch(layouts.lay_out(to_numpy(picked.view(scale.dtype)), "swizzled"), scale.device)


def _check_shared_scales(workload: Workload, arguments: Arguments, results: Tensors) -> None:
    x, *options = arguments
    rows = _some_rows(len(x))
    # One more row, holding each column's largest magnitude, gives the sample the whole input's scales.
    sample = torch.cat([x[rows], x.abs().amax(0, keepdim=True)])
    q, *scales = call(workload.operator, sample, *options).expected
    assert_same_bytes(_select(results[0], rows), q[:-1], "q")
    assert_same_results(results[1:], scales, "scales")


def _check_mlp(arguments: Arguments, results: Tensors) -> None:
    x, residual, norm_weight, *weights = arguments
    rows = _some_rows(len(x))
    operands = (x[rows], residual[rows], norm_weight, *map(fp8_mlp.dequantize_weight, weights))
    expected, _ = fp8_mlp.plain_mlp(*(operand.float() for operand in operands))
    error = fp8_mlp.relative_error(results[0][rows], expected)
    assert error < fp8_mlp.ERROR_BOUND, f"relative error {error:.3f} against float32"
