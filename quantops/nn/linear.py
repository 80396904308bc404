"""The linear layer whose weight stays quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from quantops._quantized import Quantized
from quantops.nn.saving import refuse_if_saving_pretrained
from quantops.nn.stored import STORED, StoredParameter
from quantops.nn.weight import QuantizedWeight, autocast, refuse_write
from quantops.ops.linear import is_dtensor, linear_on_dtensors


def _check_not_cast(q: Tensor, scale: Tensor, q_dtype: torch.dtype, scale_dtype: torch.dtype) -> None:
    """accelerate's loaders cast parameters without telling their module."""
    # peft widens every 16-bit parameter before training, which keeps the values.
    is_widened = scale.dtype == torch.float32 and scale_dtype in (torch.bfloat16, torch.float16)
    if q.dtype != q_dtype or (scale.dtype != scale_dtype and not is_widened):
        raise RuntimeError(
            f"quantops.nn.Linear: q and scale were cast from {q_dtype} and {scale_dtype} to {q.dtype} and "
            f"{scale.dtype}, which changes the weight. Load the state without a dtype, and then call "
            "model.to(dtype)."
        )


def _check_can_shard(parameter: Any, global_scale: Tensor | None) -> None:
    """torch's ColwiseParallel shards one parameter after another, and would fail halfway on a scalar."""
    is_scalar = global_scale is not None and global_scale.ndim == 0 and not is_dtensor(global_scale)
    if is_scalar and any(placement.is_shard() for placement in parameter.placements):
        raise RuntimeError(
            "quantops.nn.Linear: global_scale is a scalar, which has to be replicated before another "
            "parameter is sharded. Use ColwiseParallel or RowwiseParallel from quantops.distributed."
        )


