"""Stored weights and the values that they stand for, made without quantops."""

import json

import pytest
import torch

import quantops
from tests.oracle.layouts import lay_out

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def spread(scale, tile, shape):
    return scale.repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)[..., : shape[-2], : shape[-1]]


def _largest(weight, tile):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[-1] % tile[1], 0, -weight.shape[-2] % tile[0]))
    return padded.unflatten(-1, (-1, tile[1])).unflatten(-3, (-1, tile[0])).abs().amax((-1, -3))


def _e8m0(scale):
    exponent = scale.log2().ceil()
    return (exponent + 127).to(torch.uint8), exponent.exp2()


def eight_bit(shape, tile, dtype=E4M3, e8m0=False):
    """Codes, scales and values. Each tile has its own magnitude, so that a wrong tile size shows."""
    weight = noise(*shape)
    weight = weight * spread(noise(*_largest(weight, tile).shape).exp2(), tile, shape)
    stored = scale = _largest(weight, tile) / (127 if dtype == torch.int8 else 448)
    if e8m0:
        stored, scale = _e8m0(scale)
    scaled = weight / spread(scale, tile, shape)
    q = (scaled.round() if dtype == torch.int8 else scaled).to(dtype)
    return q, stored, q.float() * spread(scale, tile, shape)


def _fp4_codes(scaled):
    codes = (scaled[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes]


def mxfp4(shape):
    weight = noise(*shape)
    stored, scale = _e8m0(_largest(weight, (1, 32)) / 6)
    q, values = _fp4_codes(weight / spread(scale, (1, 32), shape))
    return q, stored, values * spread(scale, (1, 32), shape)


def nvfp4(shape, group=16):
    """Codes, scales, and the values before any global scale."""
    weight = 100 * noise(*shape)
    scale = (_largest(weight, (1, group)) / 6).to(E4M3)
    factors = spread(scale.float(), (1, group), shape)
    q, values = _fp4_codes(weight / factors)
    return q, scale, values * factors


def _words(fields, bits=4):
    """Packs the last dimension into int32, the first field lowest."""
    shifted = fields.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


def integers(weight, group, bits=4, is_symmetric=False):
    """Unsigned codes, zero points, float16 scales and the values."""
    groups, top = weight.float().unflatten(-1, (-1, group)), 2**bits - 1
    high = groups.abs().amax(-1) if is_symmetric else groups.amax(-1).clamp(min=0)
    low = -high if is_symmetric else groups.amin(-1).clamp(max=0)
    scale = ((high - low) / top).half()
    zero = torch.full_like(high, 2 ** (bits - 1)) if is_symmetric else (-low / scale).round().clamp(0, top)
    codes = ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, top)
    return codes.flatten(-2), zero, scale, ((codes - zero[..., None]) * scale[..., None]).flatten(-2)


def gptq(weight, group, bits=4, is_symmetric=False, version="gptq"):
    codes, zero, scale, values = integers(weight, group, bits, is_symmetric)
    return {
        "qweight": _words(codes, bits).T.contiguous(),
        "qzeros": _words((zero.T - int(version == "gptq")) % 2**bits, bits),
        "scales": scale.T.contiguous(),
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group,
    }, values


def awq(weight, group):
    def packed(fields):
        return _words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    codes, zero, scale, values = integers(weight, group)
    return {"qweight": packed(codes), "qzeros": packed(zero), "scales": scale.T.contiguous()}, values


def swizzled(scale):
    return torch.from_numpy(lay_out(scale.view(torch.uint8).numpy(), "swizzled_batched")).view(scale.dtype)


def comfy_marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def compressed_tensors_config(targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


class OpenFile:
    """Has the interface of `safe_open`, and records what is loaded."""

    def __init__(self, tensors, header=None):
        self.tensors, self.header, self.loaded = tensors, header, []

    def keys(self):
        return list(self.tensors)

    def metadata(self):
        return self.header

    def get_tensor(self, name):
        self.loaded.append(name)
        return self.tensors[name]


def layer(device="cpu", **tensors):
    return {f"up.{key}": tensor.to(device) for key, tensor in tensors.items()}


def read(tensors, *config):
    return quantops.Quantized.from_checkpoint(tensors, "up", *config)


def assert_reads(expected, tensors, *config):
    """The weight decodes exactly, and a matrix also multiplies right in a layer."""
    stored = read(tensors, *config)
    assert torch.equal(stored.dequantize(torch.float32).cpu(), expected)
    if expected.dim() == 2:
        x = noise(3, expected.shape[1])
        error = (
            quantops.nn.Linear(stored)(x.to(stored.device)).cpu().double() - x.double() @ expected.double().T
        )
        assert (error.abs() <= 2**-16 * (x.abs() @ expected.abs().T)).all()
    return stored


def assert_refused(cause, tensors, *config):
    with pytest.raises(RuntimeError, match=f"from_checkpoint: 'up' .*{cause}.*\\. Found "):
        read(tensors, *config)
