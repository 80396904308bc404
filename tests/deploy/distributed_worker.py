"""One rank of test_distributed.py. It runs a group of checks, and writes what each found to a JSON file.

Usage: python -m tests.deploy.distributed_worker CHECKS FOLDER DEVICE RANKS RANK
"""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental import _config as shape_config

import quantops.distributed
from quantops.distributed.sharding import SHARDINGS
from tests.deploy.expert_parallel import expert_parallel_checks
from tests.deploy.tensor_parallel import tensor_parallel_checks
from tests.support.asserts import assert_same_results, relative_error
from tests.support.calls import MUTATING, as_tuple
from tests.support.catalog import DIFFERENTIABLE, FIRST_SAMPLES, ROTARY, SAMPLES, samples_of
from tests.support.convert import as_bits
from tests.support.data import noise

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}

EVEN, UNEVEN = [(8, 256), (12, 384)], [(7, 256), (11, 384)]
TALL, WIDE = [(256, 256), (512, 384)], [(10, 3072), (14, 6144)]
# A dimension and shapes for each further way in which other tensors follow the first one's shards.
DYNAMIC_CUTS = {
    "gelu_tanh_and_mul-expert_step": (-2, UNEVEN),
    "gelu_and_mul-sorted_rows": (-2, UNEVEN),
    "quantize_groups-experts": (-2, TALL),
    "fp4_dequantize-nvfp4_linear": (-2, EVEN),
    "act_and_mul_quantize-row_counts": (-2, UNEVEN),
    "quantize_groups-mxfp8_swizzled": (-2, TALL),
    "dynamic_quantize_symmetric-columns": (-2, UNEVEN),
    "quantize_groups-fp8_packed": (-1, WIDE),
    "quantize_groups-int8_whole_row": (-1, WIDE),
    "dequantize_groups-mxfp4": (-1, WIDE),
    "quantize_tiles-experts": (-1, WIDE),
    "act_and_mul-swiglu_oai": (-1, WIDE),
    "act_and_mul_quantize-up": (-1, WIDE),
    "quantize_groups-static": (-1, WIDE),
    "rope-positions": (0, UNEVEN),
    "qk_norm_rope-weight_offset": (0, UNEVEN),
}


def distribute(tensor, mesh, placement):
    local = tensor
    if isinstance(placement, Shard):
        size = tensor.shape[placement.dim]
        chunk = -(-size // mesh.size())
        start = min(size, chunk * mesh.get_local_rank())
        local = tensor.narrow(placement.dim, start, min(chunk, size - start))
    local = as_bits(local).clone().view(tensor.dtype)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [placement], shape=tensor.shape, stride=stride)


def gather(tensor):
    """Joins the shards without DTensor's help."""
    (placement,) = tensor.placements
    if placement.is_partial():
        return gather(tensor.redistribute(placements=[Replicate()]))
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, as_bits(tensor.to_local()).cpu().numpy())
    shards = [torch.from_numpy(shard) for shard in shards]
    if placement == Replicate():
        assert all(torch.equal(shard, shards[0]) for shard in shards)
    whole = shards[0] if placement == Replicate() else torch.cat(shards, placement.dim)
    assert whole.shape == tensor.shape, (whole.shape, tensor.shape)
    return whole.view(tensor.dtype)


def blank(tensor):
    return torch.full_like(as_bits(tensor), 0x35).view(tensor.dtype)


def shard_along(call, mesh, dim):
    """Shards the first argument and the tensors that run along it, and replicates the rest."""
    x = call.args[0]

    def place(tensor):
        own_dim = dim - x.ndim + tensor.ndim
        follows = tensor.ndim == x.ndim and tensor.shape[own_dim] > 1
        if call.operator == "expert_linear" and dim < x.ndim - 1:
            follows = tensor is x
        if call.operator == "linear" and dim < x.ndim - 1:
            follows = tensor is x
        return distribute(tensor, mesh, Shard(own_dim) if follows else Replicate())

    sharded = call.map_tensors(place)
    if call.operator in ROTARY and dim == x.ndim - 3:
        names = ("cos", "sin") if call.arguments["positions"] is None else ("positions",)
        return sharded.replace(**{name: distribute(call.arguments[name], mesh, Shard(0)) for name in names})
    return sharded


def run(call):
    if call.operator not in MUTATING:
        return as_tuple(call.packet(*call.args, **call.kwargs))
    call.packet(*call.args)
    return call.arguments["output_q"], call.arguments["output_s"]


