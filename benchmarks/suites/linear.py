"""`linear` on the weights of real models. The rows are tokens, and the width is K."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import quantops
from benchmarks.peers import Peer
from benchmarks.peers.humming import HUMMING_LINEAR
from benchmarks.results import OURS, Record, by_name
from benchmarks.suite import Suite
from benchmarks.tables import beside_peers, cell, grid, row_counts, table, verdict
from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case, New, Workload
from quantops import Quantized, _info

# N by K: Llama-8B's QKV, gate and up, and down projections, and Llama-70B's gate and up.
SHAPES = ((6144, 4096), (28672, 4096), (4096, 14336), (57344, 8192))
TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192)
FORMATS = tuple(_info.formats())
MEAN_LEAD = 1.1


def workload(format: str, outputs: int, width: int) -> Workload:
    def arguments(new: New) -> Arguments:
        x = new()
        shape = outputs * x.shape[1] // width, x.shape[1]
        weight = Quantized.from_float(torch.randn(shape, dtype=x.dtype, device=x.device).mul_(0.02), format)
        return x, weight.q, weight.scale, format, None, weight.global_scale

    return Workload(f"{format}, {outputs} x {width}", "linear", arguments, width, is_never_cached=True)


def _decoded(q: Tensor, scale: Tensor, format: str, group_size: None, global_scale: Tensor | None) -> Tensor:
    return quantops.dequantize_groups(q, scale, format, group_size, "row", global_scale)


def _bfloat16(_: Case, arguments: Arguments) -> Call:
    return functools.partial(F.linear, arguments[0], _decoded(*arguments[1:]))


def _unfused(_: Case, arguments: Arguments) -> Call:
    return lambda: F.linear(arguments[0], _decoded(*arguments[1:]))


BFLOAT16 = Peer("bfloat16", _bfloat16, lambda case: case.workload.operator == "linear")


def behind(records: list[Record], peer: Peer, limit: float) -> dict[str, float]:
    return {f"{r.name} [{r.rows}]": 1 / (ratio * limit) for r in records if (ratio := r.ratio(peer.name))}


class Linear(Suite):
    name = "linear"
    # Few tokens come first, because long GEMMs lower the GPU's clock for a while after them.
    cases = tuple(
        Case(workload(format, *shape), rows) for rows in TOKENS for format in FORMATS for shape in SHAPES
    )
    peers = (HUMMING_LINEAR, BFLOAT16, Peer("unfused", _unfused, lambda case: case.rows > 32))

    def tables(self, records: list[Record]) -> dict[str, str]:
        named = by_name(records)
        nvfp4 = [record for record in records if record.name.startswith("nvfp4")]
        sizes = row_counts(nvfp4)
        rows = [
            (name.partition(", ")[2], who, *(cell(by_rows.get(n), who) for n in sizes))
            for name, by_rows in by_name(nvfp4).items()
            for who in (OURS, *(peer.name for peer in self.peers))
        ]
        others = [r for name in named if not name.startswith("nvfp4") for r in named[name].values()]
        return {
            "nvfp4-linear": table(("N x K", "Tokens:", *map(str, sizes)), rows),
            "linear": beside_peers(others),
        }

    def summary(self, records: list[Record]) -> Iterator[str]:
        yield from grid(self.name, records, (OURS, HUMMING_LINEAR.name, BFLOAT16.name))
        few = [record for record in records if record.rows <= 256]
        means = {}
        for format in FORMATS:
            ratios = [r.ratio(HUMMING_LINEAR.name) for r in few if r.name.startswith(f"{format},")]
            if any(ratios):
                means[format] = statistics.geometric_mean(filter(None, ratios))
        found = "".join(f", {format} {mean:.2f}" for format, mean in means.items())
        yield verdict(
            f"up to 256 tokens, Humming / time is {MEAN_LEAD} in each format's geometric mean{found}",
            {format: MEAN_LEAD / mean for format, mean in means.items()},
        )
        yield verdict("up to 256 tokens, at most 5% behind Humming", behind(few, HUMMING_LINEAR, 1.05))
        small, large = [r for r in records if r.rows <= 128], [r for r in records if r.rows > 128]
        yield verdict("up to 128 tokens, never behind bfloat16", behind(small, BFLOAT16, 1))
        yield verdict("from 256 tokens on, at most 10% behind bfloat16", behind(large, BFLOAT16, 1.1))
