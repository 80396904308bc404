"""Making transformers' models: as skeletons, and through `from_pretrained` from a plan."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantops.hf.files import Checkpoint
from quantops.hf.plan import Plan
from quantops.nn.module import QuantizedModule

_METHOD = "quantops"
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


@register_quantization_config(_METHOD)
class _PlanConfig(QuantizationConfigMixin):
    def __init__(self, plan: Plan) -> None:
        self.quant_method, self.plan = _METHOD, plan  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, memo: Any) -> "_PlanConfig":
        return self


@register_quantizer(_METHOD)
class _PlanQuantizer(HfQuantizer):
    """Swaps the layers before `from_pretrained` places and fills them, and leaves no trace afterwards."""

    is_trainable = True
    quantization_config: _PlanConfig

    def is_serializable(self) -> bool:
        return False

    def preprocess_model(self, model: Any, dtype: Any = None, **_: Any) -> None:
        del model.config.quantization_config
        self.quantization_config.plan.swap_layers(model)
        # A family's code to initialize a module may write to its children's weights.
        for module in model.modules():
            if next(module.buffers(), None) is None and any(
                isinstance(each, QuantizedModule) for each in module.modules()
            ):
                module._is_hf_initialized = True

    def update_weight_conversions(self, *_: Any, **__: Any) -> list[Any]:
        """The plan's state has been through them."""
        return []

    def postprocess_model(self, model: Any, **_: Any) -> None:
        del model.hf_quantizer, model._weight_conversions


def _saved_class(checkpoint: Checkpoint, trust_remote_code: bool | None) -> Any:
    name = next(iter(checkpoint.config.get("architectures") or ()), "")
    remote = [
        auto
        for auto, code in checkpoint.config.get("auto_map", {}).items()
        if code[-len(name) - 1 :] == f".{name}"
    ]
    if remote and (trust_remote_code or not hasattr(transformers, name)):
        return getattr(transformers, max(remote, key=len))  # AutoModel may name the same class
    if name and hasattr(transformers, name):
        return getattr(transformers, name)
    raise ValueError(f"transformers has no class '{name}', which config.json names. Pass model_class")


def _import_model_code(auto_class: Any, config: Any, trust_remote_code: bool | None = None) -> None:
    """A module that was first imported under the meta device would keep its constants there."""
    if trust_remote_code and (code := getattr(config, "auto_map", {}).get(auto_class.__name__)):
        get_class_from_dynamic_module(code, config.name_or_path)
    else:
        auto_class._model_mapping.get(type(config), None)


def skeleton_of(model_class: Any, config: Any, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    if not issubclass(model_class, PreTrainedModel):
        _import_model_code(model_class, config, **options)
    with torch.device("meta"):
        make = (
            model_class._from_config if issubclass(model_class, PreTrainedModel) else model_class.from_config
        )
        return make(copy.deepcopy(config), dtype=dtype, **options)  # type: ignore[no-any-return]


def skeleton(
    checkpoint: Checkpoint, model_class: Any, dtype: torch.dtype, options: dict[str, Any]
) -> PreTrainedModel:
    """It takes those of `options` that set up the config."""
    trust = {"trust_remote_code": options.pop("trust_remote_code", None)}
    model_class = model_class or _saved_class(checkpoint, trust["trust_remote_code"])
    is_auto = not issubclass(model_class, PreTrainedModel)
    if (config := options.pop("config", None)) is None:
        known = transformers.CONFIG_MAPPING
        saved = known[name] if (name := checkpoint.config.get("model_type", "")) in known else None
        # A class may have only a part of the saved model, such as its language model.
        is_part = not is_auto and (
            saved is None or (saved.sub_configs and saved is not model_class.config_class)
        )
        reader = model_class.config_class if is_part else AutoConfig
        config, rest = reader.from_pretrained(
            checkpoint.folder, return_unused_kwargs=True, **options, **trust
        )
        for taken in options.keys() - rest.keys() - {*_IMPLEMENTATIONS}:
            del options[taken]
    config = copy.deepcopy(config)
    for part in (config, getattr(config, "text_config", None) or config):
        vars(part).pop("quantization_config", None)
    return skeleton_of(model_class, config, dtype, **trust if is_auto else {})


def load(plan: Plan, name: str, options: dict[str, Any]) -> tuple[PreTrainedModel, list[str], list[str]]:
    """The model, its missing weights and the checkpoint's unused ones."""
    checkpoint = plan.weights.checkpoint
    if plan.model.can_generate() and "generation_config" not in options:
        has_file = (checkpoint.folder / "generation_config.json").exists()
        options["generation_config"] = (
            GenerationConfig.from_pretrained(checkpoint.folder)
            if has_file
            else GenerationConfig.from_model_config(plan.model.config)
        )
    config = copy.deepcopy(plan.model.config)
    # The skeleton has settled on implementations, which would now count as the user's choice.
    for option in _IMPLEMENTATIONS:
        setattr(config, f"_{option}", options.pop(option, None))
    model, report = type(plan.model).from_pretrained(
        None,
        config=config,
        state_dict=plan.state() | dict.fromkeys(plan.unused, Tensor()),
        quantization_config=_PlanConfig(plan),
        dtype=plan.dtype,
        output_loading_info=True,
        **options,
    )
    model.name_or_path = model.config.name_or_path = name
    return model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
