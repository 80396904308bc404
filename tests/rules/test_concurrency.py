"""Threads, streams, CUDA graphs and dependent launches give the serial results."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.oracle.layouts import round_up
from tests.support.asserts import assert_same_results
from tests.support.catalog import SAMPLES
from tests.support.convert import as_bits, to_numpy
from tests.support.nvcc import compile_native
from tests.support.process import run_in_new_process


def refill(call, source):
    for name, tensor in call.inputs.items():
        as_bits(tensor).copy_(as_bits(source.arguments[name]))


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
    for sample in SAMPLES:
        capture_and_replay(sample, 6)


@pytest.mark.cuda
def test_the_first_call_of_a_process_can_be_captured():
    run_in_new_process(capture_every_first_call)


def in_one_arena(call):
    """The call and buffers for it, with every tensor moved into one block of bytes."""
    tensors = call.inputs | dict(zip(call.result_names, call.run(), strict=True))
    sizes = [round_up(tensor.untyped_storage().nbytes(), 256) for tensor in tensors.values()]
    arena, start = torch.full((sum(sizes),), 0x5A, dtype=torch.uint8, device=call.device), 0
    for (name, tensor), size in zip(list(tensors.items()), sizes, strict=True):
        offset, start = start // tensor.element_size(), start + size
        tensors[name] = arena.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
    moved = call.replace(**{name: tensors[name] for name in call.inputs})
    refill(moved, call)
    return arena, moved, [tensors[name] for name in call.result_names]


def count_races(call, late_copy, replays):
    """Replays the call behind a kernel that signals early and only then writes its inputs and buffers."""
    arena, call, buffers = in_one_arena(call)
    before = arena.clone()

    def produce():
        pointers = (arena.data_ptr(), before.data_ptr(), torch.cuda.current_stream().cuda_stream)
        assert late_copy(*map(ctypes.c_void_p, pointers), ctypes.c_size_t(arena.numel())) == 0

    produce()
    torch.cuda.synchronize()
    call.run_out(buffers)
    after, races = arena.clone(), torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        arena.zero_()
        produce()
        call.run_out(buffers)
        races += (arena != after).any()
    for _ in range(replays):
        graph.replay()
    return races.item()


@pytest.mark.cuda
@pytest.mark.nvcc
def test_nothing_is_read_or_written_before_the_previous_kernel_ends(tmp_path):
    library = compile_native("late_copy.cu", tmp_path / "late_copy.so", "-shared", "-Xcompiler=-fPIC")
    late_copy = ctypes.CDLL(str(library)).late_copy
    races = {
        str(sample): count_races(
            sample.call("cuda"), late_copy, 1000 if str(sample) == "fp4_quantize-nvfp4" else 20
        )
        for sample in SAMPLES
    }
    assert not {name: count for name, count in races.items() if count}
