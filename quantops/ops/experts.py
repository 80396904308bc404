"""The steps of a mixture of experts: choosing experts, multiplying by their weights, and adding up."""

import torch
from torch import Tensor

from quantops.ops.checks import check_global_scale
from quantops.ops.names import Format, Score


def route_topk(
    logits: Tensor, k: int, score: Score = "softmax", renormalize: bool = True, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the float32 weights and the int32 indices of each token's `k` best experts, the best first.

    Args:
        logits: `[..., E]`. Both results are `[..., k]`.
        score: "softmax" or "sigmoid", which turns the logits into weights.
        renormalize: divides the chosen weights by their sum.
        bias: `[E]`, which is added to the scores to choose the experts, and is no part of their weights.

    >>> quantops.route_topk(torch.tensor([[0.0, 2.0, -1.0, 2.0]]), 2)
    (tensor([[0.5000, 0.5000]]), tensor([[1, 3]], dtype=torch.int32))
    """
    return torch.ops.quantops.route_topk(logits, k, score, renormalize, bias)


def expert_linear(
    x: Tensor,
    expert_indices: Tensor,
    q: Tensor,
    scale: Tensor,
    format: Format,
    group_size: int | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    tile_rows: int = 1,
    zero_point: Tensor | None = None,
) -> Tensor:
    """Return `[tokens, k, N]`: `linear` of each token with each expert that it chose.

    Args:
        x: `[tokens, K]`, or `[tokens, k, K]` with a row for each choice.
        expert_indices: int32 or int64 `[tokens, k]`. An index that names no expert gives zeros.
        q, scale, zero_point: stacks `[E, N, ...]` of what `linear` takes.
        format, group_size, tile_rows: as in `linear`.
        global_scale: for "nvfp4". It broadcasts to `[E, N, 1]`.
        bias: `[E, N]`, in the dtype of `x` or in float32.

    >>> q, scale = quantops.quantize_groups(torch.randn(8, 10, 256), "mxfp4")
    >>> quantops.expert_linear(torch.randn(1, 256), torch.tensor([[5, 0]]), q, scale, "mxfp4").shape
    torch.Size([1, 2, 10])
    """
    check_global_scale("expert_linear", format, global_scale)
    return torch.ops.quantops.expert_linear(
        x, expert_indices, q, scale, format, group_size, global_scale, bias, tile_rows, zero_point=zero_point
    )


def combine_experts(x: Tensor, weights: Tensor) -> Tensor:
    """Return the sum over `j` of `weights[t, j] * x[t, j]`, added in float32 and rounded once.

    Args:
        x: `[tokens, k, N]`. The result is `[tokens, N]`, in the same dtype.
        weights: `[tokens, k]`, in the dtype of `x` or in float32.

    >>> quantops.combine_experts(torch.tensor([[[4.0], [8.0]]]), torch.tensor([[0.75, 0.25]]))
    tensor([[5.]])
    """
    return torch.ops.quantops.combine_experts(x, weights)
