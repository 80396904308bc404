"""The checks of sharded weights that each rank of distributed_worker.py runs."""

from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode

import quantops
from quantops.distributed import ColwiseParallel, RowwiseParallel
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.data import noise, random_bytes


def with_zero_points(weight):
    return replace(weight, zero_point=random_bytes(weight.scale.shape, torch.uint8, weight.device))


def with_global_scales(weight, shape):
    factors = torch.linspace(1, 2, weight.shape[0], device=weight.device)
    return replace(weight, global_scale=(weight.global_scale * factors).view(shape))


def with_scale(change):
    return lambda weight: replace(weight, scale=change(weight.scale))


# The options of `from_float`, and a change to its result.
WEIGHTS = {
    **{format: ({"format": format}, None) for format in ("nvfp4", "mxfp4", "mxfp8", "fp8", "int8", "int4")},
    "int4 channels": ({"format": "int4", "group_size": -1}, None),
    "int4 with zero points": ({"format": "int4", "group_size": 32}, with_zero_points),
    "int4 channels with zero points": ({"format": "int4", "group_size": -1}, with_zero_points),
    "nvfp4 by row": ({"format": "nvfp4"}, partial(with_global_scales, shape=(-1,))),
    "nvfp4 by row, as a column": ({"format": "nvfp4"}, partial(with_global_scales, shape=(-1, 1))),
    "fp8 tiles": ({"format": "fp8", "tile_rows": 128}, None),
    "fp8 channels": ({"format": "fp8", "group_size": -1}, None),
    "fp8 flat channels": ({"format": "fp8", "group_size": -1}, with_scale(torch.flatten)),
    "fp8 flat groups": ({"format": "fp8"}, with_scale(torch.flatten)),
    "fp8 with one scale": ({"format": "fp8"}, with_scale(lambda scale: scale[0, 0])),
    "mxfp4 shared by rows": ({"format": "mxfp4"}, with_scale(lambda scale: scale[0])),
}


def layer_of(kind, rows, columns, device, dtype=torch.float32):
    options, change = WEIGHTS[kind]
    weight = quantops.Quantized.from_float(noise((rows, columns), dtype, device, rows) / 16, **options)
    bias = torch.nn.Parameter(noise((rows,), dtype, device, 2))
    return quantops.nn.Linear(change(weight) if change else weight, bias)


def mlp_of(kind, device, dtype=torch.float32, width=256, hidden=512):
    up, down = layer_of(kind, hidden, width, device, dtype), layer_of(kind, width, hidden, device, dtype)
    return torch.nn.Sequential(up, torch.nn.GELU(), down)


def parallelized(mlp, mesh, **options):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallel.parallelize_module(deepcopy(mlp), mesh, plan, **options)


@contextmanager
def all_reduces(count):
    """No other collective may run."""
    with CommDebugMode() as communication:
        yield
    found = {str(operator): calls for operator, calls in communication.get_comm_counts().items()}
    if dist.get_world_size() > 1:
        assert sum(found.values()) == count and all("all_reduce" in name for name in found), found


def assert_close(actual, expected):
    whole = actual.full_tensor() if isinstance(actual, DTensor) else actual + 0
    assert whole.dtype == expected.dtype and whole.shape == expected.shape
    assert relative_error(whole, expected) < (1e-5 if expected.dtype == torch.float32 else 1e-2)


def check_matches(sharded, whole, x):
    ours, true = x.clone().requires_grad_(), x.clone().requires_grad_()
    expected = whole(true)
    expected.backward(expected.detach())
    with all_reduces(1):
        output = sharded(ours)
    with all_reduces(1):
        output.backward(expected.detach())
    with all_reduces(1), torch.no_grad():
        inferred = sharded(x)
    for pair in (output, expected), (inferred, expected), (ours.grad, true.grad):
        assert_close(*pair)
    for index in (0, 2):
        assert sharded[index].bias.grad.placements == sharded[index].bias.placements
        assert_close(sharded[index].bias.grad, whole[index].bias.grad)


def check_mlp(mesh, kind, dtype=torch.float32, width=256, hidden=512, **options):
    whole = mlp_of(kind, mesh.device_type, dtype, width, hidden)
    sharded = parallelized(whole, mesh, **options)
    for index in (0, 2):
        for name in ("q", "scale") if kind in ("nvfp4", "int4", "fp8 tiles") else ("q",):
            held = getattr(sharded[index], name).to_local().untyped_storage().nbytes()
            assert held * mesh.size() == getattr(whole[index], name).nbytes
    check_matches(sharded, whole, noise((2, 3, width), dtype, mesh.device_type))


