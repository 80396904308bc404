"""Activations, under SGLang's signatures."""

import torch
from torch import Tensor

SUPPORTED_ACTIVATIONS = {"silu", "gelu", "gelu_tanh"}
SUPPORTED_UNARY_ACTIVATIONS = {"relu2"}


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


def silu_and_mul_with_fp32_gate(input: Tensor) -> Tensor:
    """`silu_and_mul`, which computes in float32 and rounds only the product."""
    return torch.ops.quantops.silu_and_mul(input)


def _round_and_mul(activation: str, input: Tensor, out: Tensor | None, limit: float | None) -> Tensor:
    if out is None:
        return torch.ops.quantops.act_and_mul(input, activation, limit, round_activation=True)
    output = _view_as_result(f"{activation}_and_mul_with_activation_rounding", out, _halved_shape(input))
    torch.ops.quantops.act_and_mul(input, activation, limit, output=output, round_activation=True)
    return out


def silu_and_mul_with_activation_rounding(
    input: Tensor, out: Tensor | None = None, clamp_limit: float = 0.0
) -> Tensor:
    """`silu_and_mul` that rounds SiLU to the dtype of `input` before the product, as eager torch does.

    A positive `clamp_limit` is the `limit` of `act_and_mul`, and zero or less means none.
    """
    return _round_and_mul("silu", input, out, None if clamp_limit <= 0 else clamp_limit)


def silu_and_mul_with_activation_rounding_(input: Tensor) -> Tensor:
    """Write `silu_and_mul_with_activation_rounding` over the first half of each row, and return that half."""
    if input.dim() == 0 or input.size(-1) % 2 != 0:
        raise RuntimeError(
            "quantops::silu_and_mul_with_activation_rounding_: expected input to have an even last size, "
            f"got shape {list(input.shape)}"
        )
    width = input.size(-1) // 2
    gate, up = input.narrow(-1, 0, width), input.narrow(-1, width, width)
    torch.ops.quantops.act_and_mul(gate, "silu", output=gate, up=up, round_activation=True)
    return gate


def gelu_and_mul_with_activation_rounding(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`gelu_and_mul` that rounds GELU to the dtype of `input` before the product, as eager torch does."""
    return _round_and_mul("gelu", input, out, None)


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
