"""Which tensors are loaded, which are passed over and which are refused."""

from collections import UserDict

import pytest
import torch

from tests.checkpoints import writers
from tests.checkpoints.writers import OpenFile, assert_reads, assert_refused, layer, read

Q, SCALE, VALUES = writers.eight_bit((6, 64), (1, 64), torch.int8)
WEIGHT = layer(weight=Q, weight_scale=SCALE)
CONFIG = writers.compressed_tensors_config(type="int", strategy="channel")
NEIGHBOURS = dict.fromkeys(
    ["up_2.weight", "up_blocks.0.weight", "upper.x", "down.weight_scale", "head.dense_output.weight"], Q
)
both_ways = pytest.mark.parametrize("config", [(), (CONFIG,)], ids=["no config", "config"])


def test_an_open_file_loads_only_the_weights_tensors_and_each_once():
    file = OpenFile(WEIGHT | NEIGHBOURS)
    assert_reads(VALUES, file)
    assert sorted(file.loaded) == sorted(WEIGHT)


def test_a_mapping_loads_only_the_weights_tensors():
    class Lazy(UserDict):
        def __getitem__(self, name):
            assert name in WEIGHT
            return super().__getitem__(name)

    assert assert_reads(VALUES, Lazy(WEIGHT | NEIGHBOURS)).q.data_ptr() == Q.data_ptr()


def test_a_prefix_that_is_too_short_loads_nothing():
    file = OpenFile({f"up.{index}.weight": Q for index in range(100)})
    with pytest.raises(RuntimeError, match=r"Found \.0\.weight, .* and 88 more"):
        read(file)
    assert file.loaded == []


@both_ways
def test_harmless_keys(config):
    names = (
        "bias",
        "input_scale",
        "input_zero_point",
        "input_global_scale",
        "k_scale",
        "v_scale",
        "qscale_act",
    )
    others = layer(
        weight_zero_point=torch.zeros(6, 1, dtype=torch.int8),
        weight_shape=torch.tensor([6, 64]),
        **dict.fromkeys(names, torch.ones(6)),
    )
    assert_reads(VALUES, WEIGHT | others, *config)


@both_ways
@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("R4_input.weight", "online transform.*R4_input"),
        ("u_output.weight", "online transform.*u_output"),
        ("weight_zero_point", "zero points"),
        ("weight_g_idx", "weight_g_idx"),
        ("weight_shape", "weight_shape"),
        ("pre_quant_scale", "pre_quant_scale"),
        ("svdquant_lora_a", "SVDQuant"),
        ("smooth_factor", "unknown key 'up.smooth_factor'"),
        ("lora_A.default.weight", "unknown key 'up.lora_A"),
        ("weight_scale_inv", "unknown key 'up.weight_scale_inv'"),
        ("weight_global_scale", "unknown key 'up.weight_global_scale'"),
    ],
)
def test_keys_that_may_change_the_values_are_refused_by_name(key, cause, config):
    assert_refused(cause, WEIGHT | layer(**{key: torch.ones(2)}), *config)


@both_ways
def test_a_transform_that_is_stored_with_another_layer_is_refused(config):
    other = {"down.weight": Q, "down.weight_scale": SCALE, "down.R4_input.weight": torch.eye(64)}
    assert_refused("online transform", WEIGHT | other, *config)


def test_an_unknown_key_of_a_stack_is_refused():
    q, scale, _ = writers.mxfp4((3, 5, 32))
    tensors = {"up_blocks": q.view(3, 5, 1, 16), "up_scales": scale, "up_zeros": scale}
    assert_refused("unknown key 'up_zeros'", tensors)


def test_arguments_of_other_types():
    with pytest.raises(TypeError, match="open safetensors file, got str"):
        read("model.safetensors")
    with pytest.raises(TypeError, match="config object, got str"):
        read(WEIGHT, "config.json")
    assert_refused("ndarray", WEIGHT | {"up.weight": Q.numpy()})
