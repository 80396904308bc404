"""The operators that the binding registered."""

import torch


def overloads() -> list[torch._ops.OpOverload]:
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    parts = [name.partition(".") for namespace, _, name in names if namespace == "quantops"]
    return [getattr(getattr(torch.ops.quantops, name), overload or "default") for name, _, overload in parts]
