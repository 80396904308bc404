"""Small models that the tests of `quantops.nn` share."""

import copy

import pytest
import torch
from torch import nn

import quantops

each_format = pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4", "scale_rule": "search"},
        {"format": "mxfp4"},
        {"format": "fp8", "tile_rows": 16},
        {"format": "int4", "group_size": 32, "scale_rule": "search"},
    ],
    ids=str,
)


def mlp(device, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 32, bias=False)).to(device, dtype)


def quantized_mlp(device, options, seed=0):
    model = mlp(device, seed)
    assert quantops.nn.quantize_linears(model, **options) == ["0", "2"]
    return model, torch.randn(3, 64, dtype=torch.bfloat16, device=device)


def quantized_copy(model, format="int8", **options):
    model = copy.deepcopy(model)
    assert quantops.nn.quantize_linears(model, format, **options)
    return model
