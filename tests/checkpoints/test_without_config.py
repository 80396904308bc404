"""What keys, dtypes and shapes settle, and what they leave ambiguous."""

import itertools

import pytest
import torch

from tests.checkpoints import writers
from tests.checkpoints.writers import E4M3, E8M0, assert_reads, assert_refused, layer, read

AMBIGUOUS = "ambiguous.*`config`"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, E8M0], ids=str)
@pytest.mark.parametrize(
    ("shape", "tile"), [((576, 300), 128), ((256, 384), 128), ((192, 320), 64), ((2, 130, 256), 128)]
)
def test_deepseeks_inverse_scale_multiplies(device, shape, tile, dtype):
    q, scale, _ = writers.eight_bit(shape, (tile, tile))
    expected = q.float() * writers.spread(scale.to(dtype).float(), (tile, tile), shape)
    assert_reads(expected, layer(device, weight=q, weight_scale_inv=scale.to(dtype)))


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.int8], ids=str)
@pytest.mark.parametrize("key", ["weight_scale", "qscale_weight", "scale_weight"])
@pytest.mark.parametrize(
    ("tile", "stored_shape"),
    [((6, 64), ()), ((6, 64), (1,)), ((1, 64), (6,)), ((1, 64), (6, 1)), ((1, 16), (6, 4))],
)
def test_scales_by_tensor_row_and_group(device, dtype, key, tile, stored_shape):
    q, scale, expected = writers.eight_bit((6, 64), tile, dtype)
    assert_reads(expected, layer(device, weight=q, **{key: scale.reshape(stored_shape)}))


@pytest.mark.parametrize(("rows", "stored_shape"), [(6, (3,)), (6, (3, 1)), (3, (3, 2)), (1, (3, 6))])
def test_fp8_scales_by_expert_projection_and_row(device, rows, stored_shape):
    q, scale, expected = writers.eight_bit((3, 6, 32), (rows, 32))
    assert_reads(expected, layer(device, weight=q, weight_scale=scale.reshape(stored_shape)))


def test_modelopts_tile_scales_have_four_dimensions(device):
    q, scale, expected = writers.eight_bit((256, 384), (128, 128))
    assert_reads(expected, layer(device, weight=q, weight_scale=scale.reshape(2, 1, 3, 1)))


@pytest.mark.parametrize("tile", [32, 128])
def test_deepseek_v4_calls_its_scale_scale(device, tile):
    q, scale, expected = writers.eight_bit((256, 384), (tile, tile), e8m0=True)
    assert_reads(expected, layer(device, weight=q, scale=scale.view(E8M0)))


@pytest.mark.parametrize("config", [(), ({"quant_method": "fp8", "weight_block_size": [128, 128]},)])
@pytest.mark.parametrize("key", ["scale", "weight_scale_inv"])
def test_deepseek_v4_types_its_fp4_as_int8(device, key, config):
    q, scale, expected = writers.mxfp4((6, 64))
    assert_reads(expected, layer(device, weight=q.view(torch.int8), **{key: scale.view(E8M0)}), *config)


@pytest.mark.parametrize("config", [(), ({"quant_method": "mxfp4"},)])
def test_blocks_of_gpt_oss(device, config):
    q, scale, expected = writers.mxfp4((3, 5, 96))
    tensors = {"up_blocks": q.view(3, 5, 3, 16), "up_scales": scale, "up_bias": torch.ones(3, 5)}
    assert_reads(expected, {name: tensor.to(device) for name, tensor in tensors.items()}, *config)


@pytest.mark.parametrize("key", ["weight", "weight_packed"])
def test_mxfp4(device, key):
    q, scale, expected = writers.mxfp4((6, 80))
    assert_reads(expected, layer(device, weight_scale=scale, **{key: q}))


def nvfp4_layer(device, q, scale, multiplier, is_modelopt):
    if is_modelopt:
        return layer(device, weight=q, weight_scale=scale, weight_scale_2=multiplier)
    return layer(device, weight_packed=q, weight_scale=scale, weight_global_scale=1 / multiplier)


@pytest.mark.parametrize("is_modelopt", [False, True])
def test_modelopt_stores_the_inverse_of_the_global_scale(device, is_modelopt):
    q, scale, values = writers.nvfp4((128, 128))
    decoded = read(nvfp4_layer(device, q, scale, torch.tensor(0.003), is_modelopt)).dequantize(torch.float32)
    torch.testing.assert_close(decoded.cpu(), values * 0.003, rtol=2**-21, atol=0)


@pytest.mark.parametrize("is_modelopt", [False, True])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2)])
def test_global_scales_by_expert_and_by_projection(device, is_modelopt, shape):
    q, scale, values = writers.nvfp4((3, 6, 32))
    multiplier = (-torch.arange(torch.Size(shape).numel())).exp2().reshape(shape)
    expected = (values.view(3, multiplier[0].numel(), -1) * multiplier.view(3, -1, 1)).view_as(values)
    assert_reads(expected, nvfp4_layer(device, q, scale, multiplier, is_modelopt))


@pytest.mark.parametrize("is_modelopt", [False, True])
@pytest.mark.parametrize("scale_byte", [0, 0x38, 0x7F])
def test_an_expert_of_zeros_is_zeros_whatever_its_writer_made_of_it(device, is_modelopt, scale_byte):
    q, scale, values = writers.nvfp4((3, 6, 32))
    scale.view(torch.uint8)[1] = scale_byte
    multiplier = torch.tensor([0.5, 0, 0.25])
    expected = values * multiplier.view(3, 1, 1)
    assert_reads(expected, nvfp4_layer(device, q, scale, multiplier, is_modelopt))
    assert_reads(expected[1], nvfp4_layer(device, q[1], scale[1], multiplier[1], is_modelopt))
    assert (scale.view(torch.uint8)[1] == scale_byte).all()


