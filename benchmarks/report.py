"""Rewrite the generated tables of the README and the performance pages from the saved results."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from benchmarks import chart
from benchmarks.results import DIRECTORY, FLOOR, TIE, Record, Results, with_rows
from benchmarks.suites import SUITES
from benchmarks.tables import NOT_MEASURED, cell, figure, rows_title, table

PAGES = ("README.md", "docs/performance.md", "benchmarks/TABLES.md")
CHART, SPEEDUPS = "performance.svg", "speedups.svg"
HEADLINES = (
    "group FP8",
    "NVFP4",
    "MXFP4",
    "per-token FP8",
    "SiLU-mul + group FP8",
    "add-norm + group FP8",
    "layer norm + modulate + per-token FP8",
)


def _at(results: Results, suite: str, rows: int) -> list[Record]:
    return with_rows(results.suite(suite), rows)


def _runs(gpu: Results, cpu: Results) -> str:
    rows = [
        (results.device, run["date"], f"`{run['command']}`".replace("|", r"\|"), _versions(run["versions"]))
        for results in (gpu, cpu)
        for run in results.runs
    ]
    return table(("Device", "Date", "Command", "Versions"), rows)


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _standing(gpu: Results, cpu: Results) -> str:
    """Where the best peer is ahead or tied, by name, and a count of the rest."""
    sizes = (("table", 16384), ("table", 2048), *(("decode", rows) for rows in (256, 128, 16, 1)))
    groups = {
        **{rows_title(rows): {r.name: r for r in _at(gpu, suite, rows)} for suite, rows in sizes},
        "MLP block": {f"{r.rows} tokens": r for r in gpu.suite("mlp")},
        "Layer and DiT block": {r.label: r for r in gpu.suite("models")},
        "Experts": {r.name: r for r in gpu.suite("experts")},
        "CPU": {r.name: r for r in cpu.suite("cpu")},
    }
    rows = []
    for title, records in groups.items():
        leads = {name: record.lead for name, record in records.items() if record.lead}
        behind = [
            f"{name} ({records[name].best_peer}, {1 / lead:.2f}x)"
            for name, lead in leads.items()
            if lead < TIE
        ]
        tied = [name for name, lead in leads.items() if TIE <= lead <= 1 / TIE]
        ahead = f"{len(leads) - len(behind) - len(tied)} of {len(leads)}"
        if leads:
            rows.append((title, "; ".join(behind) or "none", "; ".join(tied) or "none", ahead))
    return table(("Input", "A peer is ahead", "A tie", "quantops is ahead"), rows)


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
    return f"{text} These have no time:\n\n" + table(("Case", "Who", "Error"), rows)


def _headline(gpu: Results) -> str:
    rows = [
        (
            r.name,
            r.width,
            cell(r),
            figure(r.ratio(FLOOR)),
            f"{figure(r.lead)} ({r.best_peer})" if r.peers else "-",
        )
        for r in _at(gpu, "table", 16384)
        if r.name in HEADLINES
    ]
    title = f"{gpu.device}, 16384 bfloat16 rows"
    return table((title, "Width", "Time (us)", "Memory floor / time", "Best peer / time"), rows)


def _chart(gpu: Results, docs: Path) -> str:
    records = [record for record in _at(gpu, "table", 16384) if FLOOR in record.us]
    if not records:
        return NOT_MEASURED
    chart.draw(records, f"16384 rows on {gpu.device}", docs / CHART)
    return f"![Floor / time of quantops and of the best peer at 16384 rows]({CHART})"


def _speedups(gpu: Results, docs: Path) -> str:
    def lines(suite: str, pattern: str) -> dict[str, list[Record]]:
        """The pattern's group labels the line."""
        found: dict[str, list[Record]] = {}
        for record in gpu.suite(suite):
            if (match := re.fullmatch(pattern, record.name)) and record.ratio("bfloat16"):
                found.setdefault(match[1], []).append(record)
        return found

    panels = {
        "whole models, NVFP4": lines("whole", r"(Qwen.*), .*(?:decode|prefill)"),
        "linear, NVFP4": lines("linear", "nvfp4, (.*)"),
        "experts": lines("moe", r"(.*?)(?:, \d+ x .*)?"),
    }
    if not (panels := {title: each for title, each in panels.items() if each}):
        return NOT_MEASURED
    chart.draw_speedups(panels, docs / SPEEDUPS)
    return f"![Speed-up over bfloat16 against the number of tokens]({SPEEDUPS})"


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
        "standing": _standing(gpu, cpu),
        "chart": _chart(gpu, repository / "docs"),
        "speedups": _speedups(gpu, repository / "docs"),
        "failures": _failures(gpu, cpu),
    }
    for suite in SUITES.values():
        sections |= suite.tables((cpu if suite.device == "cpu" else gpu).suite(suite.name))
    for page in PAGES:
        fill(repository / page, sections)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    write_report(DIRECTORY, DIRECTORY.parents[1])
