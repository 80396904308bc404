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


def test_turing_leaves_the_gemm_to_torch():
    plan = plan_of("nvfp4", 1, 64, 256, shared_bytes=64 << 10, code_path=75)
    assert plan[0].startswith("fallback: the weights are decoded")