def test_an_fp8_tile_of_zeros_that_was_divided_by_zero_is_zeros(device):
    q, scale, expected = writers.eight_bit((256, 256), (128, 128))
    q.view(torch.uint8)[128:, :128], scale[1, 0], expected[128:, :128] = 0x7F, 0, 0
    assert_reads(expected, layer(device, weight=q, weight_scale_inv=scale))


@pytest.mark.parametrize("multiplier", [-1, float("nan"), float("inf")])
def test_a_global_scale_without_a_meaning_is_refused(multiplier):
    q, scale, _ = writers.nvfp4((6, 32))
    assert_refused("global scale", nvfp4_layer("cpu", q, scale, torch.tensor(float(multiplier)), True))


@pytest.mark.parametrize(
    ("shape", "tile", "e8m0"),
    [
        ((6, 240), (1, 32), True),
        ((6, 192), (1, 96), False),
        ((6, 240), (1, 96), False),
        ((6, 300), (1, 100), False),
        ((384, 512), (256, 256), False),
        ((192, 192), (96, 96), False),
        ((300, 300), (100, 100), False),
    ],
)
def test_a_tile_size_that_shapes_leave_open_is_ambiguous(shape, tile, e8m0):
    q, scale, _ = writers.eight_bit(shape, tile, e8m0=e8m0)
    assert_refused(AMBIGUOUS, layer(weight=q, weight_scale=scale))


def test_round_groups_are_read_right_or_are_ambiguous():
    """A last group is short only in the sizes of MX and of DeepSeek."""
    for cols, group in itertools.product(range(16, 800, 8), (16, 24, 32, 48, 64, 96, 128, 192, 256)):
        count = -(-cols // group)
        if cols % group == 0 or (group in (32, 128) and cols % 64):
            tensors = layer(weight=torch.empty(3, cols, dtype=E4M3), weight_scale=torch.ones(3, count))
            try:
                assert read(tensors).group_size == min(group, cols), (cols, group)
            except RuntimeError as error:
                assert "ambiguous" in str(error) and (cols % group or group.bit_count() > 1)


@pytest.mark.parametrize("shape", [(128, 128), (48, 96), (128, 64)])
def test_swizzled_scales_without_a_marker_are_ambiguous(device, shape):
    q, scale, _ = writers.nvfp4(shape)
    assert_refused(AMBIGUOUS, nvfp4_layer(device, q, writers.swizzled(scale), torch.ones(()), True))
    q, scale, expected = writers.eight_bit(shape, (1, 32), e8m0=True)
    assert_refused(AMBIGUOUS, layer(device, weight=q, weight_scale=writers.swizzled(scale)))
    assert assert_reads(expected, layer(device, weight=q, weight_scale=scale)).format == "mxfp8"


def test_scales_that_may_be_e5m3_are_ambiguous():
    q, scale = writers.mxfp4((6, 64))[0], torch.full((6, 4), 8 * (15 - 7), dtype=torch.uint8)
    assert_refused(AMBIGUOUS, layer(weight=q, weight_scale=scale[:, :2]))
    assert_refused(AMBIGUOUS, layer(weight=q, weight_scale=scale, weight_scale_2=torch.ones(())))


@pytest.mark.parametrize(
    "found",
    [
        {},
        {"weight": ((4, 64), torch.bfloat16)},
        {"weight": ((4, 64), E4M3)},
        {"weight": ((4, 64), torch.bfloat16), "weight_scale": ((4, 1), torch.float32)},
        {"weight": ((4, 64), E4M3), "weight_scale": ((3, 5), torch.float32)},
        {"weight": ((4, 64), E4M3), "weight_scale": ((64,), torch.float32)},
        {"weight": ((4, 64), torch.float8_e4m3fnuz), "weight_scale": ((4, 1), torch.float32)},
        {"weight_packed": ((4, 32), torch.uint8), "weight_scale": ((4, 4), E4M3)},
        {"weight_packed": ((4, 8), torch.int32), "weight_scale": ((4, 2), torch.bfloat16)},
        {"weight": ((4, 64), torch.int8), "weight_scale": ((4, 4), torch.uint8)},
        {"weight": ((64, 4), torch.int8), "weight_scale": ((2, 4), torch.float32)},
    ],
)
def test_what_has_no_single_reading_is_listed(found):
    with pytest.raises(RuntimeError, match="from_checkpoint: 'up'") as error:
        read(layer(**{key: torch.zeros(shape, dtype=dtype) for key, (shape, dtype) in found.items()}))
    assert all(
        f".{key} ({dtype}, {list(shape)})" in str(error.value) for key, (shape, dtype) in found.items()
    )


def test_a_skeleton_on_the_meta_device_is_read():
    q, scale, values = writers.nvfp4((128, 128))
    assert read(nvfp4_layer("meta", q, scale, torch.ones(()), True)).shape == values.shape


def test_modelopts_nvfp4_in_groups_of_32(device):
    q, scale, values = writers.nvfp4((128, 128), 32)
    assert_reads(values, nvfp4_layer(device, q, scale, torch.ones(()), True))
