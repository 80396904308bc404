"""Whole models, quantized and fused as `hf.load` leaves them, beside stock bfloat16 and torchao."""

from __future__ import annotations

import gc
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import networks
from benchmarks.networks import DENSE, FLUX, MOE, Network
from benchmarks.results import OURS, Record, describe_error
from benchmarks.suite import Suite
from benchmarks.tables import cell, figure, table, verdict
from benchmarks.timing import Call, Timer
from benchmarks.workloads import Case, Workload
from tests.support.asserts import relative_error

STOCK, TORCHAO = "bfloat16", "torchao"
REPEATS, PROMPT_TOKENS, NEW_TOKENS, CALIBRATION_WINDOW = 5, 32, 32, 512
# Unrelated results would differ by 1.4. Rounding grows through the layers of a model with random weights.
MOST_ERROR_OF_FUSING = 0.25


def wall_time(call: Call) -> float:
    """The median, in microseconds, after a call that compiles and loads what is needed."""
    times = []
    for _ in range(REPEATS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def graph_time(call: Call) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return wall_time(graph.replay)


def _generation(model: Any, tokens: int, **options: Any) -> float:
    """For each new token. cuDNN's attention would plan afresh for every length."""
    ids = networks.token_ids(model, 1, PROMPT_TOKENS)
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return wall_time(lambda: model.generate(ids, **options)) / tokens


@dataclass(frozen=True)
class Task:
    network: Network
    title: str
    rows: tuple[int, ...]
    # Microseconds, given the model and the number of rows.
    time: Callable[[Any, int], float]
    peers: tuple[str, ...] = (STOCK,)

    @property
    def name(self) -> str:
        return f"{self.network.name}, {self.title}"


def _decoding(model: Any, sequences: int) -> float:
    return graph_time(networks.forward_pass(model, sequences, 1))


def _prefill(model: Any, tokens: int) -> float:
    return graph_time(networks.forward_pass(model, 1, tokens))


DECODE = Task(DENSE, "decode", (1, 16), _decoding, (STOCK, TORCHAO))
SHORT_PREFILL = Task(DENSE, "short prefill", (64, 128, 256, 512), _prefill)
PREFILL = Task(DENSE, "prefill", (2048,), _prefill, (STOCK, TORCHAO))
EAGER = Task(DENSE, "eager generate", (1,), lambda model, _: _generation(model, NEW_TOKENS))
COMPILED = Task(
    DENSE,
    "compiled generate",
    (1,),
    lambda model, _: _generation(model, 4 * NEW_TOKENS, cache_implementation="static"),
)
MOE_DECODE = Task(MOE, "decode", (1, 16), _decoding)
MOE_PREFILL = Task(MOE, "prefill", (256, 2048), _prefill)
STEP = Task(
    FLUX,
    "one step",
    (4608,),
    lambda model, tokens: wall_time(networks.denoising_step(model, tokens)),
    (STOCK, TORCHAO),
)
TASKS = {
    task.name: task
    for task in (DECODE, SHORT_PREFILL, PREFILL, EAGER, COMPILED, MOE_DECODE, MOE_PREFILL, STEP)
}
CALIBRATION = "Qwen3-8B, calibrate and quantize"
_MOST_MICROSECONDS = {
    (DECODE.name, 1): 2750,
    (DECODE.name, 16): 3250,
    (PREFILL.name, 2048): 52e3,
    (COMPILED.name, 1): 1e6 / 138,
    (CALIBRATION, 8192): 10e6,
}


def quantize_and_fuse(network: Network, model: Any) -> str:
    """Returns "ok" if fusing kept the model's results."""
    network.quantize(model)
    call = networks.denoising_step(model, 640) if network is FLUX else networks.forward_pass(model, 2, 40)
    expected = call()
    importlib.import_module("quantops.hf").fuse(model)
    error = relative_error(call(), expected)
    return "ok" if error < MOST_ERROR_OF_FUSING else f"fusing changed the results by {error:.3f}"


def _calibration_time(tokens: int, device: str) -> float:
    model = DENSE.build(device)
    inputs = networks.token_ids(model, tokens // CALIBRATION_WINDOW, CALIBRATION_WINDOW).split(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    networks.with_nvfp4(model, calibration=inputs)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Whole(Suite):
    """A model takes seconds to build and most of the memory, so each is built once for all of its cases."""

    name = "whole"
    cases = tuple(
        Case(Workload(name, "", lambda _: (), 0), rows)
        for name, sizes in (*((task.name, task.rows) for task in TASKS.values()), (CALIBRATION, (8192,)))
        for rows in sizes
    )
    has_operator_calls = False

    def measure_all(
        self, timer: Timer, records: Sequence[tuple[Case, Record]], peers: Collection[str]
    ) -> Iterator[None]:
        timer.release()
        of_tasks = [record for _, record in records if record.name in TASKS]
        for network, group in itertools.groupby(of_tasks, lambda record: TASKS[record.name].network):
            chosen = [*group]
            yield from self._measure_variants(network, chosen, [STOCK] * (STOCK in peers) + [OURS])
            if TORCHAO in peers and any(TORCHAO in TASKS[record.name].peers for record in chosen):
                yield from self._measure_variants(network, chosen, [TORCHAO])
        for _, record in records:
            if record.name == CALIBRATION:
                with record.catching(OURS):
                    record.us[OURS] = _calibration_time(record.rows, self.device)
                _release()
                yield

    def _measure_variants(
        self, network: Network, records: list[Record], variants: list[str]
    ) -> Iterator[None]:
        """One model becomes each variant in turn."""
        model, check = None, None
        for who in variants:
            timed = [record for record in records if who in (OURS, *TASKS[record.name].peers)]
            try:
                model = network.build(self.device) if model is None else model
                with torch.no_grad():
                    if who == OURS:
                        check = quantize_and_fuse(network, model)
                    elif who == TORCHAO and network.with_torchao:
                        network.with_torchao(model)
            except Exception as error:  # noqa: BLE001
                for record in timed:
                    record.errors[who] = describe_error(error)
                continue
            _release()
            for record in timed:
                with record.catching(who), torch.no_grad():
                    record.us[who] = TASKS[record.name].time(model, record.rows)
                record.check = check or record.check
                yield
        del model
        _release()

    def tables(self, records: list[Record]) -> dict[str, str]:
        def rows(chosen: Sequence[Record]) -> Iterator[tuple[Any, ...]]:
            for r in chosen:
                yield (
                    r.name,
                    r.rows,
                    *(cell(r, who, 1e3) for who in (OURS, STOCK, TORCHAO)),
                    figure(r.ratio(STOCK)),
                )

        header = (
            "Model",
            "Tokens",
            "quantops (ms)",
            "bfloat16 (ms)",
            "torchao, compiled (ms)",
            "bfloat16 / time",
        )
        headline = {
            (DECODE.name, 1),
            (PREFILL.name, 2048),
            (EAGER.name, 1),
            (MOE_DECODE.name, 1),
            (STEP.name, 4608),
        }
        return {
            "whole": table(header, rows(records)),
            "models-headline": table(header, rows([r for r in records if (r.name, r.rows) in headline])),
        }

    def summary(self, records: list[Record]) -> Iterator[str]:
        def lead(least: float, peer: str, *tasks: Task) -> dict[str, float]:
            chosen = (r for r in records if any(r.name == task.name for task in tasks))
            return {r.label: least / ratio for r in chosen if (ratio := r.ratio(peer))}

        yield "whole models, in ms: quantops/bfloat16/torchao"
        for r in records:
            yield f" {r.name} [{r.rows}]: {'/'.join(cell(r, who, 1e3) for who in (OURS, STOCK, TORCHAO))}"
        timed = (r for r in records if (r.name, r.rows) in _MOST_MICROSECONDS and OURS in r.us)
        yield verdict(
            "Qwen3-8B's times", {r.label: r.us[OURS] / _MOST_MICROSECONDS[r.name, r.rows] for r in timed}
        )
        yield verdict("1.25x bfloat16 at every size", lead(1.25, STOCK, DECODE, SHORT_PREFILL, PREFILL))
        yield verdict("eager generation at 3x bfloat16", lead(3, STOCK, EAGER))
        yield verdict("experts decode at 2.5x bfloat16", lead(2.5, STOCK, MOE_DECODE))
        yield verdict("Flux at 1.1x torchao", lead(1.1, TORCHAO, STEP))
