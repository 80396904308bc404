"""What is quantized in a float model by default, and how."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from quantops._quantized import Quantized, global_scale_of
from quantops.ops.names import Format, ScaleRule

FP4_FORMATS = ("nvfp4", "mxfp4")
_INT4_GROUP_SIZES = (128, 64, 32)
# Serving engines join the layers of a module that read the same input. These read another.
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj", "dense", "w2", "to_add_out")
_ROUTER_NAME = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
_ROUTER_CLASS = re.compile(r"(Router|Gating|TopkGate|TopKGate|MoEGate)$")


def joined_matrix(layer: str, width: int) -> tuple[str, int]:
    """The same for the layers that engines join, which need one format and one global scale."""
    parent, _, name = layer.rpartition(".")
    return layer if name in _OUTPUT_PROJECTIONS else parent, width


@dataclass(frozen=True)
class Recipe:
    format: Format
    group_size: int | None
    scale_rule: ScaleRule | None

    @classmethod
    def with_defaults(
        cls, format: Format, group_size: int | None, scale_rule: ScaleRule | None, widths: Iterable[int]
    ) -> "Recipe":
        if group_size is None and format == "int4":
            every = set(widths)
            fitting = (size for size in _INT4_GROUP_SIZES if all(width % size == 0 for width in every))
            group_size = next(fitting, _INT4_GROUP_SIZES[-1])
        elif group_size is None and format in ("fp8", "int8"):
            group_size = -1
        recipe = cls(
            format, group_size, scale_rule or ("search" if format in (*FP4_FORMATS, "int4") else None)
        )
        recipe.quantize(torch.empty(2, 256, device="meta"), torch.bfloat16)  # raises for bad options
        return recipe

    def quantize(
        self,
        weight: Tensor,
        dtype: torch.dtype,
        global_scale: Callable[[], Tensor] | None = None,
        importance: Tensor | None = None,
    ) -> Quantized:
        """For a model of `dtype`. `global_scale` gives the one to share, if the format has any."""
        shares = global_scale is not None and self.format == "nvfp4" and not weight.is_meta
        return Quantized.from_float(
            weight.to(dtype) if self.format == "int4" else weight,
            self.format,
            self.group_size,
            scale_rule=self.scale_rule,
            global_scale=global_scale().to(weight.device) if shares and global_scale else None,
            importance=None if importance is None else importance.to(weight.device),
        )


def shared_global_scale(weights: Iterable[Tensor]) -> Tensor:
    return torch.stack([global_scale_of(weight).cpu() for weight in weights]).amin()


def _under(modules: Iterable[Module]) -> set[Module]:
    return {each for module in modules for each in module.modules()}


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """transformers heeds the plain list only in float16, and diffusers always."""
    is_heeded = dtype == torch.float16 or not hasattr(model, "_keep_in_fp32_modules_strict")
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    return patterns + [*(model._keep_in_fp32_modules or ())] * is_heeded


def reasons_to_keep(model: Any, float32: list[str]) -> dict[Module, str]:
    """The modules that stay in float by default. `float32` has patterns for parameters."""
    modules = dict(model.named_modules())
    language = model.get_decoder() if getattr(model.config, "text_config", None) is not None else model
    blocks = _under(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    heads = _under([head] if isinstance(head, Module) else ())
    heads |= {*model.modules()} - {*getattr(model, "base_model", model).modules()}
    routers = _under(
        module
        for name, module in modules.items()
        if _ROUTER_NAME.search(name) or _ROUTER_CLASS.search(type(module).__name__)
    )
    expressions = [re.compile(pattern.replace("*", ".*")) for pattern in float32]
    wide = {
        modules[name.rpartition(".")[0]]
        for name, _ in model.named_parameters()
        if any(each.search(name) for each in expressions)
    }
    is_rwkv = getattr(model.config, "model_type", None) == "rwkv"
    rescaled = [
        each
        for name, each in modules.items()
        if is_rwkv and name.endswith(("attention.output", "feed_forward.value"))
    ]
    return (
        dict.fromkeys(rescaled, "the model rescales it as it runs")
        | dict.fromkeys(wide, "the model would load it in float32")
        | dict.fromkeys({*model.modules()} - blocks, "outside the model's repeated blocks")
        | dict.fromkeys({*model.modules()} - {*language.modules()}, "not part of the language model")
        | dict.fromkeys(heads | routers, "a head or a router")
    )