def check_operator(mesh, kind, dim):
    """Returns the placement that the weights call for, with no collective, and fills any buffer."""
    whole = layer_of(kind, 256, 512, mesh.device_type)
    style = RowwiseParallel() if dim else ColwiseParallel()
    layer = parallel.parallelize_module(deepcopy(whole), mesh, style)
    x = noise((5, 512), torch.float32, mesh.device_type).requires_grad_()
    ours = distribute_tensor(x.detach(), mesh, [Shard(1) if dim else Replicate()]).requires_grad_()
    stored = layer.q, layer.scale, layer.format, layer.group_size, layer.global_scale
    arguments = ours, *stored, layer.bias, layer.tile_rows
    with all_reduces(0):
        outputs = [
            torch.ops.quantops.linear(*arguments, zero_point=layer.zero_point),
            quantops.linear(*arguments, layer.zero_point),
            torch.nn.functional.linear(ours, layer.weight, layer.bias),
        ]
    expected = whole(x)
    true = torch.autograd.grad(expected, (x, whole.bias), expected)
    for output in outputs:
        assert mesh.size() == 1 or output.placements == (Partial() if dim else Shard(1),)
        assert_close(output, expected)
        found = torch.autograd.grad(output.full_tensor(), (ours, layer.bias), expected)
        for pair in zip(found, true, strict=True):
            assert_close(*pair)
    buffer = distribute_tensor(torch.zeros_like(expected), mesh, [Replicate() if dim else Shard(1)])
    with all_reduces(dim), torch.no_grad():
        torch.ops.quantops.linear.out(*arguments, zero_point=layer.zero_point, output=buffer)
    assert_close(buffer, expected)


def sharded_by_hand(layer, mesh, placements):
    """The codes alone, beside plain scales."""
    local = distribute_tensor(layer.q.view(torch.uint8), mesh, placements).to_local().view(layer.q.dtype)
    q = DTensor.from_local(local, mesh, placements, shape=layer.q.shape, stride=layer.q.stride())
    return q, layer.scale, layer.format, layer.group_size, layer.global_scale


def check_cut_through_scales(mesh, kind, rows, columns, dim, message):
    """A style refuses and changes nothing. The operator gathers the weights."""
    layer = layer_of(kind, rows, columns, mesh.device_type)
    if mesh.size() > 1:
        with pytest.raises(RuntimeError, match=message):
            parallel.parallelize_module(layer, mesh, RowwiseParallel() if dim else ColwiseParallel())
    x = noise((3, columns), torch.float32, mesh.device_type)
    output = quantops.linear(x, *sharded_by_hand(layer, mesh, [Shard(dim)]), layer.bias, layer.tile_rows)
    assert_same_bytes(output.full_tensor().detach(), layer(x).detach())


def check_uneven_shards(mesh):
    for kind, rows, columns, dim in ("nvfp4", 7, 64, 0), ("fp8 tiles", 255, 64, 0), ("int8", 4, 255, 1):
        layer = layer_of(kind, rows, columns, mesh.device_type)
        x, stored = (
            noise((3, columns), torch.float32, mesh.device_type),
            sharded_by_hand(layer, mesh, [Shard(dim)]),
        )
        with all_reduces(0):
            output = quantops.linear(x, *stored, layer.bias, layer.tile_rows)
        assert_close(output, layer(x))


def check_two_mesh_dimensions(line):
    layer = layer_of("int4 with zero points", 6, 128, line.device_type)
    x = noise((4, 128), torch.float32, line.device_type).requires_grad_()
    expected = layer(x)
    true = torch.autograd.grad(expected, (x, layer.bias), expected)
    for shape in ((1, line.size()), (line.size(), 1)):
        mesh = init_device_mesh(line.device_type, shape)
        for placements in (
            [Shard(0), Shard(1)],
            [Shard(1), Shard(1)],
            [Replicate(), Shard(1)],
            [Replicate(), Shard(0)],
        ):
            ours = distribute_tensor(x.detach(), mesh, [Shard(0), Replicate()]).requires_grad_()
            stored = sharded_by_hand(layer, mesh, placements)
            output = quantops.linear(ours, *stored, layer.bias, 1, layer.zero_point).full_tensor()
            found = torch.autograd.grad(output, (ours, layer.bias), expected)
            for pair in zip((output, *found), (expected, *true), strict=True):
                assert_close(*pair)


