"""Expert buffers: counts, gathered rows, sorted rows, and a layout and a global scale for each expert."""

import numpy as np
import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, check
from tests.support.convert import as_bits, to_torch
from tests.support.formats import layouts_of
from tests.support.misuse import assert_refused

FORMATS = [
    ("fp8", None, "column_tma"),
    ("fp8", None, "packed_tma", "ceil"),
    ("fp8", -1),
    ("int8", 48),
    ("mxfp8", None, "swizzled"),
    ("nvfp4", None, "swizzled_batched"),
]
QUANTIZERS = {"quantize_groups": (), "act_quantize": ("relu2",), "act_and_mul_quantize": ("silu",)}
each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def counts_for(experts, rows, device, seed=0):
    """With empty and full experts, and counts beyond both."""
    choices = [0, 0, 0, 1, 2, rows // 2, rows - 1, rows, rows + 1, -1, 2**31 - 1, -(2**31)]
    counts = np.random.default_rng(seed).choice(choices, experts)
    counts[-1] = rows - 1
    return data.tensor(counts, torch.int64 if seed % 2 else torch.int32, device)


def with_nan_in_skipped_rows(quantizer):
    x = quantizer.args[0]
    x.masked_fill_(to_torch(quantizer.skipped()[0], x.device), torch.nan)
    return quantizer


def counted(operator, shape, format, device, seed=0):
    width = shape[-1] * (2 if "mul" in operator else 1)
    x = data.noise((*shape[:-1], width), torch.bfloat16, device, seed)
    counts = counts_for(*shape[:2], device, seed)
    return with_nan_in_skipped_rows(call(operator, x, *QUANTIZERS[operator], *format, row_counts=counts))


@pytest.mark.sanitize
@each_format
@pytest.mark.parametrize("shape", [(1, 3, 384), (33, 5, 160), (1024, 2, 128), (1025, 2, 32)], ids=str)
def test_counts_of_1_to_1025_experts(device, format, shape):
    for seed, operator in enumerate(QUANTIZERS):
        quantizer = counted(operator, shape, format, device, seed)
        quantizer.check()
        quantizer.check_out()


@each_format
def test_more_live_rows_than_one_wave_takes(device, format):
    quantizer = counted("act_and_mul_quantize", (40, 130, 2560), format, device)
    quantizer.check()
    quantizer.check_out()


@pytest.mark.parametrize("width", [2, 2882, 18432, 70002])
def test_counts_at_widths_that_take_other_kernels(device, width):
    for operator in QUANTIZERS:
        for format in (("fp8", -1), ("mxfp4", None, "swizzled_batched")):
            counted(operator, (2, 3, width), format, device).check_out()


@pytest.mark.cuda
@each_format
def test_a_graph_follows_the_counts_and_the_indices(format):
    quantizer = counted("act_and_mul_quantize", (70, 9, 384), format, "cuda")
    tokens = data.noise((11, 384), torch.bfloat16, "cuda")
    gatherer = call("gather_quantize", tokens, torch.zeros(4, 9, dtype=torch.int32, device="cuda"), *format)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = quantizer.run(), gatherer.run()
    for seed in (2, 4):
        fresh = counted("act_and_mul_quantize", (70, 9, 384), format, "cuda", seed)
        for name, tensor in quantizer.inputs.items():
            tensor.copy_(fresh.arguments[name])
        gatherer.args[1].copy_(
            data.tensor(np.random.default_rng(seed).integers(-2, 13, (4, 9)), torch.int32, "cuda")
        )
        graph.replay()
        fresh.verify(results[0])
        gatherer.replace().verify(results[1])


@pytest.mark.sanitize
@each_format
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 384), (torch.float16, 2882), (torch.float32, 64)]
)
def test_gathered_rows(device, format, dtype, width):
    x = data.noise((7, width), dtype, device)
    x[3] = torch.nan  # no index names it
    indices = torch.tensor([[6, 0, 7, -1, 2], [2**32, 1, 1, -(2**32) + 1, 5]], device=device)
    gatherer = call("gather_quantize", x, indices, *format)
    gatherer.check()
    gatherer.check_out()
    inside = indices.clamp(0, 2).int()
    assert_same_results(
        gatherer.replace(row_indices=inside).run(), call("quantize_groups", x[inside], *format).run()
    )


def test_gathering_one_row_no_rows_and_from_no_tokens(device):
    x, index = data.noise((3, 128), torch.bfloat16, device), torch.tensor(2, device=device)
    assert check("gather_quantize", x, index, "fp8")[0].shape == (128,)
    assert check("gather_quantize", x, index.expand(0, 4), "fp8")[1].shape == (0, 4, 1)
    assert not as_bits(check("gather_quantize", x[:0], index.expand(3), "fp8")[0]).any()


