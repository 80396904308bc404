"""The short text that ends a run. `python -m benchmarks.summary FILE` prints it for a saved one."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.results import Results
from benchmarks.suites import SUITES

MAX_PROBLEMS = 6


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


def summarize(results: Results, suites: Iterable[str] = SUITES) -> str:
    lines = [f"== {results.device}; times are in us"]
    for name in suites:
        if records := results.suite(name):
            lines += SUITES[name].summary(records)
    return "\n".join([*lines, *_problems(results)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the summary of a saved run.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="default: all")
    options = parser.parse_args()
    print(summarize(Results.load(options.file), options.suites))


if __name__ == "__main__":
    main()
