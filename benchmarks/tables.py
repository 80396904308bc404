"""Formats records as Markdown tables for the pages, and as short lines for a run's summary."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.results import FLOOR, OURS, Record, by_name, peers_of

NOT_MEASURED = "Not measured."
# Times differ by this factor from run to run, so a smaller miss of a target decides nothing.
NOISE = 1.03
MOST_MISSES = 8


def figure(value: float | None) -> str:
    """About three significant digits, or a dash."""
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 9.995 else f"{value:.1f}" if value < 99.95 else f"{value:.0f}"


def cell(record: Record | None, who: str | None = OURS, unit: float = 1, quantity: str = "us") -> str:
    values = getattr(record, quantity) if record else {}
    return figure(values[who] / unit if who in values else None)


def row_counts(records: list[Record]) -> list[int]:
    return sorted({record.rows for record in records})


def rows_title(rows: int) -> str:
    return f"{rows} row{'s' * (rows > 1)}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) if len(lines) > 2 else NOT_MEASURED


def beside_peers(records: list[Record], unit: float = 1) -> str:
    columns = [OURS, *[FLOOR] * any(FLOOR in record.us for record in records), *peers_of(records)]
    rows = [(r.name, f"{r.rows} x {r.width}", *(cell(r, who, unit) for who in columns)) for r in records]
    return table(("Workload", "Input", *columns), rows)


def grid(
    title: str, records: list[Record], columns: Sequence[str], quantity: str = "us", unit: float = 1
) -> Iterator[str]:
    """A line for each workload, with the figures of `columns` at each number of rows."""
    sizes = row_counts(records)
    yield f"{title} at {sizes} rows: {'/'.join(columns)}"
    for name, by_rows in by_name(records).items():
        cells = ("/".join(cell(by_rows.get(n), who, unit, quantity) for who in columns) for n in sizes)
        yield f" {name}: {' '.join(cells)}"


def verdict(target: str, shares: dict[str, float]) -> str:
    """Whether a target is met, given each case's figure as a share of the most that the target allows."""
    if not shares:
        return f"not measured: {target}"
    misses = sorted((label for label in shares if shares[label] > NOISE), key=lambda label: -shares[label])
    if not misses:
        close = sum(share > 1 for share in shares.values())
        return f"met in {len(shares)} cases{f', {close} of them only within 3%' if close else ''}: {target}"
    worst = "; ".join(f"{label} {shares[label] - 1:+.0%}" for label in misses[:MOST_MISSES])
    return f"MISSED in {len(misses)} of {len(shares)} cases: {target}. Furthest over the limit: {worst}"
