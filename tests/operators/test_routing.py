"""`route_topk` and `combine_experts`."""

import itertools

import pytest
import torch

import quantops
from quantops import _info
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, check
from tests.support.misuse import assert_refused
from tests.support.plans import kernels_in, plan_of

INF, NAN = float("inf"), float("nan")
SCORES = ("softmax", "sigmoid")
# On both sides of each kernel's limit.
EXPERTS = (1, 2, 31, 33, 128, 129, 256, 257, 512, 513, 1024, 1025, 3000)
each_score = pytest.mark.parametrize("score", SCORES)


def routers(experts, tokens, device):
    ks = sorted({min(k, experts) for k in (1, 8, 33, 70)})
    options = itertools.product(ks, SCORES, (False, True))
    for number, (k, score, has_bias) in enumerate(options):
        logits = data.noise((tokens, experts), data.FLOAT_DTYPES[number % 3], device, number)
        bias = (
            data.noise((experts,), data.FLOAT_DTYPES[number // 2 % 3], device, 99) / 8 if has_bias else None
        )
        yield call("route_topk", logits, k, score, number % 5 != 0, bias)


def combination(tokens, k, width, dtype, weight_dtype, device):
    x, weights = (
        data.noise((tokens, k, width), dtype, device),
        data.noise((tokens, k), weight_dtype, device, 1),
    )
    return call("combine_experts", x, weights)


@pytest.mark.sanitize
@pytest.mark.parametrize("experts", EXPERTS)
def test_any_number_of_experts(device, experts):
    for router in routers(experts, 5, device):
        router.check_out()


@pytest.mark.parametrize(("tokens", "experts"), [(4099, 128), (301, 1024)])
def test_many_tokens(device, tokens, experts):
    for router in list(routers(experts, tokens, device))[4:8]:
        router.check_out()


@pytest.mark.parametrize("experts", [5, 64, 97, 1100])
def test_k_of_all_experts_sorts_them(device, experts):
    logits = data.spiked((3, experts), torch.bfloat16, device, share=0.2)
    _, indices = check("route_topk", logits, experts, "sigmoid")
    assert (indices.sort().values == torch.arange(experts, device=device)).all()


@each_score
@pytest.mark.parametrize("experts", [8, 200, 1500])
def test_ties_go_to_the_lower_index_and_nan_comes_last(device, score, experts):
    logits = torch.full((1, experts), NAN, device=device)
    logits[0, -6:] = torch.tensor([-0.0, -INF, 0.0, 1.0, -0.0, 1.0])
    _, indices = check("route_topk", logits, 8, score)
    assert indices[0].tolist() == [*(experts - 6 + i for i in (3, 5, 0, 2, 4, 1)), 0, 1]
    bias = (torch.arange(experts, device=device) % 2).float()
    for value, expected in ((0.5, [1, 3, 5]), (NAN, [0, 1, 2])):
        _, indices = check("route_topk", torch.full_like(logits, value), 3, score, True, bias)
        assert indices[0].tolist() == expected


@each_score
def test_without_a_bias_the_logits_decide_where_scores_are_equal(device, score):
    logits = torch.tensor([[-900.0, 50, -800, 60, 500]], device=device)
    assert check("route_topk", logits, 5, score)[1].tolist() == [[4, 3, 1, 2, 0]]


@each_score
def test_weights_that_add_up_to_zero_stay_zero(device, score):
    logits = torch.tensor([[0, -INF, -300]], device=device, requires_grad=True)
    weights, indices = quantops.route_topk(logits, 2, score, True, torch.tensor([0.0, 3, 2], device=device))
    assert (weights.tolist(), indices.tolist()) == ([[0, 0]], [[1, 2]])
    assert torch.autograd.grad(weights[0, 0], logits)[0].tolist() == [[0, 0, 0]]


def test_sigmoid_is_within_a_few_ulps_down_to_subnormals(device):
    logits = torch.linspace(-110, 20, 100_001, device=device).unsqueeze(1)
    weights, _ = quantops.route_topk(logits, 1, "sigmoid", False)
    torch.testing.assert_close(weights.double(), logits.double().sigmoid(), rtol=2**-21, atol=2**-149)


@pytest.mark.cuda
@pytest.mark.parametrize("experts", EXPERTS)
def test_devices_route_alike_to_the_byte(experts):
    for router in routers(experts, 67, "cpu"):
        assert_same_results(router.map_tensors(torch.Tensor.cuda).run(), router.run(), repr(router))


def test_bad_routers_are_refused(device):
    valid = call("route_topk", data.noise((3, 8), torch.float32, device), 2)
    for k in (0, -1, 9, 2**62):
        assert_refused(valid, "k", k=k)
    assert_refused(valid, "score", score="tanh")
    assert_refused(valid, "logits", logits=torch.ones((), device=device))
    assert_refused(valid, "bias", bias=torch.ones(3, 8, device=device))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
def test_sums_of_any_k_and_width(device, dtype):
    for k, width, weight_dtype in itertools.product(
        (0, 1, 2, 8, 9, 19), (1, 7, 64, 1030), {dtype, torch.float32}
    ):
        combination(3, k, width, dtype, weight_dtype, device).check_out()


def test_sums_of_many_tokens(device):
    combination(1031, 4, 2880, torch.bfloat16, torch.float32, device).check_out()


def test_products_are_rounded_and_added_in_order(device):
    close = 1 + 2.0**-12
    x = torch.tensor([[2.0**30, 1, -(2.0**30)], [-1, close, 0], [-0.0, -0.0, -0.0]], device=device)
    weights = torch.tensor([[1, 1, 1], [1, close, 0], [1, 1, 1]], device=device)
    (output,) = check("combine_experts", x.unsqueeze(2).repeat(1, 1, 4), weights)
    assert_same_bytes(output[:, 0], torch.tensor([0, 2.0**-11, 0]))


def test_bad_sums_are_refused(device):
    valid = combination(3, 2, 8, torch.bfloat16, torch.float32, device)
    x, weights = valid.args
    assert_refused(valid, "x", x=x[0])
    assert_refused(valid, "weights", weights=weights.half())
    assert_refused(valid, "weights", weights=weights[:, :1])


def test_these_tests_reach_every_routing_kernel_in_one_launch_each():
    calls = [next(routers(experts, 5, "cpu")) for experts in EXPERTS]
    calls += [combination(3, 2, width, each, each, "cpu") for each in data.FLOAT_DTYPES for width in (7, 64)]
    plans = [plan_of(each) for each in calls]
    assert {len(plan) for plan in plans} == {1}
    assert {kernels_in(plan)[0] for plan in plans} == set(_info.kernel_names()["routing"])