def assert_as_unsharded(call, results, expected):
    """The last bits of `linear` follow the number of rows, and how its columns are sharded."""
    if call.operator not in ("linear", "expert_linear"):
        return assert_same_results(results, expected)
    assert relative_error(results[0], expected[0].cpu()) < torch.finfo(torch.bfloat16).eps


def check_sharded(mesh, sample, dim, rows, width=256):
    """Returns how many collectives the call needed."""
    call = sample.call(mesh.device_type, rows=rows, width=width)
    sharded = shard_along(call, mesh, dim % call.args[0].ndim)
    with CommDebugMode() as communication:
        results = run(sharded)
    assert_as_unsharded(call, [gather(result) for result in results], call.run())
    return communication.get_total_counts()


def check_mixed_placements(mesh, sample, shift):
    """Gives neighbouring tensors of an `.out` call different placements, on uneven shards."""
    call = sample.call(mesh.device_type, rows=5, width=160)
    expected = [blank(result) for result in call.run()]
    turns = iter(range(shift, 100))

    def place(tensor):
        dim = next(turns) % (tensor.ndim + 1)
        return distribute(tensor, mesh, Shard(dim) if dim < tensor.ndim else Replicate())

    sharded, buffers = call.map_tensors(place), [place(buffer) for buffer in expected]
    versions = [buffer._version for buffer in buffers]
    sharded.run_out(buffers)
    assert [buffer._version - 1 for buffer in buffers] == versions
    call.run_out(expected)
    assert_as_unsharded(call, [gather(buffer) for buffer in buffers], expected)


def check_rotation(mesh, sample, dim, heads):
    """`q` and `k` are rotated in place, with no collective."""
    call = sample.call(mesh.device_type, rows=5)  # as many tokens as a table has rows
    call = call.replace(
        **{x: call.arguments[x][..., :count, :] for x, count in zip("qk", heads, strict=True)}
    )
    sharded = shard_along(call, mesh, dim % call.args[0].ndim)
    with CommDebugMode() as communication:
        sharded.run_out(sharded.args[:2])
    assert communication.get_total_counts() == 0
    assert_same_results([gather(result) for result in sharded.args[:2]], call.run())


def check_undeclared_operator(mesh):
    x = noise((4, 64), torch.float32, mesh.device_type, 0)
    with mock.patch.dict(SHARDINGS):
        del SHARDINGS["relu2"]
        result = quantops.relu2(distribute(x, mesh, Shard(0)))
    assert result.placements == (Replicate(),)
    assert_same_results([gather(result)], [quantops.relu2(x)])


def check_gradients(mesh, sample, dim=0):
    call = sample.call(mesh.device_type, torch.float32)
    sharded = shard_along(call, mesh, dim % call.args[0].ndim)
    found = []
    for each in (sharded, call):
        inputs = [tensor.requires_grad_() for tensor in each.float_inputs.values()]
        found.append(torch.autograd.grad(sum((result * result).sum() for result in run(each)), inputs))
    for actual, expected in zip(*found, strict=True):
        # A small gradient may be the difference of large sums, which shards add in another order.
        least = max(1e-4, 1e-6 * expected.abs().max().item())
        torch.testing.assert_close(actual.full_tensor(), expected, rtol=1e-4, atol=least)


def check_gradients_of_one_result(mesh, index):
    call = samples_of("add_rms_norm")[0].call(mesh.device_type, torch.float32)
    found = []
    for each in (shard_along(call, mesh, 0), call):
        inputs = [tensor.requires_grad_() for tensor in each.inputs.values()]
        run(each)[index].sum().backward()
        found.append([tensor.grad for tensor in inputs])
    torch.testing.assert_close(
        [gradient.full_tensor() for gradient in found[0]], found[1], rtol=1e-4, atol=1e-4
    )


def check_overwritten_saved_tensor(mesh):
    saved = distribute(torch.ones(4, 8, device=mesh.device_type), mesh, Shard(0)).requires_grad_().exp()
    with torch.no_grad():
        quantops.relu2(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def check_partial_sum(mesh):
    parts = [noise((4, 128), torch.float32, mesh.device_type, rank) for rank in range(mesh.size())]
    results = quantops.quantize_groups(
        DTensor.from_local(parts[mesh.get_local_rank()], mesh, [Partial()]), "fp8"
    )
    assert_same_results([gather(result) for result in results], quantops.quantize_groups(sum(parts), "fp8"))


def check_two_mesh_dimensions(line):
    x = noise((6, 256), torch.bfloat16, line.device_type, 0)
    for shape in ((1, line.size()), (line.size(), 1)):
        mesh = init_device_mesh(line.device_type, shape)
        for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(0)]):
            sharded = DTensor.from_local(x, mesh, [Replicate()] * 2).redistribute(placements=placements)
            results = quantops.quantize_groups(sharded, "int8")
            assert [result.placements for result in results] == [tuple(placements)] * 2
            assert_same_results(
                [result.full_tensor() for result in results], quantops.quantize_groups(x, "int8")
            )


@torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1)
@torch._functorch.config.patch(enable_autograd_cache=False)
def check_compiled(mesh):
    """With Inductor: first static, then with sizes that are products of several symbols."""

    def step(x, weight):
        hidden = quantops.silu_and_mul(x)
        q, scale = quantops.rms_norm_quantize(hidden, weight, 1e-6, "mxfp8", layout="swizzled")
        return q, scale, quantops.dequantize_groups(q, scale, "mxfp8", layout="swizzled")

    compiled = torch.compile(step, fullgraph=True)
    for batch, rows, width in ((2, 128, 64), (4, 256, 160)):
        x = noise((batch, rows, 2 * width), torch.bfloat16, mesh.device_type, 0)
        weight = noise((width,), torch.bfloat16, mesh.device_type, 1)
        results = compiled(distribute(x, mesh, Shard(0)), distribute(weight, mesh, Replicate()))
        assert [result.placements for result in results] == [(Shard(0),)] * 3
        assert_same_results([gather(result) for result in results], step(x, weight))


@shape_config.patch(use_duck_shape=False)  # or sizes that are equal by chance must stay so
@torch._dynamo.config.patch(error_on_recompile=True)
def check_dynamic_sizes(mesh, sample, dim, shapes):
    """Compiles both forms into one graph, which must serve every shape."""

    def step(args, kwargs, buffers):
        if sample.operator in MUTATING:
            return packet(args[0], *buffers.values(), *args[3:]) or ()
        packet.out(*args, **kwargs, **buffers)
        return as_tuple(packet(*args, **kwargs))

    torch.compiler.reset()
    packet = getattr(torch.ops.quantops, sample.operator)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, width in shapes:
        call = sample.call(mesh.device_type, rows=rows, width=width)
        sharded = shard_along(call, mesh, dim % call.args[0].ndim)
        placements = [result.placements[0] for result in run(sharded)]
        expected = [blank(result) for result in call.run()]
        buffers = [distribute(tensor, mesh, each) for tensor, each in zip(expected, placements, strict=True)]
        results = compiled(sharded.args, sharded.kwargs, dict(zip(call.result_names, buffers, strict=True)))
        call.run_out(expected)
        assert_as_unsharded(call, [gather(buffer) for buffer in buffers], expected)
        if sample.operator not in MUTATING:
            assert [result.placements[0] for result in results] == placements
            assert_as_unsharded(call, [gather(result) for result in results], call.run())


def check_rows_that_become_dynamic(mesh):
    compiled = torch.compile(quantops.relu2, fullgraph=True, backend="aot_eager")
    for rows in (8, 12):
        x = noise((rows, 64), torch.float32, mesh.device_type, 0)
        sharded = distribute(x, mesh, Shard(0)).requires_grad_()
        result = compiled(sharded)
        result.backward(torch.ones_like(result))
        assert_same_results([gather(result), gather(sharded.grad)], [quantops.relu2(x), 2 * x.relu()])


def check_compiled_gradients(mesh):
    def step(x, weight):
        hidden = quantops.act_and_mul(x, "swiglu_oai")
        return quantops.add_rms_norm(hidden, hidden, weight, 1e-6)[0]

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for rows in (8, 12):
        shapes = {Shard(0): (rows, 128), Replicate(): (64,)}
        plain = [noise(shape, torch.float32, mesh.device_type, 0) for shape in shapes.values()]
        sharded = [distribute(tensor, mesh, each) for tensor, each in zip(plain, shapes, strict=True)]
        for function, inputs in ((compiled, sharded), (step, plain)):
            result = function(*(tensor.requires_grad_() for tensor in inputs))
            result.backward(torch.ones_like(result))
        for ours, true in zip(sharded, plain, strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), true.grad, rtol=1e-4, atol=1e-4)


