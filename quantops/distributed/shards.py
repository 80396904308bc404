"""Moves between DTensors and this rank's part of them."""

from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard


def from_local(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], like: torch.Tensor
) -> DTensor:
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())


def as_carrier(tensor: torch.Tensor) -> torch.Tensor:
    """Collectives and padding take no 8-bit floats."""
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 and tensor.dtype != torch.int8 else tensor


def shard_of(tensor: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    """This rank's part of `tensor` under `placements`: its own memory if it is placed so already."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    current = tensor.placements if isinstance(tensor, DTensor) else (Replicate(),) * mesh.ndim
    if current == tuple(placements):
        return local
    moved = (
        from_local(as_carrier(local), mesh, current, tensor).redistribute(placements=placements).to_local()
    )
    return moved if moved.dtype == local.dtype else moved.view(local.dtype)


def mesh_dims_along(tensor: torch.Tensor, dim: int) -> list[int]:
    """The dimensions of the mesh over which this one of the tensor is sharded."""
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    return [index for index, placement in enumerate(placements) if placement == Shard(dim)]


def common_mesh(operator: str, arguments: dict[str, object]) -> DeviceMesh:
    meshes = {name: value.device_mesh for name, value in arguments.items() if isinstance(value, DTensor)}
    mesh = next(iter(meshes.values()))
    for name, other in meshes.items():
        if other != mesh:
            raise RuntimeError(f"{operator}: expected {name} to be on {mesh}, got {other}")
    return mesh
