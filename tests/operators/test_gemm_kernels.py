"""Each GEMM kernel meets `linear`'s bound, however its work is shared out, and repeats to the bit."""

import itertools
import re

import pytest
import torch

from quantops import _info
from tests.support.asserts import assert_same_bytes
from tests.support.linears import HALVES, ROUTINGS, check_bound, each_format, gemm, grouped_gemm
from tests.support.plans import kernels_in, launched_as_for, plan_of

# With few multiprocessors, small matrices reach the tiles and the waves that large ones do on a real GPU.
GPUS = [{"multiprocessors": count, "code_path": path} for path in (90, 80) for count in (1, 5)]
SHAPES = list(itertools.product((3, 13, 30, 60, 90, 125, 150, 190, 250), (122, 266)))
K = 704
KERNELS = {
    (format, dtype): {
        name for name in _info.kernel_names()["GEMM"] if f" {str(dtype)[6:]}: {format} " in name
    }
    for format in _info.formats()
    for dtype in HALVES
}


@pytest.mark.sanitize
@pytest.mark.parametrize(("format", "dtype"), [key for key, names in KERNELS.items() if names], ids=str)
def test_every_kernel_is_reached_and_right(device, format, dtype):
    left = set(KERNELS[format, dtype])
    calls = [gemm(format, m, n, K, dtype, device, dtype) for m, n in SHAPES]
    calls += [grouped_gemm(format, tokens, 2, 3, 40, K, dtype, device, dtype) for tokens in (2, 15, 30)]
    for gpu, each in itertools.product(GPUS, calls):
        # Rehearsing the fallback would run torch's GEMM on weights that were never decoded.
        if gpu["code_path"] == 80 and len(each.arguments["x"]) > 128:
            continue
        if reached := left & set(kernels_in(plan_of(each, **gpu))):
            left -= reached
            with launched_as_for(**gpu):
                check_bound(each)
    assert left == set()


# The GPU's code path, tokens, experts and K, and how the plan's launches start.
GROUPED_PATHS = {
    "unsorted": (90, 16, 64, 256, ["grouped GEMM by mma.sync"]),
    "unsorted, in large tiles": (80, 16, 3, 256, ["grouped GEMM by mma.sync"]),
    "sorted, ten for each expert": (90, 25, 10, 256, ["sort", "grouped GEMM by mma.sync"]),
    "sorted, few for each expert": (90, 100, 128, 256, ["sort", "grouped GEMM by mma.sync"]),
    "sorted, before Hopper": (80, 100, 3, 256, ["sort", "grouped GEMM by mma.sync"]),
    "sorted, on Hopper": (90, 300, 3, 256, ["sort", "gather", "GEMM by wgmma"]),
    "more experts than a sort's threads": (90, 100, 2500, 64, ["sort", "grouped GEMM by mma.sync"]),
    "a K that no mainloop takes": (90, 5, 3, 80, ["grouped GEMM without tensor cores"]),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("path", GROUPED_PATHS)
def test_each_grouped_path(device, path, routing):
    code_path, tokens, experts, k, starts = GROUPED_PATHS[path]
    rows = 136 if experts < 100 else 8
    grouped = grouped_gemm(
        "nvfp4", tokens, 4, experts, rows, k, torch.bfloat16, device, torch.float32, routing
    )
    launches = kernels_in(plan_of(grouped, code_path=code_path))
    assert all(launch.startswith(start) for launch, start in zip(launches, starts, strict=True))
    with launched_as_for(code_path=code_path, multiprocessors=5):
        check_bound(grouped)
        assert_same_bytes(grouped.run()[0], grouped.run()[0])


def split_of(plan):
    """How many tiles stream-K splits, among how many CTAs."""
    found = re.search(r"(\d+) tiles that (\d+) CTAs share", "\n".join(plan))
    return (int(found[1]), int(found[2])) if found else (0, 0)


SCHEDULES = {
    "several whole tiles for a CTA": (2, 40, 2047, 256, lambda tiles, ctas: tiles == 0),
    "CTAs that share one tile": (11, 40, 101, 8192, lambda tiles, ctas: tiles == 1 and ctas > 4),
    "shares that cross tiles": (5, 30, 380, 8256, lambda tiles, ctas: tiles > 1 and ctas % tiles != 0),
    "whole tiles and then shares": (4, 100, 1100, 4160, lambda tiles, ctas: 0 < tiles < 4),
}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [("nvfp4", torch.bfloat16), ("fp8 tiles", torch.float16), ("int4 with zero points", torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule(device, stored, dtype, schedule):
    multiprocessors, m, n, k, is_meant = SCHEDULES[schedule]
    linear = gemm(stored, m, n, k, dtype, device, torch.float32)
    assert is_meant(*split_of(plan_of(linear, multiprocessors=multiprocessors)))
    with launched_as_for(multiprocessors=multiprocessors):
        check_bound(linear)


@each_format
@pytest.mark.parametrize("code_path", [80, 90])
@pytest.mark.parametrize("m", [17, 100, 300])
def test_the_k_of_gpt_oss_is_on_the_fast_path(device, stored, code_path, m):
    linear = gemm(stored, m, 130, 2880, torch.bfloat16, device)
    if code_path == 90:
        assert plan_of(linear)[0].startswith("GEMM by wgmma")
    with launched_as_for(code_path=code_path):
        check_bound(linear)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 48, 200, 1000])
def test_two_streams_and_replayed_graphs_repeat_to_the_bit(m):
    linears = [gemm(stored, m, 1536, 4096, torch.bfloat16, "cuda") for stored in ("nvfp4", "int4")]
    expected = [linear.run()[0] for linear in linears]
    streams = [torch.cuda.Stream() for _ in linears]

    def run_side_by_side():
        results = []
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for _, (stream, linear) in itertools.product(range(20), zip(streams, linears, strict=True)):
            with torch.cuda.stream(stream):
                results += linear.run()
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        return results

    eager, graph = run_side_by_side(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_side_by_side()
    for _ in range(10):
        graph.replay()
    for result, first in zip(eager + replayed, itertools.cycle(expected)):
        assert_same_bytes(result, first)
