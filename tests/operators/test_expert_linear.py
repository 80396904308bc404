"""`expert_linear`, for every way to store weights and every kind of routing."""

import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.calls import call
from tests.support.linears import HALVES, ROUTINGS, check_bound, each_format, grouped_gemm, routed
from tests.support.memory import Guarded
from tests.support.misuse import assert_refused

BF16 = torch.bfloat16
each_routing = pytest.mark.parametrize("routing", ROUTINGS)
STACKED = ("q", "scale", "global_scale", "bias", "zero_point")


def check_experts(grouped):
    """The bound, and exact zeros for indices that name no expert."""
    check_bound(grouped)
    indices = grouped.arguments["expert_indices"]
    (output,) = grouped.run()
    assert not output[(indices < 0) | (indices >= len(grouped.arguments["q"]))].any()


def decoded(grouped):
    given = grouped.arguments
    fields = {name: given[name] for name in ("global_scale", "tile_rows", "zero_point")}
    weight = quantops.Quantized(given["q"], given["scale"], given["format"], given["group_size"], **fields)
    return weight.dequantize(torch.float32).double()


@pytest.mark.sanitize
@each_format
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_format_from_one_slot_to_hundreds(device, stored, dtype):
    for tokens, k, bias in ((1, 1, None), (3, 4, dtype), (90, 2, torch.float32)):
        options = {"bias": bias, "routing": "out of range" if tokens > 1 else "even", "shares_x": k != 4}
        check_experts(grouped_gemm(stored, tokens, k, 5, 136, 384, dtype, device, **options))


@each_format
def test_each_format_with_thousands_of_slots(device, stored):
    check_experts(grouped_gemm(stored, 700, 4, 6, 144, 256, BF16, device, BF16, "skewed"))


@pytest.mark.sanitize
@each_format
def test_odd_sizes_and_float32(device, stored):
    is_bytes = stored.startswith(("fp8", "int8", "mxfp8"))
    for cols, dtype in ((2, BF16), (70 + is_bytes, torch.float16), (160, BF16), (128, torch.float32)):
        for tokens, rows in ((2, 1), (40, 19)):
            check_experts(
                grouped_gemm(stored, tokens, 3, 4, rows, cols, dtype, device, dtype, "out of range")
            )


@each_routing
@pytest.mark.parametrize("experts", [1, 2, 33, 128, 1024])
def test_any_number_of_experts(device, experts, routing):
    for tokens, k in ((1, 8), (17, 2), (520, 6)):
        check_experts(grouped_gemm("nvfp4", tokens, k, experts, 24, 128, BF16, device, None, routing))


@pytest.mark.parametrize(
    ("tokens", "experts", "routing"), [(4100, 128, "skewed"), (33001, 7, "out of range"), (700, 4095, "even")]
)
def test_more_slots_than_the_sort_has_threads(device, tokens, experts, routing):
    check_experts(grouped_gemm("nvfp4", tokens, 8, experts, 4, 64, BF16, device, None, routing))


@pytest.mark.sanitize
@each_routing
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_each_routing(device, routing, index_dtype):
    for tokens, shares_x in ((2, True), (2, False), (150, True), (150, False)):
        options = {"routing": routing, "shares_x": shares_x, "index_dtype": index_dtype}
        check_experts(grouped_gemm("mxfp4", tokens, 3, 9, 72, 192, BF16, device, BF16, **options))


@pytest.mark.parametrize(
    ("stored", "rows", "cols"), [("nvfp4", 1536, 2048), ("mxfp4", 720, 2880), ("fp8", 512, 1408)]
)
def test_experts_of_a_real_size(device, stored, rows, cols):
    for tokens in (1, 15, 26, 48):
        check_experts(grouped_gemm(stored, tokens, 2, 3, rows, cols, BF16, device))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape", [(0, 2, 3, 8, 64), (4, 0, 3, 8, 64), (4, 2, 3, 0, 64), (9, 2, 3, 8, 0)], ids=str
)
def test_empty_sizes(device, shape):
    for bias in (None, torch.float32):
        grouped_gemm("mxfp4", *shape, BF16, device, bias, "out of range").check_out()


def test_no_experts_give_zeros(device):
    grouped = grouped_gemm("mxfp4", 4, 2, 3, 8, 64, BF16, device, BF16)
    (output,) = grouped.replace(
        **{name: grouped.arguments[name][:0] for name in ("q", "scale", "bias")}
    ).check()
    assert not output.any()


