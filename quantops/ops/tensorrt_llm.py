"""TensorRT-LLM's FP4 operators, under its argument names."""

import torch
from torch import Tensor

from quantops.ops.checks import check_dtype


def fp4_quantize(
    input: Tensor,
    globalScale: Tensor | None,
    sfVecSize: int,
    sfUseUE8M0: bool = False,
    isSfSwizzledLayout: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return FP4 codes and flat uint8 scales: NVFP4 for `sfVecSize` 16, MXFP4 for 32 with `sfUseUE8M0`.

    For `input` of `[..., K]`, the codes are `[..., K / 2]`. Swizzled scales are padded.
    `globalScale` is NVFP4's, as from `calculate_nvfp4_global_scale`.

    >>> x = torch.randn(4, 256)
    >>> q, scale = quantops.fp4_quantize(x, torch.ones(1), 16)
    >>> list(q.shape), list(scale.shape)
    ([4, 128], [2048])
    """
    return torch.ops.quantops.fp4_quantize(input, globalScale, sfVecSize, sfUseUE8M0, isSfSwizzledLayout)


def fp4_dequantize(
    q: Tensor,
    scale: Tensor,
    globalScale: Tensor | None,
    sfVecSize: int,
    sfUseUE8M0: bool = False,
    isSfSwizzledLayout: bool = True,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Decode the results of `fp4_quantize`, given the arguments that it was given.

    >>> q, scale = quantops.fp4_quantize(torch.randn(4, 256), None, 32, True)
    >>> quantops.fp4_dequantize(q, scale, None, 32, True).shape
    torch.Size([4, 256])
    """
    check_dtype("fp4_dequantize", "out_dtype", out_dtype)
    return torch.ops.quantops.fp4_dequantize(
        q, scale, globalScale, sfVecSize, sfUseUE8M0, isSfSwizzledLayout, out_dtype
    )


def calculate_nvfp4_global_scale(input: Tensor, tokensPerBatch: Tensor | None = None) -> Tensor:
    """Return each row's NVFP4 global scale. Their `.amin()` is the whole tensor's.

    For `input` of `[..., K]`, they are float32 `[..., 1]`. `tokensPerBatch` counts each batch's rows in use.

    >>> quantops.calculate_nvfp4_global_scale(torch.tensor([[2.0, -6.0]]))
    tensor([[448.]])
    """
    return torch.ops.quantops.calculate_nvfp4_global_scale(input, tokensPerBatch)
