"""The operators that the binding registered."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.simple_registry import find_torch_dispatch_rule


def overloads() -> list[torch._ops.OpOverload]:
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    parts = [name.partition(".") for namespace, _, name in names if namespace == "quantops"]
    return [getattr(getattr(torch.ops.quantops, name), overload or "default") for name, _, overload in parts]


def register_rule(operator: torch._ops.OpOverload, subclass_or_mode: type, rule: Callable[..., Any]) -> None:
    """Torch keeps the rule when a module is reloaded, and refuses a second one."""
    if find_torch_dispatch_rule(operator, subclass_or_mode) is None:
        torch.library.register_torch_dispatch(operator, subclass_or_mode, rule)
