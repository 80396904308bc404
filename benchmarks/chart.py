"""The charts of docs/performance.md."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import FLOOR, OURS, Record

BAR = 0.4


def _share_of_floor(record: Record, who: str | None) -> float:
    return record.us[FLOOR] / record.us[who] if who in record.us else 0.0


def draw(records: list[Record], title: str, path: Path) -> None:
    """One pair of bars for each record, which must have a time for the floor."""
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(records)), layout="constrained")
    axes = figure.subplots()
    places = range(len(records))
    ours = [_share_of_floor(record, OURS) for record in records]
    theirs = [_share_of_floor(record, record.best_peer) for record in records]
    axes.barh([place - BAR / 2 for place in places], ours, BAR, color="#1f6fb4", label="quantops")
    axes.barh([place + BAR / 2 for place in places], theirs, BAR, color="#b8b8b8", label="best peer")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, [record.name for record in records], fontsize=9)
    axes.set(title=title, xlabel="floor / time (1 is the memory limit)", ylim=(len(records) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _save(figure, path)


def draw_speedups(panels: dict[str, dict[str, list[Record]]], path: Path) -> None:
    """A panel for each title, with a line for each label. Its records need a time for bfloat16."""
    figure = Figure(figsize=(4.4 * len(panels), 3.6), layout="constrained")
    for axes, (title, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for label, records in lines.items():
            points = sorted((record.rows, record.us["bfloat16"] / record.us[OURS]) for record in records)
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(title=title, xlabel="tokens", ylabel="speed-up over bfloat16", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, loc="lower left", edgecolor="none", framealpha=1)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    # Fixed ids and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "quantops", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
