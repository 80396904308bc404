"""Workloads on the layouts that serving code has, and on odd shapes. Each is cut from a plain matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import E4M3, EPS, Arguments, New, Workload

View = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shaped:
    workload: Workload
    rows: int


def _viewed(name: str, operator: str, view: View, width: int, *options: Any, **fields: Any) -> Workload:
    return Workload(name, operator, lambda new: (view(new()), *options), width, **fields)


def _norm(name: str, view: View, width: int) -> Workload:
    def arguments(new: New) -> Arguments:
        x = view(new())
        return x, 1 + 0.1 * torch.randn(x.shape[-1], dtype=x.dtype, device=x.device), EPS

    return Workload(f"rms_norm of {name}", "rms_norm", arguments, width)


def _static(name: str, view: View, width: int, **fields: Any) -> Workload:
    def arguments(new: New) -> Arguments:
        x = view(new())
        return x, torch.full((1,), 8 / 448, device=x.device), None, E4M3

    return Workload(f"static FP8 {name}", "quantize", arguments, width, **fields)


def _reduced(dims: list[int], shape: tuple[int, ...], width: int) -> Workload:
    name = f"INT8 along {dims} of {list(shape)}"
    return _viewed(name, "dynamic_quantize_symmetric", lambda x: x.view(-1, *shape[1:]), width, dims, reads=2)


def _heads(start: int, count: int) -> View:
    return lambda qkv: qkv.unflatten(1, (-1, 128))[:, start : start + count]


def _cache_slot(arguments: Arguments) -> tuple[Tensor, ...]:
    x = arguments[0]
    return (x.new_empty((len(x), 2, *x.shape[1:]), dtype=E4M3)[:, 0],)


def _image_tokens(new: New) -> Arguments:
    residual, update = (x.view(2, -1, x.shape[-1])[:, len(x) // 18 :] for x in (new(), new()))
    return residual, update, torch.randn_like(residual[:, :1])


_QUERIES = _norm("32 heads of a QKV buffer", _heads(0, 32), 6144)
_IN_PLACE = replace(_QUERIES, name=f"{_QUERIES.name}, in place", buffers=lambda arguments: arguments[:1])
_DYNAMIC = "dynamic_quantize_symmetric"

VIEWS = (
    Shaped(_QUERIES, 8192),
    Shaped(_IN_PLACE, 8192),
    Shaped(_IN_PLACE, 16),
    Shaped(
        _norm("[4, tokens, 32, 128].transpose(1, 2)", lambda x: x.view(4, -1, 32, 128).transpose(1, 2), 4096),
        8192,
    ),
    Shaped(_viewed("per-head INT8 of 8 heads of a QKV buffer", _DYNAMIC, _heads(32, 8), 6144, [-1]), 32768),
    Shaped(_static("into a KV-cache slot", _heads(0, 8), 1024, buffers=_cache_slot), 32768),
    Shaped(
        Workload(
            "residual_gate_add of x[:, 512:] of [2, 4608, 3072]", "residual_gate_add", _image_tokens, 3072
        ),
        9216,
    ),
    Shaped(_viewed("group FP8 of W.T", "quantize_groups", Tensor.t, 8192, "fp8"), 4096),
    Shaped(_viewed("tiles of W.T", "quantize_tiles", Tensor.t, 8192), 4096),
    Shaped(
        _viewed("per-tensor FP8 of W.T", _DYNAMIC, Tensor.t, 8192, [], torch.float32, E4M3, reads=2), 4096
    ),
    Shaped(
        _static(
            "of a channels-last [32, 256, 56, 56]", lambda x: x.view(-1, 56, 56, 256).permute(0, 3, 1, 2), 256
        ),
        32 * 3136,
    ),
    Shaped(_reduced([0, 2], (32768, 8, 128), 1024), 32768),
    Shaped(_reduced([0, 2, 3], (32, 256, 56, 56), 3136), 32 * 256),
    Shaped(_reduced([1], (65536, 4, 64), 256), 65536),
    Shaped(_reduced([0], (1 << 23, 3), 3), 1 << 23),
    Shaped(_norm("[4, 4194304]", lambda x: x.view(4, -1), 4096), 4096),
)


def _convolution(operator: str, shape: tuple[int, ...]) -> Callable[[New], Arguments]:
    """A weight with a scale for each output channel."""

    def arguments(new: New) -> Arguments:
        x = new().view(-1, *shape)
        scale = 0.03 + torch.rand(len(x), *[1] * len(shape), device=x.device) / 100
        return (x, scale) if operator == "quantize" else ((x * 20).to(torch.int8), scale)

    return arguments


def _grouped(shape: tuple[int, ...]) -> Callable[[New], Arguments]:
    return lambda new: (new().view(-1, *shape), "mxfp4")


def _with_flat_twin(name: str, operator: str, narrow: Any, flat: Any) -> tuple[Shaped, Shaped]:
    return Shaped(Workload(name, operator, narrow, 4608), 512), Shaped(
        Workload(f"{name}, flattened", operator, flat, 4608), 512
    )


# On CPU, starting a row has a cost, so a small last dimension is timed beside the same call without one.
SMALL_LAST_DIMENSIONS = (
    *(
        shaped
        for operator in ("quantize", "dequantize")
        for shaped in _with_flat_twin(
            f"{operator} of [512, 512, 3, 3]",
            operator,
            _convolution(operator, (512, 3, 3)),
            _convolution(operator, (4608,)),
        )
    ),
    *_with_flat_twin("MXFP4 of [512, 144, 32]", "quantize_groups", _grouped((144, 32)), _grouped((4608,))),
)
