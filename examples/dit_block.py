"""A single-stream block of a Flux-sized diffusion transformer, in row-wise FP8.

Flux joins the attention's and the MLP's results and multiplies them by one matrix. Here that matrix is cut in
two, so each result is quantized where it lies and nothing is concatenated.

Run it to see its error against float32. `python -m benchmarks --suites models` times it in a CUDA graph.
"""

from __future__ import annotations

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

WIDTH, TOKENS = 3072, 4608
ERROR_BOUND = 0.06


def split_projection(projected: Tensor, width: int) -> tuple[Tensor, ...]:
    """Views of the queries, keys and values by head, and of the MLP's hidden values."""
    qkv, hidden = projected.split([3 * width, 4 * width], -1)
    return *qkv.unflatten(-1, (3, -1, HEAD)).unbind(-3), hidden


class PlainBlock(nn.Module):
    """The block in plain torch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD, EPS), nn.RMSNorm(HEAD, EPS)
        self.qkv_mlp = nn.Linear(width, 7 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is `[batch, tokens, width]`, and `condition` is `[batch, 1, width]`."""
        mod_shift, mod_scale, gate = self.modulation(F.silu(condition)).chunk(3, -1)
        normed = F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + mod_scale) + mod_shift
        query, key, value, hidden = split_projection(self.qkv_mlp(normed), x.shape[-1])
        query = rotate(self.q_norm(query), cos, sin, interleaved=True)
        key = rotate(self.k_norm(key), cos, sin, interleaved=True)
        update = self.attention_out(attention(query, key, value, causal=False))
        return x + gate * (update + self.mlp_out(F.gelu(hidden, approximate="tanh")))


class Fp8Block(nn.Module):
    def __init__(self, plain: PlainBlock) -> None:
        super().__init__()
        self.modulation = plain.modulation  # one row for each image, so it stays in bfloat16
        self.q_norm, self.k_norm = plain.q_norm.weight, plain.k_norm.weight
        self.qkv_mlp = fp8_linear(plain.qkv_mlp)
        self.attention_out, self.mlp_out = fp8_linear(plain.attention_out), fp8_linear(plain.mlp_out)

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        mod_shift, mod_scale, gate = self.modulation(quantops.act(condition, "silu")).chunk(3, -1)
        q, scale = quantops.layer_norm_quantize(
            x, None, EPS, "fp8", -1, mod_scale=mod_scale, mod_shift=mod_shift
        )
        query, key, value, hidden = split_projection(self.qkv_mlp(by_token(q, scale)), x.shape[-1])
        query, key = quantops.qk_norm_rope(
            query, key, self.q_norm, self.k_norm, EPS, cos, sin, interleaved=True
        )
        q, scale = quantops.quantize_groups(attention(query, key, value, causal=False), "fp8", -1)
        x = quantops.residual_gate_add(x, self.attention_out(by_token(q, scale)), gate)
        q, scale = quantops.act_quantize(hidden, "gelu_tanh", "fp8", -1)
        return quantops.residual_gate_add(x, self.mlp_out(by_token(q, scale)), gate)


def random_inputs(batch: int, tokens: int, width: int, device: torch.device | str) -> tuple[Tensor, ...]:
    x, condition = (torch.randn(batch, rows, width, device=device).bfloat16() for rows in (tokens, 1))
    return x, condition, *rotary_tables(tokens, torch.float32, device)


def error_against_float32(batch: int, tokens: int, width: int, device: str) -> float:
    plain, inputs = (
        with_random_weights(PlainBlock, width, device),
        random_inputs(batch, tokens, width, device),
    )
    return relative_error(Fp8Block(plain)(*inputs), in_float32(plain)(*(x.float() for x in inputs)))


if __name__ == "__main__":
    torch.manual_seed(0)
    tokens, device = (TOKENS, "cuda") if torch.cuda.is_available() else (64, "cpu")
    print(f"relative error against float32: {error_against_float32(1, tokens, WIDTH, device):.1%}")
