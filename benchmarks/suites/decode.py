"""Each operator on the few rows of a decoding step, both back to back and after a small GEMM."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from benchmarks.peers.inductor import INDUCTOR
from benchmarks.peers.sglang import SGLANG
from benchmarks.results import EARLY, OURS, Figures, Record, by_name, mean_lead, with_rows
from benchmarks.suite import Bind, Suite
from benchmarks.suites.large import WORKLOADS, Table
from benchmarks.tables import cell, figure, grid, row_counts, rows_title, table, verdict
from benchmarks.timing import Call, Timer
from benchmarks.workloads import Case

# M, N and K. K is short, which gives cuBLAS no reason to split it and add a second kernel.
GEMM = (16, 4096, 256)
# The operators that stand in for SGLang's own, and so must stay closest to it.
DROP_INS = (
    "group FP8",
    "group FP8, column_tma",
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "relu2",
    "residual_gate_add",
)
MEAN_LEAD = 1.35


@functools.cache
def _gemm(device: str) -> Call:
    m, n, k = GEMM
    x, weight, output = (torch.randn(shape, device=device).bfloat16() for shape in ((m, k), (n, k), (m, n)))
    return functools.partial(torch.mm, x, weight.t(), out=output)


def _in_turn(first: Call, second: Call) -> Call:
    def call() -> object:
        first()
        return second()

    return call


def _behind(
    records: list[Record], share: float, microseconds: float, quantity: str = "us"
) -> dict[str, float]:
    """Each time over its limit, which is SGLang's time plus the larger of the two margins."""
    return {
        record.label: us[OURS] / max(us[SGLANG.name] * (1 + share), us[SGLANG.name] + microseconds)
        for record in records
        if {OURS, SGLANG.name} <= (us := getattr(record, quantity)).keys()
    }


def _table(records: list[Record], quantity: str) -> tuple[list[str], list[tuple[str, ...]]]:
    def times(record: Record | None) -> str:
        if record is None:
            return "-"
        best = min(
            record.peers.keys() & getattr(record, quantity), key=getattr(record, quantity).get, default=None
        )
        return " / ".join(cell(record, who, quantity=quantity) for who in (OURS, EARLY, best))

    sizes = row_counts(records)
    rows = [(name, *(times(by_rows.get(n)) for n in sizes)) for name, by_rows in by_name(records).items()]
    return ["Workload", *map(rows_title, sizes)], rows


class Decode(Suite):
    name = "decode"
    cases = tuple(Case(workload, rows) for rows in (128, 1, 16, 256) for workload in WORKLOADS)
    peers = Table.peers
    times_early_launch = True

    def figures(self, timer: Timer, case: Case, bind: Bind) -> Figures:
        gemm = _gemm(self.device)
        return {
            "us": self.time(timer, case, bind),
            "us_after_gemm": self.time(timer, case, lambda arguments: _in_turn(gemm, bind(arguments))),
        }

    def tables(self, records: list[Record]) -> dict[str, str]:
        header, rows = _table(records, "us")
        for title, ours in (("by default", OURS), ("with early launch", EARLY)) if rows else ():
            means = (figure(mean_lead(with_rows(records, n), ours)) for n in row_counts(records))
            rows.append((f"Best peer / time {title}, geometric mean", *means))
        after_gemm = _table([record for record in records if record.us_after_gemm], "us_after_gemm")
        return {"decode": table(header, rows), "decode-after-gemm": table(*after_gemm)}

    def summary(self, records: list[Record]) -> Iterator[str]:
        shared = [record for record in records if SGLANG.name in record.us]
        yield from grid("decode, back to back,", records, (OURS, SGLANG.name))
        yield from grid(
            "decode, with a GEMM before,", shared or records, (OURS, SGLANG.name), "us_after_gemm"
        )
        drop_ins = [record for record in records if record.name in DROP_INS]
        others = [record for record in records if record.name not in DROP_INS]
        yield verdict("the drop-ins are at most 5% or 0.1 us behind SGLang", _behind(drop_ins, 0.05, 0.1))
        yield verdict("the others are at most 10% or 0.2 us behind SGLang", _behind(others, 0.1, 0.2))
        yield verdict("after a GEMM, none is behind SGLang", _behind(records, 0, 0, "us_after_gemm"))
        # torch.compile is the one peer of every workload. Without it, the mean would be of other cases.
        complete = [record for record in records if INDUCTOR.name in record.us]
        mean = mean_lead(complete)
        yield verdict(
            f"best peer / time is {MEAN_LEAD} in the geometric mean, with torch.compile among the peers"
            + (f" (it is {mean:.2f}, over {len(complete)} cases)" if mean else ""),
            {"the mean": MEAN_LEAD / mean} if mean else {},
        )
        for title, quantity in (("back to back", "us"), ("after a GEMM", "us_after_gemm")):
            times = {record.label: getattr(record, quantity) for record in records}
            gains = [
                (us[OURS] - us[EARLY], label) for label, us in times.items() if {OURS, EARLY} <= us.keys()
            ]
            if gains:
                count, (most, label) = sum(gain >= 0.1 for gain, _ in gains), max(gains)
                yield f"{title}, early launch gains 0.1 us in {count} cases, and at most {most:.2f} ({label})"
