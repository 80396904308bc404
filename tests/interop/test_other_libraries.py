"""Byte-for-byte agreement with torchao and compressed-tensors on a real model's weights.

The weights are those of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), downloaded on first use. The
other libraries are imported inside the tests, so that `-m "not interop"` works without them.
"""

from dataclasses import replace

import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_bytes
from tests.support.convert import as_bits

pytestmark = pytest.mark.interop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 14, 29)


@pytest.fixture(scope="module")
def all_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}


@pytest.fixture(scope="module")
def weights(all_weights):
    matrices = {name: tensor for name, tensor in all_weights.items() if int(name.split(".")[2]) in LAYERS}
    assert len(matrices) == 7 * len(LAYERS)
    return matrices


@pytest.mark.parametrize(("rule", "mode"), [("ceil", "rceil"), ("floor", "floor"), ("even", "even")])
@pytest.mark.parametrize(
    ("format", "element"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)]
)
def test_mx_formats_equal_torchao(device, weights, format, element, rule, mode):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    for name, weight in weights.items():
        their_scale, their_q = map(as_bits, to_mx(weight, element, 32, ScaleCalculationMode(mode)))
        q, scale = quantops.quantize_groups(weight.to(device), format, scale_rule=rule)
        assert_same_bytes(as_bits(q), their_q, f"codes of {name}")
        assert_same_bytes(scale, their_scale, f"scales of {name}")
        _, swizzled = quantops.quantize_groups(weight.to(device), format, layout="swizzled", scale_rule=rule)
        assert_same_bytes(swizzled, to_blocked(their_scale).flatten(), f"swizzled scales of {name}")


def test_nvfp4_equals_compressed_tensors(device, weights):
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    for name, weight in weights.items():
        weight = weight.float()
        groups, global_scale = weight.unflatten(1, (-1, 16)), generate_gparam(weight.min(), weight.max())
        their_scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme, global_scale)
        their_q = pack_fp4_to_uint8(quantize(weight, their_scale, None, scheme, global_scale=global_scale))
        q, scale = quantops.quantize_groups(weight.to(device), "nvfp4", global_scale=global_scale.to(device))
        assert_same_bytes(scale, their_scale.to(torch.float8_e4m3fn), f"scales of {name}")
        assert_same_bytes(q, their_q, f"codes of {name}")


@pytest.mark.parametrize(
    ("format", "rule", "hadamard", "expected"),
    [
        ("nvfp4", None, None, 0.00897),
        ("nvfp4", "four_over_six", None, 0.00755),
        ("nvfp4", "search", None, 0.00661),
        ("nvfp4", None, 16, 0.00907),
        ("mxfp4", "ceil", None, 0.01414),
        ("mxfp4", "search", None, 0.01288),
        ("mxfp4", "search", 32, 0.01255),
    ],
)
def test_relative_error_is_that_of_a_prototype_in_plain_torch(
    device, all_weights, format, rule, hadamard, expected
):
    error = squares = 0
    for weight in all_weights.values():
        weight = weight.to(device, torch.float32)
        weight = quantops.hadamard_transform(weight, hadamard) if hadamard else weight
        error += (
            (quantops.Quantized.from_float(weight, format, scale_rule=rule).dequantize() - weight)
            .square()
            .sum()
            .item()
        )
        squares += weight.square().sum().item()
    assert error / squares == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("format", "rule"), [("nvfp4", "four_over_six"), ("nvfp4", "search"), ("mxfp4", "search")]
)
def test_other_libraries_decode_searched_scales_to_our_values(device, weights, format, rule):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from torchao.prototype.mx_formats.mx_tensor import to_dtype
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    compressor = BaseCompressor.get_value_from_registry(f"{format}-pack-quantized")
    scheme = preset_name_to_scheme(f"{format.upper()}A16", ["Linear"])
    for name, weight in weights.items():
        # The others multiply where we divide, which is the same for a power of two.
        usual = quantops.calculate_nvfp4_global_scale(weight).amin()
        global_scale = usual.log2().floor().exp2().to(device) if format == "nvfp4" else None
        ours = quantops.Quantized.from_float(weight.to(device), format, None, "row", rule, global_scale).to(
            "cpu"
        )
        stored = {"weight_packed": ours.q, "weight_scale": ours.scale}
        if format == "nvfp4":
            stored["weight_global_scale"] = ours.global_scale[None]
            of_torchao = NVFP4Tensor(
                ours.q, ours.scale, 16, torch.bfloat16, 1 / ours.global_scale
            ).dequantize(torch.bfloat16)
        else:
            of_torchao = to_dtype(
                ours.q, ours.scale.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2, 32, torch.bfloat16
            )
        assert torch.equal(of_torchao, ours.dequantize()), name
        assert torch.equal(compressor.decompress(stored, scheme)["weight"], ours.dequantize()), name


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("group_size", "rule"), [(64, "exact"), (32, "search"), (-1, "search")])
def test_compressed_tensors_decodes_our_int4_to_our_values(
    device, weights, group_size, rule, dtype, has_zero_points
):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    strategy = {"strategy": "channel"} if group_size == -1 else {"group_size": group_size}
    arguments = QuantizationArgs(num_bits=4, symmetric=not has_zero_points, **strategy)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    for name, weight in list(weights.items())[:7]:
        ours = quantops.Quantized.from_float(weight.to(device, dtype), "int4", group_size, scale_rule=rule)
        stored = {
            "weight_packed": ours.q.view(torch.int32).cpu(),
            "weight_scale": ours.scale.cpu(),
            "weight_shape": torch.tensor(weight.shape),
        }
        if has_zero_points:
            nibbles = data.random_bytes(ours.scale.shape, torch.uint8, device) & 15
            ours = replace(ours, zero_point=nibbles)
            stored["weight_zero_point"] = pack_to_int32(nibbles.cpu().to(torch.int8) - 8, 4, packed_dim=0)
        theirs = BaseCompressor.get_value_from_registry("pack-quantized").decompress(stored, scheme)["weight"]
        assert_same_bytes(theirs, ours.dequantize(), name)
