"""Gradients are right or refused."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import quantops
from tests.support import data
from tests.support.asserts import relative_error
from tests.support.calls import GEMMS
from tests.support.calls import call as make_call
from tests.support.catalog import DIFFERENTIABLE, NORMS, ROTARY, SAMPLES, samples_of
from tests.support.convert import to_torch
from tests.support.formats import ACTIVATIONS, GATED_ACTIVATIONS
from tests.support.wrapper import Wrapper

TOLERANCE = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "swiglu_oai": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}

each_differentiable = pytest.mark.parametrize("sample", samples_of(*DIFFERENTIABLE), ids=str)


def gated_formula(x, up, activation, limit):
    if up is not None:
        gate = x
    else:
        gate, up = (x[..., 0::2], x[..., 1::2]) if activation == "swiglu_oai" else x.chunk(2, -1)
    if limit is not None:
        # A value at the limit keeps its gradient, which `clamp` no longer gives in torch 2.16.
        gate, up = (
            gate.masked_fill(gate > limit, limit),
            up.where(~(up.abs() > limit), up.detach().clamp(-limit, limit)),
        )
    return FUNCTIONS[activation](gate) * (up + 1 if activation == "swiglu_oai" else up)


def norm_formula(
    centres,
    x,
    eps,
    weight=1,
    weight_offset=0,
    bias=0,
    mod_scale=0,
    mod_shift=0,
    residual=None,
    gate=1,
    output_gate=None,
    output_activation=None,
):
    total = x if residual is None else residual + x * gate
    v = total - total.mean(-1, keepdim=True) if centres else total
    normalized = v * torch.rsqrt(v.square().mean(-1, keepdim=True) + eps)
    output = (normalized * (weight + weight_offset) + bias) * (1 + mod_scale) + mod_shift
    if output_gate is not None:
        output = output * FUNCTIONS[output_activation](output_gate)
    return (output,) if residual is None else (output, total)


def rope_formula(name, given):
    x, cos, sin = given[name], given["cos"], given["sin"]
    if "eps" in given:
        (x,) = norm_formula(False, x, given["eps"], given[f"{name}_weight"], given["weight_offset"])
    if given["positions"] is not None:
        cos, sin = cos[given["positions"]], sin[given["positions"]]
    cos, sin, half = cos.unsqueeze(-2), sin.unsqueeze(-2), cos.shape[-1]
    shape, dim = ((half, 2), -1) if given["interleaved"] else ((2, half), -2)
    a, b = x[..., : 2 * half].unflatten(-1, shape).unbind(dim)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(-2)
    return torch.cat([rotated, x[..., 2 * half :]], -1)


def router_formula(call, given):
    logits = given["logits"]
    scores = logits.softmax(-1) if given["score"] == "softmax" else logits.sigmoid()
    if given["bias"] is not None:
        scores = scores + 0 * given["bias"]  # so that it has a gradient, of zero
    weights = scores.gather(-1, to_torch(call.expected[1], call.device).long())
    return weights / weights.sum(-1, keepdim=True) if given["renormalize"] else weights


def experts_formula(x, indices, weights, bias):
    nearest = indices.clamp(0, len(weights) - 1)
    output = (weights[nearest] * (x if x.dim() == 3 else x.unsqueeze(1)).unsqueeze(2)).sum(3)
    return (output if bias is None else output + bias[nearest]) * (nearest == indices).unsqueeze(2)


def formula(call, inputs):
    """The operator in plain torch, on `inputs` in place of the call's own."""
    given = call.arguments | inputs
    x = next(iter(given.values()))
    activation = given.get("activation", call.operator.removesuffix("_and_mul"))
    if call.operator in NORMS:
        return norm_formula("layer" in call.operator, **{k: v for k, v in given.items() if v is not None})
    if call.operator in ROTARY:
        return rope_formula("q", given), rope_formula("k", given)
    if call.operator == "route_topk":
        return (router_formula(call, given),)
    if call.operator == "combine_experts":
        return ((x * given["weights"].unsqueeze(2)).sum(1),)
    if call.operator in GEMMS:
        stored = [given[name] for name in ("q", "scale", "format")]
        group_size = given["group_size"] or (16 if stored[2] == "nvfp4" else 128)
        others = {name: given[name] for name in ("tile_rows", "global_scale", "zero_point")}
        weight = quantops.Quantized(*stored, group_size, **others).dequantize(torch.float32).to(x.dtype)
        if call.operator == "expert_linear":
            return (experts_formula(x, given["expert_indices"], weight, given["bias"]),)
        return (functional.linear(x, weight, given["bias"]),)
    if "size" in given:
        matrix = x.new_ones(1, 1)
        while len(matrix) < given["size"]:
            matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]) / 2**0.5, matrix)
        return ((x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2),)
    if "gate" in given:
        return (x + given["update"] * given["gate"],)
    if "expert_ids" in given:
        live = to_torch(~call.skipped()[0], call.device)
        return (gated_formula(x, given.get("up"), activation, given.get("limit")) * live,)
    return (FUNCTIONS[activation](x),)


