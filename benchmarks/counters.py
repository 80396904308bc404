"""Condense Nsight Compute's CSV of `python -m benchmarks.misses` into the JSON that the report reads."""

from __future__ import annotations

import argparse
import csv
import json
import re
from pathlib import Path
from typing import Any

from benchmarks.results import DIRECTORY

FILE = "h100_counters.json"
METRICS = {
    "ns": "gpu__time_duration.sum",
    "dram_percent": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "l2_percent": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "issue_percent": "sm__inst_issued.avg.pct_of_peak_sustained_active",
    "occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "warp_instructions": "smsp__inst_executed.sum",
    "registers": "launch__registers_per_thread",
    "waves": "launch__waves_per_multiprocessor",
}

Launch = dict[str, Any]


def parse(text: str) -> list[Launch]:
    """One entry for each kernel launch, with the name of the case that made it."""
    rows = list(csv.DictReader(line for line in text.splitlines() if line.startswith('"')))
    launches = []
    for row in rows[1:]:  # the first holds units
        (ranges,) = (value for column, value in row.items() if "Push/Pop_Range" in column)
        case, kernel = re.search(r">:(.*\]):", ranges), re.search(r"\w+(?=[<(])", row["Kernel Name"])
        if case and kernel:
            counters = {name: float(row[metric].replace(",", "")) for name, metric in METRICS.items()}
            launches.append({"case": case[1], "kernel": kernel[0], **counters})
    return launches


def load(directory: Path) -> list[Launch]:
    path = directory / FILE
    return list(json.loads(path.read_text())) if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counters", description=__doc__)
    parser.add_argument("csv", type=Path, nargs="?", help="without it, print the metrics to give to ncu")
    parser.add_argument("--output", type=Path, default=DIRECTORY / FILE)
    options = parser.parse_args()
    if options.csv is None:
        print(",".join(METRICS.values()))
        return
    if options.output.exists():
        parser.error(f"{options.output} exists")
    try:
        launches = parse(options.csv.read_text())
    except (OSError, KeyError, ValueError) as error:
        parser.error(f"cannot read {options.csv} as ncu's raw page with these metrics: {error!r}")
    if not launches:
        parser.error(f"{options.csv} has no launch inside a case's NVTX range")
    options.output.write_text("[\n" + ",\n".join(map(json.dumps, launches)) + "\n]\n")


if __name__ == "__main__":
    main()
