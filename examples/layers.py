"""What the decoder layer and the diffusion block have in common."""

from __future__ import annotations

import copy
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quantops

HEAD, EPS = 128, 1e-6

Module = TypeVar("Module", bound=nn.Module)


class Fp8Linear(nn.Module):
    """A linear layer in row-wise FP8: one scale for each output channel, and one for each token."""

    weight: Tensor
    scale: Tensor

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        weight, scale = quantops.quantize_groups(plain.weight.detach(), "fp8", -1)
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale)
        self.bias = plain.bias

    def forward(self, q: Tensor, scale: Tensor) -> Tensor:
        if q.is_cuda and torch.cuda.get_device_capability(q.device) >= (8, 9):
            rows = F.ScalingType.RowWise
            product = F.scaled_mm(
                q.flatten(0, -2),
                self.weight.t(),
                scale.view(-1, 1),
                rows,
                self.scale.t(),
                rows,
                bias=self.bias,
            )
            return product.unflatten(0, q.shape[:-1])
        # With no FP8 product, decode both sides and multiply in float32.
        x = quantops.dequantize(q, scale, out_dtype=torch.float32)
        weight = quantops.dequantize(self.weight, self.scale, out_dtype=torch.float32)
        return F.linear(x, weight, None if self.bias is None else self.bias.float()).bfloat16()


def attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """From `[batch, tokens, heads, HEAD]` to `[batch, tokens, heads * HEAD]`."""
    by_head = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    attended = F.scaled_dot_product_attention(
        *by_head, is_causal=causal, enable_gqa=key.shape[2] < query.shape[2]
    )
    return attended.transpose(1, 2).flatten(2)


def rotary_tables(tokens: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """The cosines and sines of positions `0..tokens - 1`, each `[tokens, HEAD / 2]`."""
    frequencies = 1e4 ** -(torch.arange(0, HEAD, 2, device=device) / HEAD)
    angles = torch.arange(tokens, device=device)[:, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """RoPE in plain torch, for `x` of `[..., tokens, heads, HEAD]`."""
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    pair = a * cos - b * sin, b * cos + a * sin
    return (torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)).to(x.dtype)


def with_random_weights(kind: type[Module], width: int, device: torch.device | str) -> Module:
    """A bfloat16 module whose activations stay near 1."""
    with torch.device("meta"):
        module = kind(width).bfloat16().requires_grad_(False)
    for name, parameter in module.to_empty(device=device).named_parameters():
        if parameter.dim() == 2:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
        else:
            parameter.normal_(0 if name.endswith("bias") else 1, 0.1)
    return module


def in_float32(module: Module) -> Module:
    return copy.deepcopy(module).float()
