"""What the layers have in common: keeping a quantized weight's bytes safe in a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from quantops._quantized import Quantized
from quantops.nn.saving import refuse_if_saving_pretrained
from quantops.nn.stored import STORED, StoredParameter
from quantops.nn.weight import QuantizedWeight, refuse_write


def check_not_cast(q: Tensor, scale: Tensor, q_dtype: torch.dtype, scale_dtype: torch.dtype) -> None:
    """accelerate's loaders cast parameters without telling their module."""
    # peft widens every 16-bit parameter before training, which keeps the values.
    is_widened = scale.dtype == torch.float32 and scale_dtype in (torch.bfloat16, torch.float16)
    if q.dtype != q_dtype or (scale.dtype != scale_dtype and not is_widened):
        raise RuntimeError(
            f"quantops.nn: q and scale were cast from {q_dtype} and {scale_dtype} to {q.dtype} and "
            f"{scale.dtype}, which changes the weight. Load the state without a dtype, and then call "
            "model.to(dtype)."
        )


class QuantizedModule(torch.nn.Module):
    """Holds a copy of a `Quantized` in frozen parameters, and a bias. `weight` reads as its values."""

    __jit_unused_properties__ = ("weight", "_tied_weights_keys")

    q: Tensor
    scale: Tensor
    global_scale: Tensor | None
    zero_point: Tensor | None

    def _hold(self, weight: Quantized, bias: Tensor | None) -> None:
        weight = weight if weight.layout == "row" else weight.to_layout("row")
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
            if type(parameter := self._parameters.get(name)) is Parameter:
                self._parameters[name] = StoredParameter(parameter)

    def _tensors(self) -> tuple[Any, ...]:
        """Module's own attribute lookup would add about a quarter to the host time of a call."""
        held = self._parameters
        if "q" in held and "bias" in held:
            return held["q"], held["scale"], held["global_scale"], held["zero_point"], held["bias"]
        # DataParallel and pruning take some out.
        return self.q, self.scale, self.global_scale, self.zero_point, self.bias

    @property
    def weight(self) -> Tensor:
        q, scale, global_scale, zero_point, _ = self._tensors()
        check_not_cast(q, scale, self.q_dtype, self.scale_dtype)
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # peft gives a layer its own weight back when it unloads an adapter.
        elif not (isinstance(value, QuantizedWeight) and value.q is self.q):
            refuse_write()

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight":
            refuse_write()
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
        self._mark_stored()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if prefix + "weight" in state_dict:
            raise RuntimeError(
                f"quantops.nn: the state has a float {prefix}weight, but that layer is quantized. "
                f"Load the state before quantize_linears, or name '{prefix[:-1]}' in its skip."
            )
        if prefix + "zero_point" in state_dict and self.zero_point is None:
            raise RuntimeError(
                f"quantops.nn: the state has a {prefix}zero_point, but that layer has none. "
                "Make the layer from a Quantized that has one."
            )
        scale_dtype = self._scale_dtype_for(state_dict.get(prefix + "scale"))
        # Loading would convert another format's codes and scales as numbers.
        for name, expected in zip(
            STORED, (self.q_dtype, scale_dtype, torch.float32, torch.uint8), strict=True
        ):
            if prefix + name in state_dict and (dtype := state_dict[prefix + name].dtype) != expected:
                raise RuntimeError(
                    f"quantops.nn: expected {prefix}{name} to be {expected} "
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