# torch.fx cannot trace their branches.
torch.fx.wrap("_check_not_cast")
torch.fx.wrap("autocast")


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` for a `Quantized` weight of `[out_features, in_features]`.

    It copies the weight's tensors into the frozen parameters `q`, `scale` and, if it has them, `global_scale`
    and `zero_point`. A change of dtype leaves their bytes alone. `weight` reads as the decoded values, and
    cannot be written.
    """

    __module__ = "quantops.nn"  # as pickles name it
    __jit_unused_properties__ = ("weight", "_tied_weights_keys")  # type: ignore[assignment]

    q: Tensor
    scale: Tensor
    global_scale: Tensor | None
    zero_point: Tensor | None

    def __init__(self, weight: Quantized, bias: Tensor | None = None) -> None:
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
        weight = weight if weight.layout == "row" else weight.to_layout("row")
        self.out_features, self.in_features = weight.shape
        self.format, self.group_size, self.tile_rows = weight.format, weight.group_size, weight.tile_rows
        self.weight_dtype = weight.dtype
        if bias is not None and not isinstance(bias, Parameter):
            bias = Parameter(bias.detach().clone(), bias.requires_grad)
        # The bias comes first, for code that takes a module's dtype from its first parameter.
        self.register_parameter("bias", bias)
        self._store(weight.q, weight.scale, weight.global_scale, weight.zero_point)

    def _store(
        self, q: Tensor, scale: Tensor, global_scale: Tensor | None, zero_point: Tensor | None
    ) -> None:
        # Loading writes in place, so without copies it would change whatever else holds these tensors.
        for name, tensor in zip(STORED, (q, scale, global_scale, zero_point), strict=True):
            self.register_parameter(
                name, None if tensor is None else Parameter(tensor.detach().clone(), False)
            )
        self.q_dtype, self.scale_dtype = q.dtype, scale.dtype
        self._mark_stored()

    def _mark_stored(self) -> None:
        """torch makes ordinary parameters when it unpickles, assigns, or moves to or from "meta"."""
        for name in STORED:
            if type(parameter := self._parameters[name]) is Parameter:
                self._parameters[name] = StoredParameter(parameter)

    def _tensors(self) -> tuple[Any, ...]:
        """Module's own attribute lookup would add about a quarter to the host time of a call."""
        held = self._parameters
        if "q" in held and "bias" in held:
            return held["q"], held["scale"], held["global_scale"], held["zero_point"], held["bias"]
        # DataParallel and pruning take some out.
        return self.q, self.scale, self.global_scale, self.zero_point, self.bias

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            q, scale, bias = self.q, self.scale, self.bias
            global_scale, zero_point = self.global_scale, self.zero_point
        else:
            q, scale, global_scale, zero_point, bias = self._tensors()
        _check_not_cast(q, scale, self.q_dtype, self.scale_dtype)
        x, cast_bias = autocast(input, bias)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch of its own)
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

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        q, scale, global_scale, zero_point, _ = self._tensors()
        _check_not_cast(q, scale, self.q_dtype, self.scale_dtype)
        return QuantizedWeight(
            q,
            scale,
            global_scale,
            zero_point,
            self.format,
            self.group_size,
            self.tile_rows,
            self.weight_dtype,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # peft gives a layer its own weight back when it unloads an adapter.
        elif not (isinstance(value, QuantizedWeight) and value.q is self.q):
            refuse_write()

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight":
            refuse_write()
        if is_dtensor(param):
            _check_can_shard(param, self._parameters["global_scale"])
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        stored = [self._parameters[name] for name in STORED]

        def keeping_bytes(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if not any(tensor is each for each in stored):
                return moved
            # `.type(dtype)` converts every parameter, without asking whether it is floating point.
            return (moved if moved.dtype == tensor.dtype else tensor.to(moved.device)).detach()

        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype, device=self.q.device)).dtype
        super()._apply(keeping_bytes, recurse)
        self._mark_stored()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "q" in self._buffers:  # pickled by version 0.2
            self.register_parameter("bias", self.__dict__.pop("bias", self._parameters.get("bias")))
            self._store(*(self._buffers.pop(name, None) for name in STORED))  # type: ignore[arg-type]
        self._parameters.setdefault("zero_point", None)
        self._mark_stored()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if prefix + "weight" in state_dict:
            raise RuntimeError(
                f"quantops.nn.Linear: the state has a float {prefix}weight, but that layer is quantized. "
                f"Load the state before quantize_linears, or name '{prefix[:-1]}' in its skip."
            )
        if prefix + "zero_point" in state_dict and self.zero_point is None:
            raise RuntimeError(
                f"quantops.nn.Linear: the state has a {prefix}zero_point, but that layer has none. "
                "Make the layer from a Quantized that has one."
            )
        scale_dtype = self._scale_dtype_for(state_dict.get(prefix + "scale"))
        # Loading would convert another format's codes and scales as numbers.
        for name, expected in zip(
            STORED, (self.q_dtype, scale_dtype, torch.float32, torch.uint8), strict=True
        ):
            if prefix + name in state_dict and (dtype := state_dict[prefix + name].dtype) != expected:
                raise RuntimeError(
                    f"quantops.nn.Linear: expected {prefix}{name} to be {expected} "
                    f"for format '{self.format}', got {dtype}"
                )
        if scale_dtype != self.scale_dtype:
            self._parameters["scale"], self.scale_dtype = (
                Parameter(self.scale.to(scale_dtype), False),
                scale_dtype,
            )
            self._mark_stored()
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._mark_stored()

    def _scale_dtype_for(self, loaded: Tensor | None) -> torch.dtype:
        """INT4's scales have the dtype of the model that was quantized, which need not be this one's."""
        if self.format != "int4" or loaded is None or loaded.shape != self.scale.shape:
            return self.scale_dtype
        is_float = loaded.dtype in (torch.float32, torch.bfloat16, torch.float16)
        return loaded.dtype if is_float else self.scale_dtype

    def _save_to_state_dict(self, *args: Any) -> None:
        refuse_if_saving_pretrained()
        super()._save_to_state_dict(*args)

    @property
    def _tied_weights_keys(self) -> None:
        """transformers' `save_pretrained` reads this of every module, even if it is handed the state."""
        refuse_if_saving_pretrained()
