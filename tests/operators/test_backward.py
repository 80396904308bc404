"""The backward kernels give float64's gradients, the same bits each time, and no more than is asked for."""

import functools
import gc
import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import quantops
from quantops import _info
from tests.rules.test_gradients import formula
from tests.support import data
from tests.support.asserts import assert_same_results
from tests.support.calls import call
from tests.support.catalog import NORMS
from tests.support.formats import ACTIVATIONS, GATED_ACTIVATIONS
from tests.support.memory import PLACEMENTS, NewTensors, place, poison_allocator
from tests.support.plans import kernels_in

ops = torch.ops.quantops_backward

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)


def activation_calls(device, dtype, shape):
    x, up = (data.noise(shape, dtype, device, seed) for seed in (0, 1))
    both = data.noise((*shape[:-1], 2 * shape[-1]), dtype, device)
    yield from (call("act", x, activation) for activation in ACTIVATIONS)
    for activation, limit in itertools.product(GATED_ACTIVATIONS, (None, 1.5)):
        yield call("act_and_mul", both, activation, limit)
        yield call("act_and_mul", x, activation, limit, up=up)


def norm_calls(device, dtype, shape):
    def new(seed, dtype=dtype, shape=shape):
        return data.noise(shape, dtype, device, seed)

    weight, wide_weight, bias = (
        new(1, shape=shape[-1:]),
        new(2, torch.float32, shape[-1:]),
        new(3, shape=shape[-1:]),
    )
    for operator in NORMS:
        for residual in dict.fromkeys((dtype, torch.float32)) if "add" in operator else (None,):
            rows = (new(0), new(4, residual)) if residual else (new(0),)
            yield call(operator, *rows, weight, 1e-3)
            yield call(operator, *rows, wide_weight, 1e-3, bias=bias, weight_offset=1.0)
    yield call("rms_norm", new(0), None, 1e-3)
    yield call("layer_norm", new(0), None, 1e-3, bias=wide_weight)


def all_calls(device, dtype, shape):
    return [*activation_calls(device, dtype, shape), *norm_calls(device, dtype, shape)]


def backward_of(each, only=None, arrange=lambda tensor: tensor):
    """A function that runs the backward pass, and the gradients that it starts from."""
    inputs = {
        name: arrange(t).detach().requires_grad_(only in (None, name))
        for name, t in each.float_inputs.items()
    }
    results = each.replace(**inputs).run()
    upstream = [arrange(data.noise(r.shape, r.dtype, r.device, 7 + i)) for i, r in enumerate(results)]
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}

    def run():
        found = torch.autograd.grad(results, list(wanted.values()), upstream, retain_graph=True)
        return dict(zip(wanted, found, strict=True))

    return run, upstream


def true_gradients(each, upstream):
    exact = {name: tensor.double() for name, tensor in each.float_inputs.items()}
    if "residual" in exact:  # the norm is that of the rounded sum
        exact["residual"] = each.run()[1].double() - exact["x"]
    exact = {name: tensor.requires_grad_() for name, tensor in exact.items()}
    found = torch.autograd.grad(formula(each, exact), list(exact.values()), [u.double() for u in upstream])
    return dict(zip(exact, found, strict=True))


def check(each, **options):
    """Each element is float64's but for one rounding, and float32's errors beside the largest terms."""
    run, upstream = backward_of(each, **options)
    true = true_gradients(each, upstream)
    for name, actual in run().items():
        info = torch.finfo(actual.dtype)
        assert actual.dtype == each.arguments[name].dtype
        largest = max(true[name].abs().max().item(), upstream[0].abs().max().item())
        torch.testing.assert_close(
            actual.double(),
            true[name],
            rtol=info.eps / 2,
            atol=1e-5 * largest,
            msg=lambda text, name=name: f"{name} of {each}: {text}",
        )


def plan_of(each, **options):
    return kernels_in(_info.rehearse(backward_of(each, **options)[0]))


# Rows that share a warp, that have several warps, and that are too long for a block; aligned and not.
SMALL_SHAPES = [(37, 128), (5, 21), (11, 1040), (10, 8208), (2, 8195)]


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
def test_small_shapes(device, dtype, shape):
    for each in all_calls(device, dtype, shape):
        check(each)


def test_the_small_shapes_reach_every_kernel():
    cases = itertools.product(data.FLOAT_DTYPES, SMALL_SHAPES)
    reached = {
        name for dtype, shape in cases for each in all_calls("cpu", dtype, shape) for name in plan_of(each)
    }
    assert sorted(reached) == sorted(_info.kernel_names()["backward"])


@pytest.mark.parametrize("width", [1, 3, 8, 16, 24, 72, 264, 512, 520, 1033, 1536, 4096, 5120, 8191, 8192])
def test_widths(device, width):
    for each in all_calls(device, torch.bfloat16, (2, 7, width)):
        # Centring one value leaves only what rounding does.
        if width > 1 or "layer" not in each.operator:
            check(each)