def check_compiled_sample_gradients(mesh, sample):
    packet = getattr(torch.ops.quantops, sample.operator)
    compiled = torch.compile(lambda *a, **k: packet(*a, **k), fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    for rows in (8, 12):
        call, found = sample.call(mesh.device_type, torch.float32, rows), []
        for function, each in ((compiled, shard_along(call, mesh, 0)), (packet, call)):
            inputs = [
                tensor.requires_grad_() for tensor in each.inputs.values() if tensor.is_floating_point()
            ]
            results = function(*each.args, **each.kwargs)
            found.append(torch.autograd.grad(results, inputs, [result.detach() for result in results]))
        torch.testing.assert_close([each.full_tensor() for each in found[0]], found[1], rtol=1e-4, atol=1e-4)


def check_misuse(mesh):
    ones = torch.ones(4, 128, device=mesh.device_type)
    x = distribute(ones, mesh, Shard(0))
    with pytest.raises(RuntimeError, match=r"quantops::rms_norm.*weight"):
        quantops.rms_norm(x, ones[0, :64], 1e-6)
    with pytest.raises(RuntimeError, match="quantops::relu2: expected output to be a DTensor"):
        torch.ops.quantops.relu2.out(x, output=ones)
    with pytest.raises(RuntimeError, match="quantops::relu2: expected output to be sharded or replicated"):
        torch.ops.quantops.relu2.out(x, output=DTensor.from_local(ones, mesh, [Partial()]))


def dynamic_size_checks():
    cuts = [(sample, -2, EVEN) for sample in FIRST_SAMPLES]
    cuts += [(sample, *DYNAMIC_CUTS[str(sample)]) for sample in SAMPLES if str(sample) in DYNAMIC_CUTS]
    # A compilation takes a second or two, and one rank has no cuts to get wrong.
    for sample, dim, shapes in cuts if dist.get_world_size() > 1 else cuts[::8]:
        yield f"dynamic {dim} {sample}", partial(check_dynamic_sizes, sample=sample, dim=dim, shapes=shapes)


def placement_checks():
    for sample in SAMPLES:
        yield f"rows {sample}", partial(check_sharded, sample=sample, dim=-2, rows=256)
        yield f"outermost {sample}", partial(check_sharded, sample=sample, dim=0, rows=7)
        yield f"columns {sample}", partial(check_sharded, sample=sample, dim=-1, rows=6, width=3072)
        yield f"split groups {sample}", partial(check_sharded, sample=sample, dim=-1, rows=6, width=160)
        for shift in range(3):
            yield f"mixed {shift} {sample}", partial(check_mixed_placements, sample=sample, shift=shift)
    for index in range(2):
        yield f"gradients of result {index}", partial(check_gradients_of_one_result, index=index)
    for sample in samples_of(*DIFFERENTIABLE):
        yield f"gradients {sample}", partial(check_gradients, sample=sample)
    for sample in samples_of("act", "act_and_mul", "rms_norm"):
        yield f"gradients of columns {sample}", partial(check_gradients, sample=sample, dim=-1)
    for sample in samples_of(*ROTARY):
        yield f"gradients of heads {sample}", partial(check_gradients, sample=sample, dim=-2)
        for dim, heads in ((-3, (4, 2)), (-2, (3, 2)), (-2, (4, 1))):
            yield (
                f"in place {dim} {heads} {sample}",
                partial(check_rotation, sample=sample, dim=dim, heads=heads),
            )
    for sample in (
        sample for sample in FIRST_SAMPLES if sample.operator in ("add_layer_norm", "qk_norm_rope")
    ):
        yield f"compiled gradients {sample}", partial(check_compiled_sample_gradients, sample=sample)
    for check in (
        check_undeclared_operator,
        check_overwritten_saved_tensor,
        check_partial_sum,
        check_two_mesh_dimensions,
        check_compiled,
        check_compiled_gradients,
        check_rows_that_become_dynamic,
        check_misuse,
    ):
        yield check.__name__, check


CHECKS = {
    "placements": placement_checks,
    "dynamic_sizes": dynamic_size_checks,
    "tensor_parallel": tensor_parallel_checks,
    "expert_parallel": expert_parallel_checks,
}


def main(checks, folder, device, ranks, rank):
    if device == "cuda":
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(
        BACKENDS[device], store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    mesh = init_device_mesh(device, (ranks,))
    outcomes = {}
    for name, check in checks():
        try:
            outcomes[name] = {"collectives": check(mesh)}
        except (Exception, pytest.fail.Exception):  # noqa: BLE001 (the test reports it)
            outcomes[name] = {"error": traceback.format_exc()}
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(CHECKS[sys.argv[1]], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
