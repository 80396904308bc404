"""Checks that the binding cannot make, because torch converts the argument before it gets there."""

import torch
import torch.fx


def check_dtype(operator: str, name: str, value: torch.dtype) -> None:
    """Torch takes an integer or a one-element tensor, such as a misplaced scale, for a dtype's number."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips the body only for this bare test)
        if not isinstance(value, (torch.dtype, torch.fx.Proxy)):
            raise RuntimeError(
                f"quantops::{operator}: expected {name} to be a torch.dtype, got {type(value).__name__}"
            )
