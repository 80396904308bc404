"""With a config, it says how a weight is stored, and the shapes are only checked."""

import json
from types import SimpleNamespace

import pytest
import torch

import quantops
from quantops import Quantized
from tests.checkpoints import writers
from tests.checkpoints.writers import OpenFile, assert_reads, assert_refused, compressed_tensors_config, layer


def modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **fields}


def quark(*stages, **fields):
    weight = stages[0] if len(stages) == 1 else list(stages)
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, **fields}


def quark_fp4(group_size, scale_format):
    return {
        "dtype": "fp4",
        "qscheme": "per_group",
        "ch_axis": -1,
        "group_size": group_size,
        "scale_format": scale_format,
    }


QUARK_ROWS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}
QUARK_GLOBAL = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True}
MISTRAL_BLOCKS = {
    "qformat_weight": "fp8_e4m3",
    "qscheme_weight": "BLOCK",
    "block_size_out": 96,
    "block_size_in": 128,
}
FP8_CONFIGS = [
    ((1, 96), "weight_scale", compressed_tensors_config(strategy="group", group_size=96)),
    ((1, 96), "weight_scale", compressed_tensors_config(group_size=96)),
    ((256, 256), "weight_scale", compressed_tensors_config(strategy="block", block_structure=[256, 256])),
    ((96, 128), "weight_scale", compressed_tensors_config(strategy="block", block_structure="96x128")),
    ((384, 192), "weight_scale", compressed_tensors_config(strategy="tensor")),
    ((256, 256), "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": [256, 256]}),
    ((128, 128), "scale", {"quant_method": "fp8", "weight_block_size": (128, 128)}),
    ((384, 192), "weight_scale", {"quant_method": "fp8", "weight_block_size": None}),
    ((96, 128), "qscale_weight", MISTRAL_BLOCKS),
    ((384, 192), "qscale_weight", {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}),
    ((1, 192), "weight_scale", {"quant_method": "fbgemm_fp8"}),
    ((1, 192), "weight_scale", {"quant_method": "bfl"}),
    ((384, 192), "weight_scale", modelopt("FP8")),
    ((1, 192), "weight_scale", modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    (
        (128, 128),
        "weight_scale",
        {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8_PB_WO"}},
    ),
    (
        (96, 96),
        "weight_scale",
        modelopt("MIXED_PRECISION", quantized_layers={"up": modelopt("FP8_PB_WO", group_size=96)}),
    ),
    ((1, 192), "weight_scale", quark(QUARK_ROWS)),
    (
        (1, 192),
        "weight_scale",
        quark(quark_fp4(32, "e8m0"), layer_quant_config={"u*": {"weight": QUARK_ROWS}}),
    ),
    (
        (1, 192),
        "weight_scale",
        {"quant_method": "quark", "quant_config": SimpleNamespace(to_dict=lambda: quark(QUARK_ROWS))},
    ),
    (
        (96, 128),
        "weight_scale",
        quark({"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [96, 128]}),
    ),
]


@pytest.mark.parametrize(("tile", "key", "config"), FP8_CONFIGS)
def test_the_config_gives_the_tile_and_other_scales_are_refused(device, tile, key, config):
    q, scale, expected = writers.eight_bit((384, 192), tile)
    assert_reads(expected, layer(device, weight=q, **{key: scale}), config)
    assert_refused("scales", layer(weight=q, **{key: torch.ones(7, 5)}), config)


@pytest.mark.parametrize(
    "config",
    [
        compressed_tensors_config(strategy="group", group_size=32),
        {"quant_method": "mxfp8"},
        modelopt("MXFP8"),
    ],
)
def test_mxfp8_with_a_short_last_group(device, config):
    q, scale, expected = writers.eight_bit((6, 240), (1, 32), e8m0=True)
    assert assert_reads(expected, layer(device, weight=q, weight_scale=scale), config).format == "mxfp8"


@pytest.mark.parametrize(
    ("tile", "config"),
    [
        ((4, 32), compressed_tensors_config(type="int", strategy="block", block_structure=[4, 32])),
        ((1, 32), compressed_tensors_config(type="int", num_bits=4, strategy="group", group_size=32)),
        ((1, 64), modelopt("W8A16")),
        ((1, 64), quark(QUARK_ROWS | {"dtype": "int8"})),
    ],
)
def test_int8(device, tile, config):
    q, scale, expected = writers.eight_bit((6, 64), tile, torch.int8)
    assert_reads(expected, layer(device, weight=q, weight_scale=scale), config)


@pytest.mark.parametrize("config", [modelopt("MXFP4"), quark(quark_fp4(32, "e8m0"))])
def test_mxfp4_whose_scales_are_too_small_to_be_believed_without_a_config(device, config):
    q, scale, values = writers.mxfp4((6, 64))
    assert_reads(values * 2**-40, layer(device, weight=q, weight_scale=scale - 40), config)


@pytest.mark.parametrize(
    ("group", "config"),
    [
        (16, modelopt("NVFP4")),
        (32, modelopt("W4A8_NVFP4_FP8", group_size=32)),
        (32, modelopt("NVFP4", config_groups={"group_0": {"weights": {"group_size": 32}}})),
        (16, quark(quark_fp4(16, "float32"), QUARK_GLOBAL)),
        (16, {"quant_method": "bfl"}),
    ],
)
def test_nvfp4(device, group, config):
    q, scale, values = writers.nvfp4((128, 128), group)
    assert_reads(
        values / 4, layer(device, weight=q, weight_scale=scale, weight_scale_2=torch.tensor(0.25)), config
    )


@pytest.mark.parametrize("shape", [(128, 128), (48, 96)])
def test_modelopts_swizzled_export_is_refused_until_the_config_names_it(device, shape):
    q, scale, values = writers.nvfp4(shape)
    tensors = layer(device, weight=q, weight_scale=writers.swizzled(scale), weight_scale_2=torch.ones(()))
    assert_refused("swizzled.*enable_swizzle_layout", tensors, modelopt("NVFP4"))
    assert_reads(values, tensors, modelopt("NVFP4", enable_swizzle_layout=True))


@pytest.mark.parametrize("shape", [(128, 64), (256, 512)], ids=str)
def test_uniform_weights_hide_the_order_of_their_scales_so_the_config_has_to_name_it(device, shape):
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 0.5
    ours = quantops.Quantized.from_float(uniform, "nvfp4", global_scale=torch.tensor(4096.0))
    for is_swizzled, scale in ((False, ours.scale), (True, writers.swizzled(ours.scale))):
        tensors = layer(device, weight=ours.q, weight_scale=scale, weight_scale_2=1 / ours.global_scale)
        for config in (None, modelopt("NVFP4")):
            assert_refused("swizzled.*enable_swizzle_layout", tensors, config)
        assert_reads(ours.dequantize(), tensors, modelopt("NVFP4", enable_swizzle_layout=is_swizzled))


def test_scales_that_are_the_same_in_both_orders_are_read(device):
    q, scale = torch.full((128, 32), 0x77, dtype=torch.uint8), torch.ones(128, 4).to(writers.E4M3)
    tensors = layer(device, weight=q, weight_scale=scale, weight_scale_2=torch.ones(()))
    assert_reads(torch.full((128, 64), 6.0), tensors, modelopt("NVFP4"))


def test_modelopts_copy_of_comfyuis_header_does_not_swap_the_nibbles():
    q, scale, values = writers.nvfp4((128, 128))
    header = {
        "quantization_config": json.dumps(modelopt("NVFP4")),
        "_quantization_metadata": json.dumps({"layers": {"up": {"format": "nvfp4"}}}),
    }
    file = OpenFile(layer(weight=q, weight_scale=scale, weight_scale_2=torch.ones(())), header)
    assert_refused("enable_swizzle_layout", file)
    assert_reads(values, file, modelopt("NVFP4", enable_swizzle_layout=False))


def test_quarks_e5m3_scales_are_refused_by_name():
    q, scale, _ = writers.mxfp4((6, 64))
    tensors = layer(weight=q, weight_scale=scale)
    assert_refused("E5M3", tensors, quark(quark_fp4(32, "e5m3")))
    two_stages = quark(quark_fp4(32, "float32"), QUARK_GLOBAL | {"dtype": "fp8_e5m3"})
    assert_refused("E5M3", tensors | layer(weight_scale_2=torch.ones(())), two_stages)


def with_groups(*configs):
    groups = {f"group_{index}": config["config_groups"]["group_0"] for index, config in enumerate(configs)}
    return configs[0] | {"config_groups": groups, "format": "mixed-precision"}


@pytest.mark.parametrize(
    ("ours", "other"), [("up", "re:u."), ("re:u.", "Linear"), ("Linear", "re:p"), ("Linear", "u")]
)
def test_a_name_outranks_a_pattern_and_that_a_class(ours, other):
    q, scale, expected = writers.eight_bit((6, 192), (1, 96))
    groups = (
        compressed_tensors_config([ours], group_size=96),
        compressed_tensors_config([other], group_size=128),
    )
    for ordered in (groups, groups[::-1]):
        assert_reads(expected, layer(weight=q, weight_scale=scale), with_groups(*ordered))


def test_groups_for_several_classes_need_to_differ_in_their_shapes():
    q, scale, expected = writers.eight_bit((6, 192), (1, 96))
    tensors, linear = layer(weight=q, weight_scale=scale), compressed_tensors_config(group_size=96)
    assert_reads(
        expected, tensors, with_groups(compressed_tensors_config(["Embedding"], group_size=64), linear)
    )
    assert_refused(
        "ambiguous", tensors, with_groups(compressed_tensors_config(["Embedding"], group_size=128), linear)
    )


def test_joined_projections_with_short_tiles_are_refused():
    q, scale, _ = writers.eight_bit((2, 400, 128), (128, 128))
    config = compressed_tensors_config(strategy="block", block_structure=[128, 128])
    with pytest.raises(RuntimeError, match="short last tile"):
        Quantized.from_checkpoint(
            {"gate_up_proj.weight": q, "gate_up_proj.weight_scale": scale}, "gate_up_proj", config
        )


BY_ROW = compressed_tensors_config(strategy="channel")


def transformed(location):
    scheme = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return BY_ROW | {"transform_config": {"config_groups": {"R": scheme}}}


def test_a_transform_that_is_folded_into_the_weights_is_harmless():
    q, scale, expected = writers.eight_bit((6, 64), (1, 64))
    assert_reads(expected, layer(weight=q, weight_scale=scale), transformed("weight_input"))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformed("input"), "online transform.*hadamard"),
        (transformed("q_attn"), "online transform"),
        (BY_ROW | {"ignore": ["re:u"]}, "`ignore`"),
        (BY_ROW | {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        (BY_ROW | {"config_groups": {"FP8": ["Linear"]}}, "preset"),
        (
            compressed_tensors_config(type="int", num_bits=4) | {"format": "pack-quantized"},
            "no .weight_packed",
        ),
        (
            compressed_tensors_config(type="int", num_bits=3) | {"format": "pack-quantized"},
            "pack-quantized.*INT3",
        ),
        (compressed_tensors_config(actorder="group"), "weight_g_idx"),
        (BY_ROW | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed_tensors_config(["down"], strategy="channel"), "no config group"),
        (compressed_tensors_config(strategy="channel", symmetric=False), "asymmetric"),
        (compressed_tensors_config(strategy="channel", type="int"), "needs codes of torch.int8"),
        (compressed_tensors_config(strategy="group", group_size=0), "size of 0"),
        (compressed_tensors_config(strategy="block"), "malformed.*block_structure"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quantization_config": BY_ROW}, "without a quant_method"),
        ({}, "without a quant_method"),
        (modelopt("W4A16_AWQ"), "W4A16_AWQ"),
        (modelopt("NVFP4_SVD"), "NVFP4_SVD"),
        (modelopt("MIXED_PRECISION", quantized_layers={}), "quantized_layers"),
        (quark(QUARK_ROWS | {"ch_axis": 1}), "axis 1"),
        (quark(quark_fp4(64, None) | {"dtype": "int8"}), "int8 per_group"),
    ],
)
def test_a_config_that_is_unsupported_or_describes_something_else_is_refused(config, cause):
    q, scale, _ = writers.eight_bit((6, 64), (1, 64))
    assert_refused(cause, layer(weight=q, weight_scale=scale), config)
