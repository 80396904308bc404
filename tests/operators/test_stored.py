"""Tensors as checkpoints store them: the decoders, `convert_layout` and `Quantized`."""

import io
import itertools
import warnings

import pytest
import torch

import quantops
from quantops import Quantized
from tests.support import data, formats
from tests.support.asserts import assert_same_bytes
from tests.support.calls import call, check

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
NAMED = ("fp8", "int8", "mxfp8", "mxfp4", "nvfp4")


def weights(device, *shape):
    return data.noise(shape, torch.bfloat16, device)


def fp4_values(q):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=q.device)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([q & 15, q >> 4], -1).flatten(-2).long()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, E8M0], ids=str)
def test_narrow_tile_scales_decode_as_their_float32_values(device, dtype):
    q, scale = quantops.quantize_tiles(weights(device, 200, 300))
    narrow = scale.to(dtype)
    assert_same_bytes(quantops.dequantize_tiles(q, narrow), quantops.dequantize_tiles(q, narrow.float()))


@pytest.mark.parametrize("dtype", [torch.int8, FP4], ids=str)
def test_fp4_codes_may_have_any_dtype_of_the_same_bytes(device, dtype):
    q, scale = quantops.quantize_groups(weights(device, 5, 64), "mxfp4")
    expected = quantops.dequantize_groups(q, scale, "mxfp4")
    assert_same_bytes(quantops.dequantize_groups(q.view(dtype), scale.view(E8M0), "mxfp4"), expected)


def test_blocks_of_gpt_oss_decode_as_stored(device):
    q, scale = quantops.quantize_groups(weights(device, 3, 5, 96), "mxfp4")
    expected, blocks = (
        fp4_values(q) * torch.exp2(scale - 127.0).repeat_interleave(32, -1),
        q.view(3, 5, 3, 16),
    )
    decoded = quantops.dequantize_groups(blocks, scale, "mxfp4", out_dtype=torch.float32)
    assert torch.equal(decoded, expected.view(3, 5, 3, 32))


def test_a_flat_scale_with_two_readings_warns_unless_the_layout_is_given(device):
    q, scale = quantops.quantize_groups(weights(device, 128, 128), "mxfp4", layout="swizzled")
    with pytest.warns(UserWarning, match="layout"):
        quantops.dequantize_groups(q, scale, "mxfp4")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantops.dequantize_groups(q, scale, "mxfp4", layout="row")


@pytest.mark.parametrize("format", NAMED)
@pytest.mark.parametrize("shape", [(130, 160), (3, 5, 640)])
def test_a_converted_scale_is_what_the_quantizer_gives(device, format, shape):
    rule, x = "nvfp4" if format == "nvfp4" else "ceil", weights(device, *shape)
    layouts = [layout for layout in formats.LAYOUTS if formats.fits(format, layout, rule)]
    results = {layout: quantops.quantize_groups(x, format, None, layout, rule) for layout in layouts}
    for source, target in itertools.product(sorted(results), repeat=2):
        (converted,) = check("convert_layout", *results[source], format, source, target)
        assert_same_bytes(converted, results[target][1], f"{source} to {target}")
        assert converted.stride() == results[target][1].stride()


def test_a_scale_that_is_no_power_of_two_is_packed_as_nan(device):
    q, scale = torch.zeros(1, 512, dtype=E4M3, device=device), torch.tensor([[1, 3, 0.5, -2]], device=device)
    packed = quantops.convert_layout(q, scale, "fp8", "row", "packed_tma")
    assert list(packed.item().to_bytes(4, "little", signed=True)) == [127, 255, 126, 255]


@pytest.mark.parametrize("format", NAMED)
def test_quantized_holds_what_the_operators_give(device, format):
    x = weights(device, 2, 5, 256).half()
    stored = Quantized.from_float(x, format)
    global_scale = quantops.calculate_nvfp4_global_scale(x).amin() if format == "nvfp4" else None
    q, scale = quantops.quantize_groups(x, format, global_scale=global_scale)
    expected = quantops.dequantize_groups(q, scale, format, None, "row", global_scale, torch.float16)
    assert (stored.shape, stored.dtype) == (x.shape, x.dtype)
    file = io.BytesIO()
    torch.save(stored, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for same in (stored, loaded, stored.to_layout("column_tma"), stored.to_layout("column").to("cpu")):
        assert_same_bytes(same.dequantize(), expected)


@pytest.mark.parametrize(
    ("format", "layout"), [("fp8", "column_tma"), ("mxfp8", "packed_tma"), ("nvfp4", "swizzled")]
)
def test_empty_gives_buffers_with_the_strides_of_results(device, format, layout):
    buffers = Quantized.empty((5, 384), format, layout=layout, device=device)
    quantizer = call(
        "quantize_groups", weights(device, 5, 384), format, None, layout, None, buffers.global_scale
    )
    quantizer.run_out([buffers.q, buffers.scale])
    for buffer, result in zip((buffers.q, buffers.scale), quantizer.run(), strict=True):
        assert_same_bytes(buffer, result)
        assert buffer.stride() == result.stride()
    assert buffers.to("meta").scale.stride() == buffers.scale.stride()


def test_quantized_passes_through_compile_and_export(device):
    class Decode(torch.nn.Module):
        def forward(self, stored):
            return stored.dequantize()

    stored, file = Quantized.from_float(weights(device, 4, 64), "nvfp4"), io.BytesIO()
    torch.export.save(torch.export.export(Decode(), (stored,)), file)
    for run in (
        torch.compile(Decode(), fullgraph=True, backend="aot_eager"),
        torch.export.load(file).module(),
    ):
        assert_same_bytes(run(stored), stored.dequantize())


@pytest.mark.parametrize("value", [float("nan"), float("inf")], ids=str)
def test_the_found_global_scale_follows_the_finite_values_beside_one_that_is_not(device, value):
    x = weights(device, 2, 64)
    x[:, 0] = 0
    expected = Quantized.from_float(x, "nvfp4").dequantize()
    x[:, 0] = value
    decoded = Quantized.from_float(x, "nvfp4").dequantize()
    assert decoded[:, :16].isnan().all() and torch.equal(decoded[:, 16:], expected[:, 16:])


def test_zeros_stay_zeros_under_the_found_global_scale(device):
    assert (Quantized.from_float(torch.zeros(2, 32, device=device), "nvfp4").dequantize() == 0).all()


def test_to_takes_no_dtype():
    with pytest.raises(TypeError, match="device"):
        Quantized.from_float(torch.ones(2, 32), "fp8").to(torch.bfloat16)


def test_linear_warns_of_a_flat_scale_that_may_be_swizzled(device):
    q, scale = quantops.quantize_groups(weights(device, 128, 128), "mxfp4", layout="swizzled")
    with pytest.warns(UserWarning, match="quantops::linear.*swizzled"):
        quantops.linear(weights(device, 1, 128), q, scale, "mxfp4")
