"""Views that are addressed in place, merged or transposed give the results of contiguous tensors."""

import itertools

import pytest
import torch

from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, check
from tests.support.catalog import E4M3
from tests.support.convert import as_bits
from tests.support.memory import Guarded
from tests.support.process import run_in_new_process

SHAPE = (2, 3, 5)


def strides_of_rows(width):
    """One to four strides, with rows that are adjacent at each depth."""
    for order in itertools.permutations(range(3)):
        for gaps in ((0, 0, 0), (0, 16, 0), (0, 0, 32), (16, 16, 16), (0, 3, 0)):
            strides, step = [0] * 3, width
            for dim, gap in zip(order, gaps, strict=True):
                strides[dim] = step + gap
                step = strides[dim] * SHAPE[dim]
            yield (*strides, 1)


def calls_on(x, device):
    weight = data.noise(x.shape[-1:], x.dtype, device, 1)
    per_batch = data.noise((2, 1, 1, 1), torch.float32, device, 2).abs()
    return [
        call("add_rms_norm", x, x, weight, 1e-6),
        call("add_rms_norm_quantize", x, x, weight, 1e-6, "fp8", -1),
        call("rms_norm_quantize", x, weight, 1e-6, "nvfp4"),
        call("act_quantize", x, "silu", "int8", 16),
        call("act_and_mul_quantize", x, "swiglu_oai", "fp8"),
        call("residual_gate_add", x, x, per_batch),
        call("quantize", x, per_batch),
        call("quantize_groups", x, "mxfp4"),
        call("quantize_groups", x, "fp8", -1),
        call("quantize_tiles", x, 2, 16),
        *(call("dynamic_quantize_asymmetric", x, dims) for dims in ([], [3], [2, 3], [0, 3], [1], [0, 1, 2])),
    ]


@pytest.mark.parametrize("width", [8, 128, 1024])
def test_rows_with_several_strides_as_inputs_and_buffers(device, width):
    values = data.noise((*SHAPE, width), torch.bfloat16, device)
    expected = [each.check() for each in calls_on(values, device)]
    for number, strides in enumerate(strides_of_rows(width)):
        x = Guarded(values.shape, values.dtype, device, strides).tensor.copy_(values)
        for each, results in zip(calls_on(x, device), expected, strict=True):
            assert_same_results(each.run(), results, repr(each))
            buffers = [
                Guarded(
                    r.shape,
                    r.dtype,
                    device,
                    [*strides_of_rows(r.shape[-1])][number] if r.shape[:-1] == SHAPE else None,
                )
                for r in results
            ]
            each.run_out([buffer.tensor for buffer in buffers])
            assert_same_results([buffer.tensor for buffer in buffers], results, f"buffers of {each}")
            for buffer in buffers:
                buffer.assert_guards_intact(f"a buffer of {each}")


def test_norms_of_head_slices_in_place(device):
    qkv, weight = (
        data.noise((7, 12, 128), torch.bfloat16, device),
        data.noise((128,), torch.bfloat16, device, 1),
    )
    expected = qkv.clone()
    (expected[:, 2:9],) = check("rms_norm", qkv[:, 2:9].contiguous(), weight, 1e-6)
    call("rms_norm", qkv[:, 2:9], weight, 1e-6).run_out([qkv[:, 2:9]])
    assert_same_bytes(qkv, expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_every_order_of_four_dimensions(device, order):
    for shape, dtype in (((2, 16, 24, 32), torch.bfloat16), ((17, 3, 19, 18), torch.float32)):
        x = data.noise(shape, dtype, device).permute(order)
        gate = data.noise((x.shape[1], 1, 1), dtype, device, 1)
        (q,) = check("quantize", x, gate)
        check("dequantize", torch.empty_like(x, dtype=q.dtype).copy_(q), gate)
        (expected,) = check("residual_gate_add", x, x, gate)
        call("residual_gate_add", x, x, gate).run_out([x])
        assert_same_bytes(x, expected)


@pytest.mark.parametrize(
    "dims", [dims for n in range(1, 5) for dims in itertools.combinations(range(5), n)], ids=str
)
def test_every_choice_of_reduced_axes(device, dims):
    x = data.noise((3, 5, 2, 7, 16), torch.float16, device)
    check("dynamic_quantize_symmetric", x, list(dims), out_dtype=E4M3)
    check("dynamic_quantize_asymmetric", x[..., 3:], list(dims))


def test_a_long_rows_norm_does_not_depend_on_how_many_there_are(device):
    x, weight = data.noise((80, 50001), torch.float32, device), data.noise((50001,), torch.float32, device, 1)
    (many,), (few,) = check("rms_norm", x, weight, 1e-6), check("rms_norm", x[3:5], weight, 1e-6)
    assert torch.equal(as_bits(few), as_bits(many[3:5]))


def quantize_two_long_rows():
    def peak():
        with open("/proc/self/status") as status:
            return 1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1])

    x = torch.ones(2, 20_000_000, dtype=torch.bfloat16)
    before = peak()
    results = call("dynamic_quantize_symmetric", x, [0]).run()
    assert peak() - before < 1.5 * sum(result.nbytes for result in results)


def test_scales_down_short_columns_take_no_scratch_on_cpu():
    run_in_new_process(quantize_two_long_rows)
