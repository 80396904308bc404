"""Tensors as checkpoints store them: the decoders, `convert_layout` and `Quantized`."""

import io
import itertools

import pytest
import torch

import quantops
from quantops import Quantized
from tests.support import data, formats
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import OPERATORS, as_tuple, call, check, signature
from tests.support.memory import NewTensors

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


def test_a_flat_scale_with_two_readings_needs_its_layout(device):
    x = weights(device, 128, 128)
    q, scale = quantops.quantize_groups(x, "mxfp4", layout="swizzled")
    with pytest.raises(RuntimeError, match="layout='swizzled'"):
        quantops.dequantize_groups(q, scale, "mxfp4")
    with pytest.raises(RuntimeError, match="convert_layout"):
        quantops.linear(x, q, scale, "mxfp4")
    expected = Quantized.from_float(x, "mxfp4").dequantize()
    assert_same_bytes(quantops.dequantize_groups(q, scale, "mxfp4", layout="swizzled"), expected)


@pytest.mark.parametrize("format", NAMED)
@pytest.mark.parametrize("shape", [(130, 160), (3, 5, 640)])
def test_a_converted_scale_is_what_the_quantizer_gives(device, format, shape):
    rule, x = "nvfp4" if format == "nvfp4" else "ceil", weights(device, *shape)
    layouts = [layout for layout in formats.LAYOUTS if formats.fits(format, layout, rule)]
    results = {layout: check("quantize_groups", x, format, None, layout, rule) for layout in layouts}
    for source, target in itertools.product(sorted(results), repeat=2):
        (converted,) = check("convert_layout", *results[source], format, source, target)
        assert_same_bytes(converted, results[target][1], f"{source} to {target}")
        assert converted.stride() == results[target][1].stride()


def test_a_scale_that_is_no_power_of_two_is_packed_as_nan(device):
    q, scale = torch.zeros(1, 512, dtype=E4M3, device=device), torch.tensor([[1, 3, 0.5, -2]], device=device)
    packed = torch.ops.quantops.convert_layout(q, scale, "fp8", "row", "packed_tma")
    assert list(packed.item().to_bytes(4, "little", signed=True)) == [127, 255, 126, 255]


@pytest.mark.parametrize("format", NAMED)
def test_quantized_holds_what_the_operators_give(device, format):
    x = weights(device, 2, 5, 256).half()
    stored = Quantized.from_float(x, format)
    global_scale = quantops.calculate_nvfp4_global_scale(x).amin(1, True) if format == "nvfp4" else None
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


@pytest.mark.parametrize("shape", [(64, 4096), (4, 16, 4090)], ids=str)
def test_finding_a_global_scale_does_not_copy_the_values(device, shape):
    x = weights(device, *shape)
    with NewTensors() as made:
        stored = Quantized.from_float(x, "nvfp4")
    assert made.total_bytes < x.nbytes / 2
    expected = quantops.calculate_nvfp4_global_scale(x).amin((-2, -1), keepdim=x.dim() == 3)
    assert_same_bytes(stored.global_scale, expected)


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_only_powers_of_two_can_be_packed(device, format):
    x = weights(device, 4, 256)
    exact = Quantized.from_float(x, format)
    with pytest.raises(RuntimeError, match="scale_rule='ceil'"):
        exact.to_layout("packed_tma")
    with pytest.raises(RuntimeError, match="scale_rule='ceil'"):
        quantops.convert_layout(exact.q, exact.scale, format, "row", "packed_tma")
    x[0, 0] = float("nan")
    rounded = Quantized.from_float(x, format, scale_rule="ceil")
    assert_same_bytes(rounded.to_layout("packed_tma").dequantize(), rounded.dequantize())


NVFP4_CALLS = {
    "quantize_groups": lambda x, q, scale: (x,),
    "gather_quantize": lambda x, q, scale: (x, torch.tensor([0], device=x.device)),
    "act_quantize": lambda x, q, scale: (x, "silu"),
    "act_and_mul_quantize": lambda x, q, scale: (x, "silu"),
    "rms_norm_quantize": lambda x, q, scale: (x, None, 1e-6),
    "layer_norm_quantize": lambda x, q, scale: (x, None, 1e-6),
    "add_rms_norm_quantize": lambda x, q, scale: (x, x, None, 1e-6),
    "add_layer_norm_quantize": lambda x, q, scale: (x, x, None, 1e-6),
    "dequantize_groups": lambda x, q, scale: (q, scale),
    "linear": lambda x, q, scale: (x, q, scale),
    "expert_linear": lambda x, q, scale: (x, x.new_zeros(len(x), 1, dtype=torch.int32), q[None], scale[None]),
}


@pytest.mark.parametrize("name", [name for name in OPERATORS if "global_scale" in signature(name).parameters])
def test_functions_require_a_global_scale_and_operators_take_none_for_one(device, name):
    x, one = weights(device, 4, 64), torch.ones((), device=device)
    arguments = *NVFP4_CALLS[name](x, *check("quantize_groups", x, "nvfp4")), "nvfp4"
    function = getattr(quantops, name)
    with pytest.raises(
        RuntimeError, match=rf"quantops::{name}: .*global_scale.*calculate_nvfp4_global_scale"
    ):
        function(*arguments)
    assert_same_results(call(name, *arguments).run(), as_tuple(function(*arguments, global_scale=one)))


def test_a_stored_global_scale_of_none_is_one(device):
    q, scale = check("quantize_groups", weights(device, 4, 64), "nvfp4")
    assert_same_bytes(
        Quantized(q, scale, "nvfp4", 16).dequantize(), *check("dequantize_groups", q, scale, "nvfp4")
    )