@pytest.mark.parametrize("tokens", [2, 100])
def test_nan_stays_with_its_expert_and_its_token(device, tokens):
    grouped = grouped_gemm("fp8", tokens, 4, 3, 40, 128, BF16, device, routing="out of range")
    x, indices, _, scale = grouped.args[:4]
    scale[0], x[1] = float("nan"), float("nan")
    expected = indices == 0
    expected[1] = (indices[1] >= 0) & (indices[1] < 3)
    (output,) = grouped.check()
    assert torch.equal(output.isnan(), expected.unsqueeze(2).expand_as(output))


@pytest.mark.parametrize("shape", [(), (1,), (24, 1), (5, 1, 1), (5, 24, 1)], ids=str)
def test_global_scales_broadcast(device, shape):
    global_scale = data.noise(shape, torch.float32, device).abs() + 100
    for tokens in (2, 100):
        grouped = grouped_gemm("nvfp4", tokens, 3, 5, 24, 128, BF16, device)
        check_experts(grouped.replace(global_scale=global_scale))


@pytest.mark.parametrize("stored", ["fp8 channels", "int4 channels with zero points"])
@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 1, 1), (5, 24)], ids=str)
def test_one_scale_for_each_expert_or_row(device, stored, shape):
    for tokens in (2, 100):
        grouped = grouped_gemm(stored, tokens, 3, 5, 24, 256, BF16, device)
        rows = 24 if shape == (5, 24) else 1
        scales = {
            k: v[:, :rows].reshape(shape) for k, v in grouped.inputs.items() if k in ("scale", "zero_point")
        }
        check_experts(grouped.replace(**scales, group_size=-1 if rows > 1 else None))


@pytest.mark.sanitize
@pytest.mark.parametrize("stored", ["nvfp4", "fp8 tiles", "int4 in 32s with zero points"])
@pytest.mark.parametrize("tokens", [2, 100])
def test_stacks_with_any_strides(device, stored, tokens):
    grouped = grouped_gemm(stored, tokens, 2, 6, 160, 128, BF16, device, BF16)
    stacks = {name: tensor for name, tensor in grouped.inputs.items() if name in STACKED}
    if stored == "nvfp4":
        stacks["global_scale"] = data.noise((6, 160, 1), torch.float32, device).abs() + 100

    def rows_outermost(stack):
        return stack.transpose(0, 1).contiguous().transpose(0, 1)

    def padded(stack, gap):
        strides = (stack[0].numel() + gap, *stack[0].contiguous().stride())
        return Guarded(stack.shape, stack.dtype, device, strides).tensor.copy_(stack)

    for view in (
        lambda stack: stack[1::2],
        lambda stack: stack[2:3].expand_as(stack),
        lambda stack: padded(stack, 16),
        lambda stack: padded(stack, 1),
        rows_outermost,
    ):
        check_experts(grouped.replace(**{name: view(stack) for name, stack in stacks.items()}))


@pytest.mark.parametrize("tokens", [1, 16, 900])
def test_a_call_repeats_to_the_bit(device, tokens):
    grouped = grouped_gemm("nvfp4", tokens, 4, 16, 256, 1024, BF16, device, routing="skewed")
    (first,) = grouped.run()
    for _ in range(5):
        assert_same_bytes(grouped.run()[0], first)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 16, 600])
