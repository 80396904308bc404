"""The JSON file of a run. `python -m benchmarks.results FILE RUN...` merges runs into a file."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

DIRECTORY = Path(__file__).parent / "results"

# Two times are a tie if the smaller is at least this share of the larger.
TIE = 0.98
# Keys of `Record.us` that are not peers.
OURS, EARLY, FLOOR = "quantops", "quantops, early launch", "floor"
FP8_PRODUCTS, BFLOAT16_PRODUCTS = "FP8 products and attention", "bfloat16 products and attention"
NOT_PEERS = (OURS, EARLY, FLOOR, FP8_PRODUCTS, BFLOAT16_PRODUCTS)

# The fields of a record that hold a figure for each of those who were measured.
QUANTITIES = ("us", "us_after_gemm", "peak_bytes")
# What was measured of one of them, by quantity.
Figures = dict[str, float]
# A case's suite, name and rows.
Key = tuple[str, str, int]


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
    # "ok", or what differed from the oracle.
    check: str | None = None
    # Microseconds for one call.
    us: dict[str, float] = field(default_factory=dict)
    # Microseconds for a small GEMM and the call together.
    us_after_gemm: dict[str, float] = field(default_factory=dict)
    # The most GPU memory that the call allocates, its results included.
    peak_bytes: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> Key:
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

    @property
    def lead(self) -> float | None:
        return self.ratio(self.best_peer)

    def ratio(self, who: str | None, ours: str = OURS) -> float | None:
        """The time of `who` over that of quantops, if both were timed."""
        return self.us[who] / self.us[ours] if who in self.us and ours in self.us else None

    def add(self, who: str, figures: Figures) -> None:
        for quantity, value in figures.items():
            getattr(self, quantity)[who] = value

    @contextlib.contextmanager
    def catching(self, who: str) -> Iterator[None]:
        """Records a failure, so that the other cases still run."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.errors[who] = describe_error(error)

    def inherit_peers(self, earlier: Record) -> None:
        """Takes over the figures of the peers that were not run for this record."""
        for peer in earlier.peers:
            if peer not in self.us and peer not in self.errors:
                known = {quantity: getattr(earlier, quantity) for quantity in QUANTITIES}
                self.add(
                    peer, {quantity: values[peer] for quantity, values in known.items() if peer in values}
                )


def peers_of(records: list[Record]) -> list[str]:
    return sorted({peer for record in records for peer in record.peers}, key=str.lower)


def with_rows(records: list[Record], rows: int) -> list[Record]:
    return [record for record in records if record.rows == rows]


def by_name(records: list[Record]) -> dict[str, dict[int, Record]]:
    """The records by name, then by rows in rising order."""
    table: dict[str, dict[int, Record]] = {record.name: {} for record in records}
    for record in sorted(records, key=lambda record: record.rows):
        table[record.name][record.rows] = record
    return table


def mean_lead(records: list[Record], ours: str = OURS) -> float | None:
    """The geometric mean of best peer / time."""
    ratios = [ratio for record in records if (ratio := record.ratio(record.best_peer, ours))]
    return statistics.geometric_mean(ratios) if ratios else None


@dataclass
class Results:
    device: str
    # The date, command and versions of each run that went into the file.
    runs: list[dict[str, Any]]
    records: dict[Key, Record] = field(default_factory=dict)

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
            fields = asdict(record)
            for quantity in QUANTITIES:
                fields[quantity] = {who: round(value, 3) for who, value in fields[quantity].items()}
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

    def add(self, record: Record) -> None:
        if earlier := self.records.get(record.key):
            record.inherit_peers(earlier)
        self.records[record.key] = record

    def merge(self, later: Results) -> None:
        if later.device != self.device:
            sys.exit(f"cannot merge results from {later.device} into results from {self.device}")
        self.runs += later.runs
        for record in later.records.values():
            if record.us or record.errors:  # a run that was cut off has cases that it never reached
                self.add(record)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Merge runs on one device into a file. Later figures replace earlier ones."
    )
    parser.add_argument("file", type=Path, help="is made if it does not exist")
    parser.add_argument("runs", type=Path, nargs="+")
    options = parser.parse_args()
    merged, *others = map(Results.load, [options.file] * options.file.exists() + options.runs)
    for other in others:
        merged.merge(other)
    merged.save(options.file)


if __name__ == "__main__":
    main()