@pytest.mark.parametrize("shape", [(40001, 128), (2003, 4096), (1201, 8200)], ids=str)
def test_more_rows_than_one_wave_of_blocks_takes(device, shape):
    x, residual = (data.noise(shape, torch.bfloat16, device, seed) for seed in (0, 1))
    weight = data.noise(shape[-1:], torch.float32, device, 2)
    for each in (
        call("rms_norm", x, weight, 1e-6),
        call("add_layer_norm", x, residual, weight, 1e-6, bias=-weight),
    ):
        check(each)
        run, _ = backward_of(each)
        first = list(run().values())
        poison_allocator(device, [1 << 20, 1 << 22])
        assert_same_results(list(run().values()), first)


def test_the_number_of_cpu_threads_changes_no_bit():
    x = data.noise((300, 2000), torch.float32, "cpu")
    run, _ = backward_of(call("layer_norm", x, x[0], 1e-6, bias=x[1]))
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(list(run().values()))
    finally:
        torch.set_num_threads(threads)
    assert_same_results(*found)


@pytest.mark.sanitize
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_strides(device, placement):
    for each in all_calls(device, torch.float16, (2, 3, 5, 48)):
        check(each, arrange=lambda tensor: place(tensor, placement))


def test_rows_past_the_end_add_nothing_without_eps(device):
    x = data.noise((3, 64), torch.float32, device)
    for operator in ("rms_norm", "layer_norm"):
        check(call(operator, x, x[0], 0.0))


@pytest.mark.parametrize("width", [64, 8200])
def test_a_gradient_alone_has_the_same_bits_and_is_all_that_is_made(device, width):
    for each in all_calls(device, torch.bfloat16, (9, width)):
        together = backward_of(each)[0]()
        for name, tensor in each.float_inputs.items():
            run, _ = backward_of(each, only=name)
            with NewTensors() as made:
                alone = run()[name]
            assert made.total_bytes == tensor.nbytes, (name, each)
            if name in ("weight", "bias"):  # whose rows are dealt into other parts
                check(each, only=name)
            else:
                assert_same_results([alone], [together[name]], f"{name} of {each}")


def test_a_frozen_weight_needs_no_second_launch():
    x = torch.ones(64, 256)
    each = call("rms_norm", x, x[0], 1e-6)
    assert (len(plan_of(each)), len(plan_of(each, only="x"))) == (2, 1)


def peak_bytes(run, device):
    if device == "cuda":
        gc.collect()  # or a collection in the middle hides the peak
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )


@pytest.mark.parametrize("of_a_sum", [False, True])
def test_no_temporary_has_the_size_of_the_input(device, of_a_sum):
    x = torch.ones(8192, 512, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight = torch.ones_like(x[0], requires_grad=True)
    for results, inputs in (
        ([quantops.act(x, "gelu")], [x]),
        ([quantops.silu_and_mul(x)], [x]),
        ([quantops.layer_norm(x, weight, 1e-6)], [x, weight]),
        (quantops.add_rms_norm(x, x.detach().float(), weight, 1e-6), [x, weight]),
    ):
        upstream = [r.new_ones(()).expand_as(r) if of_a_sum else torch.ones_like(r) for r in results]
        peak = peak_bytes(functools.partial(torch.autograd.grad, results, inputs, upstream), device)
        assert x.nbytes <= peak < 1.3 * x.nbytes


def test_the_gradient_of_a_sum(device):
    for each in all_calls(device, torch.float32, (3, 4, 40)):
        inputs = {name: tensor.clone().requires_grad_() for name, tensor in each.float_inputs.items()}
        output = each.replace(**inputs).run()[0]
        expected = torch.autograd.grad(
            output, list(inputs.values()), torch.ones_like(output), retain_graph=True
        )
        assert_same_results(torch.autograd.grad(output.sum(), list(inputs.values())), expected)


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (3, 0)], ids=str)
def test_empty_tensors(device, shape):
    for each in all_calls(device, torch.bfloat16, shape):
        poison_allocator(device, [128, 256])
        for name, gradient in backward_of(each)[0]().items():
            assert torch.equal(gradient, torch.zeros_like(each.arguments[name]))


def test_meta_tensors():
    for each in all_calls("cpu", torch.bfloat16, (3, 16)):
        on_meta = each.map_tensors(lambda tensor: tensor.to("meta"))
        for name, gradient in backward_of(on_meta)[0]().items():
            assert gradient.is_meta and gradient.shape == each.arguments[name].shape


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_bfloat16_value(device, activation):
    x = data.every_value(torch.bfloat16, device).float()
    each = call("act", x[~x.isinf()], activation)
    upstream = torch.ones_like(each.args[0])
    true = true_gradients(each, [upstream])["x"].masked_fill(each.args[0].isnan(), torch.nan)
    actual = ops.act(each.args[0], upstream, activation)
    torch.testing.assert_close(actual, true.float(), rtol=1e-6, atol=1e-6, equal_nan=True)


def test_the_operators_check_their_arguments(device):
    x = torch.ones(4, 8, device=device)
    with pytest.raises(RuntimeError, match="quantops_backward::act: expected gradient"):
        ops.act(x, x[:2], "silu")
    with pytest.raises(RuntimeError, match="expected gradient"):
        ops.act_and_mul(x, None, x, None, "silu", None, True, False)
    with pytest.raises(RuntimeError, match="expected weight to be a tensor"):
        ops.norm(x, None, x, None, None, None, 1e-6, 0.0, False, True, False, True, False)
    with pytest.raises(RuntimeError, match="no derivative"):
        ops.act(x.requires_grad_(), x, "silu").sum().backward()
