"""SGLang's operators, under its signatures. Every function here can be scripted."""

import torch
from torch import Tensor

SUPPORTED_ACTIVATIONS = {"silu", "gelu", "gelu_tanh"}
SUPPORTED_UNARY_ACTIVATIONS = {"relu2"}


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


def _halved_shape(input: Tensor) -> list[int]:
    shape = list(input.shape)
    if len(shape) > 0:
        shape[-1] = shape[-1] // 2
    return shape


def _view_as_result(name: str, out: Tensor, shape: list[int]) -> Tensor:
    if list(out.shape) == shape:
        return out
    count = 1
    for size in shape:
        count *= size
    if out.numel() != count:
        raise RuntimeError(f"quantops::{name}: expected out to view to shape {shape}, got {list(out.shape)}")
    return out.view(shape)


def silu_and_mul(
    input: Tensor,
    out: Tensor | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    sorted_token_ids: Tensor | None = None,
    num_tokens_post_padded: Tensor | None = None,
    num_valid_tokens: int = 0,
) -> Tensor:
    """Return SiLU of the first half of each row times the second. Expert id -1 skips rows.

    Args:
        input: `[..., 2 * K]`. The result is `[..., K]`.
        out: a buffer for the result, whose skipped rows are left as they are.
        expert_ids: one for each `expert_step` rows.
        sorted_token_ids, num_tokens_post_padded, num_valid_tokens: which rows of a sorted buffer hold tokens.

    >>> x = torch.randn(4, 256)
    >>> quantops.silu_and_mul(x).shape
    torch.Size([4, 128])
    """
    if out is None:
        return torch.ops.quantops.silu_and_mul(
            input,
            expert_ids,
            expert_step,
            sorted_token_ids=sorted_token_ids,
            num_tokens_post_padded=num_tokens_post_padded,
            num_valid_tokens=num_valid_tokens,
        )
    output = _view_as_result("silu_and_mul", out, _halved_shape(input))
    torch.ops.quantops.silu_and_mul(
        input,
        expert_ids,
        expert_step,
        output=output,
        sorted_token_ids=sorted_token_ids,
        num_tokens_post_padded=num_tokens_post_padded,
        num_valid_tokens=num_valid_tokens,
    )
    return out


def gelu_and_mul(
    input: Tensor,
    out: Tensor | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    sorted_token_ids: Tensor | None = None,
    num_tokens_post_padded: Tensor | None = None,
    num_valid_tokens: int = 0,
) -> Tensor:
    """Return GELU of the first half of each row times the second. Expert id -1 skips rows.

    The arguments and the result are those of `silu_and_mul`.

    >>> x = torch.randn(4, 256)
    >>> quantops.gelu_and_mul(x).shape
    torch.Size([4, 128])
    """
    if out is None:
        return torch.ops.quantops.gelu_and_mul(
            input,
            expert_ids,
            expert_step,
            sorted_token_ids=sorted_token_ids,
            num_tokens_post_padded=num_tokens_post_padded,
            num_valid_tokens=num_valid_tokens,
        )
    output = _view_as_result("gelu_and_mul", out, _halved_shape(input))
    torch.ops.quantops.gelu_and_mul(
        input,
        expert_ids,
        expert_step,
        output=output,
        sorted_token_ids=sorted_token_ids,
        num_tokens_post_padded=num_tokens_post_padded,
        num_valid_tokens=num_valid_tokens,
    )
    return out


def gelu_tanh_and_mul(
    input: Tensor,
    out: Tensor | None = None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    sorted_token_ids: Tensor | None = None,
    num_tokens_post_padded: Tensor | None = None,
    num_valid_tokens: int = 0,
) -> Tensor:
    """Return tanh-form GELU of the first half of each row times the second. Expert id -1 skips rows.

    The arguments and the result are those of `silu_and_mul`.

    >>> x = torch.randn(4, 256)
    >>> quantops.gelu_tanh_and_mul(x).shape
    torch.Size([4, 128])
    """
    if out is None:
        return torch.ops.quantops.gelu_tanh_and_mul(
            input,
            expert_ids,
            expert_step,
            sorted_token_ids=sorted_token_ids,
            num_tokens_post_padded=num_tokens_post_padded,
            num_valid_tokens=num_valid_tokens,
        )
    output = _view_as_result("gelu_tanh_and_mul", out, _halved_shape(input))
    torch.ops.quantops.gelu_tanh_and_mul(
        input,
        expert_ids,
        expert_step,
        output=output,
        sorted_token_ids=sorted_token_ids,
        num_tokens_post_padded=num_tokens_post_padded,
        num_valid_tokens=num_valid_tokens,
    )
    return out


def relu2(input: Tensor, out: Tensor | None = None, fast_math: bool = True) -> Tensor:
    """Return `max(input, 0)` squared. The result is exact whatever `fast_math` says.

    `out` is a buffer for the result, which has the shape of `input`.

    >>> quantops.relu2(torch.tensor([-2.0, 3.0]))
    tensor([0., 9.])
    """
    if out is None:
        return torch.ops.quantops.relu2(input)
    torch.ops.quantops.relu2(input, output=_view_as_result("relu2", out, list(input.shape)))
    return out


def run_activation(
    op_name: str,
    input: Tensor,
    out: Tensor | None,
    expert_ids: Tensor | None = None,
    expert_step: int = 1,
    sorted_token_ids: Tensor | None = None,
    num_tokens_post_padded: Tensor | None = None,
    num_valid_tokens: int = 0,
) -> Tensor:
    """Run the gated activation that `op_name` names, one of `SUPPORTED_ACTIVATIONS`."""
    if op_name == "silu":
        return silu_and_mul(
            input, out, expert_ids, expert_step, sorted_token_ids, num_tokens_post_padded, num_valid_tokens
        )
    if op_name == "gelu":
        return gelu_and_mul(
            input, out, expert_ids, expert_step, sorted_token_ids, num_tokens_post_padded, num_valid_tokens
        )
    if op_name == "gelu_tanh":
        return gelu_tanh_and_mul(
            input, out, expert_ids, expert_step, sorted_token_ids, num_tokens_post_padded, num_valid_tokens
        )
    raise RuntimeError(
        f"quantops::run_activation: expected op_name to be silu, gelu or gelu_tanh, got '{op_name}'"
    )


def run_unary_activation(
    op_name: str, input: Tensor, out: Tensor | None = None, fast_math: bool = True
) -> Tensor:
    """Run the activation that `op_name` names, one of `SUPPORTED_UNARY_ACTIVATIONS`."""
    if op_name != "relu2":
        raise RuntimeError(f"quantops::run_unary_activation: expected op_name to be relu2, got '{op_name}'")
    return relu2(input, out, fast_math)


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
