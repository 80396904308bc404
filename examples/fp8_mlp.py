"""A Llama-8B-sized MLP block in block-wise FP8: two fused quantizers and two matrix products.

Run it to see its error against float32. `python -m benchmarks --suites mlp` times it in a CUDA graph.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import quantops

HIDDEN, INTERMEDIATE, EPS = 4096, 14336, 1e-5
# Rounding to E4M3 adds about 2.6% of noise to each side of the gate, up and down products: 6.4% in all.
ERROR_BOUND = 0.08


class Fp8Weight(NamedTuple):
    q: Tensor
    scale: Tensor


def quantize_weight(weight: Tensor) -> Fp8Weight:
    q, scale = quantops.quantize_tiles(weight)
    # scaled_mm wants each row of tile scales padded to a multiple of 4.
    return Fp8Weight(q, F.pad(scale, (0, -scale.shape[1] % 4)))


def dequantize_weight(weight: Fp8Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    tile_columns = -(-weight.q.shape[1] // 128)
    return quantops.dequantize_tiles(weight.q, weight.scale[:, :tile_columns], out_dtype=dtype)


def fp8_linear(q: Tensor, scale: Tensor, weight: Fp8Weight) -> Tensor:
    if q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9:
        groups, tiles = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        return F.scaled_mm(q, weight.q.t(), scale, groups, weight.scale.t(), tiles)
    # Only Hopper has the block-wise product. Elsewhere, decode both sides and multiply in float32.
    x = quantops.dequantize_groups(q, scale, "fp8", layout="column", out_dtype=torch.float32)
    return F.linear(x, dequantize_weight(weight, torch.float32)).bfloat16()


def fp8_mlp(
    x: Tensor, residual: Tensor, norm_weight: Tensor, gate_up: Fp8Weight, down: Fp8Weight
) -> tuple[Tensor, Tensor]:
    """The block's output and the new residual, for bfloat16 `[tokens, hidden]` inputs."""
    tokens = len(x)
    if padding := -tokens % 4:  # scaled_mm takes rows in fours
        x, residual = F.pad(x, (0, 0, 0, padding)), F.pad(residual, (0, 0, 0, padding))
    q, scale, residual = quantops.add_rms_norm_quantize(x, residual, norm_weight, EPS, "fp8", layout="column")
    q, scale = quantops.act_and_mul_quantize(fp8_linear(q, scale, gate_up), "silu", "fp8", layout="column")
    return fp8_linear(q, scale, down)[:tokens], residual[:tokens]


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
    output, _ = fp8_mlp(x, residual, norm_weight, quantize_weight(gate_up), quantize_weight(down))
    expected, _ = plain_mlp(*(tensor.float() for tensor in (x, residual, norm_weight, gate_up, down)))
    return relative_error(output, expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    error = error_against_float32(16, HIDDEN, INTERMEDIATE, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"relative error against float32: {error:.1%} (FP8 rounding explains up to {ERROR_BOUND:.0%})")
