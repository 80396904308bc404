"""`Quantized.from_checkpoint` against the libraries that write checkpoints, and their own decoders."""

import json

import pytest
import torch

from quantops import Quantized
from tests.checkpoints import writers
from tests.checkpoints.writers import assert_reads, assert_refused, layer, read

pytestmark = pytest.mark.interop

PRESETS = {
    "NVFP4A16": "nvfp4-pack-quantized",
    "MXFP4A16": "mxfp4-pack-quantized",
    "MXFP8A16": "mxfp8-quantized",
    "FP8": "float-quantized",
    "FP8_DYNAMIC": "float-quantized",
    "FP8_BLOCK": "float-quantized",
    "W8A8": "int-quantized",
    "W4AFP8": "naive-quantized",
    "W4A16": "pack-quantized",
    "W4A16_ASYM": "pack-quantized",
}


def compress(preset, format, weight):
    """The stored tensors, the library's decoding of them, and its config."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    compressor, scheme = (
        BaseCompressor.get_value_from_registry(format),
        preset_name_to_scheme(preset, ["Linear"]),
    )
    tile = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (128, 128)}.get(
        scheme.weights.strategy, (1, scheme.weights.group_size)
    )
    tiles = weight.unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
    given = (
        {"weight_global_scale": generate_gparam(weight.min(), weight.max())} if preset == "NVFP4A16" else {}
    )
    scale, zero_point = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, *given.values()
    )
    given |= {"weight": weight, "weight_scale": scale.flatten() if preset == "FP8" else scale}
    if not scheme.weights.symmetric:
        given["weight_zero_point"] = zero_point
    stored = compressor.compress(given, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    return stored, compressor.decompress(stored, scheme)["weight"].bfloat16(), config


@pytest.mark.parametrize(("preset", "format"), PRESETS.items())
def test_what_compressed_tensors_wrote_is_read_with_any_form_of_config(device, preset, format):
    from transformers import CompressedTensorsConfig

    stored, expected, config = compress(preset, format, writers.noise(384, 512).bfloat16())
    as_json = json.loads(config.model_dump_json())
    with pytest.raises(TypeError, match="drops the checkpoint's transform_config"):
        Quantized.from_checkpoint({}, "layer", CompressedTensorsConfig(**as_json))
    for each in (None, config, as_json):
        assert torch.equal(read(layer(device, **stored), each).dequantize().cpu(), expected)


def test_packed_int8_needs_its_config():
    stored, expected, config = compress("W8A16", "pack-quantized", writers.noise(8, 128))
    assert torch.equal(read(layer(**stored), config).dequantize(), expected)
    assert_refused("other than INT4", layer(**stored))


@pytest.mark.parametrize("location", ["input", "output"])
def test_an_online_hadamard_transform_is_refused_from_its_key_or_its_config(location):
    from compressed_tensors.transform import (
        TransformArgs,
        TransformConfig,
        TransformScheme,
        apply_transform_config,
    )

    model = torch.nn.ModuleDict({"up": torch.nn.Linear(64, 64, bias=False)})
    scheme = TransformScheme(type="hadamard", apply=[TransformArgs(targets="Linear", location=location)])
    transforms = TransformConfig(config_groups={"R": scheme})
    apply_transform_config(model, transforms)
    stored, _, config = compress("FP8_DYNAMIC", "float-quantized", model.up.weight.detach())
    assert_refused(f"online transform.*R_{location}", model.state_dict() | layer(**stored))
    assert_refused(
        "online transform", layer(**stored), config.to_dict() | {"transform_config": transforms.model_dump()}
    )


def test_config_objects_of_transformers():
    from transformers import FbgemmFp8Config, FineGrainedFP8Config

    q, scale, expected = writers.eight_bit((384, 512), (256, 256))
    assert_reads(
        expected, layer(weight=q, weight_scale_inv=scale), FineGrainedFP8Config(weight_block_size=(256, 256))
    )
    q, scale, expected = writers.eight_bit((6, 64), (1, 64))
    assert_reads(expected, layer(weight=q, weight_scale=scale), FbgemmFp8Config())


def test_what_diffusers_wrote_for_black_forest_labs():
    from diffusers.quantizers.bfl import utils
    from diffusers.quantizers.quantization_config import BFLQuantizationConfig

    q, scale = utils.quantize_fp8r(writers.noise(128, 128))
    assert_reads(
        utils.dequantize_fp8r(q, scale), layer(weight=q, weight_scale=scale), BFLQuantizationConfig()
    )
    q, scale, multiplier = utils.quantize_nvfp4(writers.noise(128, 128))
    for config in (None, BFLQuantizationConfig()):
        ours = read(layer(weight=q, weight_scale=scale, weight_scale_2=multiplier), config).dequantize(
            torch.float32
        )
        torch.testing.assert_close(ours, utils.dequantize_nvfp4(q, scale, multiplier), rtol=2**-21, atol=0)


@pytest.mark.parametrize("is_comfyui", [False, True])
def test_an_open_safetensors_file(tmp_path, is_comfyui):
    from safetensors import safe_open
    from safetensors.torch import save_file

    q, scale, expected = writers.eight_bit((128, 256), (1, 32), e8m0=True)
    header = {"_quantization_metadata": json.dumps({"layers": {"up": {"format": "mxfp8"}}})}
    tensors = layer(weight=q, weight_scale=writers.swizzled(scale) if is_comfyui else scale)
    save_file(tensors, tmp_path / "model.safetensors", header if is_comfyui else None)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert_reads(expected, file)


def test_swizzled_scales_of_trained_weights_are_noticed_and_plain_ones_are_not():
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), "pt") as file:
        weights = [
            file.get_tensor(name)[:128, :512] for name in list(file.keys()) if name.endswith("_proj.weight")
        ]
    assert len(weights) == 210
    for weight in weights:
        ours = Quantized.from_float(weight, "nvfp4")
        tensors = layer(weight=ours.q, weight_scale=ours.scale, weight_scale_2=1 / ours.global_scale)
        assert read(tensors).scale is ours.scale
        assert_refused("swizzled", tensors | layer(weight_scale=writers.swizzled(ours.scale)))
