"""comfy-kitchen's CUDA kernels. They take the reciprocal of the NVFP4 global scale."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from benchmarks.peers import Peer
from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case


def _dequantize_nvfp4(cuda: Any, q: Tensor, scale: Tensor, *options: Any) -> Call:
    *_, global_scale, dtype = options
    return partial(cuda.dequantize_nvfp4, q, 1 / global_scale, scale.view(-1, q.shape[1] // 8), dtype)


BINDERS: dict[str, Callable[..., Call]] = {
    "NVFP4": lambda cuda, x, scale, _: partial(cuda.quantize_nvfp4, x, 1 / scale, pad_16x=len(x) % 16 != 0),
    "NVFP4 dequantize": _dequantize_nvfp4,
    "MXFP8": lambda cuda, x, *_: partial(cuda.quantize_mxfp8, x, pad_32x=len(x) % 32 != 0),
    "static FP8": lambda cuda, x, scale, _, dtype: partial(cuda.quantize_per_tensor_fp8, x, scale, dtype),
    "static FP8 dequantize": lambda cuda, q, scale, _, dtype: partial(
        cuda.dequantize_per_tensor_fp8, q, scale, dtype
    ),
    "per-token INT8": lambda cuda, x, *_: partial(cuda.quantize_int8_rowwise, x),
}


def _supports(case: Case) -> bool:
    # Its NVFP4 tensors are always padded to 16 rows.
    unpadded_codes = case.name == "NVFP4 dequantize" and case.rows % 16 != 0
    return case.name in BINDERS and not unpadded_codes


def _bind(case: Case, arguments: Arguments) -> Call:
    return BINDERS[case.name](importlib.import_module("comfy_kitchen.backends.cuda"), *arguments)


COMFY_KITCHEN = Peer("comfy-kitchen", _bind, _supports, "comfy_kitchen")
