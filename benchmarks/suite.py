"""What every suite has: its cases, its peers, how a case is measured, and how the results are reported."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from benchmarks import calls, checks, floor
from benchmarks.calls import Tensors
from benchmarks.peers import Peer
from benchmarks.results import EARLY, FLOOR, OURS, Figures, Record, describe_error, peers_of
from benchmarks.tables import grid
from benchmarks.timing import Call, Timer
from benchmarks.workloads import LARGE_ROWS, Arguments, Case, Workload
from quantops import _info

# Makes a call from one set of a case's arguments.
Bind = Callable[[Arguments], Call]

# An almost empty buffer takes far more memory than a call reads.
MOST_INPUT_BYTES = 12 * 10**9


class Suite:
    name: str
    cases: Sequence[Case]
    peers: Sequence[Peer] = ()
    device = "cuda"
    has_floor = False
    times_early_launch = False
    # Whether `call` serves, which comparing two builds needs.
    has_operator_calls = True

    def call(self, workload: Workload, arguments: Arguments) -> Call:
        """The call of quantops that is timed."""
        return calls.timed_call(workload, arguments)

    def run(self, workload: Workload, arguments: Arguments) -> Tensors:
        """The results of that call."""
        if workload.writes_to_buffers:
            return calls.written_buffers(workload, arguments)
        return tuple(calls.tensors_in(self.call(workload, arguments)()))

    def checker(self, workload: Workload, arguments: Arguments) -> checks.Check:
        """Made before the call, which may work in place."""
        return checks.checker(workload, arguments)

    def figures(self, timer: Timer, case: Case, bind: Bind) -> Figures:
        """All that is measured of quantops, and in the same way of each peer."""
        return {"us": self.time(timer, case, bind)}

    def tables(self, records: list[Record]) -> dict[str, str]:
        """Markdown, by the name that marks its place in a page."""
        raise NotImplementedError

    def summary(self, records: list[Record]) -> Iterator[str]:
        """The lines that end a run."""
        yield from grid(self.name, records, (OURS, *[FLOOR] * self.has_floor, *peers_of(records)))

    def time(self, timer: Timer, case: Case, bind: Bind) -> float:
        """Microseconds for one call, over as many sets of arguments as the timer wants."""
        rows = LARGE_ROWS if case.workload.is_never_cached else case.rows
        first = case.arguments(self.device)
        count = timer.sets(rows, calls.read_bytes(case.workload, first))
        count = min(count, max(2, MOST_INPUT_BYTES // sum(each.nbytes for each in calls.tensors_in(first))))
        sets = [first, *(case.arguments(self.device) for _ in range(count - 1))]
        return timer.time([bind(arguments) for arguments in sets], rows)

    def measure(self, timer: Timer, case: Case, record: Record) -> None:
        """Checks and times quantops, and then the floor."""
        workload, arguments = case.workload, case.arguments(self.device)
        check = self.checker(workload, arguments)
        results = self.run(workload, arguments)
        try:
            check(results)
            record.check = "ok"
        except Exception as error:  # noqa: BLE001
            record.check = describe_error(error)
        for who in (EARLY, OURS) if self.times_early_launch else (OURS,):
            _info.set_early_launch(who == EARLY)
            record.add(who, self.figures(timer, case, functools.partial(self.call, workload)))
        if self.has_floor:
            sizes = calls.read_bytes(workload, arguments), calls.live_bytes(workload, results)
            record.us[FLOOR] = floor.load().time(timer, case.rows, *sizes, workload.reads)

    def measure_all(
        self, timer: Timer, records: Sequence[tuple[Case, Record]], peers: Collection[str]
    ) -> Iterator[None]:
        """Yields after each timing. `peers` is for a suite that times them in this process."""
        for case, record in records:
            try:
                self.measure(timer, case, record)
            except Exception as error:  # noqa: BLE001
                record.errors[FLOOR if OURS in record.us and self.has_floor else OURS] = describe_error(error)
            yield

    def find(self, name: str, rows: int) -> Case:
        for case in self.cases:
            if (case.name, case.rows) == (name, rows):
                return case
        raise LookupError(f"{self.name} has no case {name} of {rows} rows")
