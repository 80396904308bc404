"""Styles for torch's `parallelize_module` that also shard `quantops.nn.Linear`."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel

from quantops.distributed.shards import as_carrier, from_local
from quantops.distributed.weight_cuts import COLUMNS, ROWS, WeightCuts
from quantops.nn.linear import Linear
from quantops.nn.stored import STORED


def _shard_layer(layer: Linear, mesh: DeviceMesh, dim: int, source_rank: int | None) -> None:
    if isinstance(layer.q, DTensor):
        raise TypeError("quantops.distributed: expected a layer that is whole, got one that holds DTensors")
    names = (*STORED, "bias", "format", "group_size", "tile_rows")
    cuts = WeightCuts({name: getattr(layer, name) for name in names})
    if obstacle := cuts.obstacle(dim, [mesh.size()]):
        raise RuntimeError(
            f"quantops.distributed: cannot shard {layer} over {mesh.size()} ranks, because its {obstacle}. "
            "Use another number of ranks, quantize it with smaller groups, or leave it out of the plan."
        )
    for name, tensor in cuts.tensors.items():
        placements = [Shard(dim) if cuts.is_cut(name, dim) else Replicate()]
        whole = tensor.detach().contiguous()
        sharded = distribute_tensor(as_carrier(whole), mesh, placements, src_data_rank=source_rank)
        # A shard can be a view, which would keep the whole tensor alive.
        local = sharded.to_local().clone(memory_format=torch.contiguous_format).view(whole.dtype)
        layer._parameters[name] = torch.nn.Parameter(
            from_local(local, mesh, placements, whole), tensor.requires_grad
        )


class ColwiseParallel(parallel.ColwiseParallel):
    """torch's style of this name, and for a quantized layer too. Each rank keeps some output features."""

    def _partition_linear_fn(self, name: str, module: torch.nn.Module, device_mesh: DeviceMesh) -> None:
        if isinstance(module, Linear):
            _shard_layer(module, device_mesh, ROWS, self.src_data_rank)
        else:
            super()._partition_linear_fn(name, module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """torch's style of this name, and for a quantized layer too. Each rank keeps some input features."""

    def _partition_linear_fn(self, name: str, module: torch.nn.Module, device_mesh: DeviceMesh) -> None:
        if isinstance(module, Linear):
            _shard_layer(module, device_mesh, COLUMNS, self.src_data_rank)
        else:
            super()._partition_linear_fn(name, module, device_mesh)
