"""The same operators with other formats, layouts, widths and dtypes, where speed could fall off a cliff."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.results import FLOOR, Record
from benchmarks.suite import Suite
from benchmarks.tables import cell, figure, table
from benchmarks.workloads import GROUP_FP8, LARGE_ROWS, TABLE, Arguments, Case, New, Workload


def _cliff(workload: Workload, variant: str = "", width: int | None = None, **fields: Any) -> Case:
    return replace(Case(replace(workload, width=width or workload.width), LARGE_ROWS, variant), **fields)


def _skipping_by_id(step: int, live: float) -> Workload:
    def arguments(new: New) -> Arguments:
        x = new()
        ids = torch.arange(-(-len(x) // step), dtype=torch.int32, device=x.device)
        return x, torch.where(ids % round(1 / live) == 0, 0, -1).int(), step

    return Workload(f"silu_and_mul, expert_step {step}", "silu_and_mul", arguments, 4096, live=live)


def _skipping_by_count(experts: int, live: float) -> Workload:
    def arguments(new: New) -> Arguments:
        x = new().unflatten(0, (experts, -1))
        counts = torch.full((experts,), int(x.shape[1] * live), dtype=torch.int32, device=x.device)
        return (x, "silu", *GROUP_FP8, None, None, None, 1, counts)

    return Workload("SiLU-mul + group FP8, row_counts", "act_and_mul_quantize", arguments, 4096, live=live)


def _format_cliffs() -> Iterator[Case]:
    columns = ("row", "column", "column_tma")
    layouts = {
        "fp8": (*columns, "packed_tma"),
        "int8": (*columns, "packed_tma"),
        "mxfp8": (*columns, "packed_tma", "swizzled"),
        "mxfp4": (*columns, "packed_tma", "swizzled"),
        "nvfp4": (*columns, "swizzled"),
    }
    for name, its_layouts in layouts.items():
        for layout in its_layouts:
            rule = "ceil" if layout == "packed_tma" else None
            yield _cliff(workloads.groups(name, (name, None, layout, rule)), layout)
    for name, rule in (("mxfp8", "floor"), ("mxfp4", "even")):
        yield _cliff(workloads.groups(name, (name, None, "row", rule)), f"rule {rule}")
    for size in (16, 32, 64, 256):
        yield _cliff(workloads.groups("fp8", ("fp8", size, "row", None)), f"groups of {size}")


def _shape_cliffs() -> Iterator[Case]:
    for name in ("group FP8", "NVFP4", "per-token FP8", "add-norm + group FP8"):
        for width in (512, 768, 1536, 2304, 2880, 18432):
            yield _cliff(TABLE[name], f"width {width}", width)
        yield _cliff(TABLE[name], "width 1536 of 2112", 1536, row_stride=2112)
    for name in ("silu_and_mul", "SiLU-mul + group FP8"):
        for width in (768, 2880, 3420):
            yield _cliff(TABLE[name], f"gate width {width}", 2 * width)
    for name in ("group FP8, column_tma", "NVFP4", "MXFP8", "per-column INT8", "tiles", "silu_and_mul"):
        yield _cliff(TABLE[name], "4097 rows", rows=4097)
    for variant, dtype in (("strided gate", None), ("float32 gate", torch.float32)):
        workload = replace(TABLE["residual_gate_add"], arguments=workloads.gated_residual(2, dtype))
        yield _cliff(workload, variant, 3072)


def _storage_cliffs() -> Iterator[Case]:
    shapes = ("group FP8", "NVFP4", "per-token FP8", "silu_and_mul", "residual_gate_add")
    others = ("MXFP4", "static FP8", "SiLU-mul + group FP8", "add-norm + group FP8")
    for name in shapes + others:
        yield _cliff(TABLE[name], "float16", dtype=torch.float16, rows=LARGE_ROWS // 2)
        yield _cliff(TABLE[name], "float32", dtype=torch.float32, rows=LARGE_ROWS // 2)
    for name in shapes:
        yield _cliff(TABLE[name], "misaligned", offset=1, rows=LARGE_ROWS // 2)


def _producer_cliffs() -> Iterator[Case]:
    relu2 = workloads.on_input("relu2", "act", "relu2")
    swiglu = workloads.on_input("swiglu_oai", "act_and_mul", "swiglu_oai", width=5760)
    for producer in (relu2, swiglu, workloads.RMS_NORM):
        yield _cliff(workloads.quantized(producer, f"{producer.name} + group FP8", GROUP_FP8))
    for variant, live in (("none skipped", 1.0), ("87.5% skipped", 0.125)):
        skipping = (_skipping_by_id(1, live), _skipping_by_id(128, live))
        for workload in (*skipping, _skipping_by_count(32, live)):
            yield _cliff(workload, variant)


class Cliffs(Suite):
    name = "cliffs"
    cases = (*_format_cliffs(), *_shape_cliffs(), *_storage_cliffs(), *_producer_cliffs())
    has_floor = True

    def tables(self, records: list[Record]) -> dict[str, str]:
        rows = [
            (r.name, f"{r.rows} x {r.width}", cell(r), cell(r, FLOOR), figure(r.ratio(FLOOR)))
            for r in records
        ]
        return {"cliffs": table(("Case", "Input", "quantops", "Floor", "Floor / time"), rows)}

    def summary(self, records: list[Record]) -> Iterator[str]:
        yield "cliffs, furthest from the floor first: quantops/floor"
        for record in sorted(records, key=lambda record: record.ratio(FLOOR) or 0):
            yield f" {record.name}: {cell(record)}/{cell(record, FLOOR)}"
