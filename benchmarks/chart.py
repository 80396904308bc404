"""The chart of docs/performance.md."""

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
    # Fixed ids and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "quantops", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
