"""Gets dtype arguments through AOTInductor, which has two faults with them. Only quantops calls change."""

import copy
import functools
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from quantops._registry import overloads, register_rule

# The dtypes that operators take as arguments, by their numbers in c10::ScalarType.
_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    5: torch.float16,
    6: torch.float32,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    44: torch.float8_e8m0fnu,
}


def _is_dtype(parameter: Any) -> bool:
    return str(parameter.real_type) == "ScalarType"


@functools.cache
def _write_dtypes_as_torch_2_11_reads_them() -> None:
    """It numbers a package's dtypes as torch.export does, but reads them back as c10's: another dtype."""
    from torch._export.serde.schema import Argument
    from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE
    from torch._inductor import extern_node_serializer

    serialize = extern_node_serializer.serialize_extern_kernel_node
    numbers = {dtype: number for number, dtype in _DTYPES.items()}

    def serialize_renumbered(extern_kernel_node: Any) -> Any:
        serialized = serialize(extern_kernel_node)
        if serialized.node.target.startswith("quantops::"):
            serialized = copy.deepcopy(serialized)
            for named in serialized.node.inputs:
                if named.arg.type == "as_scalar_type":
                    named.arg = Argument.create(
                        as_scalar_type=numbers[_SERIALIZE_TO_TORCH_DTYPE[named.arg.value]]
                    )
        return serialized

    extern_node_serializer.serialize_extern_kernel_node = serialize_renumbered


def _trace_with_dtypes(
    mode: ProxyTorchDispatchMode, operator: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """The dispatcher drops trailing arguments that equal their defaults. Inductor would put a dtype back as
    the integer that the schema holds, and the package would fail to load."""
    # Here rather than at import, because importing Inductor takes seconds.
    if torch.__version__.startswith("2.11."):
        _write_dtypes_as_torch_2_11_reads_them()
    dropped = [parameter for parameter in operator._schema.arguments[len(args) :] if not parameter.kwarg_only]
    defaults = [_DTYPES[each.default_value] if _is_dtype(each) else each.default_value for each in dropped]
    return mode.__torch_dispatch__(operator, types, (*args, *defaults), kwargs)


def protect_dtype_arguments() -> None:
    for operator in overloads():
        if any(map(_is_dtype, operator._schema.arguments)):
            register_rule(operator, ProxyTorchDispatchMode, _trace_with_dtypes)
