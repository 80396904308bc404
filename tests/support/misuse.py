"""Invalid calls, and the check that they are refused cleanly."""

import re

import pytest
import torch

from .calls import MUTATING
from .memory import Guarded


def raises_naming(operator, argument):
    """Expects an error that names the operator and the argument, which is a regular expression."""
    return pytest.raises(RuntimeError, match=rf"(?s)quantops::{re.escape(operator)}\b.*\b(?:{argument})\b")


def assert_out_refused(call, argument, buffers):
    __tracebackhide__ = True
    with raises_naming(call.operator, argument):
        call.run_out([buffer.tensor for buffer in buffers])
        pytest.fail(f"{call} accepted a bad {argument}")
    for name, buffer in zip(call.result_names, buffers, strict=True):
        buffer.assert_untouched(f"{name} of the refused {call}")


def assert_refused(valid, argument, **changes):
    """With `changes`, both forms of a valid call must raise, and the buffers must stay as they were."""
    __tracebackhide__ = True
    invalid = valid.replace(**changes)
    assert_out_refused(invalid, argument, valid.buffers())
    if valid.operator not in MUTATING:
        with raises_naming(valid.operator, argument):
            invalid.run()


def _wrong_shape(tensor):
    # Never empty: for no rows, any empty tensor has one global scale for each.
    return (*(size or 1 for size in tensor.shape[:-1]), (tensor.shape[-1] if tensor.dim() else 0) + 1009)


def other_device(device):
    return "meta" if torch.device(device).type == "cpu" else "cpu"


def bad_inputs(call):
    """Pairs of an input's name and a tensor that it must not be."""
    for position, (name, tensor) in enumerate(call.inputs.items()):
        yield name, torch.ones(tensor.shape, dtype=torch.float64, device=call.device)
        # The first input's shape and device are what the others are held to.
        if position > 0:
            yield name, torch.empty(tensor.shape, dtype=tensor.dtype, device=other_device(call.device))
            if name not in ("expert_ids", "sorted_token_ids", "row_indices", "expert_indices"):
                yield name, Guarded(_wrong_shape(tensor), tensor.dtype, call.device).tensor


def bad_buffers(call):
    """Pairs of a result's name and buffers in which that result's is wrong."""
    for position, name in enumerate(call.result_names):
        right = call.buffers()[position].tensor
        wrong = [
            Guarded(right.shape, torch.float64, call.device),
            Guarded(_wrong_shape(right), right.dtype, call.device),
        ]
        if call.device.type != "cpu":
            wrong.append(Guarded(right.shape, right.dtype, "cpu"))
        if right.numel() > 1:
            wrong.append(Guarded(right.shape, right.dtype, call.device, (0,) * right.dim()))
        if sum(size > 1 for size in right.shape) > 1 and right.numel():
            wrong.append(Guarded(right.shape, right.dtype, call.device, (1,) * right.dim()))
        for buffer in wrong:
            buffers = call.buffers()
            buffers[position] = buffer
            yield name, buffers