def check_infinite_bias(mesh):
    layer = layer_of("mxfp4", 4, 64, mesh.device_type)
    layer.bias.data[1] = -torch.inf
    parallel.parallelize_module(layer, mesh, RowwiseParallel(input_layouts=Replicate()))
    assert (layer(torch.ones(2, 64, device=mesh.device_type))[:, 1] == -torch.inf).all()


def check_torch_styles(mesh):
    x = noise((3, 256), torch.float32, mesh.device_type)
    for kind in ("int4 with zero points", "int8"):
        whole = mlp_of(kind, mesh.device_type)
        plan = {"0": parallel.ColwiseParallel(), "2": RowwiseParallel()}
        check_matches(parallel.parallelize_module(deepcopy(whole), mesh, plan), whole, x)
    for kind, style in ("nvfp4", parallel.ColwiseParallel()), ("int4", parallel.RowwiseParallel()):
        layer = layer_of(kind, 256, 256, mesh.device_type)
        expected = layer(x)
        with pytest.raises(RuntimeError, match=r"from quantops\.distributed"):
            parallel.parallelize_module(layer, mesh, style)
        assert torch.equal(layer(x), expected)


def check_float_layers(mesh):
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)).to(
        mesh.device_type
    )
    check_matches(parallelized(whole, mesh), whole, noise((3, 8), torch.float32, mesh.device_type))


def check_skeleton_and_cast(mesh, kind):
    """A rank can load its shards into a model that never held more."""
    whole = mlp_of(kind, mesh.device_type, torch.bfloat16)
    skeleton = parallelized(mlp_of(kind, mesh.device_type).to("meta"), mesh)
    skeleton.load_state_dict(parallelized(whole, mesh).state_dict(), assign=True)
    check_matches(skeleton.float(), whole.float(), noise((3, 256), torch.float32, mesh.device_type))


def check_compiled(mesh):
    whole = mlp_of("nvfp4", mesh.device_type)
    compiled = torch.compile(parallelized(whole, mesh), fullgraph=True, backend="aot_eager")
    for rows in (4, 6):
        x = noise((rows, 256), torch.float32, mesh.device_type).requires_grad_()
        output, expected = compiled(x), whole(x)
        assert_close(output, expected)
        assert_close(*(torch.autograd.grad(each, x, expected.detach())[0] for each in (output, expected)))
    with torch.no_grad():
        assert_close(compiled(x), expected)


def check_misuse(mesh):
    layer = layer_of("mxfp4", 8, 64, mesh.device_type)
    x, stored = torch.ones(2, 128, device=mesh.device_type), sharded_by_hand(layer, mesh, [Shard(1)])
    with all_reduces(0), pytest.raises(RuntimeError, match="expected q to hold the 128 columns"):
        quantops.linear(x, *stored)


def tensor_parallel_checks():
    for kind in WEIGHTS:
        yield f"mlp {kind}", partial(check_mlp, kind=kind)
        for dim in range(2):
            yield f"operator {kind} {dim}", partial(check_operator, kind=kind, dim=dim)
    for kind in ("nvfp4", "int4"):
        yield f"bfloat16 {kind}", partial(check_mlp, kind=kind, dtype=torch.bfloat16, src_data_rank=None)
        yield f"skeleton {kind}", partial(check_skeleton_and_cast, kind=kind)
    yield "several slabs in the backward pass", partial(check_mlp, kind="mxfp8", width=2048, hidden=4224)
    for cut in (
        ("int4", 8, 384, 1, r"cut at \[192\], within a group of 128"),
        ("nvfp4", 8, 48, 1, "within a group of 16"),
        ("fp8 tiles", 384, 256, 0, "within a tile of 128"),
        ("int4 channels", 8, 6, 1, "within a byte"),
        ("fp8", 1, 256, 0, "leave a rank with none"),
    ):
        yield f"cut {cut}", lambda mesh, cut=cut: check_cut_through_scales(mesh, *cut)
    for check in (
        check_uneven_shards,
        check_two_mesh_dimensions,
        check_infinite_bias,
        check_torch_styles,
        check_float_layers,
        check_compiled,
        check_misuse,
    ):
        yield check.__name__, check
