"""The short text that ends a run. `python -m benchmarks.summary FILE` prints it for a saved one."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import FLOOR, OURS, OUT_FORM, RELU, Record, Results

MAX_CHARACTERS = 9000
MAX_PROBLEMS = 6


def figure(value: float | None) -> str:
    """About three significant digits, or a dash."""
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 9.995 else f"{value:.1f}" if value < 99.95 else f"{value:.0f}"


def _cell(record: Record) -> str:
    ratios = [record.ratio(FLOOR)] if FLOOR in record.us and record.suite != "decode" else []
    ratios += [record.ratio(record.best_peer)] if record.best_peer else []
    return "/".join(map(figure, (record.us.get(OURS), *ratios)))


def _grid(results: Results, *suites: str) -> Iterator[str]:
    table = results.by_name(*suites)
    sizes = sorted({rows for records in table.values() for rows in records})
    if table:
        yield f"{', '.join(suites)} at {sizes} rows: us[/floor ratio][/best peer ratio]"
    for name, records in table.items():
        cells = (_cell(records[rows]) if rows in records else "-" for rows in sizes)
        yield f" {name}: {' '.join(cells)}"


def _problems(results: Results) -> Iterator[str]:
    records = list(results.records.values())
    failures = [(record, who, text) for record in records for who, text in record.errors.items()]
    # A mismatch's message describes the whole call before it says what differs.
    mismatches = [(r, "oracle", str(r.check)[-140:]) for r in records if r.check not in (None, "ok")]
    for title, problems in (("MISMATCH", mismatches), ("FAILED", failures)):
        if problems:
            yield f"{title}: {len(problems)} (the JSON has them all)"
        distinct = {(record.name, who): text for record, who, text in problems}
        for (name, who), text in list(distinct.items())[:MAX_PROBLEMS]:
            yield f" {name}, {who}: {textwrap.shorten(text, 160)}"


def _small_suites(results: Results) -> Iterator[str]:
    for record in (*results.suite("mlp"), *results.suite("models")):
        yield f"{record.label}: " + ", ".join(f"{who} {figure(time)}" for who, time in record.us.items())
    if host := results.suite("host"):
        yield "host us, .out/allocating/torch.relu: " + "; ".join(
            f"{record.name} " + "/".join(figure(record.us.get(form)) for form in (OUT_FORM, OURS, RELU))
            for record in host
        )
    if first := [record for record in results.suite("first-call") if OURS in record.us]:
        slowest = max(first, key=lambda record: record.us[OURS])
        yield f"slowest first call: {slowest.name}, {figure(slowest.us[OURS] / 1e3)} ms"
    growth = [
        (large.us[OURS] / small.us[OURS], small.name)
        for small, *others in (records.values() for records in results.by_name("growth").values())
        for large in others
        if OURS in small.us and OURS in large.us
    ]
    if growth:
        scratch = max(record.extra_bytes or 0 for record in results.suite("growth"))
        yield f"10x rows: at most {max(growth)[0]:.1f}x time ({max(growth)[1]}), {scratch} B of scratch"


def _cliffs(results: Results) -> Iterator[str]:
    records = sorted(results.suite("cliffs"), key=lambda record: record.ratio(FLOOR) or 0)
    if records:
        yield "cliffs, worst first: us/floor ratio"
    for record in records:
        yield f" {record.name}: {_cell(record)}"


def summarize(results: Results) -> str:
    lines = [f"== {results.device}"]
    lines += [
        *_problems(results),
        *_grid(results, "decode", "table"),
        *_grid(results, "linear"),
        *_grid(results, "cpu"),
    ]
    for suite in ("experts", "fp4", "views", "cpu-fp4", "cpu-views"):
        lines += [f" {record.label}: {_cell(record)}" for record in results.suite(suite)]
    lines += [*_small_suites(results), *_cliffs(results)]
    text = "\n".join(lines)
    if len(text) <= MAX_CHARACTERS:
        return text
    return text[:MAX_CHARACTERS].rpartition("\n")[0] + "\n (the JSON has the rest)"


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the summary of a saved run.")
    parser.add_argument("file", type=Path)
    print(summarize(Results.load(parser.parse_args().file)))


if __name__ == "__main__":
    main()
