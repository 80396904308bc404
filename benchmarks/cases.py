"""The suites: which workload runs on which input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks import models, weights, workloads
from benchmarks.blocks import BLOCKS
from benchmarks.experts import EXPERT_WORKLOADS
from benchmarks.views import SMALL_LAST_DIMENSIONS, VIEWS
from benchmarks.workloads import TABLE, Arguments, Workload
from examples import dit_block

LARGE_ROWS = 16384
CPU_SUITES = ("cpu", "cpu-views", "cpu-fp4")


@dataclass(frozen=True)
class Case:
    suite: str
    workload: Workload
    rows: int
    # What sets this case apart from the workload's ordinary input.
    variant: str = ""
    dtype: torch.dtype = torch.bfloat16
    # The input is a column slice of rows this wide.
    row_stride: int | None = None
    # The input starts this many elements into its allocation.
    offset: int = 0

    @property
    def name(self) -> str:
        return f"{self.workload.name}, {self.variant}" if self.variant else self.workload.name

    def arguments(self, device: str) -> Arguments:
        def new() -> torch.Tensor:
            stride = self.row_stride or self.workload.width
            # Drawn in float32: some torch versions give many exact zeros in 16 bits.
            flat = torch.randn(self.offset + self.rows * stride, device=device).to(self.dtype)
            return flat[self.offset :].view(self.rows, stride)[:, : self.workload.width]

        return self.workload.arguments(new)


def _cliff(workload: Workload, variant: str = "", width: int | None = None, **fields: Any) -> Case:
    case = Case("cliffs", replace(workload, width=width or workload.width), LARGE_ROWS, variant)
    return replace(case, **fields)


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
        yield _cliff(workloads.quantized(producer, f"{producer.name} + group FP8", workloads.GROUP_FP8))
    for variant, live in (("none skipped", 1.0), ("87.5% skipped", 0.125)):
        skipping = (workloads.skipping_by_id(1, live), workloads.skipping_by_id(128, live))
        for workload in (*skipping, workloads.skipping_by_count(32, live)):
            yield _cliff(workload, variant)


def all_cases() -> list[Case]:
    """Every case, in running order. `first-call` leads, since it needs a process that has run no operator."""
    table = TABLE.values()
    one_for_each_operator = {workload.operator: workload for workload in reversed(table)}
    return [
        *(Case("first-call", workload, 128) for workload in table),
        *(
            Case("host", workload, 1)
            for workload in table
            if one_for_each_operator[workload.operator] is workload
        ),
        *(Case("table", workload, LARGE_ROWS) for workload in table),
        *(Case("table", workload, LARGE_ROWS) for workload in BLOCKS),
        *(Case("table", workload, 2048) for workload in table),
        *(Case("table", workload, 2048) for workload in BLOCKS),
        *(Case("mlp", workloads.MLP, rows) for rows in (16, 256, 8192)),
        *(Case("models", models.LAYER, rows) for rows in (1, 16, 256, 8192)),
        *(Case("models", models.NVFP4_LAYER, rows) for rows in (1, 16)),
        Case("models", models.DIT_BLOCK, dit_block.TOKENS),
        *(Case("decode", workload, rows) for rows in (128, 1, 16, 256) for workload in (*table, *BLOCKS)),
        *(Case("experts", workload, rows) for workload, rows in EXPERT_WORKLOADS.items()),
        *(Case("fp4", workload, LARGE_ROWS) for workload in workloads.ACCURATE),
        *(
            Case("linear", weights.linear(format, *shape), rows)
            for format, tokens in weights.TOKENS.items()
            for shape in weights.SHAPES
            for rows in tokens
        ),
        *_format_cliffs(),
        *_shape_cliffs(),
        *_storage_cliffs(),
        *_producer_cliffs(),
        *(Case("views", view.workload, view.rows) for view in VIEWS),
        *(Case("growth", workload, rows) for workload in table for rows in (2048, 20480)),
        *(Case("cpu", workload, 2048) for workload in table),
        *(Case("cpu", workload, 2048) for workload in BLOCKS),
        Case("cpu-fp4", workloads.NVFP4_SEARCH, 2048),
        *(Case("cpu-fp4", weights.linear(format, *weights.SHAPES[1]), 1) for format in weights.TOKENS),
        *(Case("cpu-views", view.workload, view.rows) for view in (*SMALL_LAST_DIMENSIONS, *VIEWS)),
    ]
