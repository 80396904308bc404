"""Turns a work and its arguments into a call of quantops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.timing import Call
from benchmarks.works import MLP_OPERATOR, Arguments, Work, ops
from examples import fp8_mlp

Tensors = tuple[torch.Tensor, ...]

# The one operator with no allocating form: its second and third arguments are its results.
BUFFERS_ONLY = "per_token_group_quant_8bit"


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def plain_call(work: Work, arguments: Arguments) -> Call:
    function = fp8_mlp.fp8_mlp if work.operator == MLP_OPERATOR else getattr(ops, work.operator).default
    return functools.partial(function, *arguments)


def out_call(work: Work, arguments: Arguments) -> tuple[Call, Tensors]:
    """A call that writes into buffers, and those buffers."""
    if work.operator == BUFFERS_ONLY:
        return plain_call(work, arguments), arguments[1:3]
    buffers = tuple(tensors_in(plain_call(work, arguments)()))
    overload = getattr(ops, work.operator).out
    names = [argument.name for argument in overload._schema.arguments if argument.kwarg_only]
    return functools.partial(overload, *arguments, **dict(zip(names, buffers, strict=True))), buffers


def with_new_buffers(function: Callable[..., object], x: torch.Tensor, *others: Any) -> Tensors:
    """Calls a function of `BUFFERS_ONLY`'s signature as if it allocated its results, like the others."""
    buffers = tuple(
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=x.device) for t in others[:2]
    )
    function(x, *buffers, *others[2:])
    return buffers


def timed_call(work: Work, arguments: Arguments) -> Call:
    if work.operator == BUFFERS_ONLY:
        return functools.partial(with_new_buffers, getattr(ops, BUFFERS_ONLY).default, *arguments)
    return plain_call(work, arguments) if work.live is None else out_call(work, arguments)[0]


def results_of(work: Work, arguments: Arguments) -> Tensors:
    """Runs the same overload as `timed_call`."""
    if work.live is None and work.operator != BUFFERS_ONLY:
        return tuple(tensors_in(plain_call(work, arguments)()))
    call, buffers = out_call(work, arguments)
    for buffer in buffers:
        buffer.zero_()
    call()
    return buffers


def live_bytes(work: Work, tensors: Tensors) -> int:
    return round(sum(tensor.nbytes for tensor in tensors) * (work.live or 1))


def read_bytes(work: Work, arguments: Arguments) -> int:
    return live_bytes(work, arguments[:1] if work.operator == BUFFERS_ONLY else tuple(tensors_in(arguments)))
