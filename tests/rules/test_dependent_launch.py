"""Programmatic dependent launch races with neither the kernel before a call nor the one after it."""

import os

import pytest
import torch

from quantops import Quantized, _info
from tests.oracle.layouts import round_up
from tests.support import data
from tests.support.calls import call as make_call
from tests.support.catalog import SAMPLES
from tests.support.memory import place, refill
from tests.support.process import run_in_new_process
from tests.support.races import build, copier, count_bad_replays

pytestmark = [pytest.mark.cuda, pytest.mark.nvcc]


def in_one_arena(tensors):
    """A block of bytes, and a tensor in it with the shape and strides of each of `tensors`."""
    sizes = [round_up(tensor.untyped_storage().nbytes(), 256) for tensor in tensors]
    arena, start, moved = torch.full((sum(sizes),), 0x5A, dtype=torch.uint8, device="cuda"), 0, []
    for tensor, size in zip(tensors, sizes, strict=True):
        offset, start = start // tensor.element_size(), start + size
        moved.append(arena.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset))
    return arena, moved


def count_races(call, late_copy, replays):
    """Replays the call behind a slow kernel that writes its inputs and buffers."""
    arena, tensors = in_one_arena([*call.inputs.values(), *call.run()])
    moved, buffers = (
        call.replace(**dict(zip(call.inputs, tensors, strict=False))),
        tensors[len(call.inputs) :],
    )
    refill(moved, call)
    before = arena.clone()
    moved.run_out(buffers)
    after = arena.clone()

    def races():
        arena.zero_()
        late_copy(arena, before)
        moved.run_out(buffers)
        return (arena != after).any()

    return count_bad_replays(races, replays)


@pytest.mark.parametrize("predecessor", ["signalling_copy", "slow_copy", "crowded_copy"])
def test_nothing_is_read_or_written_before_the_previous_kernel_ends(predecessor, tmp_path):
    late_copy = copier(build("late_copy", tmp_path), predecessor)
    calls = calls_of_each_kernel_shape() | {str(sample): sample.call("cuda") for sample in SAMPLES}
    races = {
        name: count_races(call, late_copy, 1000 if name == "fp4_quantize-nvfp4" else 20)
        for name, call in calls.items()
    }
    assert not {name: count for name, count in races.items() if count}


def count_stale_reads(call, early_copy):
    """Replays the call ahead of a kernel that reads the call's results before it waits."""
    arena, buffers = in_one_arena(call.run())
    call.run_out(buffers)
    finished, seen = arena.clone(), torch.empty_like(arena)

    def is_stale():
        arena.fill_(0x5A)
        call.run_out(buffers)
        early_copy(seen, arena)
        return (seen != finished).any()

    return count_bad_replays(is_stale, 200)


def calls_of_each_kernel_shape():
    def x(*shape):
        return data.noise(shape, torch.bfloat16, "cuda")

    calls = {
        f"chunks, {rows} rows": make_call("fp4_quantize", x(rows, 4096), torch.ones(1, device="cuda"), 16)
        for rows in (1, 16, 256, 4096)
    }
    weight = Quantized.from_float(x(1024, 2048), "mxfp4")
    calls |= {
        f"GEMM, M {m}": make_call("linear", x(m, 2048), weight.q, weight.scale, "mxfp4")
        for m in (1, 16, 64, 200)
    }
    counts = torch.tensor([3, 16], device="cuda")
    return calls | {
        "top k": make_call("route_topk", x(16, 128), 8),
        "sum of experts": make_call("combine_experts", x(16, 8, 2048), x(16, 8)),
        "live chunks": make_call("quantize_groups", x(2, 16, 4096), "fp8", row_counts=counts),
        "live rows": make_call("quantize_groups", x(2, 16, 4096), "fp8", -1, row_counts=counts),
        "chunks, misaligned": make_call("quantize_groups", place(x(16, 4096), "misaligned"), "fp8"),
        "chunks, stored": make_call("silu_and_mul", x(16, 4096)),
        "rows": make_call("add_rms_norm_quantize", x(16, 4096), x(16, 4096), x(4096), 1e-6, "fp8", -1),
        "long rows": make_call("rms_norm", x(2, 70000), x(70000), 1e-6),
        "long centred rows": make_call("layer_norm", x(2, 70000), None, 1e-6),
        "heads": make_call("rope", x(16, 8, 128), x(16, 2, 128), x(16, 64), x(16, 64)),
        "pairs": make_call("rope", x(16, 8, 128), x(16, 2, 128), x(16, 3), x(16, 3)),
        "two steps": make_call("add_rms_norm_quantize", x(16, 999), x(16, 999), x(999), 1e-6, "fp8"),
        "tiles": make_call("quantize_tiles", x(256, 512)),
        "spans": make_call("dynamic_quantize_symmetric", x(64, 4096), []),
        "short columns": make_call("dynamic_quantize_symmetric", x(64, 4096), [0]),
        "thin columns": make_call("dynamic_quantize_symmetric", x(512, 4, 64), [1]),
        "a narrow band": make_call("dynamic_quantize_symmetric", x(50000, 3), [0]),
        "strided rows": make_call("rms_norm", x(16, 48, 128)[:, :32], x(128), 1e-6),
        "transposed": make_call("quantize_groups", x(256, 512).T, "fp8"),
        "tall columns": make_call("dynamic_quantize_symmetric", x(2048, 512), [0]),
    }


def stale_reads(calls):
    early_copy = copier(os.environ["EARLY_COPY"], "early_copy")
    return {name: count_stale_reads(call, early_copy) for name, call in calls.items()}


def expect_no_stale_read():
    samples = {
        f"{sample}, {rows} rows": sample.call("cuda", rows=rows) for sample in SAMPLES for rows in (6, 300)
    }
    stale = {
        name: count for name, count in stale_reads(calls_of_each_kernel_shape() | samples).items() if count
    }
    assert not stale, stale


def expect_stale_reads():
    stale = stale_reads(calls_of_each_kernel_shape())
    # Code for older GPUs has no dependent launch. A few shapes hold back the next kernel, for speed.
    expected = range(len(stale) // 2, len(stale) + 1) if _info.find_gpu(0).code_path >= 90 else [0]
    assert sum(map(bool, stale.values())) in expected, stale


@pytest.mark.hopper
@pytest.mark.parametrize(("setting", "check"), [("", expect_no_stale_read), ("1", expect_stale_reads)])
def test_a_consumer_that_reads_before_it_waits(setting, check, tmp_path):
    run_in_new_process(check, QUANTOPS_EARLY_LAUNCH=setting, EARLY_COPY=build("early_copy", tmp_path))
