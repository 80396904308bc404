"""Linear layers whose weights stay quantized."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from quantops._quantized import Quantized
from quantops.ops.linear import linear
from quantops.ops.names import Format, ScaleRule

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Linear(torch.nn.Module):
    """`torch.nn.Linear` for a `Quantized` weight of `[out_features, in_features]`.

    Its buffers are `q`, `scale` and, for NVFP4, `global_scale`. A change of dtype touches only the bias.
    """

    __jit_unused_properties__ = ("weight",)

    q: Tensor
    scale: Tensor
    global_scale: Tensor | None

    def __init__(self, weight: Quantized, bias: Tensor | None = None) -> None:
        super().__init__()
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
        self.register_buffer("q", weight.q)
        self.register_buffer("scale", weight.scale)
        self.register_buffer("global_scale", weight.global_scale)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.bias = bias

    @property
    def weight(self) -> Quantized:
        return Quantized(
            self.q,
            self.scale,
            self.format,
            self.group_size,
            self.tile_rows,
            "row",
            self.global_scale,
            self.weight_dtype,
        )

    def forward(self, x: Tensor) -> Tensor:
        return linear(
            x, self.q, self.scale, self.format, self.group_size, self.global_scale, self.bias, self.tile_rows
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        # Loading would convert another format's codes and scales as numbers.
        for name, buffer in self.named_buffers():
            if (dtype := state_dict.get(prefix + name, buffer).dtype) != buffer.dtype:
                raise RuntimeError(
                    f"quantops.nn.Linear: expected {prefix}{name} to be {buffer.dtype} "
                    f"for format '{self.format}', got {dtype}"
                )
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `.to(dtype)` would convert float codes and scales as numbers, so they pass as integers.
        def keeping_bytes(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self.buffers()):
                return fn(tensor)
            integers = tensor.view(_INTEGERS[tensor.element_size()])
            moved = fn(integers)
            # `.type(dtype)` converts even integers.
            return (moved if moved.dtype == integers.dtype else integers.to(moved.device)).view(tensor.dtype)

        self.weight_dtype = fn(self.q.new_empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(keeping_bytes, recurse)


def _replaceable(model: torch.nn.Module, skip: list[str]) -> list[str]:
    def memory_of(tensor: Tensor) -> int:
        return tensor.data_ptr() or id(tensor)

    owners = Counter(
        memory_of(each) for module in model.modules() for each in module.parameters(recurse=False)
    )
    # The owner of a subclass may read its weight directly, as MultiheadAttention does.
    layers = {
        name: each
        for name, each in model.named_modules(remove_duplicate=False)
        if type(each) is torch.nn.Linear
    }
    skipped = []
    for ending in skip:
        if not (named := [layer for name, layer in layers.items() if f".{name}".endswith(f".{ending}")]):
            warnings.warn(f"quantops.nn.quantize_linears: '{ending}' in skip names no Linear", stacklevel=3)
        skipped += named
    return [
        name
        for name, layer in layers.items()
        if layer not in skipped and owners[memory_of(layer.weight)] <= 1
    ]


def quantize_linears(
    model: torch.nn.Module,
    format: Format,
    group_size: int | None = None,
    scale_rule: ScaleRule | None = None,
    tile_rows: int = 1,
    skip: Iterable[str] = (),
) -> list[str]:
    """Replace the model's `torch.nn.Linear` layers in place, and return their names.

    A layer stays if it shares its weight with another module, or if `skip` has its name or the last parts
    of that. If the format cannot hold some layer, this raises before any is changed.
    """

    def quantized(weight: Tensor) -> Quantized:
        return Quantized.from_float(weight.detach(), format, group_size, "row", scale_rule, None, tile_rows)

    def layer_named(name: str) -> Any:
        return model.get_submodule(name)

    names = _replaceable(model, [skip] if isinstance(skip, str) else list(skip))
    if "" in names:
        raise RuntimeError(
            "quantops.nn.quantize_linears: expected a module that holds layers, got a bare Linear"
        )
    problems: dict[str, list[str]] = {}
    for name in names:
        try:
            quantized(layer_named(name).weight.to("meta"))
        except RuntimeError as error:
            problems.setdefault(str(error), []).append(name)
    if problems:
        listed = "; ".join(f"{', '.join(layers)} ({problem})" for problem, layers in problems.items())
        raise RuntimeError(
            f"quantops.nn.quantize_linears: changed nothing, because it cannot quantize {listed}"
        )

    # Layers are looked up one by one, so that each float weight is freed before the next is quantized.
    identities = [id(layer_named(name)) for name in names]
    replacements: dict[int, Linear] = {}
    for name, identity in zip(names, identities, strict=True):
        if identity not in replacements:
            layer = layer_named(name)
            replacements[identity] = Linear(quantized(layer.weight), layer.bias).train(layer.training)
        model.set_submodule(name, replacements[identity])
    return names
