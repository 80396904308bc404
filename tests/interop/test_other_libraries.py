"""Byte-for-byte agreement with torchao and compressed-tensors on a real model's weights.

The weights are those of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), downloaded on first use. The
other libraries are imported inside the tests, so that `-m "not interop"` works without them.
"""

import pytest
import torch

import quantops
from tests.support.asserts import assert_same_bytes
from tests.support.convert import as_bits

pytestmark = pytest.mark.interop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 14, 29)


@pytest.fixture(scope="module")
def weights():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    prefixes = tuple(f"model.layers.{layer}." for layer in LAYERS)
    matrices = {
        name: tensor for name, tensor in tensors.items() if name.startswith(prefixes) and tensor.dim() == 2
    }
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
