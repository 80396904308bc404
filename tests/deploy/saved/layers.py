"""The quantized layers that version 0.2 saved in this folder, in each way that it could. Like the saved
programs, they are not regenerated to make a test pass.

With that version's package on the path, `python -m tests.deploy.saved.layers` saves them.
"""

import torch

import quantops

from .model import FOLDER, save_exported, save_scripted

RECIPES = (
    {"format": "nvfp4", "scale_rule": "search"},
    {"format": "mxfp4"},
    {"format": "mxfp8"},
    {"format": "fp8", "tile_rows": 16, "group_size": 32},
    {"format": "int8", "group_size": -1},
)
# Tensors and `Quantized` objects, which load with `weights_only`.
VALUES = FOLDER / "layers_values_0_2.pt"
PICKLED = FOLDER / "layers_pickled_0_2.pt"
SCRIPTED = FOLDER / "layers_scripted_0_2.pt"
EXPORTED = FOLDER / "layers_exported_0_2.pt2"


def quantized_model():
    """One layer for each recipe, and every other one has a bias."""
    layers = [torch.nn.Linear(32, 32, bias=index % 2 == 0) for index in range(len(RECIPES))]
    model = torch.nn.Sequential(*map(torch.nn.Sequential, layers))
    for block, recipe in zip(model, RECIPES, strict=True):
        quantops.nn.quantize_linears(block, **recipe)
    return model


@torch.no_grad()
def save():
    torch.manual_seed(0)
    model, x = quantized_model(), torch.randn(3, 32)
    objects = [block[0].weight for block in model]
    objects.append(quantops.Quantized.from_float(x.bfloat16(), "nvfp4", layout="swizzled"))
    # A layer might have no global scale, which means 1.
    objects.append(quantops.Quantized(*quantops.quantize_groups(x, "nvfp4"), "nvfp4", 16))
    values = {"x": x, "output": model(x), "state": model.state_dict(), "objects": objects}
    torch.save(values | {"decoded": [each.dequantize() for each in objects]}, VALUES)
    torch.save({"model": model, "layers": [quantops.nn.Linear(each) for each in objects]}, PICKLED)
    save_scripted(model, SCRIPTED)
    save_exported(model, (x,), [{0: torch.export.Dim("rows")}], EXPORTED)


if __name__ == "__main__":
    save()
