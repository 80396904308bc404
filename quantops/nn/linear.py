"""The linear layer whose weight stays quantized."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from quantops._quantized import Quantized
from quantops.nn import fp8
from quantops.nn.module import QuantizedModule, check_not_cast
from quantops.nn.stored import STORED
from quantops.nn.weight import autocast
from quantops.ops.linear import is_dtensor, linear_on_dtensors


def _check_can_shard(parameter: Any, global_scale: Tensor | None) -> None:
    """torch's ColwiseParallel shards one parameter after another, and would fail halfway on a scalar."""
    is_scalar = global_scale is not None and global_scale.ndim == 0 and not is_dtensor(global_scale)
    if is_scalar and any(placement.is_shard() for placement in parameter.placements):
        raise RuntimeError(
            "quantops.nn.Linear: global_scale is a scalar, which has to be replicated before another "
            "parameter is sharded. Use ColwiseParallel or RowwiseParallel from quantops.distributed."
        )


# torch.fx cannot trace their branches.
torch.fx.wrap("check_not_cast")
torch.fx.wrap("autocast")


class Linear(QuantizedModule, torch.nn.Linear):  # type: ignore[override]
    """`torch.nn.Linear` for a `Quantized` weight of `[out_features, in_features]`.

    It copies the weight's tensors into the frozen parameters `q`, `scale` and, if it has them, `global_scale`
    and `zero_point`. A change of dtype leaves their bytes alone. `weight` reads as the decoded values, and
    cannot be written.

    With `activations="fp8"`, it quantizes its input and calls torch's FP8 product, wherever the device has
    that and it is faster. The input may also be a `Quantized`, as a fused norm or activation has left it.
    """

    __module__ = "quantops.nn"  # as pickles name it

    def __init__(self, weight: Quantized, bias: Tensor | None = None, activations: str | None = None) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(weight, Quantized):
            raise TypeError(
                f"quantops.nn.Linear: expected weight to be a Quantized, got {type(weight).__name__}"
            )
        if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            given = "no bias" if bias is None else f"a bias of {list(bias.shape)}"
            raise RuntimeError(
                "quantops.nn.Linear: expected a weight of [N, K] and a bias of [N], "
                f"got {list(weight.shape)} and {given}"
            )
        fp8.check_weight(weight, activations)
        self.out_features, self.in_features = weight.shape
        self.activations = activations
        self._hold(weight, bias)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            q, scale, bias = self.q, self.scale, self.bias
            global_scale, zero_point = self.global_scale, self.zero_point
        else:
            q, scale, global_scale, zero_point, bias = self._tensors()
        check_not_cast(q, scale, self.q_dtype, self.scale_dtype)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch of its own)
            if isinstance(input, Quantized):
                if fp8.fits(input, self):
                    return fp8.scaled_mm(input, q, scale, bias, self.tile_rows)
                input = input.dequantize()
        x, cast_bias = autocast(input, bias)
        if not torch.jit.is_scripting():
            size = None if self.activations is None else fp8.group_size(self, x)
            if size is not None:
                codes = fp8.quantize(torch.ops.quantops.quantize_groups, (x,), size)
                return fp8.scaled_mm(codes, q, scale, cast_bias, self.tile_rows)
            if is_dtensor(q):
                return linear_on_dtensors(
                    x,
                    q,
                    scale,
                    self.format,
                    self.group_size,
                    global_scale,
                    cast_bias,
                    self.tile_rows,
                    zero_point,
                )
        return torch.ops.quantops.linear(
            x,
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
        activations = f", activations={self.activations}" if self.activations else ""
        return f"{super().extra_repr()}, format={self.format}{activations}"

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name != "weight" and is_dtensor(param):
            _check_can_shard(param, self._parameters["global_scale"])
        super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "q" in self._buffers:  # pickled by version 0.2
            self.register_parameter("bias", self.__dict__.pop("bias", self._parameters.get("bias")))
            self._store(*(self._buffers.pop(name, None) for name in STORED))  # type: ignore[arg-type]
        self._parameters.setdefault("zero_point", None)
        vars(self).setdefault("activations", None)
