"""Threads, streams and CUDA graphs give the serial results."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.asserts import assert_same_results
from tests.support.catalog import SAMPLES
from tests.support.convert import to_numpy
from tests.support.memory import refill
from tests.support.process import run_in_new_process


def test_many_threads_each_on_its_own_stream(device):
    calls = [sample.call(device, rows=rows) for sample in SAMPLES for rows in (3, 300)]
    # Reading these back also waits for the default stream, which made the inputs.
    serial = [[to_numpy(result) for result in call.run()] for call in calls]

    def work(thread):
        order = [(step * (2 * thread + 1)) % len(calls) for step in range(len(calls))]
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            for index, results in [(index, calls[index].run()) for index in order]:
                assert_same_results(results, serial[index], repr(calls[index]))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.cuda
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_runs_on_the_current_stream(sample):
    call, later = sample.call("cuda"), sample.call("cuda", seed=1)
    call.run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream, the call would read its inputs before they change.
        torch.cuda._sleep(5_000_000)
        refill(call, later)
        later.verify(call.run())


def capture_and_replay(sample, rows):
    call, graph = sample.call("cuda", rows=rows), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    # Ever smaller inputs, in case a replay keeps the last one's largest value.
    for seed in (1, 2):
        later = sample.call("cuda", rows=rows, seed=seed)
        if later.args[0].dtype == torch.bfloat16:
            later.args[0].mul_(4.0**-seed)
        refill(call, later)
        graph.replay()
        later.verify(results)


@pytest.mark.cuda
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_graph_replays_follow_their_inputs(sample):
    capture_and_replay(sample, 1030 if sample.shares_scales else 6)


def capture_every_first_call():
    # Before sm_80, `linear` uses cuBLAS, which torch cannot start during a capture.
    torch.cuda.current_blas_handle()
    for sample in SAMPLES:
        capture_and_replay(sample, 6)


@pytest.mark.cuda
def test_the_first_call_of_a_process_can_be_captured():
    run_in_new_process(capture_every_first_call)
