"""Judges records against the targets. A case that lacks a timing it needs is neither met nor missed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.results import EARLY, FLOOR, OURS, OUT_FORM, RELU, Record, Results

DECODE_SLACK, DECODE_SLACK_US, DECODE_LEAD = 0.05, 0.15, 1.3
SKIPPED, NONE_SKIPPED, SKIPPED_TIME = "87.5% skipped", "none skipped", 0.25
FLATTENED = ", flattened"
HOST_LIMITS = {OUT_FORM: 1.0, OURS: 1.4}
FIRST_CALL_US = 0.2e6


@dataclass(frozen=True)
class Finding:
    """One comparison with a target. `met` is None if a timing is missing."""

    met: bool | None
    text: str


def _at_least(ratio: float | None, target: float, of: str) -> Finding:
    if ratio is None:
        return Finding(None, f"no time for {of}")
    return Finding(ratio >= target, f"{ratio:.3f}x {of}, against {target:g}x")


def _at_most(time: float | None, limit: float | None, what: str) -> Finding:
    if time is None or limit is None:
        return Finding(None, f"no time for {what}")
    return Finding(time <= limit, f"{time:.2f} us, against {limit:.2f} for {what}")


def full_time(record: Record, results: Results) -> float | None:
    """For a case that skips rows, the time of its twin that skips none."""
    twin = results.records.get((record.suite, record.name.replace(SKIPPED, NONE_SKIPPED), record.rows))
    return twin.us.get(OURS) if twin else None


def findings(record: Record, results: Results) -> Iterator[Finding]:
    time, peer = record.us.get(OURS), record.best_peer
    if record.wrong:
        yield Finding(False, "failed, or differs from the oracle")
    if record.floor_target:
        yield _at_least(record.ratio(FLOOR), record.floor_target, "the floor")
    if record.peer_target:
        yield _at_least(record.ratio(peer), record.peer_target, peer or "a peer")
    if record.target_us:
        yield _at_most(time, record.target_us, "this shape")
    if flat := results.records.get((record.suite, record.name + FLATTENED, record.rows)):
        yield _at_most(time, 2 * flat.us[OURS] if OURS in flat.us else None, "twice the flattened call")
    if record.suite == "decode":
        limit = record.us[peer] + max(DECODE_SLACK * record.us[peer], DECODE_SLACK_US) if peer else None
        yield _at_most(record.us.get(EARLY), limit, f"{peer or 'a peer'} with slack")
    if record.name.endswith(SKIPPED):
        full = full_time(record, results)
        yield _at_most(time, full and full * SKIPPED_TIME, "a quarter of the full time")
    if record.suite == "host":
        for form, factor in HOST_LIMITS.items():
            if form in record.us:
                yield _at_most(record.us[form], factor * record.us[RELU], f"{form} at {factor:g}x {RELU}")
    if record.suite == "first-call":
        yield _at_most(time, FIRST_CALL_US, "a first call")


def missed(record: Record, results: Results) -> bool:
    return any(finding.met is False for finding in findings(record, results))


def mean_lead(records: list[Record], ours: str = OURS) -> float | None:
    """The geometric mean of best peer / time."""
    ratios = [ratio for record in records if (ratio := record.ratio(record.best_peer, ours))]
    return statistics.geometric_mean(ratios) if ratios else None


@dataclass(frozen=True)
class Target:
    suite: str
    text: str
    overall: Callable[[list[Record]], Finding] | None = None

    def judge(self, results: Results) -> list[tuple[str, Finding]]:
        """Every comparison that the target calls for, with the name of its case."""
        records = results.suite(self.suite)
        judged = [(record.label, finding) for record in records for finding in findings(record, results)]
        if self.overall and records:
            judged.append(("geometric mean", self.overall(records)))
        return judged


TARGETS = (
    Target(
        "table",
        "0.95 of the floor at 16384 rows and 0.90 at 2048, and each case's ratio to the best peer. "
        "For the steps of whole blocks, a time at 16384 rows and 0.88 of the floor at 2048",
    ),
    Target(
        "decode",
        "1 to 256 rows, early launch: within 5% or 0.15 us of the best peer, and 1.3x ahead on average",
        lambda records: _at_least(mean_lead(records, EARLY), DECODE_LEAD, "the best peer"),
    ),
    Target(
        "cliffs",
        "Other inputs: 0.85 of the floor, 0.5 if misaligned, a quarter of the time if 87.5% is skipped",
    ),
    Target("host", "Host time: at most 1.0x `torch.relu` for `.out`, 1.4x when allocating"),
    Target("first-call", "First call under 0.2 s"),
    Target(
        "cpu",
        "CPU against `torch.compile`: 2x on group FP8, 8x on FP4, ahead on other quantizers, else a tie",
    ),
    Target("views", "Views and odd shapes: a time for each"),
    Target("cpu-views", "CPU: a small last dimension costs at most twice the flattened call"),
    Target("models", "The decoder layer and the DiT block: ahead of bfloat16 and of `torch.compile`"),
)


def verdict(judged: list[tuple[str, Finding]]) -> str:
    outcomes = [finding.met for _, finding in judged]
    if not outcomes:
        return "not measured"
    if all(outcomes):
        return f"met in all {len(outcomes)} comparisons"
    counts = ((True, "met"), (False, "missed"), (None, "not measured"))
    return ", ".join(f"{outcomes.count(outcome)} {word}" for outcome, word in counts if outcome in outcomes)