def leaves(call, dtype=None, only=None):
    inputs = call.float_inputs.items()
    return {
        name: t.to(dtype or t.dtype, copy=True).requires_grad_(only in (None, name)) for name, t in inputs
    }


def gradients(results, inputs, **options):
    results = [result for result in results if result.is_floating_point()]
    weights = (
        data.noise(r.shape, torch.bfloat16, r.device, 7 + i).to(r.dtype) for i, r in enumerate(results)
    )
    loss = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
    return torch.autograd.grad(loss, [t for t in inputs.values() if t.requires_grad], **options)


def check_gradients(call, only=None):
    ours, exact = leaves(call, only=only), leaves(call, torch.float64, only)
    pairs = zip(
        gradients(call.replace(**ours).run(), ours), gradients(formula(call, exact), exact), strict=True
    )
    for actual, true in pairs:
        assert actual.shape == true.shape
        assert relative_error(actual, true) < TOLERANCE[call.args[0].dtype], call


@each_differentiable
def test_gradients_of_all_inputs_and_of_each_alone(device, sample):
    for dtype in data.FLOAT_DTYPES:
        call = sample.call(device, dtype)
        for only in (None, *call.float_inputs):
            check_gradients(call, only)


def test_gradients_of_every_activation(device):
    x = data.noise((4, 3, 130), torch.float32, device)
    for activation in ACTIVATIONS:
        check_gradients(make_call("act", x, activation))
    for activation in GATED_ACTIVATIONS:
        for limit in (None, 1.5):
            check_gradients(make_call("act_and_mul", x, activation, limit))
            check_gradients(make_call("act_and_mul", x, activation, limit, up=x.flip(0)))


@pytest.mark.parametrize("operator", NORMS)
def test_gradients_of_each_norm_option_alone(device, operator):
    x = data.noise((2, 3, 64), torch.float32, device)
    base = make_call(operator, *([x, x.flip(0)] if "add" in operator else [x]), None, 1e-6)
    shapes = {"weight": (1, 1, 64), "bias": (1, 64), "mod_scale": (3, 1), "mod_shift": (), "gate": (2, 1, 64)}
    shapes["output_gate"] = x.shape
    check_gradients(base)
    for name in shapes.keys() & base.arguments.keys():
        check_gradients(base.replace(**{name: data.noise(shapes[name], x.dtype, device, 1)}))


@pytest.mark.parametrize("operator", ROTARY)
def test_gradients_through_positions_that_broadcast(device, operator):
    call = samples_of(operator)[0].call(device, torch.float32)
    batch = call.replace(**{name: torch.stack([call.arguments[name]] * 2) for name in "qk"})
    for positions in (3, [0, 1, 4, 4, 2, 0], [[1], [4]]):
        check_gradients(batch.replace(positions=torch.tensor(positions, device=device)))


@pytest.mark.parametrize("operator", ROTARY)
def test_a_position_outside_the_table_passes_on_no_gradient(device, operator):
    def of_squares(call):  # whose gradient is NaN wherever the result is
        inputs = leaves(call)
        return dict(
            zip(inputs, gradients([r.square() for r in call.replace(**inputs).run()], inputs), strict=True)
        )

    call = samples_of(operator)[0].call(device, torch.float32)
    found = of_squares(call.replace(positions=torch.tensor([0, 4, 2, 2, -1, 5], device=device)))
    assert not found["q"][4:].any() and not found["k"][4:].any()
    assert all(gradient.isfinite().all() for gradient in found.values())
    assert not found["cos"][[1, 3]].any() and found["cos"][[0, 2, 4]].all()


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("sample", samples_of("add_layer_norm", *ROTARY), ids=str)
def test_gradients_through_one_of_two_results(device, sample, result):
    call = sample.call(device, torch.float32)
    ours, exact = leaves(call), leaves(call, torch.float64)
    actual = gradients([call.replace(**ours).run()[result]], ours)
    true = gradients([formula(call, exact)[result]], exact, materialize_grads=True)
    for got, wanted in zip(actual, true, strict=True):
        assert (got - wanted).norm() <= TOLERANCE[torch.float32] * wanted.norm()


