"""RMS norms, with and without the residual."""

import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, check
from tests.support.formats import LARGE_SHAPES, WIDTHS, rows_for
from tests.support.memory import place

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)


def operands(shape, dtype, device, weight_dtype=None):
    x, residual = (data.noise(shape, dtype, device, seed) for seed in (1, 2))
    return x, residual, data.noise(shape[-1:], weight_dtype or dtype, device, 3)


@each_dtype
def test_widths(device, dtype):
    for index, width in enumerate(WIDTHS):
        x, residual, weight = operands(
            (rows_for(width), width), dtype, device, torch.float32 if index % 2 else None
        )
        output, total = call("add_rms_norm", x, residual, weight, 1e-6).check_out()
        assert_same_bytes(quantops.rms_norm(total, weight, 1e-6), output, f"width {width}")


@each_dtype
def test_large_input(device, dtype):
    x, residual, weight = operands(LARGE_SHAPES[0], dtype, device)
    output, total = check("add_rms_norm", x, residual, weight, 1e-5)
    assert_same_bytes(quantops.rms_norm(total, weight, 1e-5), output)


@each_dtype
def test_a_row_sums_in_one_order_whatever_its_batch_sink_and_alignment(device, dtype):
    # Float32 output shows a sum that is one ulp off; 16-bit output needs many elements to show it.
    for width in WIDTHS:
        x = data.noise((max(2, min(4097, 2**22 // width)), width), dtype, device, 1)
        weight = data.noise((width,), dtype, device, 3)
        batch = quantops.rms_norm(x, weight, 1e-6)
        for rows in (slice(-1, None), slice(0, 17)):
            assert_same_bytes(quantops.rms_norm(x[rows], weight, 1e-6), batch[rows], f"width {width}")
        pieces = torch.cat([quantops.rms_norm(piece, weight, 1e-6) for piece in x.chunk(32)])
        assert_same_bytes(pieces, batch, f"width {width}, in pieces")
        added, _ = quantops.add_rms_norm(x, torch.full_like(x, -0.0), weight, 1e-6)
        assert_same_bytes(added, batch, f"width {width}, with a residual")
        fused = quantops.rms_norm_quantize(x, weight, 1e-6, "int8", 16)
        assert_same_results(fused, quantops.quantize_groups(batch, "int8", 16), f"width {width}, fused")
        for placement in ("misaligned", "odd_rows"):
            moved = quantops.rms_norm(place(x, placement), place(weight, placement), 1e-6)
            assert_same_bytes(moved, batch, f"width {width}, {placement}")


@each_dtype
def test_magnitudes_and_eps(device, dtype):
    exponents = torch.arange(-24, 10) if dtype == torch.float16 else torch.arange(-50, 50)
    x, _, weight = operands((len(exponents), 520), torch.float32, device)
    x = (x * torch.exp2(exponents.to(device))[:, None]).to(dtype)
    for eps in (0.0, 1e-30, 1e-6, 1.0, 1e20):
        check("rms_norm", x, weight, eps)


@each_dtype
def test_a_long_constant_row_does_not_drift(device, dtype):
    for width in (7168, 70001, 300000):
        x = torch.full((2, width), 1.1, dtype=dtype, device=device)
        x[1, 0] = 4000
        check("rms_norm", x, torch.ones(width, device=device), 0.0)


@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
def test_sum_is_exact_over_every_value(device, dtype):
    values = data.every_value(dtype, device).view(-1, 128)
    _, noise, weight = operands(values.shape, dtype, device)
    for residual in (noise, values.flip(1), -values, values.roll(3, 0)):
        check("add_rms_norm", values, residual, weight, 1e-6)


@each_dtype
def test_zero_rows_give_zeros_and_nan_fills_only_its_row(device, dtype):
    x, _, weight = operands((3, 256), dtype, device)
    x[0], x[1, 200] = 0, float("nan")
    (output,) = check("rms_norm", x, weight, 1e-6)
    assert (output[0] == 0).all() and output[1].isnan().all() and output[2].isfinite().all()


@each_dtype
def test_in_place(device, dtype):
    for width in (7, 256, 3420, 7168, 40000, 70001):
        x, residual, weight = operands((3, width), dtype, device)
        for norm, written in (
            (call("add_rms_norm", x, residual, weight, 1e-6), ("x", "residual")),
            (call("add_rms_norm", x, residual, weight, 1e-6), ("residual", "x")),
            (call("rms_norm", x, weight, 1e-6), ("x",)),
        ):
            copy = norm.map_tensors(torch.clone)
            copy.run_out([copy.arguments[name] for name in written])
            for name, expected in zip(written, norm.run(), strict=True):
                assert_same_bytes(copy.arguments[name], expected, f"{name} of {norm}")
