"""Making diffusers' models. diffusers cannot add a quantizer for one call, so accelerate fills them."""

import re
from typing import Any

import diffusers
import torch
from accelerate import dispatch_model, infer_auto_device_map, init_empty_weights
from accelerate.utils import get_balanced_memory
from tqdm.auto import tqdm

from quantops.hf.files import Checkpoint
from quantops.hf.plan import Device, Plan

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def skeleton_of(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Its buffers are real, because files lack some."""
    with init_empty_weights():
        model = model_class.from_config(
            {key: each for key, each in config.items() if key != "quantization_config"}
        )
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not {*name.split(".")} & {*(model._keep_in_fp32_modules or ())}:
            parameter.data = parameter.data.to(dtype)
    return model


def skeleton(checkpoint: Checkpoint, model_class: Any, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    if unknown := options.keys() - {"device_map", "max_memory"}:
        raise TypeError(f"quantops.hf.load does not take {', '.join(sorted(unknown))} for a diffusers model")
    name = checkpoint.config["_class_name"]
    if model_class in (None, diffusers.AutoModel) and not hasattr(diffusers, name):
        raise ValueError(f"diffusers has no class '{name}', which config.json names. Pass model_class")
    is_given = model_class not in (None, diffusers.AutoModel)
    return skeleton_of(model_class if is_given else getattr(diffusers, name), checkpoint.config, dtype)


def _device_map(model: Any, device_map: Any = "cpu", max_memory: Any = None) -> dict[str, Device]:
    if device_map in _STRATEGIES:
        whole = {"no_split_module_classes": model._get_no_split_modules(device_map)}
        if device_map != "sequential":
            max_memory = get_balanced_memory(
                model, max_memory, low_zero=device_map == "balanced_low_0", **whole
            )
        device_map = infer_auto_device_map(model, max_memory, **whole)
    devices = (
        device_map if isinstance(device_map, dict) else {"": "cpu" if device_map is None else device_map}
    )
    if "disk" in devices.values():
        raise ValueError(
            "a diffusers model cannot be offloaded to disk as it loads. Use enable_group_offload"
        )
    return devices


def _device_of(key: str, devices: dict[str, Device]) -> Device:
    owners = [name for name in devices if name == "" or f"{key}.".startswith(f"{name}.")]
    if not owners:
        raise ValueError(f"device_map has no device for {key}")
    return devices[max(owners, key=len)]


def load(plan: Plan, name: str, options: dict[str, Any]) -> tuple[Any, list[str], list[str]]:
    """The model, its missing weights and the checkpoint's unused ones."""
    model = skeleton_of(type(plan.model), plan.model.config, plan.dtype)
    plan.swap_layers(model)
    devices, expected, state = _device_map(model, **options), model.state_dict(), plan.state()
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unused = [key for key in plan.unused if not any(re.search(pattern, key) for pattern in ignored)]
    if (missing := sorted(expected.keys() - state.keys())) or unused:
        return model, missing, unused
    places = {key: _device_of(key, devices) for key in state}
    tensors = {
        key: each.to(places[key], expected[key].dtype) for key, each in tqdm(state.items(), "Loading weights")
    }
    model.load_state_dict(tensors, assign=True)
    model.register_to_config(_name_or_path=name)
    if len({*devices.values()}) > 1:
        dispatch_model(model, devices)
    else:
        torch.nn.Module.to(model, next(iter(devices.values())))
    return model.eval(), [], []
