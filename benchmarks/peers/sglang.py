"""SGLang's kernels. Where it has no fused kernel, two of them run in turn, as they do in its models."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import quantops
from benchmarks.calls import with_new_buffers
from benchmarks.peers import Peer
from benchmarks.peers.sglang_import import kernel_module
from benchmarks.timing import Call
from benchmarks.workloads import E4M3, Arguments, Case

Quantized = tuple[Tensor, Tensor]


def _entry(module: str, function: str, tensors: int = 1) -> Callable[..., Any]:
    """A function that needs only the operator's leading arguments."""
    return lambda *arguments: getattr(kernel_module(module), function)(*arguments[:tensors])


def _quantization(name: str) -> Any:
    return kernel_module(f"ops.quantization.{name}")


def _fp8_buffers(x: Tensor, width: int, groups: int) -> Quantized:
    return x.new_empty((len(x), width), dtype=E4M3), x.new_empty((len(x), groups), dtype=torch.float32)


def _group_fp8(x: Tensor, q: Tensor, scale: Tensor, *_: Any, **options: Any) -> Quantized:
    _quantization("per_token_group_quant").per_token_group_quant(x, q, scale, 128, **options)
    return q, scale


def _silu_mul_group_fp8(x: Tensor, *_: Any) -> Quantized:
    width = x.shape[1] // 2
    return _group_fp8(
        x, *_fp8_buffers(x, width, width // 128), fuse_silu_and_mul=True, silu_and_mul_mode="dense"
    )


def _per_token_fp8(x: Tensor, *_: Any) -> Quantized:
    results = _fp8_buffers(x, x.shape[1], 1)
    _quantization("per_token_quant_fp8").per_token_quant_fp8(x, *results)
    return results


def _static_fp8(x: Tensor, scale: Tensor, *_: Any, is_static: bool = True) -> Quantized:
    q = torch.empty_like(x, dtype=E4M3)
    _quantization("per_tensor_quant_fp8").per_tensor_quant_fp8(x, q, scale, is_static)
    return q, scale


def _per_tensor_fp8(x: Tensor, *_: Any) -> Quantized:
    # The kernel finds the scale with an atomic maximum, which must start from zero.
    return _static_fp8(x, x.new_zeros(1, dtype=torch.float32), is_static=False)


def _mxfp4(x: Tensor, *_: Any) -> Quantized:
    # Launched directly, because the kernel's wrapper imports a ROCm package.
    rows, width = x.shape
    groups = width // 32
    q, scale = (x.new_empty((rows, columns), dtype=torch.uint8) for columns in (width // 2, groups))
    launch = _quantization("mxfp4_quant_rows")._mxfp4_quant_rows[(-(-rows // 128), groups)]
    sizes = {"M": rows, "N": width, "scaleN": groups, "scaleM_pad": rows, "scaleN_pad": groups}
    options = {"BLOCK_SIZE": 128, "MXFP4_QUANT_BLOCK_SIZE": 32, "SCALING_MODE": 0, "SHUFFLE": False}
    launch(x, q, scale, *x.stride(), *q.stride(), *scale.stride(), **sizes, **options)
    return q, scale


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    output = torch.empty_like(x)
    kernel_module("ops.layernorm.norm").rmsnorm(x, weight, output, eps)
    return output


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *_: Any) -> Tensor:
    # It has only an in-place form, so its results overwrite the inputs.
    kernel_module("ops.layernorm.norm").fused_add_rmsnorm(x, residual, weight, eps)
    return x


def _add_rms_norm_group_fp8(x: Tensor, *others: Any) -> Quantized:
    return _group_fp8(_add_rms_norm(x, *others), *_fp8_buffers(x, x.shape[1], x.shape[1] // 128))


def _rms_norm_static_fp8(x: Tensor, weight: Tensor, eps: float, *others: Any) -> Tensor:
    q = torch.empty_like(x, dtype=E4M3)
    kernel_module("ops.layernorm.norm").rmsnorm_quant(x, weight, others[-1], q, eps)
    return q


def _add_rms_norm_static_fp8(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *others: Any) -> Tensor:
    q = torch.empty_like(x, dtype=E4M3)
    kernel_module("ops.layernorm.norm").fused_add_rmsnorm_quant(x, residual, weight, others[-1], q, eps)
    return q


@functools.cache
def _row_count(rows: int, device: torch.device) -> Tensor:
    return torch.tensor([rows], dtype=torch.int32, device=device)


def _silu_mul_static_fp8(x: Tensor, *others: Any) -> Tensor:
    rows, width = len(x), x.shape[1] // 2
    q = x.new_empty((rows, width), dtype=E4M3)
    kernel = kernel_module("ops.moe.ep_moe_kernels").silu_mul_static_tensorwise_quant_for_cutlass_moe
    kernel(x, q, others[-1], _row_count(rows, x.device), rows, width)
    return q


def _modulated_norm(x: Tensor, weight: None, eps: float, *others: Any) -> Tensor:
    scale, shift = (modulation[:, 0] for modulation in others[-2:])
    kernel = kernel_module("kda_kernels.layernorm_modulate_triton").fused_layernorm_modulate_raw
    return kernel(x, scale, shift, eps).flatten(0, 1)


def _gated_modulated_norm(
    x: Tensor, residual: Tensor, weight: None, eps: float, *others: Any
) -> tuple[Tensor, Tensor]:
    # The kernel takes one image, so the batch goes in as one, with the first image's modulation.
    x, residual = (tensor.view(1, -1, x.shape[-1]) for tensor in (x, residual))
    scale, shift, gate = (modulation[:1] for modulation in others[-3:])
    module = kernel_module("ops.diffusion.norm.scale_residual_norm_scale_shift_triton")
    output, total = module.fused_scale_residual_norm_scale_shift_triton(
        residual=residual, x=x, gate=gate, shift=shift, scale=scale, weight=None, bias=None, eps=eps
    )
    return output[0], total


def _gated_modulated_norm_fp8(*arguments: Any) -> tuple[Tensor, ...]:
    output, total = _gated_modulated_norm(*arguments)
    return *_per_token_fp8(output), total


def _qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    cos: Tensor,
    _: Tensor,
    positions: Tensor,
) -> None:
    # The table whose halves are the cosines and the sines.
    table = cos.as_strided((len(cos), q.shape[-1]), (q.shape[-1], 1))
    kernel = kernel_module("ops.diffusion.rope.qknorm_rope_jit").fused_inplace_qknorm_rope
    kernel(q, k, q_weight, k_weight, table, positions, is_neox=True, eps=eps)


_ACTIVATIONS = {
    name: _entry("ops.activation.activation", name)
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "relu2")
}

KERNELS: dict[str, Callable[..., Any]] = {
    **_ACTIVATIONS,
    "group FP8": functools.partial(with_new_buffers, _group_fp8),
    "group FP8, column_tma": functools.partial(with_new_buffers, _group_fp8),
    "residual_gate_add": _entry("kda_kernels.residual_gate_add_jit", "residual_gate_add_cuda", 3),
    "MXFP4": _mxfp4,
    "MXFP8": _entry("ops.quantization.mxfp8_swizzled_triton", "mxfp8_quantize_swizzled"),
    "static FP8": _static_fp8,
    "per-token FP8": _per_token_fp8,
    "per-token INT8": _entry("ops.quantization.int8_kernel", "per_token_quant_int8"),
    "per-tensor FP8": _per_tensor_fp8,
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "SiLU-mul + group FP8": _silu_mul_group_fp8,
    "SiLU-mul + per-token FP8": lambda *arguments: _per_token_fp8(_ACTIVATIONS["silu_and_mul"](*arguments)),
    "add-norm + group FP8": _add_rms_norm_group_fp8,
    "add-norm + per-token FP8": lambda *arguments: _per_token_fp8(_add_rms_norm(*arguments)),
    "norm + static FP8": _rms_norm_static_fp8,
    "add-norm + static FP8": _add_rms_norm_static_fp8,
    "SiLU-mul + static FP8": _silu_mul_static_fp8,
    "layer norm + modulate": _modulated_norm,
    "layer norm + modulate + per-token FP8": lambda *arguments: _per_token_fp8(_modulated_norm(*arguments)),
    "gate + add + layer norm + modulate": _gated_modulated_norm,
    "gate + add + layer norm + modulate + per-token FP8": _gated_modulated_norm_fp8,
    "QK norm + RoPE": _qk_norm_rope,
}


def _masked_silu_mul_fp8(_: Case, arguments: Arguments) -> Call:
    x, *others = arguments
    layout, counts = others[3], others[-1]
    buffers = quantops.Quantized.empty(
        (*x.shape[:-1], x.shape[-1] // 2), "fp8", layout=layout, device=x.device
    )
    return functools.partial(
        _group_fp8,
        x,
        buffers.q,
        buffers.scale,
        scale_ue8m0=layout == "packed_tma",
        fuse_silu_and_mul=True,
        masked_m=counts,
        expected_m=int(counts.float().mean()),
        silu_and_mul_mode="dense",
    )


def _bind(case: Case, arguments: Arguments) -> Call:
    return functools.partial(KERNELS[case.name], *arguments)


SGLANG = Peer("sglang", _bind, lambda case: case.name in KERNELS, "sglang")
SGLANG_EXPERTS = Peer("sglang", _masked_silu_mul_fp8, lambda case: "_tma" in case.name, "sglang")
