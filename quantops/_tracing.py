"""Facts that Dynamo should take as constants."""

from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would take seconds to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant
def is_exporting() -> bool:
    """When torch 2.11 traces its own function, it answers yes under `torch.compile` too."""
    return torch.compiler.is_exporting()
