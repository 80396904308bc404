"""A Llama-8B-sized MLP block in block-wise FP8: two fused quantizers and two matrix products.

Run it to see its error against float32. `python -m benchmarks --suites mlp` times it in a CUDA graph.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import quantops
from quantops.nn import Linear

HIDDEN, INTERMEDIATE, EPS = 4096, 14336, 1e-5
# Rounding to E4M3 adds about 2.6% of noise to each side of the gate, up and down products: 6.4% in all.
ERROR_BOUND = 0.08


def fp8_layer(weight: Tensor) -> Linear:
    return Linear(quantops.Quantized.from_float(weight, "fp8", tile_rows=128), activations="fp8")


def in_groups(q: Tensor, scale: Tensor) -> quantops.Quantized:
    """A quantizer's results, as such a layer takes them."""
    return quantops.Quantized(q, scale, "fp8", 128, layout="column")


def fp8_mlp(
    x: Tensor, residual: Tensor, norm_weight: Tensor, gate_up: Linear, down: Linear
) -> tuple[Tensor, Tensor]:
    """The block's output and the new residual, for bfloat16 `[tokens, hidden]` inputs."""
    q, scale, residual = quantops.add_rms_norm_quantize(x, residual, norm_weight, EPS, "fp8", layout="column")
    q, scale = quantops.act_and_mul_quantize(gate_up(in_groups(q, scale)), "silu", "fp8", layout="column")
    return down(in_groups(q, scale)), residual


def plain_mlp(
    x: Tensor, residual: Tensor, norm_weight: Tensor, gate_up: Tensor, down: Tensor
) -> tuple[Tensor, Tensor]:
    """The same block in plain torch, in the type of its arguments."""
    residual = x + residual
    gate, up = F.linear(F.rms_norm(residual, norm_weight.shape, norm_weight, EPS), gate_up).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down), residual


def random_weights(
    hidden: int, intermediate: int, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5)

    return 1 + normal(hidden), normal(2 * intermediate, hidden), normal(hidden, intermediate)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm())


def error_against_float32(tokens: int, hidden: int, intermediate: int, device: str) -> float:
    x, residual = torch.randn(2, tokens, hidden, dtype=torch.bfloat16, device=device)
    norm_weight, gate_up, down = random_weights(hidden, intermediate, device)
    output, _ = fp8_mlp(x, residual, norm_weight, fp8_layer(gate_up), fp8_layer(down))
    expected, _ = plain_mlp(*(tensor.float() for tensor in (x, residual, norm_weight, gate_up, down)))
    return relative_error(output, expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    error = error_against_float32(16, HIDDEN, INTERMEDIATE, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"relative error against float32: {error:.1%} (FP8 rounding explains up to {ERROR_BOUND:.0%})")
