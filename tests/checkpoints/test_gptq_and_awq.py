"""GPTQ's and AWQ's layouts, and ModelOpt's transposed stacks."""

import pytest
import torch

from tests.checkpoints import writers
from tests.checkpoints.writers import assert_reads, assert_refused, layer

WEIGHT = writers.noise(24, 128)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "is_symmetric"), [(4, True), (4, False), (8, True)])
@pytest.mark.parametrize("group", [32, -1])
def test_gptq(device, version, bits, is_symmetric, group):
    tensors, values = writers.gptq(WEIGHT, group % 129, bits, is_symmetric, version)
    config = GPTQ | {"bits": bits, "group_size": group, "sym": is_symmetric, "checkpoint_format": version}
    assert (assert_reads(values, layer(device, **tensors), config).zero_point is None) == is_symmetric


def test_a_stored_zero_point_of_15_is_0_in_version_1():
    tensors, values = writers.gptq(WEIGHT.abs(), 32)
    assert (tensors["qzeros"] == -1).all()
    assert_reads(values, layer(**tensors), GPTQ)


def test_static_groups_are_in_order_unless_g_idx_says_otherwise():
    (tensors, values), config = writers.gptq(WEIGHT, 32), GPTQ | {"desc_act": True, "static_groups": True}
    assert_reads(values, layer(**tensors), config)
    assert_refused("g_idx", layer(**tensors | {"g_idx": tensors["g_idx"].flip(0)}), config)


def test_a_layer_with_options_of_its_own():
    tensors, values = writers.gptq(WEIGHT, 64, 8, True)
    assert_reads(
        values, layer(**tensors), GPTQ | {"dynamic": {"+:u.*": {"bits": 8, "group_size": 64, "sym": True}}}
    )
    assert_refused("dynamic", layer(**tensors), GPTQ | {"dynamic": {"-:u.*": {}}})


def test_awq(device):
    tensors, values = writers.awq(WEIGHT, 32)
    assert_reads(values, layer(device, **tensors), AWQ)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "ambiguous"),
        (GPTQ | {"desc_act": True}, "g_idx"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"bits": 8}, "8 bits and zero points"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"sym": True}, "other zero points"),
        (GPTQ | {"group_size": 64}, "g_idx"),
        (AWQ, "needs scales"),
    ],
)
def test_what_would_be_misread_is_refused(config, cause):
    assert_refused(cause, layer(**writers.gptq(WEIGHT, 32)[0]), config)


def test_shuffled_groups_are_refused_whatever_the_config_says():
    tensors, _ = writers.gptq(WEIGHT, 32)
    assert_refused("shuffled", layer(**tensors | {"g_idx": tensors["g_idx"].flip(0)}), GPTQ)


def test_other_layouts_of_awq_are_refused():
    assert_refused("gemv", layer(**writers.awq(WEIGHT, 32)[0]), AWQ | {"version": "gemv"})


def test_a_transposed_stack_of_modelopt():
    q, scale, values = writers.nvfp4((3, 6, 32))
    tensors = {"up": q.mT, "up_weight_scale": scale.mT, "up_weight_scale_2": torch.tensor(0.25)}
    assert_reads(values / 4, tensors | {"up_input_scale": torch.ones(())}, {"quant_algo": "NVFP4"})
    assert_refused("stack of experts in ModelOpt's MXFP4", tensors, {"quant_algo": "MXFP4"})
