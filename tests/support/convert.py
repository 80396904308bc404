"""Tensors to NumPy arrays and back, bit for bit."""

import ml_dtypes
import numpy as np
import torch

_SAME_NAME = {
    np: ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"),
    ml_dtypes: ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
}
_TORCH_DTYPES = {
    np.dtype(getattr(module, name)): getattr(torch, name)
    for module, names in _SAME_NAME.items()
    for name in names
}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}
_NUMPY_DTYPES[torch.float4_e2m1fn_x2] = np.dtype(np.uint8)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def numpy_dtype(dtype):
    return _NUMPY_DTYPES[dtype]


def torch_dtype(dtype):
    return _TORCH_DTYPES[np.dtype(dtype)]


def as_bits(tensor):
    """An integer view, on which torch can copy, fill and index whatever the tensor's own dtype is."""
    return tensor.detach().resolve_neg().view(_INTEGERS[tensor.element_size()])


def to_numpy(tensor):
    """A contiguous copy on the host."""
    return as_bits(tensor).cpu().numpy().copy().view(numpy_dtype(tensor.dtype))


def to_torch(array, device="cpu"):
    """A contiguous copy on `device`."""
    array = np.array(array, order="C")
    bits = torch.from_numpy(array.view(numpy_dtype(_INTEGERS[array.itemsize])))
    return (
        torch.empty(array.shape, dtype=bits.dtype, device=device).copy_(bits).view(torch_dtype(array.dtype))
    )