@pytest.mark.parametrize(("cols", "dtype"), [(256, BF16), (70, torch.float32)], ids=str)
def test_a_graph_follows_indices_that_change(tokens, cols, dtype):
    grouped, graph = (
        grouped_gemm("mxfp4", tokens, 4, 12, 136, cols, dtype, "cuda", dtype),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        results = grouped.run()
    for routing in ROUTINGS:
        grouped.arguments["expert_indices"].copy_(routed(routing, tokens, 4, 12, torch.int32, "cuda"))
        graph.replay()
        grouped.replace().verify(results)


def check_gradients(grouped):
    x, bias = (grouped.arguments[name].clone().requires_grad_() for name in ("x", "bias"))
    indices, weights = grouped.arguments["expert_indices"].long(), decoded(grouped)
    (output,) = grouped.replace(x=x, bias=bias).run()
    upstream = data.noise(output.shape, output.dtype, output.device, 3)
    choices = (indices.unsqueeze(2) == torch.arange(len(weights), device=x.device)).double()
    to_slots = torch.einsum("tke,tkn,enc->tkc", choices, upstream.double(), weights)
    true = (
        to_slots.sum(1) if x.dim() == 2 else to_slots,
        torch.einsum("tke,tkn->en", choices, upstream.double()),
    )
    upstream[choices.sum(2) == 0] = float("nan")
    for actual, wanted in zip(torch.autograd.grad(output, [x, bias], upstream), true, strict=True):
        assert relative_error(actual, wanted) < 2e-6 if wanted.any() else not actual.any()


@each_format
def test_gradients_for_each_format(device, stored):
    check_gradients(
        grouped_gemm(stored, 9, 3, 4, 136, 160, torch.float32, device, torch.float32, "out of range")
    )


@each_routing
def test_gradients_for_each_routing(device, routing):
    for tokens, experts in ((1, 40), (50, 7), (33, 1)):
        shape = (tokens, 3, experts, 8, 64)
        check_gradients(grouped_gemm("nvfp4", *shape, torch.float32, device, torch.float32, routing, False))


def test_the_backward_pass_decodes_a_few_experts_at_a_time(device):
    grouped = grouped_gemm("mxfp4", 6, 2, 1, 2048, 2048, torch.float32, device, torch.float32)
    stacks = {k: v.expand(12, *v.shape[1:]) for k, v in grouped.inputs.items() if k in STACKED}
    x, indices = grouped.args[0].requires_grad_(), torch.arange(12, device=device).view(6, 2)
    (output,) = grouped.replace(expert_indices=indices, **stacks).run()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        (actual,) = torch.autograd.grad(output.sum(), x)
    assert [event.input_shapes[1][0] for event in profile.events() if event.name == "aten::bmm"] == [2] * 6
    assert relative_error(actual, 2 * decoded(grouped)[0].sum(0).expand_as(x)) < 2e-6


@pytest.mark.cuda
def test_the_backward_pass_does_not_wait_for_the_gpu():
    grouped = grouped_gemm("nvfp4", 40, 2, 6, 64, 128, BF16, "cuda", BF16, "skewed")
    inputs = [grouped.arguments[name].requires_grad_() for name in ("x", "bias")]
    loss = grouped.run()[0].sum()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = torch.autograd.grad(loss, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.any() for gradient in found)


def test_bad_calls_are_refused(device):
    valid = grouped_gemm("nvfp4", 4, 2, 3, 8, 64, BF16, device, BF16)
    x, indices, q, scale = valid.args[:4]
    for name, values in {
        "x": (x[0], x[None, None], x[:, :32]),
        "expert_indices": (indices[0], indices[:3], indices.short()),
        "q": (q[0],),
        "scale": (scale[0], scale[:2], scale.flatten(), scale[:, 0, 0], scale[:, :, :2]),
        "global_scale": (torch.ones(3, device=device), torch.ones(3, 8, device=device)),
        "bias": (valid.arguments["bias"][0], valid.arguments["bias"].half()),
        "tile_rows": (0, 2),
        "zero_point": (torch.zeros(scale.shape, dtype=torch.uint8, device=device),),
    }.items():
        for value in values:
            assert_refused(valid, name, **{name: value})
    assert_refused(valid, "expert_indices", x=x.unsqueeze(1).expand(4, 3, 64))
    with pytest.raises(RuntimeError, match=r"expert_linear.*global_scale"):
        quantops.expert_linear(x, indices, q, scale, "nvfp4")


def test_too_many_slots_are_refused():
    meta = grouped_gemm("mxfp4", 1, 1, 1, 8, 64, BF16, "cpu").map_tensors(lambda tensor: tensor.to("meta"))
    indices = meta.arguments["expert_indices"].expand(1, 2**31)
    with pytest.raises(RuntimeError, match=r"expert_indices.*2\^31"):
        call("expert_linear", meta.args[0], indices, *meta.args[2:]).run()


@pytest.mark.sanitize
def test_a_spare_nibble_takes_the_last_scale_of_its_row(device):
    x, indices = torch.ones(1, 4, device=device), torch.tensor([[0, 1]], device=device)
    q = torch.full((2, 3, 2), 0x22, dtype=torch.uint8, device=device)
    scale = torch.arange(127, 133, dtype=torch.uint8, device=device).view(2, 3, 1)
    output = quantops.expert_linear(x, indices, q, scale, "mxfp4", 3)
    assert output.flatten().tolist() == [4, 8, 16, 32, 64, 128]
