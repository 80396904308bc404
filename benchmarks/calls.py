"""Turns a workload and its arguments into a call of quantops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.models import MODELS
from benchmarks.timing import Call
from benchmarks.workloads import MLP_OPERATOR, Arguments, Workload, ops
from examples import fp8_mlp

Tensors = tuple[torch.Tensor, ...]

# The one operator with no allocating form: its second and third arguments are its results.
BUFFERS_ONLY = "per_token_group_quant_8bit"


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def plain_call(workload: Workload, arguments: Arguments) -> Call:
    if workload.operator in MODELS:
        return MODELS[workload.operator].quantized_call(arguments)
    function = (
        fp8_mlp.fp8_mlp if workload.operator == MLP_OPERATOR else getattr(ops, workload.operator).default
    )
    return workload.bind(function, arguments)


def out_call(workload: Workload, arguments: Arguments) -> tuple[Call, Tensors]:
    """A call that writes into buffers, and those buffers."""
    if workload.operator == BUFFERS_ONLY:
        return plain_call(workload, arguments), arguments[1:3]
    buffers = (
        workload.buffers(arguments)
        if workload.buffers
        else tuple(tensors_in(plain_call(workload, arguments)()))
    )
    overload = getattr(ops, workload.operator).out
    names = [argument.name for argument in overload._schema.arguments if argument.is_out]
    return functools.partial(
        workload.bind(overload, arguments), **dict(zip(names, buffers, strict=True))
    ), buffers


def with_new_buffers(function: Callable[..., object], x: torch.Tensor, *others: Any) -> Tensors:
    """Calls a function of `BUFFERS_ONLY`'s signature as if it allocated its results, like the others."""
    buffers = tuple(
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=x.device) for t in others[:2]
    )
    function(x, *buffers, *others[2:])
    return buffers


def timed_call(workload: Workload, arguments: Arguments) -> Call:
    if workload.operator == BUFFERS_ONLY:
        return functools.partial(with_new_buffers, getattr(ops, BUFFERS_ONLY).default, *arguments)
    return out_call(workload, arguments)[0] if workload.writes_to_buffers else plain_call(workload, arguments)


def results_of(workload: Workload, arguments: Arguments) -> Tensors:
    """Runs the same overload as `timed_call`."""
    if not workload.writes_to_buffers and workload.operator != BUFFERS_ONLY:
        return tuple(tensors_in(plain_call(workload, arguments)()))
    call, buffers = out_call(workload, arguments)
    for buffer in () if workload.buffers else buffers:
        buffer.zero_()
    call()
    return buffers


def live_bytes(workload: Workload, tensors: Tensors) -> int:
    return round(sum(tensor.nbytes for tensor in tensors) * (workload.live or 1))


def read_bytes(workload: Workload, arguments: Arguments) -> int:
    return live_bytes(
        workload, arguments[:1] if workload.operator == BUFFERS_ONLY else tuple(tensors_in(arguments))
    )