def test_gradient_of_a_zero_dimensional_gate(device):
    x = data.noise((4, 64), torch.float32, device)
    check_gradients(make_call("residual_gate_add", x, x.flip(0), x[0, 0]))


@pytest.mark.parametrize("result", [0, 1], ids=["output", "sum"])
def test_gradient_through_one_result_of_add_rms_norm(device, result):
    call = samples_of("add_rms_norm")[0].call(device, torch.float32)
    ours, exact = leaves(call, only="x"), leaves(call, torch.float64, "x")
    (actual,) = gradients([call.replace(**ours).run()[result]], ours)
    (true,) = gradients([formula(call, exact)[result]], exact)
    assert relative_error(actual, true) < TOLERANCE[torch.float32]


def test_the_weight_gets_zeros_when_only_the_sum_is_used(device):
    call = samples_of("add_rms_norm")[0].call(device)
    inputs = leaves(call, only="weight")
    (gradient,) = gradients(call.replace(**inputs).run()[1:], inputs)
    assert torch.equal(gradient, torch.zeros_like(inputs["weight"]))


def extremes(device):
    magnitudes = torch.tensor([1e-45, 1e-20, 1, 200, 1e13, 1e20, 3e38, torch.finfo().max], device=device)
    return torch.cat([magnitudes, -magnitudes])


