"""`linear` on sharded weights, which stay where they are while `x` is placed to suit them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from quantops.distributed.shards import common_mesh, from_local, mesh_dims_along, shard_of
from quantops.distributed.weight_cuts import COLUMNS, ROWS, WeightCuts


class _LeftOut(torch.autograd.Function):
    """Zeros in place of a bias that another rank adds. Every rank still finds its gradient."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor) -> Tensor:
        return torch.zeros_like(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


def _placements(mesh: DeviceMesh, *choices: tuple[Sequence[int], Placement]) -> list[Placement]:
    """Each choice places some dimensions of the mesh. The rest are replicated."""
    chosen = {index: placement for mesh_dims, placement in choices for index in mesh_dims}
    return [chosen.get(index, Replicate()) for index in range(mesh.ndim)]


def _differentiable_shard(
    tensor: Tensor, mesh: DeviceMesh, placements: list[Placement], summed_over: Sequence[int]
) -> Tensor:
    """The ranks along `summed_over` each find one term of its gradient."""
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, _placements(mesh))
    if tensor.placements != tuple(placements):
        tensor = tensor.redistribute(placements=placements)
    of_gradient = [Partial() if index in summed_over else each for index, each in enumerate(placements)]
    return tensor.to_local(grad_placements=of_gradient)


def _from_terms(local: Tensor, mesh: DeviceMesh, placements: list[Placement], like: Tensor) -> Tensor:
    """The DTensor that is the sum of these along the `Partial` dimensions of the mesh."""
    terms = math.prod([mesh.size(index) for index, each in enumerate(placements) if each.is_partial()])
    if terms == 1 or not local.requires_grad:
        return from_local(local, mesh, placements, like)
    # Each term needs the whole gradient. A sum promises that, and `from_local` of a `Partial` does not.
    stacked = [
        Shard(0) if each.is_partial() else Shard(each.dim + 1) if isinstance(each, Shard) else each
        for each in placements
    ]
    return from_local(local.unsqueeze(0), mesh, stacked, like.new_empty((terms, *like.shape))).sum(0)


def multiply_shards(arguments: dict[str, Any], mesh: DeviceMesh, like: Tensor) -> Tensor:
    """Runs a valid call, whose result has the shape of `like`. A cut that has an obstacle is gathered."""
    x, cuts = arguments["x"], WeightCuts(arguments)
    last = x.ndim - 1

    def cut_over(dim: int) -> list[int]:
        mesh_dims = mesh_dims_along(arguments["q"], dim)
        return [] if cuts.obstacle(dim, [mesh.size(index) for index in mesh_dims]) else mesh_dims

    rows, columns = cut_over(ROWS), cut_over(COLUMNS)
    tokens = [
        ([index for index in mesh_dims_along(x, dim) if index not in rows + columns], Shard(dim))
        for dim in range(last)
    ]

    local = dict(arguments)
    local["x"] = _differentiable_shard(x, mesh, _placements(mesh, *tokens, (columns, Shard(last))), rows)
    for name, tensor in cuts.tensors.items():
        followed = [(over, Shard(dim)) for dim, over in enumerate((rows, columns)) if cuts.is_cut(name, dim)]
        placements = _placements(mesh, *followed)
        if name != "bias":
            local[name] = shard_of(tensor, mesh, placements)
            continue
        bias = _differentiable_shard(
            tensor, mesh, placements, [index for over, _ in tokens for index in over]
        )
        is_first = all(mesh.get_local_rank(index) == 0 for index in columns)
        local[name] = bias if is_first else _LeftOut.apply(bias)

    placements = _placements(mesh, *tokens, (rows, Shard(last)), (columns, Partial()))
    return _from_terms(torch.ops.quantops.linear(**local), mesh, placements, like)


def sharded_linear(arguments: dict[str, Any]) -> Tensor:
    """Autograd sees the local call, so the backward pass also reads only this rank's weights."""
    mesh = common_mesh("quantops::linear", arguments)
    # Misuse raises here on every rank, before any collective.
    like = torch.ops.quantops.linear(
        **{
            name: torch.empty(value.shape, dtype=value.dtype, device="meta")
            if isinstance(value, Tensor)
            else value
            for name, value in arguments.items()
        }
    )
    return multiply_shards(arguments, mesh, like)
