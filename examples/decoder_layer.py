"""A Qwen3-8B-sized decoder layer in row-wise FP8, where five quantops calls do all but the products and
attention, and with NVFP4 weights, where quantops does the products too.

Run it to see its error against float32. `python -m benchmarks --suites models` times it in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quantops
from examples.fp8_mlp import relative_error
from examples.layers import (
    EPS,
    HEAD,
    attention,
    by_token,
    fp8_linear,
    in_float32,
    rotary_tables,
    rotate,
    with_random_weights,
)

WIDTH = 4096
ERROR_BOUND, NVFP4_ERROR_BOUND = 0.1, 0.25


class PlainLayer(nn.Module):
    """The layer in plain torch. Its tokens attend to one another, with no KV cache."""

    def __init__(self, width: int) -> None:
        super().__init__()
        kv_heads = max(1, width // HEAD // 4)
        self.heads = [width // HEAD, kv_heads, kv_heads]
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, EPS), nn.RMSNorm(width, EPS)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD, EPS), nn.RMSNorm(HEAD, EPS)
        self.qkv = nn.Linear(width, sum(self.heads) * HEAD, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns an update and the residual that it is yet to join, `[batch, tokens, width]`."""
        residual = x + residual
        qkv = self.qkv(self.attention_norm(residual))
        query, key, value = qkv.unflatten(-1, (-1, HEAD)).split(self.heads, -2)
        query, key = rotate(self.q_norm(query), cos, sin), rotate(self.k_norm(key), cos, sin)
        residual = self.out(attention(query, key, value, causal=True)) + residual
        gate, up = self.gate_up(self.mlp_norm(residual)).chunk(2, -1)
        return self.down(F.silu(gate) * up), residual


class QuantizedLayer(nn.Module):
    def __init__(self, plain: PlainLayer, linear: Callable[[nn.Linear], nn.Module]) -> None:
        super().__init__()
        self.heads = plain.heads
        self.attention_norm, self.mlp_norm = plain.attention_norm.weight, plain.mlp_norm.weight
        self.q_norm, self.k_norm = plain.q_norm.weight, plain.k_norm.weight
        self.qkv, self.out = linear(plain.qkv), linear(plain.out)
        self.gate_up, self.down = linear(plain.gate_up), linear(plain.down)

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = qkv.unflatten(-1, (-1, HEAD)).split(self.heads, -2)
        query, key = quantops.qk_norm_rope(query, key, self.q_norm, self.k_norm, EPS, cos, sin)
        return attention(query, key, value, causal=True)


class Fp8Layer(QuantizedLayer):
    def __init__(self, plain: PlainLayer) -> None:
        super().__init__(plain, fp8_linear)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q, scale, residual = quantops.add_rms_norm_quantize(x, residual, self.attention_norm, EPS, "fp8", -1)
        attended = self.attend(self.qkv(by_token(q, scale)), cos, sin)
        x = self.out(by_token(*quantops.quantize_groups(attended, "fp8", -1)))
        q, scale, residual = quantops.add_rms_norm_quantize(x, residual, self.mlp_norm, EPS, "fp8", -1)
        q, scale = quantops.act_and_mul_quantize(self.gate_up(by_token(q, scale)), "silu", "fp8", -1)
        return self.down(by_token(q, scale)), residual


class Nvfp4Layer(QuantizedLayer):
    """Activations stay in bfloat16, so it needs no FP4 or FP8 hardware."""

    def __init__(self, plain: PlainLayer) -> None:
        def linear(layer: nn.Linear) -> nn.Module:
            return quantops.nn.Linear(
                quantops.Quantized.from_float(layer.weight, "nvfp4", scale_rule="search")
            )

        super().__init__(plain, linear)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = quantops.add_rms_norm(x, residual, self.attention_norm, EPS)
        x = self.out(self.attend(self.qkv(x), cos, sin))
        x, residual = quantops.add_rms_norm(x, residual, self.mlp_norm, EPS)
        return self.down(quantops.silu_and_mul(self.gate_up(x))), residual


def random_inputs(batch: int, tokens: int, width: int, device: torch.device | str) -> tuple[Tensor, ...]:
    x, residual = (torch.randn(batch, tokens, width, device=device).bfloat16() for _ in range(2))
    return x, residual, *rotary_tables(tokens, torch.bfloat16, device)


def error_against_float32(
    batch: int, tokens: int, width: int, device: str, layer: Callable[[PlainLayer], nn.Module] = Fp8Layer
) -> float:
    plain = with_random_weights(PlainLayer, width, device)
    inputs = random_inputs(batch, tokens, width, device)
    results, expected = layer(plain)(*inputs), in_float32(plain)(*(x.float() for x in inputs))
    return max(map(relative_error, results, expected))


if __name__ == "__main__":
    for each in (Fp8Layer, Nvfp4Layer):
        torch.manual_seed(0)
        error = error_against_float32(1, 16, WIDTH, "cuda" if torch.cuda.is_available() else "cpu", each)
        print(f"{each.__name__}: relative error against float32: {error:.1%}")
