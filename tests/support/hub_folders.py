"""Folders of tiny models, and ways to rewrite their files."""

import json
import re

import torch

from tests.support.tiny_models import tiny_model

PROJECTION = re.compile(r"(.*layers\.\d+\..*(_proj|\.w[123]))\.weight")


def saved(folder, family, dtype=torch.bfloat16, **changes):
    """Its biases are not zero, so that a misplaced one shows."""
    model = tiny_model(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.detach().normal_(0, 0.02)
    model.to(dtype).save_pretrained(folder)
    return folder


def tensors_in(folder):
    from safetensors.torch import load_file

    return {
        key: each.clone() for path in folder.glob("*.safetensors") for key, each in load_file(path).items()
    }


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(folder, tensors, config):
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def packed_and_decoded(source, pack, quantization_config):
    """Two folders beside `source`. `pack(layer, weight)` gives a projection's tensors and their values."""
    packed, decoded = tensors_in(source), tensors_in(source)
    for key in list(packed):
        if projection := PROJECTION.fullmatch(key):
            tensors, decoded[key] = pack(projection[1], packed.pop(key))
            packed |= {f"{projection[1]}.{name}": each for name, each in tensors.items()}
    config = config_in(source)
    return (
        write(source.with_name("packed"), packed, config | {"quantization_config": quantization_config}),
        write(source.with_name("decoded"), decoded, config),
    )
