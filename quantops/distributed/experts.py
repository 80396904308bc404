"""Runs a mixture of experts on DTensors. Experts that are sharded along `E` stay on their ranks.

Each rank multiplies by its own experts and gives zeros for the others, so one all-reduce completes a product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from quantops._registry import register_rule
from quantops.distributed.cuts import shard_edges
from quantops.distributed.dispatch import bind, check_buffers, describe
from quantops.distributed.shards import common_mesh, from_local, mesh_dims_along, shard_of

# The operators whose rules are here, and not in `SHARDINGS`.
OPERATORS = ("expert_linear", "combine_experts")


def _placed(mesh: DeviceMesh, mesh_dims: Sequence[int], dim: int = 0) -> list[Placement]:
    return [Shard(dim) if index in mesh_dims else Replicate() for index in range(mesh.ndim)]


def _first_local_expert(count: int, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> int:
    shard = 0
    for index in mesh_dims:
        shard = shard * mesh.size(index) + mesh.get_local_rank(index)
    return shard_edges(count, [mesh.size(index) for index in mesh_dims])[shard]


def _multiply(operator: Any, arguments: dict[str, Any], mesh: DeviceMesh) -> DTensor:
    """`expert_linear`, or its backward kernel, whose first argument is a gradient."""
    (x_name, x), q, indices = next(iter(arguments.items())), arguments["q"], arguments["expert_indices"]
    over_experts = mesh_dims_along(q, 0)
    over_tokens = [index for index in mesh_dims_along(x, 0) if index not in over_experts]
    tokens = _placed(mesh, over_tokens)

    def local_part(name: str, tensor: Tensor) -> Tensor:
        if name in (x_name, "expert_indices"):
            return shard_of(tensor, mesh, tokens)
        is_shared = name == "global_scale" and (tensor.ndim < 3 or tensor.shape[0] != q.shape[0])
        return shard_of(tensor, mesh, _placed(mesh, [] if is_shared else over_experts))

    local = {
        name: local_part(name, each) if torch.is_tensor(each) else each for name, each in arguments.items()
    }
    if first := _first_local_expert(q.shape[0], mesh, over_experts):
        local["expert_indices"] = local["expert_indices"] - first
    product = operator(**local)
    like = torch.empty((*indices.shape, product.shape[-1]), device="meta")
    terms = [Partial() if index in over_experts else each for index, each in enumerate(tokens)]
    return from_local(shard_of(from_local(product, mesh, terms, like), mesh, tokens), mesh, tokens, like)


def _combine(operator: Any, arguments: dict[str, Any], mesh: DeviceMesh) -> DTensor:
    """Tokens and columns keep their shards. A token's choices are gathered, to be added in order."""
    x, weights = arguments["x"], arguments["weights"]
    tokens, over_columns = _placed(mesh, mesh_dims_along(x, 0)), mesh_dims_along(x, 2)

    def with_columns(dim: int) -> list[Placement]:
        return [Shard(dim) if index in over_columns else each for index, each in enumerate(tokens)]

    total = operator(shard_of(x, mesh, with_columns(2)), shard_of(weights, mesh, tokens))
    return from_local(total, mesh, with_columns(1), torch.empty((x.shape[0], x.shape[2]), device="meta"))


@torch.no_grad()
def _run(_: type, operator: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> DTensor | None:
    arguments = bind(operator, args, kwargs)
    mesh = common_mesh(operator._schema.name, arguments)
    check_buffers(operator, arguments)
    if operator.namespace == "quantops":
        describe(operator, arguments)  # misuse raises on every rank, before any collective
    buffer = arguments.pop("output", None)
    result = (_multiply if "q" in arguments else _combine)(operator.overloadpacket.default, arguments, mesh)
    if buffer is None:
        return result
    buffer.to_local().copy_(shard_of(result, mesh, buffer.placements))
    return None


def register_expert_rules() -> None:
    for name in OPERATORS:
        packet = getattr(torch.ops.quantops, name)
        for overload in (packet.default, packet.out):
            register_rule(overload, DTensor, _run)
    register_rule(torch.ops.quantops_backward.expert_linear.default, DTensor, _run)
