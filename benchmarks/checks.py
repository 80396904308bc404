"""Checks a result against the NumPy oracle, on a few rows of it, before it is timed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.calls import Tensors
from benchmarks.workloads import Arguments, Workload
from tests.oracle import layouts
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call
from tests.support.convert import as_bits, to_numpy, to_torch

# Raises AssertionError for wrong results.
Check = Callable[[Tensors], None]


def oracle_call(workload: Workload, arguments: Arguments) -> Any:
    return workload.bind(functools.partial(call, workload.operator), arguments)()


def checker(workload: Workload, arguments: Arguments) -> Check:
    whole = oracle_call(workload, arguments)
    if workload.reads > 1:
        return functools.partial(_check_shared_scales, workload, arguments)
    if workload.operator == "qk_norm_rope":
        return _rotary_checker(whole)
    if workload.operator == "linear":
        return _linear_checker(whole)
    sample = _Sample(whole)
    return lambda results: sample.call.verify(tuple(map(sample.cut, results)))


def some_rows(rows: int) -> list[int]:
    return sorted({0, min(1, rows - 1), rows * 5 // 8, rows - 1})


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    return as_bits(tensor)[..., rows, :].view(tensor.dtype)


class _Sample:
    """A call whose rows are independent, cut down to a few of them."""

    def __init__(self, whole: Any) -> None:
        options = whole.arguments
        self.total = whole.args[0].shape[-2]
        self.tile_rows = options.get("tile_rows")
        self.rows = some_rows(self.total)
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


def _rotary_checker(whole: Any) -> Check:
    rows = some_rows(len(whole.arguments["q"]))
    sample = whole.replace(**{name: whole.arguments[name][rows] for name in ("q", "k", "positions")})
    return lambda results: sample.verify(tuple(result[rows] for result in results))


def _linear_checker(whole: Any) -> Check:
    tokens, outputs = (some_rows(len(whole.arguments[name])) for name in ("x", "q"))
    weights = {name: _select(whole.arguments[name], outputs) for name in ("q", "scale")}
    sample = whole.replace(x=whole.arguments["x"][tokens], **weights)
    return lambda results: sample.verify(results[0][tokens][:, outputs])


def _check_shared_scales(workload: Workload, arguments: Arguments, results: Tensors) -> None:
    x, *options = arguments
    rows = some_rows(len(x))
    # One more row, holding each column's largest magnitude, gives the sample the whole input's scales.
    sample = torch.cat([x[rows], x.abs().amax(0, keepdim=True)])
    q, *scales = call(workload.operator, sample, *options).expected
    assert_same_bytes(_select(results[0], rows), q[:-1], "q")
    assert_same_results(results[1:], scales, "scales")
