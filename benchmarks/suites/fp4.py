"""The scale searches and the Hadamard transform, which make four-bit formats more accurate."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from benchmarks import formulas
from benchmarks.peers import Peer
from benchmarks.peers.humming import HUMMING_QUANTIZER
from benchmarks.results import Record
from benchmarks.suite import Suite
from benchmarks.suites import linear
from benchmarks.tables import beside_peers
from benchmarks.timing import Call
from benchmarks.workloads import (
    GROUP_FP8,
    LARGE_ROWS,
    Arguments,
    Case,
    Format,
    New,
    Workload,
    groups,
    on_input,
)


def _rotated(name: str, form: Format, size: int) -> Workload:
    plain = groups(f"Hadamard {size} + {name}", form)
    return replace(plain, arguments=lambda new: (*plain.arguments(new), size), keywords=("hadamard",))


def _weighted(plain: Workload) -> Workload:
    def arguments(new: New) -> Arguments:
        x, *options = plain.arguments(new)
        return x, *options, torch.randn(x.shape[-1], device=x.device).square()

    return replace(plain, name=f"{plain.name} with importance", arguments=arguments, keywords=("importance",))


def _eager_search(_: Case, arguments: Arguments) -> Call:
    return functools.partial(formulas.nvfp4_search, arguments[0], arguments[-1])


_NVFP4_SEARCH = groups("NVFP4, search", ("nvfp4", None, "row", "search"))
_SEARCHES = (
    _NVFP4_SEARCH,
    *(groups(f"{name.upper()}, search", (name, None, "row", "search")) for name in ("mxfp4", "int4")),
)
_WORKLOADS = (
    groups("NVFP4, four_over_six", ("nvfp4", None, "row", "four_over_six")),
    *(each for plain in _SEARCHES for each in (plain, _weighted(plain))),
    _rotated("MXFP4", ("mxfp4", None, "row", None), 32),
    _rotated("MXFP4, search", ("mxfp4", None, "row", "search"), 32),
    _rotated("group FP8", GROUP_FP8, 32),
    on_input("hadamard_transform, 32", "hadamard_transform", 32),
)


class Fp4(Suite):
    name = "fp4"
    cases = tuple(Case(workload, LARGE_ROWS) for workload in _WORKLOADS)
    peers = (HUMMING_QUANTIZER,)
    has_floor = True

    def tables(self, records: list[Record]) -> dict[str, str]:
        return {"fp4": beside_peers(records)}


class CpuFp4(Suite):
    name = "cpu-fp4"
    cases = (
        Case(_NVFP4_SEARCH, 2048),
        Case(_weighted(_NVFP4_SEARCH), 2048),
        *(
            Case(linear.workload(format, *linear.SHAPES[1]), rows)
            for rows in (1, 512)
            for format in linear.FORMATS
        ),
    )
    peers = (Peer("eager", _eager_search, lambda case: case.name == _NVFP4_SEARCH.name), linear.BFLOAT16)
    device = "cpu"

    def tables(self, records: list[Record]) -> dict[str, str]:
        return {"cpu-fp4": beside_peers(records, 1e3)}
