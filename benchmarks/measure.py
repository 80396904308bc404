"""Measures quantops and the floor for one case."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import torch

from benchmarks import calls, checks
from benchmarks.cases import LARGE_ROWS, Case
from benchmarks.floor import Floor
from benchmarks.models import Products, bfloat16_call
from benchmarks.results import (
    BFLOAT16_PRODUCTS,
    EARLY,
    FLOOR,
    FP8_PRODUCTS,
    OURS,
    OUT_FORM,
    RELU,
    Record,
    describe_error,
)
from benchmarks.timing import Call, Timer, make_timer, wall_seconds
from benchmarks.workloads import Arguments
from quantops import _info

HOST_ROUNDS, HOST_CALLS = 3, 1000
# An almost empty buffer takes far more memory than a call reads.
MOST_INPUT_BYTES = 12 * 10**9
SUITES_WITH_FLOOR = ("table", "decode", "experts", "fp4", "cliffs", "views")
SUITES_TIMED_BOTH_WAYS = ("decode", "mlp", "models", "linear")


def time_rotating(timer: Timer, case: Case, first: Arguments, bind: Callable[[Arguments], Call]) -> float:
    """Times `bind(arguments)` over `first` and as many more sets of arguments as the timer wants."""
    rows = LARGE_ROWS if case.workload.is_never_cached else case.rows
    count = timer.sets(rows, calls.read_bytes(case.workload, first))
    count = min(count, max(2, MOST_INPUT_BYTES // sum(tensor.nbytes for tensor in calls.tensors_in(first))))
    sets = [first, *(case.arguments(first[0].device.type) for _ in range(count - 1))]
    return timer.time([bind(arguments) for arguments in sets], rows)


class Bench:
    def __init__(self, device: str) -> None:
        self.device = device
        self.timer = make_timer(device)

    @functools.cached_property
    def floor(self) -> Floor:
        return Floor()

    def measure(self, case: Case) -> Record:
        """A failure goes into the record, so that the other cases still run."""
        workload = case.workload
        record = Record(case.suite, case.name, case.rows, workload.width)
        try:
            arguments = case.arguments(self.device)
            if case.suite == "first-call":
                record.us[OURS] = wall_seconds(calls.plain_call(workload, arguments), self.device) * 1e6
            elif case.suite == "host":
                record.us.update(self._host_times(case, arguments))
            else:
                self._check_and_time(case, arguments, record)
        except Exception as error:  # noqa: BLE001
            record.errors[FLOOR if OURS in record.us else OURS] = describe_error(error)
        return record

    def _check_and_time(self, case: Case, arguments: Arguments, record: Record) -> None:
        workload = case.workload
        check = checks.checker(case, arguments)
        results = calls.results_of(workload, arguments)
        try:
            check(results)
            record.check = "ok"
        except Exception as error:  # noqa: BLE001
            record.check = describe_error(error)
        # The default goes last, and so stays set.
        for who in (EARLY, OURS) if case.suite in SUITES_TIMED_BOTH_WAYS else (OURS,):
            _info.set_early_launch(who == EARLY)
            record.us[who] = time_rotating(
                self.timer, case, arguments, functools.partial(calls.timed_call, workload)
            )
        if case.suite == "models":
            record.us.update(self._product_times(case, arguments))
        if self.device == "cuda" and case.suite == "growth":
            record.extra_bytes = _scratch_bytes(calls.plain_call(workload, arguments))
        if self.device == "cuda" and case.suite in SUITES_WITH_FLOOR:
            sizes = calls.read_bytes(workload, arguments), calls.live_bytes(workload, results)
            record.us[FLOOR] = self.floor.time(self.timer, case.rows, *sizes, workload.reads)

    def _product_times(self, case: Case, arguments: Arguments) -> dict[str, float]:
        def time(bind: Callable[[Arguments], Call]) -> float:
            return time_rotating(self.timer, case, arguments, lambda given: Products(bind(given)))

        quantized_call = functools.partial(calls.plain_call, case.workload)
        return {FP8_PRODUCTS: time(quantized_call), BFLOAT16_PRODUCTS: time(bfloat16_call)}

    def _host_times(self, case: Case, arguments: Arguments) -> dict[str, float]:
        small = torch.randn(case.rows, case.workload.width, dtype=case.dtype, device=self.device)
        forms: dict[str, Call] = {RELU: functools.partial(torch.relu, small)}
        forms[OUT_FORM] = calls.out_call(case.workload, arguments)[0]
        if case.workload.operator != calls.BUFFERS_ONLY:
            forms[OURS] = calls.plain_call(case.workload, arguments)
        # The forms take turns, so that a slow moment on the host touches them alike.
        rounds = [
            {form: wall_seconds(call, self.device, HOST_CALLS) for form, call in forms.items()}
            for _ in range(HOST_ROUNDS)
        ]
        return {form: statistics.median(times[form] for times in rounds) * 1e6 for form in forms}


def _scratch_bytes(call: Call) -> int:
    """The most GPU memory that a call holds beyond its inputs and results."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return scratch
