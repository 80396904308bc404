"""The product of activations and weights that stay quantized."""

import torch
from torch import Tensor


def linear(
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    format: str,
    group_size: int | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    tile_rows: int = 1,
) -> Tensor:
    """Return `x @ W.T + bias`, for the `[N, K]` matrix `W` that `q` and its row-layout `scale` decode to.

    With `tile_rows`, the "fp8" scales are those of tiles of `tile_rows` by `group_size`.
    """
    return torch.ops.quantops.linear(x, q, scale, format, group_size, global_scale, bias, tile_rows)
