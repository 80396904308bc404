"""The group quantizers that keep SGLang's, TensorRT-LLM's and tensor_cast's signatures."""

import ml_dtypes
import numpy as np

from . import layouts, scales
from .elements import E2M1, E4M3, element_of, pack_nibbles
from .floats import BF16, F32, FLT_MAX, NAN, clamp, ieee, largest_magnitude, widen
from .groups import (
    dequantize_groups,
    encode_groups,
    group_amax,
    per_row_global_scale,
    quantize_groups,
    quantize_live_rows,
)
from .skipping import unquantized_rows


@ieee
def per_token_group_quant_8bit(
    input, output_q, output_s, group_size, eps, fp8_min, fp8_max, scale_ue8m0=False
):
    """Returns what the two buffers must hold afterwards; only their dtypes are read."""
    x, element = widen(input), element_of(output_q.dtype)
    scale = scales.float_scale(group_amax(x, group_size), "ceil" if scale_ue8m0 else "exact", fp8_max, eps)
    codes = encode_groups(x, scale, group_size, lambda v: element.cast(clamp(v, F32(fp8_min), F32(fp8_max))))
    if output_s.dtype == F32:
        return codes, scale
    if output_s.dtype == np.int32:
        return codes, layouts.lay_out(scales.encode_e8m0(scale), "packed_tma")
    return codes, scales.encode_e8m0(scale).view(output_s.dtype)


def per_token_group_quant(
    input, group_size=128, scale_ue8m0=False, fuse_silu_and_mul=False, masked_m=None, out_dtype=E4M3.dtype,
    column_major_scales=False,
    *, sorted_token_ids=None, num_tokens_post_padded=None, num_valid_tokens=0, silu_and_mul_mode="legacy",
    produced=None,
):  # fmt: skip
    """With `fuse_silu_and_mul`, this quantizes `produced`, as the functions of fusions.py do."""
    sorting = sorted_token_ids, num_tokens_post_padded, num_valid_tokens
    skipped = unquantized_rows(input.shape[:-1], masked_m, *sorting)
    format = "int8" if out_dtype == np.int8 else "fp8"
    layout, rule = ("packed_tma", "ceil") if scale_ue8m0 else ("row", "exact")
    values = produced if fuse_silu_and_mul else input
    return quantize_live_rows(values, skipped, format, group_size, layout, rule, None, None, 0)


@ieee
def fp4_quantize(input, globalScale, sfVecSize, sfUseUE8M0=False, isSfSwizzledLayout=True):
    x, layout = widen(input), "swizzled" if isSfSwizzledLayout else "row"
    if sfUseUE8M0:
        q, scale = quantize_groups(x, "mxfp4", sfVecSize, layout)
    else:
        if input.dtype == E4M3.dtype:
            x = x * (F32(6) / per_row_global_scale(globalScale, x.shape[:-1]))
        q, scale = quantize_groups(x, "nvfp4", sfVecSize, layout, None, globalScale)
    return q, scale.view(np.uint8).reshape(-1)


def fp4_dequantize(
    q, scale, globalScale, sfVecSize, sfUseUE8M0=False, isSfSwizzledLayout=True, out_dtype=BF16
):
    format, layout = "mxfp4" if sfUseUE8M0 else "nvfp4", "swizzled" if isSfSwizzledLayout else "row"
    return dequantize_groups(q, scale, format, sfVecSize, layout, globalScale, out_dtype)


@ieee
def calculate_nvfp4_global_scale(input, tokensPerBatch=None):
    amax = largest_magnitude(input, -1)
    scale = np.where(np.isfinite(amax), np.minimum(F32(2688) / amax, FLT_MAX), NAN)
    if tokensPerBatch is not None:
        unread = np.arange(input.shape[-2]) >= tokensPerBatch[:, None]
        scale = np.where(unread.reshape(scale.shape), FLT_MAX, scale)
    return scale[..., None]


@ieee
def dynamic_quantize_mxfp4(x, group_size, per_row=False, scale_dtype=ml_dtypes.float8_e8m0fnu):
    x = widen(x)
    amax = group_amax(x, group_size)
    if not per_row:
        amax = largest_magnitude(amax, tuple(range(x.ndim - 1)))
    scale = scales.power_of_two_scale(amax, "ceil", E2M1.qmax)
    codes = encode_groups(x, scale, group_size, E2M1.cast)
    return pack_nibbles(codes), scales.encode_e8m0(scale).view(scale_dtype)
