"""The gated MLPs of a mixture of experts, whose weights stay quantized."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantops._quantized import Quantized
from quantops.nn.module import QuantizedModule, check_not_cast
from quantops.nn.weight import autocast
from quantops.ops.names import GatedActivation

# The parameters of transformers' float experts.
FLOAT_MATRICES = ("gate_up_proj", "down_proj")


def _summable(weights: Tensor, outputs: Tensor) -> Tensor:
    """Under autocast, the router's 16-bit dtype need not be that of the products."""
    is_other_half = weights.dtype != outputs.dtype and weights.dtype in [torch.float16, torch.bfloat16]
    return weights.float() if is_other_half else weights


# torch.fx cannot trace their branches.
torch.fx.wrap("check_not_cast")
torch.fx.wrap("autocast")
torch.fx.wrap("_summable")


def _with_stacked_scales(weight: Quantized) -> Quantized:
    """Decoders also take scales that are flat or that the experts share, and `expert_linear` does not."""
    weight = (weight if weight.layout == "row" else weight.to_layout("row"))[:]
    if weight.scale.dim() == 3:
        return weight
    groups = 1 if weight.group_size == -1 else -(-weight.shape[2] // weight.group_size)
    shape = weight.shape[0], -(-weight.shape[1] // weight.tile_rows), groups
    zero_point = None if weight.zero_point is None else weight.zero_point.expand(shape)
    return replace(weight, scale=weight.scale.expand(shape), zero_point=zero_point)


class ExpertLinear(QuantizedModule):
    """One projection of every expert: a `weight` of `[E, N, K]`, and a `bias` of `[E, N]`."""

    bias: Tensor | None

    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        super().__init__()
        self._hold(_with_stacked_scales(weight), bias)

    def forward(self, input: Tensor, indices: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            q, scale, bias = self.q, self.scale, self.bias
            global_scale, zero_point = self.global_scale, self.zero_point
        else:
            q, scale, global_scale, zero_point, bias = self._tensors()
        check_not_cast(q, scale, self.q_dtype, self.scale_dtype)
        x, cast_bias = autocast(input, bias)
        return torch.ops.quantops.expert_linear(
            x,
            indices,
            q,
            scale,
            self.format,
            self.group_size,
            global_scale,
            cast_bias,
            self.tile_rows,
            zero_point=zero_point,
        )

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, bias={self.bias is not None}, format={self.format}"


def _check_shapes(gate_up: Quantized, down: Quantized, biases: tuple[Tensor | None, Tensor | None]) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, Quantized):
            raise TypeError(
                f"quantops.nn.Experts: expected {name} to be a Quantized, got {type(weight).__name__}"
            )
    if len(down.shape) != 3 or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
        raise RuntimeError(
            "quantops.nn.Experts: expected gate_up of [E, 2 * I, width] and down of [E, width, I], "
            f"got {list(gate_up.shape)} and {list(down.shape)}"
        )
    for name, weight, bias in zip(("gate_up_bias", "down_bias"), (gate_up, down), biases, strict=True):
        if bias is not None and bias.shape != weight.shape[:2]:
            raise RuntimeError(
                f"quantops.nn.Experts: expected {name} to be {list(weight.shape[:2])}, got {list(bias.shape)}"
            )


class Experts(torch.nn.Module):
    """Gated MLPs, from `Quantized` stacks `gate_up` of `[E, 2 * I, width]` and `down` of `[E, width, I]`.

    `activation`, `limit` and the order of the gate and up rows are those of `act_and_mul`. The submodules
    `gate_up` and `down` keep their weight and bias as `Linear` does.
    """

    __module__ = "quantops.nn"  # as pickles name it

    def __init__(
        self,
        gate_up: Quantized,
        down: Quantized,
        activation: GatedActivation = "silu",
        limit: float | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        _check_shapes(gate_up, down, (gate_up_bias, down_bias))
        # AOTInductor cannot load an infinite limit.
        self.activation, self.limit = activation, None if limit in (None, torch.inf) else float(limit)
        # A wrong activation or limit raises here, and not in the first call.
        torch.ops.quantops.act_and_mul(
            torch.empty(0, 2, dtype=torch.float32, device="meta"), activation, limit
        )
        self.num_experts = down.shape[0]
        self.gate_up, self.down = ExpertLinear(gate_up, gate_up_bias), ExpertLinear(down, down_bias)

    def forward(self, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """For each token of `hidden`, the sum of the outputs of its experts `indices`, times `weights`.

        `hidden` and the result are `[tokens, width]`, and the others are `[tokens, k]`. An index that names
        no expert adds nothing.
        """
        inner = torch.ops.quantops.act_and_mul(self.gate_up(hidden, indices), self.activation, self.limit)
        outputs = self.down(inner, indices)
        return torch.ops.quantops.combine_experts(outputs, _summable(weights, outputs))

    def extra_repr(self) -> str:
        return f"activation={self.activation}, limit={self.limit}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in FLOAT_MATRICES:
            if prefix + name in state_dict:
                raise RuntimeError(
                    f"quantops.nn.Experts: the state has a float {prefix}{name}, but those experts are "
                    f"quantized. Load the state before quantize_linears, or name '{prefix[:-1]}' in its "
                    f"skip. skip=['{prefix[:-1].rpartition('.')[2]}'] names those of every layer."
                )
        super()._load_from_state_dict(state_dict, prefix, *others)
