"""What stock transformers needs of the compressed-tensors checkpoints that we write, and what it misreads."""

import json
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from quantops.checkpoints.writing import Scheme

# Checkpoints store experts as linear layers, though transformers stacks them when it loads.
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.")
_ALL_EXPERTS = r"re:.*\.experts(\.|$)"
_FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True}


def is_fp4(scheme: Scheme) -> bool:
    return bool(scheme["format"].endswith("fp4-pack-quantized"))


def check_experts(schemes: Mapping[str, Scheme]) -> None:
    """transformers decodes all experts by one scheme, and gets some wrong without an error."""
    experts = [scheme for layer, scheme in schemes.items() if EXPERT.match(layer)]
    if any(scheme != experts[0] for scheme in experts):
        raise ValueError("transformers cannot read experts in several formats")
    if experts and (experts[0]["format"] == "mxfp8-quantized" or not experts[0]["weights"]["symmetric"]):
        raise ValueError("transformers misreads experts in mxfp8 or with zero points")
    if experts and experts[0]["format"] == "nvfp4-pack-quantized":
        warnings.warn(
            "transformers 5.27 ignores the global scales of experts in nvfp4. Load this checkpoint with "
            "quantops.hf.load or a serving engine, or use mxfp4",
            stacklevel=2,
        )


def quantization_config(
    schemes: Mapping[str, Scheme], ignored: Iterable[str], has_float_experts: bool
) -> dict[str, Any]:
    """`schemes` and `ignored` name layers both as transformers does and as the files do, for the engines."""
    targets: dict[str, dict[str, None]] = {}
    for layer, scheme in schemes.items():
        targets.setdefault(json.dumps(scheme), {})[_ALL_EXPERTS if EXPERT.match(layer) else layer] = None
    groups = []
    for scheme_text, names in targets.items():
        group = {"targets": ["Linear"] if len(targets) == 1 else [*names], **json.loads(scheme_text)}
        if _ALL_EXPERTS in names and group["format"] == "float-quantized":
            group["input_activations"] = _FP8_INPUTS  # vLLM and SGLang need them for FP8 experts
        groups.append(group)
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        # Engines look a stack up under the names that its experts would have.
        "ignore": [*dict.fromkeys(ignored), *[_ALL_EXPERTS] * has_float_experts],
    }


def rehearse_loading(
    model_class: Any, config: Any, stored: Mapping[str, Tensor], excused: Iterable[str] = ()
) -> None:
    """Has transformers load tensors that hold no data. `excused` weights may be missing."""
    failure = f"transformers could not load {model_class.__name__} in {config.quantization_config['format']}"
    # Shapes are data, which decoding needs.
    state = {key: each if key.endswith(".weight_shape") else each.to("meta") for key, each in stored.items()}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would log what this raises
    try:
        loaded, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            device_map="meta",
            use_kernels=False,
            output_loading_info=True,
        )
    except Exception as error:  # each model's own code runs here
        raise ValueError(f"{failure}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
    if config.model_type == "ctrl" and loaded.dtype != torch.float32:
        raise ValueError(f"{failure}: it casts a buffer as it runs, which compressed-tensors undoes")
    if missing := {*report["missing_keys"]} - {*excused}:
        raise ValueError(f"{failure}: {min(missing)} would be missing")
