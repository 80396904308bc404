"""Refusing `save_pretrained`, whose folder `from_pretrained` would load with random weights in our layers."""

import inspect
import sys
import traceback
import weakref
from typing import Any, NoReturn

from torch.nn import Module

from quantops.nn.stored import StoredParameter

_TRANSFORMERS = "transformers.modeling_utils"
# Where the base classes live whose `save_pretrained` writes a whole model. peft's writes only adapters.
_MODEL_SAVERS = (_TRANSFORMERS, "diffusers.models.modeling_utils", "huggingface_hub.hub_mixin")


def writes_all_weights(model: object) -> bool:
    bases = {base.__module__ for base in type(model).__mro__ if "save_pretrained" in vars(base)}
    writes_adapters = _TRANSFORMERS in bases and getattr(model, "_hf_peft_config_loaded", False)
    return not bases.isdisjoint(_MODEL_SAVERS) and not writes_adapters


def _refuse() -> NoReturn:
    raise RuntimeError(
        "quantops.nn: save_pretrained cannot store quantized layers so that from_pretrained reads them. "
        "Make the model with quantops.hf.load, and save the whole of it. Or save model.state_dict(), and "
        "load that into a model after the same call of quantize_linears."
    )


class GuardedSave:
    """One model's `save_pretrained`. A strong reference would keep the model's memory after `del model`."""

    def __init__(self, model: Module) -> None:
        self.model: Any = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return GuardedSave, (self.model(),)

    @property
    def __wrapped__(self) -> Any:
        """The class's own method, whose signature diffusers' pipelines read."""
        return inspect.getattr_static(type(self.model()), "save_pretrained").__get__(self.model())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model()
        if model is None:  # it was a temporary
            _refuse()
        if writes_all_weights(model) and any(isinstance(p, StoredParameter) for p in model.parameters()):
            _refuse()
        return self.__wrapped__(*args, **kwargs)


def guard_save_pretrained(model: Module) -> None:
    """Makes the model, and the models within it, refuse before they write any file."""
    for module in model.modules():
        if writes_all_weights(module):
            vars(module)["save_pretrained"] = GuardedSave(module)


def refuse_if_saving_pretrained() -> None:
    """Stops a model that has no guard, as when only a part of it was quantized, before it writes weights.

    A layer does not know the models that hold it, so only the call stack can tell.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "save_pretrained" and writes_all_weights(frame.f_locals.get("self")):
            _refuse()
