"""Each operator on a large input, on a GPU and on the CPU."""

from __future__ import annotations

from benchmarks.blocks import BLOCKS
from benchmarks.peers.comfy_kitchen import COMFY_KITCHEN
from benchmarks.peers.inductor import INDUCTOR
from benchmarks.peers.sglang import SGLANG
from benchmarks.peers.torchao import TORCHAO, TORCHAO_ON_CPU
from benchmarks.results import FLOOR, OURS, Record, peers_of, with_rows
from benchmarks.suite import Suite
from benchmarks.tables import cell, figure, table
from benchmarks.workloads import LARGE_ROWS, TABLE, Case

WORKLOADS = (*TABLE.values(), *BLOCKS)
ROWS = (LARGE_ROWS, 2048)


def _table(records: list[Record]) -> str:
    peers = peers_of(records)
    rows = [
        (
            r.name,
            r.width,
            *(cell(r, who) for who in (OURS, FLOOR, *peers)),
            figure(r.ratio(FLOOR)),
            figure(r.lead),
        )
        for r in records
    ]
    return table(("Workload", "Width", OURS, "Floor", *peers, "Floor / time", "Best peer / time"), rows)


class Table(Suite):
    name = "table"
    cases = tuple(Case(workload, rows) for rows in ROWS for workload in WORKLOADS)
    peers = (SGLANG, COMFY_KITCHEN, TORCHAO, INDUCTOR)
    has_floor = True

    def tables(self, records: list[Record]) -> dict[str, str]:
        return {f"rows-{rows}": _table(with_rows(records, rows)) for rows in ROWS}


class Cpu(Suite):
    name = "cpu"
    cases = tuple(Case(workload, 2048) for workload in WORKLOADS)
    peers = (INDUCTOR, TORCHAO_ON_CPU)
    device = "cpu"

    def tables(self, records: list[Record]) -> dict[str, str]:
        columns = (OURS, *(peer.name for peer in self.peers))
        rows = [(r.name, r.width, *(cell(r, who, 1e3) for who in columns), figure(r.lead)) for r in records]
        return {"cpu": table(("Workload", "Width", *columns, "Best peer / time"), rows)}
