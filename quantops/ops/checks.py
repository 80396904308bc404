"""Checks that the Python functions make, and the binding cannot."""

import torch
import torch.fx
from torch import Tensor


def check_dtype(operator: str, name: str, value: torch.dtype) -> None:
    """Torch takes an integer or a one-element tensor, such as a misplaced scale, for a dtype's number."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips the body only for this bare test)
        if not isinstance(value, (torch.dtype, torch.fx.Proxy)):
            raise RuntimeError(
                f"quantops::{operator}: expected {name} to be a torch.dtype, got {type(value).__name__}"
            )


def check_global_scale(operator: str, format: str, global_scale: Tensor | None) -> None:
    """The operators take None for 1, as saved programs rely on, but that rounds small values to zero."""
    if format == "nvfp4" and global_scale is None:
        raise RuntimeError(
            f"quantops::{operator}: expected a global_scale for format 'nvfp4', got None. Quantize with "
            "quantops.calculate_nvfp4_global_scale(values).amin(), or use quantops.Quantized.from_float, "
            "and decode or multiply with the same one"
        )


def check_powers_of_two(operator: str, scale: Tensor) -> None:
    """Operators never wait for the GPU, so they cannot raise on a value. Nor can traced or captured code."""
    if type(scale) is not Tensor or scale.is_meta or torch.compiler.is_compiling():
        return
    if scale.element_size() == 1 or (scale.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    values = scale.float()
    if not (values.isnan() | (values.frexp().mantissa == 0.5) & (values >= 2.0**-127)).all():
        raise RuntimeError(
            f"quantops::{operator}: expected scale to hold powers of two for layout 'packed_tma', "
            "got other values. Quantize with scale_rule='ceil'"
        )
