"""`load`, for the models of both libraries."""

import gc
import importlib
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from quantops.hf import fusion
from quantops.hf.files import HUB_OPTIONS, Checkpoint
from quantops.hf.plan import Plan
from quantops.hf.recipe import FP4_FORMATS
from quantops.hf.saving import install_save_pretrained
from quantops.hf.stored_weights import StoredWeights
from quantops.hf.texts import tokenized
from quantops.nn.calibration import calibrated_rule, measure_importance
from quantops.nn.selection import shortened
from quantops.ops.names import Format, ScaleRule

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_TOKENIZER_OPTIONS = (*HUB_OPTIONS, "subfolder", "trust_remote_code")
_SHARDING = "shard the loaded model with the styles of quantops.distributed"
_REFUSED_OPTIONS = {
    "quantization_config": "name a format",
    "gguf_file": "it reads safetensors",
    "state_dict": "it reads files",
    "ignore_mismatched_sizes": "every weight has to fit",
    "output_loading_info": "a missing or unused weight is an error",
    "fusion_config": "those fusions rearrange weights",
    "kernel_config": "those kernels may rearrange weights",
} | dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _SHARDING)


def _dtype(given: Any, weights: StoredWeights, format: Format | None) -> torch.dtype:
    config = weights.checkpoint.config
    if given in (None, "auto"):
        # Stock transformers runs FP4 in no other dtype.
        given = torch.bfloat16 if format in FP4_FORMATS else config.get("dtype") or config.get("torch_dtype")
    if given is None:
        sizes: Counter[torch.dtype] = Counter()
        for key, tensor in weights.meta_tensors.items():
            sizes[tensor.dtype] += tensor.numel() * (key not in weights.packed)
        given = max(_DTYPES, key=sizes.__getitem__)
    dtype = getattr(torch, given.removeprefix("torch."), None) if isinstance(given, str) else given
    if dtype not in _DTYPES:
        raise ValueError(f"expected dtype to be bfloat16, float16 or float32, got {given}")
    return dtype  # type: ignore[no-any-return]


def _plan(
    model: Any, weights: StoredWeights, dtype: torch.dtype, recipe: tuple[Any, ...] | None, key_mapping: Any
) -> Plan:
    plan = Plan(model, weights, dtype, key_mapping)
    if weights.packed:
        plan.keep_packed()
    plan.check_shapes()
    if recipe:
        plan.quantize(*recipe)
    return plan


def load(
    source: str | os.PathLike[str],
    format: Format | None = None,
    *,
    group_size: int | None = None,
    scale_rule: ScaleRule | None = None,
    skip: Iterable[str] = (),
    activations: str | None = None,
    calibration: Iterable[Any] | None = None,
    fuse: bool = True,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """The transformers or diffusers model in the folder or on the hub at `source`, with quantized layers.

    A quantized checkpoint stays packed. A float one is quantized to `format` as it loads, apart from what
    `skip` names. `calibration` has texts or inputs, on which the float model first runs to guide the choice
    of scales. With `activations="fp8"`, FP8 layers also quantize their inputs. With `fuse`, the model's
    norms, activations and attention run our kernels too. `options` are those of `from_pretrained`, such as
    `device_map` and `dtype`.
    """
    skip = [skip] if isinstance(skip, str) else list(skip)
    for name, reason in _REFUSED_OPTIONS.items():
        if options.pop(name, None):
            raise TypeError(f"quantops.hf.load does not take {name}: {reason}")
    if format is None and (
        group_size is not None or scale_rule is not None or skip or calibration is not None
    ):
        raise ValueError("quantops.hf.load: group_size, scale_rule, skip and calibration need a format")
    if format is not None and calibration is not None:
        scale_rule = calibrated_rule(format, scale_rule)
    given_options = dict(options)
    files = {name: options.pop(name) for name in (*HUB_OPTIONS, "subfolder", "variant") if name in options}
    checkpoint = Checkpoint(source, **{name: each for name, each in files.items() if each is not None})
    weights = StoredWeights(checkpoint)
    if format is not None and weights.packed:
        raise ValueError(f"{source} is quantized already, so load it without a format")

    library = importlib.import_module(
        f"quantops.hf.{'diffusers' if checkpoint.is_diffusers else 'transformers'}_models"
    )
    given_dtypes = options.pop("dtype", None), options.pop("torch_dtype", None)
    dtype = _dtype(given_dtypes[0] or given_dtypes[1], weights, format)
    recipe = None if format is None else (format, group_size, scale_rule, skip)
    key_mapping = options.pop("key_mapping", None)
    plan = _plan(
        library.skeleton(checkpoint, model_class, dtype, options), weights, dtype, recipe, key_mapping
    )
    plan.quantize_activations(activations)
    if calibration is not None:
        of_tokenizer = {name: each for name, each in given_options.items() if name in _TOKENIZER_OPTIONS}
        inputs = tokenized(calibration, plan.model.config, source, **of_tokenizer)
        given_options.update(dtype=dtype, torch_dtype=None)
        plain = load(source, fuse=False, model_class=model_class, **given_options)
        plan.importance = measure_importance(plain, plan.layer_names, inputs)
        del plain
        gc.collect()  # accelerate's hooks are cycles
    model, missing, unused = library.load(plan, str(source), options)
    problems = [f"lacks {shortened(missing)}"] * bool(missing)
    problems += [f"has {shortened(unused)}, for which the model has no place"] * bool(unused)
    if problems:
        raise ValueError(f"{source} does not fit {type(model).__name__}: it {', and '.join(problems)}")
    install_save_pretrained(model)
    if fuse:
        fusion.fuse(model)
    return model
