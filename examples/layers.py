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


def fp8_linear(plain: nn.Linear) -> quantops.nn.Linear:
    """A linear layer in row-wise FP8: one scale for each output channel, and one for each token."""
    weight = quantops.Quantized.from_float(plain.weight.detach(), "fp8", -1)
    return quantops.nn.Linear(weight, plain.bias, activations="fp8")


def by_token(q: Tensor, scale: Tensor) -> quantops.Quantized:
    """A quantizer's results, as such a layer takes them."""
    return quantops.Quantized(q, scale, "fp8", -1)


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
