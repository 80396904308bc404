"""The product of activations and weights that stay quantized."""

from typing import Any

import torch
from torch import Tensor

from quantops.ops.checks import check_global_scale
from quantops.ops.names import Format


def is_dtensor(tensor: Tensor | None) -> bool:
    """By name, because importing DTensor is slow, and some builds of torch do not have it."""
    return type(tensor).__name__ == "DTensor"


def linear_on_dtensors(*values: Any) -> Tensor:
    """Takes all of `linear`'s arguments. The operator's own backward pass would gather large weights."""
    from quantops.distributed.linear import sharded_linear

    names = ("x", "q", "scale", "format", "group_size", "global_scale", "bias", "tile_rows", "zero_point")
    return sharded_linear(dict(zip(names, values, strict=True)))


def linear(
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    format: Format,
    group_size: int | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    tile_rows: int = 1,
    zero_point: Tensor | None = None,
) -> Tensor:
    """Return `x @ W.T + bias`, for the `[N, K]` matrix `W` that `q` and its row-layout `scale` decode to.

    Args:
        x: `[..., K]`. The result is `[..., N]`, in the same dtype.
        format, group_size, global_scale: as `quantize_groups` was given them.
        bias: `[N]`, in the dtype of `x` or in float32.
        tile_rows: if above 1, the "fp8" scales are those of tiles of `tile_rows` by `group_size`.
        zero_point: for "int4", as in `dequantize_groups`.

    >>> q, scale = quantops.quantize_groups(torch.randn(10, 256), "mxfp4")
    >>> quantops.linear(torch.randn(4, 256), q, scale, "mxfp4").shape
    torch.Size([4, 10])
    """
    check_global_scale("linear", format, global_scale)
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch of its own)
        if is_dtensor(q):
            return linear_on_dtensors(
                x, q, scale, format, group_size, global_scale, bias, tile_rows, zero_point
            )
    return torch.ops.quantops.linear(
        x, q, scale, format, group_size, global_scale, bias, tile_rows, zero_point=zero_point
    )
