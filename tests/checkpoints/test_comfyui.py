"""ComfyUI's markers."""

import json

import pytest
import torch

from quantops import Quantized
from tests.checkpoints import writers
from tests.checkpoints.writers import OpenFile, assert_reads, assert_refused, comfy_marker, layer


def stored_as(format, shape):
    if format == "nvfp4":
        q, scale, values = writers.nvfp4(shape)
        high_first = q % 16 * 16 + q // 16
        scales = {"weight_scale": writers.swizzled(scale), "weight_scale_2": torch.tensor(0.25)}
        return {"weight": high_first, **scales}, values / 4
    if format == "mxfp8":
        q, scale, values = writers.eight_bit(shape, (1, 32), e8m0=True)
        return {"weight": q, "weight_scale": writers.swizzled(scale).view(writers.E8M0)}, values
    if format == "int8_tensorwise":
        q, scale, values = writers.eight_bit(shape, (1, shape[1]), torch.int8)
        return {"weight": q, "weight_scale": scale}, values
    q, scale, values = writers.eight_bit(shape, shape, getattr(torch, format))
    return {"weight": q, "weight_scale": scale.reshape(())}, values


@pytest.mark.parametrize("shape", [(256, 256), (160, 96)])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "float8_e4m3fn", "float8_e5m2", "int8_tensorwise"])
def test_the_marker_is_read_from_a_tensor_or_the_header(device, format, shape):
    tensors, expected = stored_as(format, shape)
    marker = {"format": format, "full_precision_matrix_mult": True, "convrot": False}
    assert_reads(expected, layer(device, **tensors, comfy_quant=comfy_marker(**marker)))
    header = {"_quantization_metadata": json.dumps({"layers": {"up": marker}})}
    assert_reads(expected, OpenFile(layer(device, **tensors), header))


def test_the_header_may_leave_out_the_models_prefix():
    tensors, expected = stored_as("nvfp4", (128, 64))
    header = {"_quantization_metadata": json.dumps({"layers": {"up": {"format": "nvfp4"}}})}
    file = OpenFile({f"model.diffusion_model.up.{key}": value for key, value in tensors.items()}, header)
    assert torch.equal(
        Quantized.from_checkpoint(file, "model.diffusion_model.up").dequantize(torch.float32), expected
    )


def test_the_marker_outranks_a_config_from_before_the_conversion():
    tensors, expected = stored_as("nvfp4", (128, 64))
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert_reads(expected, layer(**tensors, comfy_quant=comfy_marker(format="nvfp4")), config)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_the_bias_shows_which_rows_are_padding(device, format):
    tensors, expected = stored_as(format, (32, 64))
    tensors["weight"].view(torch.uint8)[20:] = 0
    marked = layer(device, **tensors, bias=torch.ones(20), comfy_quant=comfy_marker(format=format))
    assert_reads(expected[:20], marked)


@pytest.mark.parametrize(
    ("marker", "cause"),
    [
        (comfy_marker(format="int8_tensorwise", convrot=True), "convrot"),
        (comfy_marker(format="int8_tensorwise", params={"convrot": True}), "convrot"),
        (comfy_marker(format="int8_tensorwise", smoothed=True), "smoothed"),
        (comfy_marker(format="convrot_w4a4"), "convrot_w4a4"),
        (comfy_marker(format="asym_w4a8_int8"), "asym_w4a8_int8"),
        (comfy_marker(format="float8_e4m3fn"), "needs codes of"),
        (comfy_marker(per_row=True), "format 'None'"),
        (comfy_marker(format="nvfp4")[:-1], "not JSON"),
    ],
)
def test_other_markers_are_refused(marker, cause):
    assert_refused(cause, layer(**stored_as("int8_tensorwise", (16, 256))[0], comfy_quant=marker))
