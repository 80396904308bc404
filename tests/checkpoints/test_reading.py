"""`Quantized.from_checkpoint`."""

import pytest
import torch

import quantops
from quantops import Quantized
from tests.support import data

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def weights(device, *shape):
    return data.noise(shape, torch.bfloat16, device)


def fp4_values(q):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=q.device)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([q & 15, q >> 4], -1).flatten(-2).long()]


def test_modelopt_stores_the_inverse_of_the_global_scale(device):
    stored = Quantized.from_float(weights(device, 6, 64), "nvfp4")
    tensors = {
        "up.weight": stored.q,
        "up.weight_scale": stored.scale,
        "up.weight_scale_2": 1 / stored.global_scale,
    }
    expected = (
        fp4_values(stored.q) * stored.scale.float().repeat_interleave(16, -1) * tensors["up.weight_scale_2"]
    )
    decoded = Quantized.from_checkpoint(tensors, "up").dequantize(torch.float32)
    torch.testing.assert_close(decoded, expected, rtol=2**-21, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, E8M0], ids=str)
@pytest.mark.parametrize(
    ("shape", "tile"), [((576, 300), 128), ((256, 384), 128), ((192, 320), 64), ((2, 130, 256), 128)]
)
def test_deepseeks_inverse_scale_multiplies(device, shape, tile, dtype):
    q, scale = quantops.quantize_tiles(weights(device, *shape), tile, tile)
    factors = (
        scale.to(dtype)
        .float()
        .repeat_interleave(tile, -2)
        .repeat_interleave(tile, -1)[..., : shape[-2], : shape[-1]]
    )
    stored = Quantized.from_checkpoint({"up.weight": q, "up.weight_scale_inv": scale.to(dtype)}, "up")
    assert torch.equal(stored.dequantize(torch.float32), q.float() * factors)


@pytest.mark.parametrize(
    "found",
    [
        {},
        {"weight": ((4, 64), torch.bfloat16)},
        {"weight": ((4, 64), E4M3), "weight_scale": ((3, 5), torch.float32)},
        {"weight_packed": ((4, 32), torch.uint8), "weight_scale": ((4, 4), E4M3)},
        {"weight_packed": ((4, 8), torch.int32), "weight_scale": ((4, 2), torch.bfloat16)},
        {"weight": ((4, 64), torch.int8), "weight_scale": ((4, 4), torch.uint8)},
        {
            "weight": ((4, 64), torch.int8),
            "weight_scale": ((4, 1), torch.float32),
            "weight_zero_point": ((4, 1), torch.int8),
        },
    ],
)
def test_what_has_no_single_reading_is_listed(found):
    tensors = {f"up.{key}": torch.zeros(shape, dtype=dtype) for key, (shape, dtype) in found.items()}
    with pytest.raises(RuntimeError, match="from_checkpoint: 'up'") as error:
        Quantized.from_checkpoint(tensors, "up")
    assert all(
        f".{key} ({dtype}, {list(shape)})" in str(error.value) for key, (shape, dtype) in found.items()
    )


def test_fp8_experts_with_a_scale_each(device):
    q, scale = quantops.dynamic_quantize_symmetric(
        weights(device, 3, 5, 32), [1, 2], out_dtype=torch.float8_e4m3fn
    )
    stored = Quantized.from_checkpoint({"up.weight": q, "up.weight_scale": scale.flatten()}, "up")
    assert torch.equal(stored.dequantize(torch.float32), q.float() * scale.view(3, 1, 1))


def test_blocks_of_gpt_oss(device):
    q, scale = quantops.quantize_groups(weights(device, 3, 5, 96), "mxfp4")
    expected, blocks = (
        fp4_values(q) * torch.exp2(scale - 127.0).repeat_interleave(32, -1),
        q.view(3, 5, 3, 16),
    )
    stored = Quantized.from_checkpoint({"mlp.down_blocks": blocks, "mlp.down_scales": scale}, "mlp.down")
    assert torch.equal(stored.dequantize(torch.float32), expected)
