"""Group quantizers, under SGLang's signatures."""

import torch
from torch import Tensor

from quantops.ops.checks import check_dtype


def per_token_group_quant(
    input: Tensor,
    output_q: Tensor | None = None,
    output_s: Tensor | None = None,
    group_size: int = 128,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    expected_m: int | None = None,
    out_dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    sorted_token_ids: Tensor | None = None,
    num_tokens_post_padded: Tensor | None = None,
    num_valid_tokens: int = 0,
    silu_and_mul_mode: str = "legacy",
) -> tuple[Tensor, Tensor]:
    """Quantize groups of the last dimension to E4M3 or int8, and return the codes and the scales.

    Args:
        input: `[..., K]`, or `[..., 2 * K]` with `fuse_silu_and_mul`.
        output_q, output_s: both buffers or neither. Their dtypes and strides choose the format and layout.
        scale_ue8m0: rounds scales up to powers of two. New ones are packed four to an int32.
        masked_m: for `input` of `[experts, rows, ...]`, how many of each expert's rows to read.
        expected_m: has no effect, because the kernel divides its work by `masked_m` itself.
        out_dtype, column_major_scales: the dtype of new codes, and the layout of new scales.
        sorted_token_ids, num_tokens_post_padded, num_valid_tokens: which rows of a sorted buffer hold tokens.
        silu_and_mul_mode: "legacy" rounds SiLU before the product, and "dense" rounds only the product.

    >>> q, scale = quantops.per_token_group_quant(torch.randn(4, 256))
    >>> list(q.shape), list(scale.shape)
    ([4, 256], [4, 2])
    """
    if out_dtype is None:
        out_dtype = torch.float8_e4m3fn if output_q is None else output_q.dtype
    check_dtype("per_token_group_quant", "out_dtype", out_dtype)
    if output_q is None and output_s is None:
        return torch.ops.quantops.per_token_group_quant(
            input,
            group_size,
            scale_ue8m0,
            fuse_silu_and_mul,
            masked_m,
            out_dtype,
            column_major_scales,
            sorted_token_ids=sorted_token_ids,
            num_tokens_post_padded=num_tokens_post_padded,
            num_valid_tokens=num_valid_tokens,
            silu_and_mul_mode=silu_and_mul_mode,
        )
    if output_q is None or output_s is None:
        raise RuntimeError(
            "quantops::per_token_group_quant: expected output_q and output_s or neither, got one"
        )
    torch.ops.quantops.per_token_group_quant(
        input,
        group_size,
        scale_ue8m0,
        fuse_silu_and_mul,
        masked_m,
        out_dtype,
        column_major_scales,
        output_q=output_q,
        output_s=output_s,
        sorted_token_ids=sorted_token_ids,
        num_tokens_post_padded=num_tokens_post_padded,
        num_valid_tokens=num_valid_tokens,
        silu_and_mul_mode=silu_and_mul_mode,
    )
    return output_q, output_s


def per_token_group_quant_8bit(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantize groups of the last dimension into `output_q` and `output_s`, and return those two.

    Args:
        input: `[..., K]`.
        output_q: `[..., K]`, in FP8 or int8.
        output_s: `[..., groups]`, whose dtype and strides choose the layout.
        eps: the least amax of a group.
        fp8_min, fp8_max: the range of the codes.
        scale_ue8m0: rounds scales up to powers of two.

    >>> q, scale = torch.empty(1, 128, dtype=torch.int8), torch.empty(1, 1)
    >>> quantops.per_token_group_quant_8bit(torch.full((1, 128), 254.0), q, scale, 128, 1e-10, -127, 127)[1]
    tensor([[2.]])
    """
    torch.ops.quantops.per_token_group_quant_8bit(
        input, output_q, output_s, group_size, eps, fp8_min, fp8_max, scale_ue8m0
    )
    return output_q, output_s
