"""`linear` on the weights of real models. The rows are tokens, and the width is K."""

from __future__ import annotations

import torch

from benchmarks.workloads import Arguments, New, Workload
from quantops import Quantized

# N by K: Llama-8B's QKV, gate and up, and down projections, and Llama-70B's gate and up.
SHAPES = ((6144, 4096), (28672, 4096), (4096, 14336), (57344, 8192))
TOKENS = {
    "nvfp4": (1, 8, 16, 32, 64, 128, 256, 2048),
    "mxfp4": (1, 8, 16, 32, 64),
    "fp8": (1, 16),
    "int8": (1, 16),
    "mxfp8": (1, 16),
}


def linear(format: str, outputs: int, width: int) -> Workload:
    def arguments(new: New) -> Arguments:
        x = new()
        shape = outputs * x.shape[1] // width, x.shape[1]
        weight = Quantized.from_float(torch.randn(shape, dtype=x.dtype, device=x.device).mul_(0.02), format)
        return x, weight.q, weight.scale, format, None, weight.global_scale

    return Workload(f"{format}, {outputs} x {width}", "linear", arguments, width, is_never_cached=True)