def test_global_scales_belong_to_the_gathered_rows(device):
    x, indices = data.noise((4, 64), torch.bfloat16, device), torch.tensor([[3, 3], [0, 3]], device=device)
    global_scale = torch.tensor([3.0, 50, 7, 200], device=device)
    _, scale = check("gather_quantize", x, indices, "nvfp4", global_scale=global_scale)
    assert_same_bytes(scale[1, 1], quantops.quantize_groups(x[3], "nvfp4", global_scale=global_scale[3])[1])


@pytest.mark.parametrize(
    "scale_shape", [(2, 3, 1, 1), (3, 1, 1), (2, 1, 1, 1), (5, 1), (2, 1, 5, 1)], ids=str
)
def test_global_scales_that_broadcast(device, scale_shape):
    x = data.noise((2, 3, 5, 64), torch.bfloat16, device)
    global_scale = data.noise(scale_shape, torch.float32, device).abs() * 40 + 1
    for options in layouts_of("nvfp4"):
        results = check("quantize_groups", x, "nvfp4", global_scale=global_scale, **options)
        check("dequantize_groups", *results, "nvfp4", None, options["layout"], global_scale)
    check("rms_norm_quantize", x, None, 1e-6, "nvfp4", global_scale=global_scale)
    check("fp4_quantize", x.to(torch.float8_e4m3fn), global_scale, 16)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(3, 1, 32), (2, 2, 130, 160), (3, 128, 96), (5, 64)], ids=str)
def test_each_matrix_is_swizzled_on_its_own(device, format, shape):
    x = data.noise(shape, torch.bfloat16, device)
    quantizer = call("quantize_groups", x, format, layout="swizzled_batched")
    q, scale = quantizer.check()
    quantizer.check_out()
    for matrix, its_scale in zip(x.view(-1, *shape[-2:]), scale.view(-1, *scale.shape[-2:]), strict=True):
        assert_same_bytes(its_scale.flatten(), check("quantize_groups", matrix, format, layout="swizzled")[1])
    for layout in ("swizzled", "swizzled_batched"):
        check("dequantize_groups", q, scale, format, None, layout)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_sorted_rows_as_sglang_passes_them(device, activation):
    x = data.noise((8, 128), torch.bfloat16, device)
    expert_ids = torch.tensor([0, -1, 5, 7], dtype=torch.int32, device=device)
    sorting = {
        "sorted_token_ids": torch.tensor([3, 6, 0, 1, 2, -1, 4, 5], dtype=torch.int32, device=device),
        "num_tokens_post_padded": torch.tensor([7], dtype=torch.int32, device=device),
        "num_valid_tokens": 6,
    }
    live = torch.tensor([1, 0, 0, 0, 1, 0, 1, 0], dtype=torch.bool, device=device)[:, None]
    plain, out = quantops.act_and_mul(x, activation), torch.full((8, 64), 9.0, dtype=x.dtype, device=device)
    quantops.run_activation(activation, x.where(live, torch.nan), out, expert_ids, 2, **sorting)
    assert_same_bytes(out, plain.where(live, 9.0))

    # Without both kinds of id, the three arguments are ignored.
    assert_same_bytes(quantops.run_activation(activation, x, None, **sorting), plain)
    assert_same_bytes(
        quantops.run_activation(activation, x, None, expert_ids, 2, **sorting | {"sorted_token_ids": None}),
        quantops.run_activation(activation, x, None, expert_ids, 2),
    )

    x = x.where(live, torch.nan).requires_grad_()
    quantops.run_activation(activation, x, None, expert_ids, 2, **sorting).sum().backward()
    assert torch.equal(x.grad.ne(0).any(1, keepdim=True), live)


def test_bad_expert_arguments(device):
    x, ids = data.noise((2, 3, 64), torch.bfloat16, device), torch.zeros(6, dtype=torch.int32, device=device)
    gated = call("silu_and_mul", x, ids, sorted_token_ids=ids, num_tokens_post_padded=ids[:1])
    assert_refused(gated, "num_tokens_post_padded", num_tokens_post_padded=None)
    assert_refused(gated, "sorted_token_ids", sorted_token_ids=ids[:5])
    assert_refused(call("gather_quantize", x[0], ids, "fp8"), "x", x=x)
    assert_refused(call("quantize_groups", x[0], "fp8"), "row_counts", row_counts=ids[:3])
    assert_refused(call("quantize_groups", x, "fp8"), "swizzled_batched", layout="swizzled_batched")
    assert_refused(call("quantize_groups", x[0, 0], "mxfp8"), "swizzled_batched", layout="swizzled_batched")
    for shape in ((2,), (2, 1), (2, 1, 64)):
        assert_refused(
            call("quantize_groups", x, "nvfp4"), "global_scale", global_scale=x.new_ones(shape).float()
        )
