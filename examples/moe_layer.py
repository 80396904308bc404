"""A mixture-of-experts layer in row-wise FP8, with no wait for the GPU, so a CUDA graph can capture it.

Run it to see its error against float32.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import quantops
from examples.fp8_mlp import ERROR_BOUND, relative_error

Fp8 = tuple[Tensor, Tensor]


def grouped_product(x: Fp8, weight: Fp8) -> Tensor:
    """`[experts, rows, K]` by `[experts, N, K]`."""
    (q, scale), (weight_q, weight_scale) = x, weight
    if q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9:
        rows = F.ScalingType.RowWise
        product = F.scaled_grouped_mm  # type: ignore[attr-defined]
        return product(q, weight_q.mT, scale.squeeze(-1), rows, weight_scale.squeeze(-1), rows)
    # With no grouped FP8 product, decode both sides and multiply in float32.
    return (quantops.dequantize(*x) @ quantops.dequantize(*weight).mT).bfloat16()


def fp8_moe(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Fp8, down: Fp8) -> Tensor:
    """`chosen` has each token's experts, and `shares` their weights. Both are `[tokens, top_k]`."""
    tokens, experts = len(x), len(gate_up[0])
    # An expert's buffer has room for every token. Its own come first, and -1 marks the rows left over.
    taken = torch.zeros(tokens, experts, dtype=torch.long, device=x.device).scatter_(1, chosen, 1).cumsum(0)
    rows = taken.gather(1, chosen) - 1
    sources = torch.full((experts, tokens), -1, device=x.device)
    sources[chosen, rows] = torch.arange(tokens, device=x.device)[:, None]

    hidden = grouped_product(quantops.gather_quantize(x, sources, "fp8", -1), gate_up)
    activated = quantops.act_and_mul_quantize(hidden, "silu", "fp8", -1, row_counts=taken[-1])
    return (grouped_product(activated, down)[chosen, rows] * shares[..., None]).sum(1).to(x.dtype)


def plain_moe(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The same layer in plain torch, which runs every expert on every token."""
    gate, up = (x @ gate_up.mT).chunk(2, -1)
    outputs = (F.silu(gate) * up) @ down.mT
    return (outputs[chosen, torch.arange(len(x), device=x.device)[:, None]] * shares[..., None]).sum(1)


def error_against_float32(
    tokens: int, experts: int, top_k: int, width: int, hidden: int, device: str
) -> float:
    def weight(*shape: int) -> Tensor:
        return (torch.randn(experts, *shape, device=device) * shape[-1] ** -0.5).bfloat16()

    x = torch.randn(tokens, width, device=device).bfloat16()
    shares, chosen = torch.randn(tokens, experts, device=device).softmax(1).topk(top_k)
    weights = weight(2 * hidden, width), weight(width, hidden)
    output = fp8_moe(x, chosen, shares, *(quantops.quantize_groups(each, "fp8", -1) for each in weights))
    return relative_error(output, plain_moe(x.float(), chosen, shares, *(each.float() for each in weights)))


if __name__ == "__main__":
    torch.manual_seed(0)
    error = error_against_float32(64, 32, 4, 2048, 768, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"relative error against float32: {error:.1%} (FP8 rounding explains up to {ERROR_BOUND:.0%})")
