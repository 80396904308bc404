"""Runs the backward kernels on DTensors. Rows keep their shards, so a weight's gradient is a partial sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from quantops._registry import register_rule
from quantops.distributed.dispatch import as_tuple, bind
from quantops.distributed.shards import common_mesh, from_local, shard_of

_PER_COLUMN = ("weight", "bias")


def _placements_of_rows(name: str, arguments: dict[str, Any], mesh_dims: int) -> list[Placement]:
    """Those of `x`, where its shards can be worked on independently."""
    x = arguments["x"]
    if not isinstance(x, DTensor):
        return [Replicate()] * mesh_dims
    is_elementwise = name == "act" or arguments.get("up") is not None
    keeps_pairs = arguments.get("activation") == "swiglu_oai" and _splits_into_pairs(x)
    dims = range(x.ndim if is_elementwise or keeps_pairs else x.ndim - 1)
    return [each if any(each == Shard(dim) for dim in dims) else Replicate() for each in x.placements]


def _splits_into_pairs(x: DTensor) -> bool:
    shards = 1
    for index, placement in enumerate(x.placements):
        shards *= x.device_mesh.size(index) if placement == Shard(x.ndim - 1) else 1
    return bool(x.shape[-1] % (2 * shards) == 0)


@torch.no_grad()
def _run(_: type, operator: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arguments = bind(operator, args, kwargs)
    mesh = common_mesh(operator._schema.name, arguments)
    rows = _placements_of_rows(operator.overloadpacket.__name__, arguments, mesh.ndim)
    whole: list[Placement] = [Replicate()] * mesh.ndim
    columns = Shard(arguments["x"].ndim - 1)
    placed = dict.fromkeys(_PER_COLUMN, whole) | {
        "skipped": [Replicate() if each == columns else each for each in rows]
    }
    local = {
        name: shard_of(value, mesh, placed.get(name, rows)) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }

    def wrap(name: str, gradient: torch.Tensor) -> DTensor:
        if not arguments.get(f"wants_{name}", True):
            return from_local(gradient, mesh, whole, gradient)
        if name in _PER_COLUMN:
            return from_local(
                gradient, mesh, [Partial() if each.is_shard() else each for each in rows], gradient
            )
        shape = arguments[name].shape
        return DTensor.from_local(
            gradient, mesh, rows, shape=shape, stride=make_contiguous_strides_for(shape)
        )

    names = [result.name.removeprefix("to_") for result in operator._schema.returns]
    results = tuple(map(wrap, names, as_tuple(operator(**local))))
    return results if len(results) > 1 else results[0]


def register_backward_rules() -> None:
    for name in ("act", "act_and_mul", "norm"):
        register_rule(getattr(torch.ops.quantops_backward, name).default, DTensor, _run)
