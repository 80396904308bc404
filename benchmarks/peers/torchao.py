"""torchao's MX and NVFP4 code under `torch.compile`, with its default (and cheapest) MX scale rule."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import Peer
from benchmarks.peers.inductor import compiled
from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case


@functools.cache
def _quantizers() -> dict[str, Callable[..., Any]]:
    to_mx = importlib.import_module("torchao.prototype.mx_formats.mx_tensor").to_mx
    nvfp4_quantize = importlib.import_module("torchao.prototype.mx_formats.nvfp4_tensor").nvfp4_quantize
    to_blocked = importlib.import_module("torchao.prototype.mx_formats.utils").to_blocked

    # Scales leave as bytes, since Inductor in torch 2.11 cannot write float8_e8m0fnu.
    def mxfp4(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        scale, q = to_mx(x, torch.float4_e2m1fn_x2, 32)
        return q, scale.view(torch.uint8)

    def mxfp8(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        scale, q = to_mx(x, torch.float8_e4m3fn, 32)
        return q, to_blocked(scale.view(torch.uint8))

    def nvfp4(x: Tensor, global_scale: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        scale, q = nvfp4_quantize(x, group_size, 1 / global_scale)
        return q, to_blocked(scale.view(torch.uint8))

    return {"MXFP4": mxfp4, "MXFP8": mxfp8, "NVFP4": nvfp4}


def _bind(case: Case, arguments: Arguments) -> Call:
    return functools.partial(compiled(_quantizers()[case.name]), *arguments)


TORCHAO = Peer("torchao", _bind, lambda case: case.name in ("MXFP4", "MXFP8", "NVFP4"), "torchao")
# Inductor cannot compile its MX code for CPU.
TORCHAO_ON_CPU = Peer("torchao", _bind, lambda case: case.name == "NVFP4", "torchao")
