"""Runs an operator on DTensors: places each argument, calls it on the local shards, and wraps the results."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.utils._python_dispatch import _disable_current_modes

from quantops._registry import overloads, register_rule
from quantops.distributed.cuts import PER_ROW, ROW_COUNTS, Call, shard_edges
from quantops.distributed.linear import multiply_shards
from quantops.distributed.shards import common_mesh, from_local, mesh_dims_along, shard_of

_Operator = torch._ops.OpOverload
_SORTED_ROWS = ("sorted_token_ids", "num_tokens_post_padded")


def bind(operator: _Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = operator._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def _written(operator: _Operator) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in operator._schema.arguments if parameter.is_write)


def as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def describe(operator: _Operator, arguments: dict[str, Any]) -> Call:
    """Runs the Meta kernel on the global shapes, so misuse raises on every rank, before any collective."""
    sizes = (size for value in arguments.values() if torch.is_tensor(value) for size in value.shape)
    # A compiler must see where symbolic sizes come from. It rebuilds others by guessing, at times wrongly.
    is_symbolic = any(isinstance(size, torch.SymInt) for size in sizes)
    with nullcontext() if is_symbolic else _disable_current_modes():
        values = {
            name: torch.empty(value.shape, dtype=value.dtype, device="meta")
            if torch.is_tensor(value)
            else value
            for name, value in arguments.items()
        }
        returned = operator(**values)
    results = _written(operator) or _written(operator.overloadpacket.out)
    if returned is not None:
        values |= zip(results, as_tuple(returned), strict=True)
    return Call(operator.overloadpacket.__name__, values, results)


def _give_each_row_its_own(arguments: dict[str, Any], mesh: DeviceMesh) -> None:
    """Reshapes expert ids and per-row global scales to [..., 1], which shards as the rows do."""
    leading = next(iter(arguments.values())).shape[:-1]
    rows = math.prod(leading)
    for name in PER_ROW:
        tensor = arguments.get(name)
        if tensor is None or (name != "expert_ids" and (tensor.numel() != rows or rows == 1)):
            continue
        step = arguments["expert_step"] if name == "expert_ids" else 1
        if step == 1 and tensor.shape == leading:
            arguments[name] = tensor.unsqueeze(-1)
        elif step != 1 or tensor.shape != (*leading, 1):
            whole = shard_of(tensor, mesh, [Replicate()] * mesh.ndim).flatten()
            arguments[name] = whole[torch.arange(rows, device=whole.device) // step].view(*leading, 1)
        if name == "expert_ids":
            arguments["expert_step"] = 1


def _fold_sorted_rows(arguments: dict[str, Any], mesh: DeviceMesh) -> None:
    """Gives the expert id -1 to the rows that SGLang's sorted ids skip, once each row has an id."""
    token_ids, used_rows = (arguments[name] for name in _SORTED_ROWS)
    arguments.update(dict.fromkeys(_SORTED_ROWS))
    if token_ids is None or arguments["expert_ids"] is None:
        return
    expert_ids, token_ids, used_rows = (
        shard_of(tensor, mesh, [Replicate()] * mesh.ndim)
        for tensor in (arguments["expert_ids"], token_ids, used_rows)
    )
    rows = torch.arange(expert_ids.numel(), device=expert_ids.device).view(expert_ids.shape)
    tokens = token_ids.flatten()[rows].long()
    is_used = (tokens >= 0) & (tokens < arguments["num_valid_tokens"]) & (rows < used_rows.reshape(()))
    arguments["expert_ids"] = expert_ids.where(is_used, -1)


def _place(call: Call, x: torch.Tensor, mesh: DeviceMesh) -> dict[str, list[Placement]]:
    """The placements that each tensor needs for the local calls to add up to the global one."""
    placed: dict[str, list[Placement]] = {
        name: [Replicate()] * mesh.ndim for name, value in call.values.items() if torch.is_tensor(value)
    }
    for dim in range(x.ndim):
        mesh_dims = mesh_dims_along(x, dim)
        cut = call.cut(dim, [mesh.size(index) for index in mesh_dims]) if mesh_dims else None
        for name, own_dim in (cut or {}).items():
            for index in mesh_dims:
                placed[name][index] = Shard(own_dim)
    return placed


def _first_local_row(x: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> int:
    mesh_dims = [index for index, placement in enumerate(placements) if placement == Shard(x.ndim - 2)]
    shard = 0
    for index in mesh_dims:
        shard = shard * mesh.size(index) + mesh.get_local_rank(index)
    return shard_edges(x.shape[-2], [mesh.size(index) for index in mesh_dims])[shard]


def check_buffers(operator: _Operator, arguments: dict[str, Any]) -> None:
    prefix = operator._schema.name
    for name in _written(operator):
        if not isinstance(arguments[name], DTensor):
            raise RuntimeError(  # noqa: TRY004 (every operator's refusals have this type)
                f"{prefix}: expected {name} to be a DTensor like the other arguments, got a plain tensor"
            )
        if any(placement.is_partial() for placement in arguments[name].placements):
            raise RuntimeError(
                f"{prefix}: expected {name} to be sharded or replicated, got {arguments[name].placements}"
            )


def _run_linear(call: Call, arguments: dict[str, Any], mesh: DeviceMesh) -> torch.Tensor | None:
    buffer = arguments.pop("output", None)
    result = multiply_shards(arguments, mesh, call.values["output"])
    if buffer is None:
        return result
    buffer.to_local().copy_(shard_of(result, mesh, buffer.placements))
    return None


@torch.no_grad()
def _run(_: type, operator: _Operator, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arguments = bind(operator, args, kwargs)
    mesh = common_mesh(operator._schema.name, arguments)
    check_buffers(operator, arguments)
    call = describe(operator, arguments)
    if call.operator == "linear" and any(mesh_dims_along(arguments["q"], dim) for dim in range(2)):
        return _run_linear(call, arguments, mesh)
    if any(map(call.follows_rows, (*PER_ROW, *_SORTED_ROWS))):
        _give_each_row_its_own(arguments, mesh)
        if _SORTED_ROWS[0] in arguments:
            _fold_sorted_rows(arguments, mesh)
        call = describe(operator, arguments)

    x_name, x = next(iter(arguments.items()))
    placed = _place(call, x, mesh)
    local = {
        name: shard_of(value, mesh, placed[name]) if name in placed else value
        for name, value in arguments.items()
    }
    for name in ROW_COUNTS:
        if local.get(name) is not None:
            local[name] = local[name].clamp(min=0) - _first_local_row(x, mesh, placed[x_name])

    returned = operator(**local)
    if returned is None:
        for name in call.results:
            buffer = arguments[name]
            if buffer.placements != tuple(placed[name]):
                result = from_local(local[name], mesh, placed[name], buffer)
                buffer.to_local().copy_(shard_of(result, mesh, buffer.placements))
        return None
    results = tuple(
        from_local(tensor, mesh, placed[name], call.values[name])
        for name, tensor in zip(call.results, as_tuple(returned), strict=True)
    )
    return results if len(results) > 1 else results[0]


def register_rules() -> None:
    for overload in overloads():
        register_rule(overload, DTensor, _run)
