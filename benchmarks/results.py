"""The JSON file of a run. `python -m benchmarks.results OUTPUT INPUT...` merges several."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

DIRECTORY = Path(__file__).parent / "results"

# Two times are a tie if the smaller is at least this share of the larger.
TIE = 0.98
# Keys of `Record.us` that are not peers.
OURS, EARLY, OUT_FORM = "quantops", "quantops, early launch", "quantops .out"
FLOOR, RELU = "floor", "torch.relu"
FP8_PRODUCTS, BFLOAT16_PRODUCTS = "FP8 products and attention", "bfloat16 products and attention"
NOT_PEERS = (OURS, EARLY, OUT_FORM, FLOOR, RELU, FP8_PRODUCTS, BFLOAT16_PRODUCTS)


def describe_error(error: BaseException) -> str:
    message = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0]
    text = " ".join(f"{type(error).__name__}: {message}".split())
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


@dataclass
class Record:
    suite: str
    name: str
    rows: int
    width: int
    # "ok", what differed from the oracle, or None in the suites that time only the host.
    check: str | None = None
    extra_bytes: int | None = None
    # Microseconds for one call, and what failed, by who was timed.
    us: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, int]:
        return self.suite, self.name, self.rows

    @property
    def label(self) -> str:
        return f"{self.name} [{self.rows}x{self.width}]"

    @property
    def wrong(self) -> bool:
        return self.check not in (None, "ok") or OURS in self.errors

    @property
    def peers(self) -> dict[str, float]:
        return {who: time for who, time in self.us.items() if who not in NOT_PEERS}

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.us.__getitem__, default=None)

    def ratio(self, who: str | None, ours: str = OURS) -> float | None:
        """The time of `who` over that of quantops, if both were timed."""
        return self.us[who] / self.us[ours] if who in self.us and ours in self.us else None

    def inherit_peers(self, earlier: Record) -> None:
        """Takes over the timings of the peers that this record lacks."""
        for peer, time in earlier.peers.items():
            if peer not in self.errors:
                self.us.setdefault(peer, time)


def mean_lead(records: list[Record], ours: str = OURS) -> float | None:
    """The geometric mean of best peer / time."""
    ratios = [ratio for record in records if (ratio := record.ratio(record.best_peer, ours))]
    return statistics.geometric_mean(ratios) if ratios else None


@dataclass
class Results:
    device: str
    # The date, command and versions of each run that went into the file.
    runs: list[dict[str, Any]]
    records: dict[tuple[str, str, int], Record] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Results:
        try:
            data = json.loads(path.read_text())
            records = [Record(**fields) for fields in data["records"]]
            return cls(data["device"], data["runs"], {record.key: record for record in records})
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"{path} is not a readable benchmark result: {describe_error(error)}")

    def save(self, path: Path) -> None:
        """Writes one record a line, and never leaves half a file."""
        lines = []
        for record in self.records.values():
            fields = asdict(record) | {"us": {who: round(time, 3) for who, time in record.us.items()}}
            lines.append(
                json.dumps({name: value for name, value in fields.items() if value not in (None, {})})
            )
        head = f'"device": {json.dumps(self.device)},\n"runs": {json.dumps(self.runs, indent=1)}'
        records = ",\n".join(lines)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(f'{{\n{head},\n"records": [\n{records}\n]}}\n')
        unfinished.replace(path)

    def suite(self, name: str) -> list[Record]:
        return [record for record in self.records.values() if record.suite == name]

    def by_name(self, *suites: str) -> dict[str, dict[int, Record]]:
        """The suites' records by name, then by rows in rising order."""
        records = [record for suite in suites for record in self.suite(suite)]
        table: dict[str, dict[int, Record]] = {record.name: {} for record in records}
        for record in sorted(records, key=lambda record: record.rows):
            table[record.name][record.rows] = record
        return table

    def add(self, record: Record) -> None:
        if earlier := self.records.get(record.key):
            record.inherit_peers(earlier)
        self.records[record.key] = record

    def merge(self, later: Results) -> None:
        if later.device != self.device:
            sys.exit(f"cannot merge results from {later.device} into results from {self.device}")
        self.runs += later.runs
        for record in later.records.values():
            self.add(record)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Merge runs on one device. Later timings replace earlier ones."
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("inputs", type=Path, nargs="+")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists")
    merged, *others = map(Results.load, options.inputs)
    for other in others:
        merged.merge(other)
    merged.save(options.output)


if __name__ == "__main__":
    main()
