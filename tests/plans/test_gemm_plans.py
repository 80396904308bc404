"""GEMM plans fit the GPU that they are made for."""

import itertools
import re

import pytest
import torch

import quantops
from quantops import _info


def plan_of(format, m, n, k, **gpu):
    spec = _info.formats()[format]
    x, q = torch.empty(m, k, dtype=torch.bfloat16), torch.empty(n, k * spec.bits // 8, dtype=torch.uint8)
    is_float = spec.scale_dtype == "float32"
    scale = torch.empty(n, k // spec.group_size, dtype=torch.float32 if is_float else torch.uint8)
    global_scale = torch.ones(1) if format == "nvfp4" else None
    return _info.rehearse(lambda: quantops.linear(x, q, scale, format, global_scale=global_scale), **gpu)


@pytest.mark.parametrize("format", _info.formats())
@pytest.mark.parametrize(
    ("multiprocessors", "shared_kb", "code_path"), [(28, 99, 86), (108, 163, 80), (170, 99, 120)]
)
def test_other_gpus_get_a_kernel_that_fits(format, multiprocessors, shared_kb, code_path):
    gpu = {"multiprocessors": multiprocessors, "shared_bytes": shared_kb << 10, "code_path": code_path}
    for m, n in itertools.product((1, 8, 16, 32, 128), (64, 4096, 57344)):
        (line,) = plan_of(format, m, n, 4096, **gpu)
        assert line.startswith("GEMM by mma.sync")
        assert int(re.search(r"(\d+) shared bytes", line)[1]) <= shared_kb << 10


@pytest.mark.parametrize(
    ("format", "n", "k", "instruction"),
    [
        ("fp8", 6144, 4096, "wgmma"),
        ("fp8", 28672, 4096, "mma.sync"),
        ("fp8", 1024, 1024, "mma.sync"),
        ("nvfp4", 6144, 4096, "mma.sync"),
    ],
)
def test_the_mainloop_for_sixteen_rows(format, n, k, instruction):
    assert plan_of(format, 16, n, k)[0].startswith(f"GEMM by {instruction}")


@pytest.mark.parametrize(
    ("tokens", "sorts", "tile"),
    [(8, False, "M8 N16"), (9, True, "M8 N16"), (128, True, "M16 N32"), (256, True, "M24 N32")],
)
def test_the_grouped_tile_follows_the_slots_of_an_expert(tokens, sorts, tile):
    x, indices = torch.empty(tokens, 2048, dtype=torch.bfloat16), torch.zeros(tokens, 8, dtype=torch.int32)
    q, scale = (torch.empty(128, 1536, 2048 // each, dtype=torch.uint8) for each in (2, 32))
    plan = _info.rehearse(lambda: quantops.expert_linear(x, indices, q, scale, "mxfp4"))
    assert plan[0].startswith("sort") == sorts
    assert f"warp tile {tile};" in plan[sorts]


def test_turing_leaves_the_gemm_to_torch():
    plan = plan_of("nvfp4", 1, 64, 256, shared_bytes=64 << 10, code_path=75)
    assert plan[0].startswith("fallback: the weights are decoded")
