"""The checks of sharded experts that each rank of distributed_worker.py runs."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import quantops
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.convert import as_bits
from tests.support.data import noise, random_bytes

WIDTH, INNER, TOKENS = 128, 64, 7
# float32 sums, whose order can follow the number of experts on a rank.
ROUNDING = 1e-5
# The options of `from_float`, and a change to its result.
STACKS = {
    "nvfp4": ({"format": "nvfp4"}, {}),
    "nvfp4 with one global scale": ({"format": "nvfp4"}, {"global_scale": lambda w: w.global_scale.mean()}),
    "mxfp4": ({"format": "mxfp4"}, {}),
    "fp8 tiles": ({"format": "fp8", "group_size": 32, "tile_rows": 16}, {}),
    "fp8 with one scale": ({"format": "fp8"}, {"scale": lambda w: w.scale.mean()}),
    "int4 with zero points": (
        {"format": "int4", "group_size": 32},
        {"zero_point": lambda w: random_bytes(w.scale.shape, torch.uint8, w.device)},
    ),
}


def layer_of(kind, experts, device):
    options, changes = STACKS[kind]
    shapes = (experts, 2 * INNER, WIDTH), (experts, WIDTH, INNER)
    stacks = [
        quantops.Quantized.from_float(noise(each, torch.float32, device, 1) / 16, **options)
        for each in shapes
    ]
    stacks = [replace(each, **{name: change(each) for name, change in changes.items()}) for each in stacks]
    biases = [noise(each[:2], torch.float32, device, 2).requires_grad_() for each in shapes]
    return quantops.nn.Experts(*stacks, "swiglu_oai", 7, *biases)


def placed(tensor, mesh, placements):
    """Each rank cuts its part from its own copy, and keeps only that."""
    whole = DTensor.from_local(as_bits(tensor.detach()), mesh, [Replicate()] * mesh.ndim)
    local = whole.redistribute(placements=placements).to_local().clone().view(tensor.dtype)
    result = DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
    return result.requires_grad_(tensor.requires_grad)


def sharded(layer, mesh, placements):
    layer = copy.deepcopy(layer)
    for stack in layer.children():
        for name, tensor in list(stack.named_parameters()):
            own = placements if tensor.ndim else [Replicate()] * mesh.ndim
            setattr(stack, name, torch.nn.Parameter(placed(tensor, mesh, own), tensor.requires_grad))
    return layer


def inputs_of(experts, device):
    """Some indices name no expert, and some tokens name one twice."""
    indices = torch.randint(-1, experts + 1, (TOKENS, 3), generator=torch.Generator().manual_seed(0))
    indices[0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    hidden, weights = (noise(shape, torch.float32, device, 3) for shape in ((TOKENS, WIDTH), (TOKENS, 3)))
    return hidden.requires_grad_(), indices.to(device, torch.int32), weights.requires_grad_()


def assert_only_all_reduces(communication, mesh, count):
    found = {str(operator): calls for operator, calls in communication.get_comm_counts().items()}
    if mesh.size() > 1:
        assert sum(found.values()) == count and all("all_reduce" in name for name in found), found


def check_layer(mesh, kind, experts):
    """No weight moves, forward or backward: the only collectives add up each product."""
    plain, inputs = layer_of(kind, experts, mesh.device_type), inputs_of(experts, mesh.device_type)
    layer, spread = sharded(plain, mesh, [Shard(0)]), [placed(each, mesh, [Replicate()]) for each in inputs]
    assert len(layer.down.q.to_local()) <= -(-experts // mesh.size())
    with CommDebugMode() as communication:
        result = layer(*spread)
        result.square().sum().backward()
    assert_only_all_reduces(communication, mesh, 4)
    expected = plain(*inputs)
    expected.square().sum().backward()
    gradients, true = (
        [leaf.grad for leaf in (hidden, weights, each.gate_up.bias, each.down.bias)]
        for each, (hidden, _, weights) in ((layer, spread), (plain, inputs))
    )
    for ours, theirs in zip((result, *gradients), (expected, *true), strict=True):
        assert relative_error(ours.full_tensor(), theirs) < ROUNDING
    with torch.no_grad():
        assert_same_bytes(layer(*inputs).to_local(), result.to_local())


def check_sharded_tokens(line):
    """On the mesh dimension of the experts they are gathered, and on another they stay."""
    plain, inputs = layer_of("nvfp4", 4, line.device_type), inputs_of(4, line.device_type)
    expected = plain(*inputs)
    (true,) = torch.autograd.grad(expected.square().sum(), inputs[0])
    for shape in ((1, line.size()), (line.size(), 1)):
        mesh = init_device_mesh(line.device_type, shape)
        for experts, tokens, kept in (
            ([Replicate(), Shard(0)], [Shard(0), Replicate()], (Shard(0), Replicate())),
            ([Shard(0), Shard(0)], [Shard(0), Replicate()], (Replicate(), Replicate())),
        ):
            spread = [placed(each, mesh, tokens) for each in inputs]
            result = sharded(plain, mesh, experts)(*spread)
            assert result.placements == kept
            (gradient,) = torch.autograd.grad(result.square().sum(), spread[0])
            assert relative_error(result.full_tensor(), expected) < ROUNDING
            assert relative_error(gradient.full_tensor(), true) < ROUNDING


@torch.no_grad()
def check_compiled_with_a_router(mesh):
    plain, hidden = layer_of("nvfp4", 4, mesh.device_type), inputs_of(4, mesh.device_type)[0].detach()

    def block(layer, hidden):
        weights, indices = quantops.route_topk(hidden[:, :4], 2)
        return layer(hidden, indices, weights)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    result = compiled(sharded(plain, mesh, [Shard(0)]), placed(hidden, mesh, [Replicate()]))
    assert relative_error(result.full_tensor(), block(plain, hidden)) < ROUNDING


def check_misuse(mesh):
    layer = sharded(layer_of("mxfp4", 4, mesh.device_type), mesh, [Shard(0)])
    hidden, indices, weights = inputs_of(4, mesh.device_type)
    with (
        CommDebugMode() as communication,
        pytest.raises(RuntimeError, match=r"expert_linear.*expert_indices"),
    ):
        layer(hidden, indices[1:], weights)
    assert communication.get_total_counts() == 0


def expert_parallel_checks():
    for kind in STACKS:
        yield f"half of {kind}", partial(check_layer, kind=kind, experts=4)
    for experts in (1, 5):
        yield f"{experts} experts", partial(check_layer, kind="nvfp4", experts=experts)
    for check in (check_sharded_tokens, check_compiled_with_a_router, check_misuse):
        yield check.__name__, check
