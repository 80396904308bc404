"""One rank of test_distributed.py. It runs every check, and writes what each found to a JSON file.

Usage: python -m tests.deploy.distributed_worker FOLDER RANK
"""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import quantops.distributed
from tests.support.asserts import assert_same_results
from tests.support.calls import MUTATING, as_tuple
from tests.support.catalog import DIFFERENTIABLE, SAMPLES, samples_of
from tests.support.convert import as_bits
from tests.support.data import noise

RANKS = 2


def distribute(tensor, mesh, placement):
    local = tensor
    if isinstance(placement, Shard):
        size = tensor.shape[placement.dim]
        chunk = -(-size // RANKS)
        start = min(size, chunk * mesh.get_local_rank())
        local = tensor.narrow(placement.dim, start, min(chunk, size - start))
    local = as_bits(local).clone().view(tensor.dtype)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [placement], shape=tensor.shape, stride=stride)


def gather(tensor):
    """Joins the shards without DTensor's help."""
    (placement,) = tensor.placements
    shards = [None] * RANKS
    dist.all_gather_object(shards, as_bits(tensor.to_local()).numpy())
    shards = [torch.from_numpy(shard) for shard in shards]
    if placement == Replicate():
        assert torch.equal(*shards)
    whole = shards[0] if placement == Replicate() else torch.cat(shards, placement.dim)
    assert whole.shape == tensor.shape
    return whole.view(tensor.dtype)


def blank(tensor):
    return torch.full_like(as_bits(tensor), 0x35).view(tensor.dtype)


def shard_along(call, mesh, dim):
    """Shards the first argument and the tensors that run along it, and replicates the rest."""
    x = call.args[0]

    def place(tensor):
        own_dim = dim - x.ndim + tensor.ndim
        follows = tensor.ndim == x.ndim and tensor.shape[own_dim] > 1
        return distribute(tensor, mesh, Shard(own_dim) if follows else Replicate())

    return call.map_tensors(place)


def run(call):
    if call.operator not in MUTATING:
        return as_tuple(call.packet(*call.args))
    call.packet(*call.args)
    return call.arguments["output_q"], call.arguments["output_s"]


def check_sharded(mesh, sample, dim, rows, width=256):
    """Returns how many collectives the call needed."""
    call = sample.call(rows=rows, width=width)
    sharded = shard_along(call, mesh, dim % call.args[0].ndim)
    with CommDebugMode() as communication:
        results = run(sharded)
    assert_same_results([gather(result) for result in results], call.run())
    return communication.get_total_counts()


def check_mixed_placements(mesh, sample, shift):
    """Gives neighbouring tensors of an `.out` call different placements, on uneven shards."""
    call = sample.call(rows=5, width=160)
    expected = [blank(result) for result in call.run()]
    turns = iter(range(shift, 100))

    def place(tensor):
        dim = next(turns) % (tensor.ndim + 1)
        return distribute(tensor, mesh, Shard(dim) if dim < tensor.ndim else Replicate())

    sharded, buffers = call.map_tensors(place), [place(buffer) for buffer in expected]
    sharded.run_out(buffers)
    call.run_out(expected)
    assert_same_results([gather(buffer) for buffer in buffers], expected)


def check_gradients(mesh, sample):
    call = sample.call(dtype=torch.float32)
    sharded = shard_along(call, mesh, 0)
    found = []
    for each in (sharded, call):
        inputs = [tensor.requires_grad_() for tensor in each.inputs.values() if tensor.is_floating_point()]
        found.append(torch.autograd.grad(sum((result * result).sum() for result in run(each)), inputs))
    torch.testing.assert_close(
        [gradient.full_tensor() for gradient in found[0]], found[1], rtol=1e-4, atol=1e-4
    )


def check_partial_sum(mesh):
    parts = [noise((4, 128), torch.float32, "cpu", rank) for rank in range(RANKS)]
    results = quantops.quantize_groups(
        DTensor.from_local(parts[mesh.get_local_rank()], mesh, [Partial()]), "fp8"
    )
    assert_same_results([gather(result) for result in results], quantops.quantize_groups(sum(parts), "fp8"))


def check_two_mesh_dimensions(_):
    x = noise((6, 256), torch.bfloat16, "cpu", 0)
    for shape in ((1, RANKS), (RANKS, 1)):
        mesh = init_device_mesh("cpu", shape)
        for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(0)]):
            sharded = DTensor.from_local(x, mesh, [Replicate()] * 2).redistribute(placements=placements)
            results = quantops.quantize_groups(sharded, "int8")
            assert [result.placements for result in results] == [tuple(placements)] * 2
            assert_same_results(
                [result.full_tensor() for result in results], quantops.quantize_groups(x, "int8")
            )


def check_compiled(mesh):
    def step(x, weight):
        return quantops.rms_norm_quantize(quantops.silu_and_mul(x), weight, 1e-6, "fp8")

    x, weight = noise((6, 512), torch.bfloat16, "cpu", 0), noise((256,), torch.bfloat16, "cpu", 1)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    results = compiled(distribute(x, mesh, Shard(0)), distribute(weight, mesh, Replicate()))
    assert [result.placements for result in results] == [(Shard(0),)] * 2
    assert_same_results([gather(result) for result in results], step(x, weight))


def check_misuse(mesh):
    x = distribute(torch.ones(4, 128), mesh, Shard(0))
    with pytest.raises(RuntimeError, match=r"quantops::rms_norm.*weight"):
        quantops.rms_norm(x, torch.ones(64), 1e-6)
    with pytest.raises(RuntimeError, match="quantops::relu2: expected output to be a DTensor"):
        torch.ops.quantops.relu2.out(x, output=torch.empty(4, 128))
    with pytest.raises(RuntimeError, match="quantops::relu2: expected output to be sharded or replicated"):
        torch.ops.quantops.relu2.out(x, output=DTensor.from_local(torch.empty(4, 128), mesh, [Partial()]))


def checks():
    for sample in SAMPLES:
        yield f"rows {sample}", partial(check_sharded, sample=sample, dim=-2, rows=256)
        yield f"outermost {sample}", partial(check_sharded, sample=sample, dim=0, rows=7)
        yield f"columns {sample}", partial(check_sharded, sample=sample, dim=-1, rows=6, width=3072)
        yield f"split groups {sample}", partial(check_sharded, sample=sample, dim=-1, rows=6, width=160)
        for shift in range(3):
            yield f"mixed {shift} {sample}", partial(check_mixed_placements, sample=sample, shift=shift)
    for sample in samples_of(*DIFFERENTIABLE):
        yield f"gradients {sample}", partial(check_gradients, sample=sample)
    for check in (check_partial_sum, check_two_mesh_dimensions, check_compiled, check_misuse):
        yield check.__name__, check


def main(folder, rank):
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    mesh = init_device_mesh("cpu", (RANKS,))
    outcomes = {}
    for name, check in checks():
        try:
            outcomes[name] = {"collectives": check(mesh)}
        except (Exception, pytest.fail.Exception):  # noqa: BLE001 (the test reports it)
            outcomes[name] = {"error": traceback.format_exc()}
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
