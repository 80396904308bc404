"""Turns a workload and its arguments into a call of quantops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Workload, ops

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
    return workload.bind(getattr(ops, workload.operator).default, arguments)


def out_call(workload: Workload, arguments: Arguments) -> tuple[Call, Tensors]:
    """A call that writes into buffers, and those buffers."""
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


def written_buffers(workload: Workload, arguments: Arguments) -> Tensors:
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
