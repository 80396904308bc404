"""Rotary position embeddings of queries and keys."""

import torch
from torch import Tensor


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotate the heads of `q` and `k`, which are `[..., heads, D]`, and return both.

    `cos` and `sin` have a column for each pair. They broadcast over the tokens, or with `positions` they are
    tables with a row for each position. `interleaved` pairs adjacent columns, and not the two halves.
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
    """`rope` of the `rms_norm` of each head in one pass, with the same bytes."""
    return torch.ops.quantops.qk_norm_rope(
        q, k, q_weight, k_weight, eps, cos, sin, positions, interleaved, weight_offset
    )
