"""compressed-tensors' INT4."""

import pytest
import torch

from tests.checkpoints.writers import (
    assert_reads,
    assert_refused,
    compressed_tensors_config,
    layer,
    noise,
    read,
    spread,
)


def packed(nibbles):
    """Eight to a word, along the last dimension."""
    padded = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (padded << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def written(shape, size, is_symmetric=True, dtype=torch.bfloat16):
    """The stored tensors, the values that they stand for, and the config."""
    generator = torch.Generator().manual_seed(0)
    grid = *shape[:-1], -(-shape[-1] // size)
    codes, zero_points = (torch.randint(16, each, generator=generator) for each in (shape, grid))
    scale = (noise(*grid).abs() + 0.1).to(dtype)
    stored = {"weight_packed": packed(codes), "weight_scale": scale, "weight_shape": torch.tensor(shape[-2:])}
    if is_symmetric:
        zero_points = torch.full(grid, 8)
    else:
        stored["weight_zero_point"] = packed(zero_points.mT).mT
    values = (codes - spread(zero_points, (1, size), shape)) * spread(scale.float(), (1, size), shape)
    strategy = {"strategy": "channel"} if size == shape[-1] else {"strategy": "group", "group_size": size}
    config = compressed_tensors_config(type="int", num_bits=4, symmetric=is_symmetric, **strategy)
    return stored, values, config | {"format": "pack-quantized"}


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "size"), [((16, 256), 128), ((13, 96), 32), ((5, 50), 50), ((3, 10, 128), 64)]
)
def test_it_is_read_with_and_without_a_config(device, shape, size, dtype, is_symmetric):
    stored, values, config = written(shape, size, is_symmetric, dtype)
    for each in (config, None):
        weight = assert_reads(values, layer(device, **stored), each)
        assert weight.scale.dtype == dtype and (weight.zero_point is None) == is_symmetric


def test_the_codes_and_scales_are_not_copied():
    stored, _, config = written((16, 256), 128)
    weight = read(layer(**stored), config)
    assert (
        weight.q.data_ptr() == stored["weight_packed"].data_ptr() and weight.scale is stored["weight_scale"]
    )


def test_packed_zero_points_of_zero_count():
    stored, values, config = written((8, 64), 32)
    config["config_groups"]["group_0"]["weights"]["symmetric"] = False
    shifted = values + 8 * spread(stored["weight_scale"].float(), (1, 32), (8, 64))
    assert_reads(shifted, layer(**stored, weight_zero_point=torch.zeros(1, 2, dtype=torch.int32)), config)


def test_one_scale_has_a_signed_zero_point():
    stored, values, _ = written((8, 64), 64)
    codes, stored["weight_scale"] = values / stored["weight_scale"], torch.tensor([0.5])
    config = compressed_tensors_config(type="int", num_bits=4, symmetric=False, strategy="tensor") | {
        "format": "pack-quantized"
    }
    zero_point = torch.tensor([-3], dtype=torch.int8)
    for each in (config, None):
        assert_reads((codes + 3) / 2, layer(**stored, weight_zero_point=zero_point), each)
    assert_refused("outside -8 to 7", layer(**stored, weight_zero_point=zero_point * 3), config)


def test_a_skeleton_is_read():
    stored, values, config = written((16, 256), 128, is_symmetric=False)
    assert read(layer("meta", **stored), config).dequantize().shape == values.shape


def test_refusals():
    stored, _, config = written((16, 192), 64, is_symmetric=False)

    def changed(**tensors):
        return layer(**{key: tensor for key, tensor in (stored | tensors).items() if tensor is not None})

    assert_refused("asymmetric", changed(weight_zero_point=None), config)
    assert_refused(
        r"zero points of \[2, 3\]", changed(weight_zero_point=stored["weight_zero_point"].T), config
    )
    assert_refused("zero points other than 0", changed(), written((16, 192), 64)[2])
    assert_refused("scales of", changed(), written((16, 192), 32, is_symmetric=False)[2])
    assert_refused("weight_g_idx", changed(weight_g_idx=torch.arange(192) % 3), config)
    assert_refused("weight_shape", changed(weight_shape=torch.tensor([15, 192])), config)
    assert_refused("odd number of columns", changed(weight_shape=torch.tensor([16, 191])), config)
    assert_refused("other than INT4", changed(weight_shape=torch.tensor([16, 96])))
    assert_refused("ambiguous.*number of bits", changed(weight_shape=None))
    assert_refused("ambiguous.*96 or 128", layer(**written((16, 192), 96)[0]))
