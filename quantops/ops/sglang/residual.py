"""The gated residual, under SGLang's names."""

import torch
from torch import Tensor


def residual_gate_add(residual: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Return `(residual + update * gate).to(residual.dtype)`, with the bits that eager torch gives.

    `update` has the shape of `residual`, and `gate` broadcasts to it.

    >>> quantops.residual_gate_add(torch.ones(2), torch.ones(2), torch.tensor([2.0, 3.0]))
    tensor([3., 4.])
    """
    return torch.ops.quantops.residual_gate_add(residual, update, gate)


def diffusion_residual_gate_add(residual: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """`residual_gate_add`, under the name that SGLang registers."""
    return torch.ops.quantops.diffusion_residual_gate_add(residual, update, gate)


def can_use_residual_gate_add_cuda(residual: Tensor, update: Tensor, gate: Tensor) -> bool:
    """Say whether these make a valid call on one GPU, with three dtypes that agree."""
    if not residual.is_cuda or residual.dtype not in [torch.bfloat16, torch.float16, torch.float32]:
        return False
    fits = update.shape == residual.shape and gate.dim() <= residual.dim()
    for tensor in [residual, update, gate]:
        fits = fits and tensor.device == residual.device and tensor.dtype == residual.dtype
        fits = fits and tensor.layout == torch.strided
    for dim in range(-gate.dim(), 0):
        fits = fits and (gate.size(dim) == 1 or gate.size(dim) == residual.size(dim))
    return fits


def residual_gate_add_cuda(residual: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """`residual_gate_add`, or RuntimeError unless `can_use_residual_gate_add_cuda`."""
    if not can_use_residual_gate_add_cuda(residual, update, gate):
        found = [
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" for tensor in [residual, update, gate]
        ]
        raise RuntimeError(
            "quantops::residual_gate_add_cuda: expected residual, update and gate on one CUDA device, of one "
            "float dtype, with update shaped like residual and gate broadcasting to it, got "
            + ", ".join(found)
        )
    return residual_gate_add(residual, update, gate)
