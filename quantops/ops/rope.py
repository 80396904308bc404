"""Rotary position embeddings of queries and keys."""

import torch
from torch import Tensor


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotate the heads of `q` and `k`, which are `[..., heads, D]`, and return both.

    Args:
        cos, sin: a column for each pair. They broadcast over the tokens, unless `positions` indexes them.
        interleaved: pairs adjacent columns, and not the two halves.

    >>> q, k, angles = torch.randn(5, 8, 64), torch.randn(5, 2, 64), torch.rand(5, 32)
    >>> q, k = quantops.rope(q, k, angles.cos(), angles.sin())
    >>> list(q.shape), list(k.shape)
    ([5, 8, 64], [5, 2, 64])
    """
    return torch.ops.quantops.rope(q, k, cos, sin, positions, interleaved)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: bool = False,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`rope` of the `rms_norm` of each head in one pass, with the same bytes.

    `q_weight` and `k_weight` are `[D]`. The results have the shapes of `q` and `k`.

    >>> q, k, angles = torch.randn(5, 8, 64), torch.randn(5, 2, 64), torch.rand(5, 32)
    >>> q, k = quantops.qk_norm_rope(q, k, torch.ones(64), torch.ones(64), 1e-6, angles.cos(), angles.sin())
    >>> list(q.shape), list(k.shape)
    ([5, 8, 64], [5, 2, 64])
    """
    return torch.ops.quantops.qk_norm_rope(
        q, k, q_weight, k_weight, eps, cos, sin, positions, interleaved, weight_offset
    )
