"""Rewrite the generated tables of the README and the performance pages from the saved results."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import chart
from benchmarks.results import (
    BFLOAT16_PRODUCTS,
    DIRECTORY,
    EARLY,
    FLOOR,
    FP8_PRODUCTS,
    OURS,
    OUT_FORM,
    RELU,
    TIE,
    Record,
    Results,
    mean_lead,
)
from benchmarks.summary import figure

PAGES = ("README.md", "docs/performance.md", "benchmarks/TABLES.md")
CHART = "performance.svg"
HEADLINES = (
    "group FP8",
    "NVFP4",
    "MXFP4",
    "per-token FP8",
    "SiLU-mul + group FP8",
    "add-norm + group FP8",
    "layer norm + modulate + per-token FP8",
)
NOT_MEASURED = "Not measured."


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) if len(lines) > 2 else NOT_MEASURED


def _time(record: Record | None, who: str | None = OURS, unit: float = 1) -> str:
    return figure(record.us[who] / unit if record and who in record.us else None)


def _lead(record: Record | None) -> str:
    return figure(record.ratio(record.best_peer) if record else None)


def _at(results: Results, suite: str, rows: int) -> list[Record]:
    return [record for record in results.suite(suite) if record.rows == rows]


def _runs(gpu: Results, cpu: Results) -> str:
    rows = [
        (results.device, run["date"], f"`{run['command']}`".replace("|", r"\|"), _versions(run["versions"]))
        for results in (gpu, cpu)
        for run in results.runs
    ]
    return _table(("Device", "Date", "Command", "Versions"), rows)


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _standing(gpu: Results, cpu: Results) -> str:
    """Where the best peer is ahead or tied, by name, and a count of the rest."""
    groups = [(f"{rows} rows", _at(gpu, "table", rows)) for rows in (16384, 2048)]
    groups += [(f"{rows} row{'s' * (rows > 1)}", _at(gpu, "decode", rows)) for rows in (256, 128, 16, 1)]
    table = []
    groups += [
        ("MLP block", gpu.suite("mlp")),
        ("Layer and DiT block", gpu.suite("models")),
        ("Experts", gpu.suite("experts")),
        ("CPU", cpu.suite("cpu")),
    ]
    for title, records in groups:
        leads = [(record, lead) for record in records if (lead := record.ratio(record.best_peer))]
        names = {r.key: {"mlp": f"{r.rows} tokens", "models": r.label}.get(r.suite, r.name) for r in records}
        behind = [f"{names[r.key]} ({r.best_peer}, {1 / lead:.2f}x)" for r, lead in leads if lead < TIE]
        tied = [names[r.key] for r, lead in leads if TIE <= lead <= 1 / TIE]
        ahead = f"{len(leads) - len(behind) - len(tied)} of {len(leads)}"
        if leads:
            table.append((title, "; ".join(behind) or "none", "; ".join(tied) or "none", ahead))
    return _table(("Input", "A peer is ahead", "A tie", "quantops is ahead"), table)


def _large(records: list[Record]) -> str:
    peers = sorted({peer for record in records for peer in record.peers}, key=str.lower)
    header = ("Workload", "Width", "quantops", "Floor", *peers, "Floor / time", "Best peer / time")
    return _table(
        header,
        (
            (
                r.name,
                r.width,
                *(_time(r, who) for who in (OURS, FLOOR, *peers)),
                figure(r.ratio(FLOOR)),
                _lead(r),
            )
            for r in records
        ),
    )


def _decode(gpu: Results) -> str:
    sizes = sorted({record.rows for record in gpu.suite("decode")})

    def cell(record: Record | None) -> str:
        return " / ".join(_time(record, who) for who in (OURS, EARLY, record.best_peer)) if record else "-"

    rows = [(name, *(cell(by_rows.get(n)) for n in sizes)) for name, by_rows in gpu.by_name("decode").items()]
    if rows:
        for title, ours in (("by default", OURS), ("with early launch", EARLY)):
            means = (figure(mean_lead(_at(gpu, "decode", n), ours)) for n in sizes)
            rows.append((f"Best peer / time {title}, geometric mean", *means))
    return _table(("Workload", *(f"{n} row{'s' * (n > 1)}" for n in sizes)), rows)


def _cliffs(gpu: Results) -> str:
    rows = [
        (r.name, f"{r.rows} x {r.width}", _time(r), _time(r, FLOOR), figure(r.ratio(FLOOR)))
        for r in gpu.suite("cliffs")
    ]
    return _table(("Case", "Input", "quantops", "Floor", "Floor / time"), rows)


def _views(gpu: Results, cpu: Results) -> str:
    on_cpu = {(r.name, r.rows): r for r in cpu.suite("cpu-views")}
    rows = [
        (
            r.name,
            r.rows,
            _time(r),
            _time(r, FLOOR),
            figure(r.ratio(FLOOR)),
            _time(on_cpu.pop((r.name, r.rows), None), unit=1e3),
        )
        for r in gpu.suite("views")
    ]
    rows += [(r.name, r.rows, "-", "-", "-", _time(r, unit=1e3)) for r in on_cpu.values()]
    return _table(("Workload", "Rows", "quantops", "Floor", "Floor / time", "On CPU, ms"), rows)


def _beside_peers(records: list[Record], unit: float = 1) -> str:
    peers = sorted({peer for record in records for peer in record.peers}, key=str.lower)
    columns = [OURS, *([FLOOR] if any(FLOOR in record.us for record in records) else []), *peers]
    rows = [(r.name, f"{r.rows} x {r.width}", *(_time(r, who, unit) for who in columns)) for r in records]
    return _table(("Workload", "Input", *columns), rows)


def _linear(gpu: Results, format: str) -> str:
    table = {name: by_rows for name, by_rows in gpu.by_name("linear").items() if name.startswith(format)}
    sizes = sorted({rows for by_rows in table.values() for rows in by_rows})
    rows = [
        (name.partition(", ")[2], who, *(_time(by_rows.get(n), who) for n in sizes))
        for name, by_rows in table.items()
        for who in (OURS, "humming", "bfloat16", "unfused")
    ]
    return _table(("N x K", "Tokens:", *map(str, sizes)), rows)


def _mlp(gpu: Results) -> str:
    columns = (OURS, EARLY, "torch.compile", "bfloat16")
    rows = [(r.rows, *(_time(r, who) for who in columns)) for r in gpu.suite("mlp")]
    return _table(("Tokens", "FP8, quantops", "With early launch", "FP8, `torch.compile`", "bfloat16"), rows)


def _models(gpu: Results) -> str:
    columns = (OURS, EARLY, "torch.compile", "bfloat16")
    rows = [(r.name, r.rows, *(_time(r, who) for who in columns)) for r in gpu.suite("models")]
    header = ("Example", "Tokens", "quantops", "With early launch", "FP8, `torch.compile`", "bfloat16")
    return _table(header, rows)


def _outside_products(gpu: Results) -> str:
    def outside(record: Record, who: str, products: str) -> str:
        return figure(record.us[who] - record.us[products] if {who, products} <= record.us.keys() else None)

    columns = ((OURS, FP8_PRODUCTS), ("torch.compile", FP8_PRODUCTS), ("bfloat16", BFLOAT16_PRODUCTS))
    rows = [(r.name, r.rows, *(outside(r, *column) for column in columns)) for r in gpu.suite("models")]
    return _table(("Example", "Tokens", "quantops", "FP8, `torch.compile`", "bfloat16"), rows)


def _host(gpu: Results) -> str:
    rows = [(r.name, *(_time(r, form) for form in (OUT_FORM, OURS, RELU))) for r in gpu.suite("host")]
    return _table(("Workload", "Into buffers", "Allocating", "`torch.relu`"), rows)


def _first_call(gpu: Results) -> str:
    records = [record for record in gpu.suite("first-call") if OURS in record.us]
    if not records:
        return NOT_MEASURED
    slowest = max(records, key=lambda record: record.us[OURS])
    return (
        f"The very first call took {_time(records[0], unit=1e3)} ms. The slowest first call of "
        f"{len(records)} was {slowest.name}, at {_time(slowest, unit=1e3)} ms."
    )


def _growth(gpu: Results) -> str:
    rows = []
    for name, by_rows in gpu.by_name("growth").items():
        if len(by_rows) == 2 and all(OURS in record.us for record in by_rows.values()):
            small, large = by_rows.values()
            factor = f"{large.us[OURS] / small.us[OURS]:.1f}"
            rows.append((name, _time(small), _time(large), factor, small.extra_bytes, large.extra_bytes))
    return _table(
        ("Workload", "2048 rows", "20480 rows", "Factor", "Scratch at 2048", "Scratch at 20480"), rows
    )


def _cpu(cpu: Results) -> str:
    columns = (OURS, "torch.compile", "torchao")
    rows = [(r.name, r.width, *(_time(r, who, 1e3) for who in columns), _lead(r)) for r in cpu.suite("cpu")]
    return _table(("Workload", "Width", *columns, "Best peer / time"), rows)


def _failures(gpu: Results, cpu: Results) -> str:
    records = [*gpu.records.values(), *cpu.records.values()]
    if not records:
        return NOT_MEASURED
    checks = [record.check for record in records if record.check]
    text = f"{checks.count('ok')} of {len(checks)} checked results were right."
    rows = [
        (r.label, who, error[:120].replace("|", r"\|")) for r in records for who, error in r.errors.items()
    ]
    if not rows:
        return f"{text} Every case and peer of these runs was timed."
    return f"{text} These have no time:\n\n" + _table(("Case", "Who", "Error"), rows)


def _headline(gpu: Results) -> str:
    rows = [
        (r.name, r.width, _time(r), figure(r.ratio(FLOOR)), f"{_lead(r)} ({r.best_peer})" if r.peers else "-")
        for r in _at(gpu, "table", 16384)
        if r.name in HEADLINES
    ]
    title = f"{gpu.device}, 16384 bfloat16 rows"
    return _table((title, "Width", "Time (us)", "Memory floor / time", "Best peer / time"), rows)


def _whole_headline(gpu: Results) -> str:
    records = [
        *_at(gpu, "linear", 1)[1:2],
        *_at(gpu, "models", 1),
        *_at(gpu, "models", 8192),
        *gpu.by_name("models").get("DiT block", {}).values(),
    ]
    rows = [
        (
            "`linear`, " * (r.suite == "linear") + r.name,
            r.rows,
            _time(r),
            *(figure(r.ratio(who)) for who in ("bfloat16", "torch.compile")),
        )
        for r in records
    ]
    return _table(
        ("In a CUDA graph", "Tokens", "Time (us)", "bfloat16 / time", "FP8 `torch.compile` / time"), rows
    )


def _chart(gpu: Results, docs: Path) -> str:
    records = [record for record in _at(gpu, "table", 16384) if FLOOR in record.us]
    if not records:
        return NOT_MEASURED
    chart.draw(records, f"16384 rows on {gpu.device}", docs / CHART)
    return f"![Floor / time of quantops and of the best peer at 16384 rows]({CHART})"


def fill(path: Path, sections: dict[str, str]) -> None:
    """Replaces what stands between `<!-- NAME -->` and `<!-- /NAME -->`, for each section that is marked."""
    marked = re.compile(rf"(<!-- ({'|'.join(sections)}) -->).*?(<!-- /\2 -->)", re.DOTALL)
    path.write_text(
        marked.sub(lambda found: f"{found[1]}\n{sections[found[2]]}\n{found[3]}", path.read_text())
    )


def write_report(results: Path, repository: Path) -> None:
    paths = (results / "h100.json", results / "cpu.json")
    gpu, cpu = (Results.load(path) if path.exists() else Results(path.stem, []) for path in paths)
    sections = {
        "runs": _runs(gpu, cpu),
        "headline": _headline(gpu),
        "whole-headline": _whole_headline(gpu),
        "experts": _beside_peers(gpu.suite("experts")),
        "fp4": _beside_peers(gpu.suite("fp4")),
        "nvfp4-linear": _linear(gpu, "nvfp4"),
        "linear": _beside_peers([record for record in gpu.suite("linear") if "nvfp4" not in record.name]),
        "cpu-fp4": _beside_peers(cpu.suite("cpu-fp4"), 1e3),
        "standing": _standing(gpu, cpu),
        "chart": _chart(gpu, repository / "docs"),
        "rows-16384": _large(_at(gpu, "table", 16384)),
        "rows-2048": _large(_at(gpu, "table", 2048)),
        "decode": _decode(gpu),
        "cliffs": _cliffs(gpu),
        "views": _views(gpu, cpu),
        "mlp": _mlp(gpu),
        "models": _models(gpu),
        "outside-products": _outside_products(gpu),
        "host": _host(gpu),
        "first-call": _first_call(gpu),
        "growth": _growth(gpu),
        "cpu": _cpu(cpu),
        "failures": _failures(gpu, cpu),
    }
    for page in PAGES:
        fill(repository / page, sections)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    write_report(DIRECTORY, DIRECTORY.parents[1])