def check_extreme_gradients(call, upstream):
    """Each element is float64's, or overflows where that does."""
    ours, exact = leaves(call), leaves(call, torch.float64)
    actual = torch.autograd.grad((call.replace(**ours).run()[0] * upstream).sum(), [*ours.values()])
    true = torch.autograd.grad((formula(call, exact)[0] * upstream).sum(), [*exact.values()])
    torch.testing.assert_close(actual, [each.float() for each in true], rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("upstream", [0, 0.25, 4])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_gradients_at_extreme_inputs(device, activation, upstream):
    check_extreme_gradients(make_call("act", extremes(device), activation), upstream)


@pytest.mark.parametrize("upstream", [0, 0.25, 4])
@pytest.mark.parametrize("activation", GATED_ACTIVATIONS)
def test_gated_gradients_at_extreme_inputs(device, activation, upstream):
    # A slope that underflows float32 would still count in float64, beside the largest `up`.
    gates = extremes(device)
    x = torch.cartesian_prod(gates.masked_fill(gates == -200, -1000), extremes(device))
    for limit in (None, 7.0):
        check_extreme_gradients(make_call("act_and_mul", x, activation, limit), upstream)


@pytest.mark.parametrize("sample", samples_of(*NORMS), ids=str)
def test_norm_gradients_at_extreme_inputs(device, sample):
    call = sample.call(device, torch.float32)
    x, weight = call.arguments["x"], call.arguments["weight"]
    for value in extremes(device):
        inputs = leaves(call.replace(x=x.sign() * value))
        results = call.replace(**inputs).run()
        is_finite = all(each.isfinite().all() for each in gradients(results, inputs))
        assert is_finite == bool(results[0].isfinite().all()) == bool(abs(value) < 1e19), value
    if weight is not None:
        check_gradients(call.replace(x=x * 1e6, weight=weight.sign() * 3e38), only="x")


@each_differentiable
def test_vectorized_jacobian_is_the_looped_one(device, sample):
    call = sample.call(device, torch.float32, rows=3, width=4)
    inputs = call.float_inputs

    def run(*tensors):
        results = call.replace(**dict(zip(inputs, tensors, strict=True))).run()
        return tuple(result for result in results if result.is_floating_point())

    vectorized, looped = (
        torch.autograd.functional.jacobian(run, tuple(inputs.values()), vectorize=each)
        for each in (True, False)
    )
    torch.testing.assert_close(vectorized, looped)


@each_differentiable
def test_skipped_rows_get_zero_even_if_they_hold_nan(device, sample):
    call = sample.call(device)
    inputs = leaves(call)
    x = next(iter(inputs.values()))
    skipped = to_torch(np.broadcast_to(call.skipped()[0], x.shape), device)
    rows = [name for name, tensor in inputs.items() if tensor.shape == x.shape]
    for name in rows:
        inputs[name].detach()[skipped] = float("nan")
    found = dict(zip(inputs, gradients(call.replace(**inputs).run(), inputs), strict=True))
    assert all(found[name].isfinite().all() and (found[name][skipped] == 0).all() for name in rows)


@each_differentiable
def test_second_derivatives_are_right_or_refused(device, sample):
    def second(run, inputs):
        first = gradients([result.square() for result in run(inputs)], inputs, create_graph=True)
        return gradients(first, inputs)

    call = sample.call(device, torch.float32)
    true = second(lambda inputs: formula(call, inputs), leaves(call, torch.float64))
    try:
        actual = second(lambda inputs: call.replace(**inputs).run(), leaves(call))
    except RuntimeError as error:
        assert "quantops" in str(error)
    else:
        assert max(map(relative_error, actual, true)) < 1e-4


@each_differentiable
def test_forward_mode_is_right_or_refused(device, sample):
    call = sample.call(device, torch.float32)
    name, x = next(iter(call.inputs.items()))
    with forward_ad.dual_level():
        dual = {name: forward_ad.make_dual(x, x.flip(-1))}
        true = forward_ad.unpack_dual(formula(call, dual)[0]).tangent
        try:
            actual = forward_ad.unpack_dual(call.replace(**dual).run()[0]).tangent
        except RuntimeError as error:
            assert "forward" in str(error) or "jvp" in str(error)
        else:
            assert actual is not None and relative_error(actual, true) < 1e-5


@each_differentiable
def test_out_form_raises_when_a_gradient_is_needed(device, sample):
    call = sample.call(device)
    for only in call.float_inputs:
        needy, buffers = call.replace(**leaves(call, only=only)), call.buffers()
        with pytest.raises(RuntimeError, match=f"(?s)quantops::{call.operator}.*grad"):
            needy.run_out([buffer.tensor for buffer in buffers])
        buffers[0].assert_untouched()
        with torch.no_grad():
            needy.check_out()


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.operator not in DIFFERENTIABLE], ids=str)
def test_quantizers_accept_inputs_that_require_grad(device, sample):
    call = sample.call(device)
    needy = call.replace(**leaves(call))
    assert not any(result.requires_grad for result in (*needy.check(), *needy.check_out()))


@pytest.mark.parametrize("sample", samples_of(*DIFFERENTIABLE, "dequantize", "dequantize_groups"), ids=str)
def test_a_buffer_with_a_history_is_not_overwritten(device, sample):
    call = sample.call(device)
    output, *others = call.run()
    buffer = 2 * torch.ones_like(output, requires_grad=True)
    with pytest.raises(RuntimeError, match=f"(?s)quantops::{call.operator}.*grad"):
        call.run_out([buffer, *others])
    assert (buffer == 2).all()


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_writing_a_buffer_tells_autograd_and_inference_mode_works(device, sample):
    call = sample.call(device)
    buffers = call.run()
    versions = [buffer._version for buffer in buffers]
    call.run_out(buffers)
    assert [buffer._version - 1 for buffer in buffers] == versions
    with torch.inference_mode():
        sample.call(device).check()
        sample.call(device).check_out()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_writing_a_wrapper_subclass_tells_autograd(device, sample, mode):
    call = sample.call(device)
    wrapped, buffers = call.map_tensors(Wrapper), [Wrapper(result) for result in call.run()]
    with mode():
        wrapped.run_out(buffers)
    assert [buffer._version for buffer in buffers] == [1] * len(buffers)
    assert not any(tensor._version for tensor in wrapped.inputs.values())


@pytest.mark.parametrize("wrap", [torch.clone, Wrapper])
def test_backward_refuses_a_saved_tensor_that_was_overwritten(device, wrap):
    saved = wrap(torch.ones(4, device=device)).requires_grad_().exp()
    with torch.no_grad():
        quantops.relu2(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
