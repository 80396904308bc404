"""Layers that quantize their input too."""

import copy

import pytest
import torch
import torch.nn.functional as F

import quantops
from tests.deploy import torchscript
from tests.nn.models import mlp
from tests.support import data
from tests.support.asserts import relative_error
from tests.support.operators_run import OperatorsRun

each_scaling = pytest.mark.parametrize("options", [{"group_size": -1}, {"tile_rows": 128}], ids=str)


def layer_of(options, device, dtype=torch.bfloat16, width=640):
    weight = data.noise((384, width), dtype, device) * torch.linspace(0.01, 0.1, 384, device=device)[:, None]
    weight = quantops.Quantized.from_float(weight.to(dtype), "fp8", **options)
    return quantops.nn.Linear(weight, data.noise((384,), dtype, device, 1), activations="fp8")


def product(x, layer):
    return F.linear(x.double(), layer.weight.dequantize(torch.float32).double(), layer.bias.double())


def rounded(x, layer):
    return quantops.Quantized.from_float(x, "fp8", -1 if layer.tile_rows == 1 else 128)


@each_scaling
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(65,), (256,), (3, 43)])
@torch.no_grad()
def test_it_multiplies_the_quantized_input(device, fp8_products, options, dtype, shape):
    layer, x = layer_of(options, device, dtype), data.noise((*shape, 640), dtype, device, 2)
    output, codes = layer(x), rounded(x, layer)
    assert output.dtype == dtype and torch.equal(layer(codes), output)
    assert relative_error(output, product(codes.dequantize(torch.float32), layer)) < 0.005
    assert 0.01 < relative_error(output, product(x, layer)) < 0.04


@each_scaling
def test_it_stays_weight_only_for_few_rows_float32_and_gradients(device, fp8_products, options):
    layer, x = layer_of(options, device), data.noise((128, 640), torch.bfloat16, device, 2)
    with OperatorsRun() as run:
        with torch.no_grad():
            layer(x[:64]), layer(x[:0]), copy.deepcopy(layer).float()(x.float())
        layer(x.requires_grad_()).sum().backward()
    assert not run.counts["quantize_groups"]
    assert relative_error(x.grad, layer.weight.dequantize().double().sum(0).expand_as(x)) < 0.005


@torch.no_grad()
def test_it_stays_weight_only_without_a_product_for_it(device):
    layer, x = (
        layer_of({"group_size": -1}, device, width=72),
        data.noise((128, 72), torch.bfloat16, device, 2),
    )
    assert relative_error(layer(x), product(x, layer)) < 0.005
    assert torch.equal(layer(rounded(x, layer)), layer(rounded(x, layer).dequantize()))


@each_scaling
@torch.no_grad()
def test_it_compiles_exports_scripts_and_pickles(device, options, tmp_path):
    layer, x = layer_of(options, device), data.noise((130, 640), torch.bfloat16, device, 2)
    torch.save(layer, tmp_path / "layer.pt")
    assert torch.equal(torch.load(tmp_path / "layer.pt", weights_only=False)(x), layer(x))
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    exported = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}]).module()
    for program in (exported, torchscript.script(layer)):
        assert relative_error(program(x[:100]), layer(x[:100])) < 0.04


@torch.no_grad()
def test_the_product_of_tiles_is_traced(device, fp8_products):
    layer, x = layer_of({"tile_rows": 128}, device), data.noise((130, 640), torch.bfloat16, device, 2)
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_quantize_linears(device):
    model = mlp(device)
    for options in ({"format": "fp8", "group_size": 32}, {"format": "int8", "group_size": -1}):
        with pytest.raises(RuntimeError, match=r"changed nothing.*scaled by row"):
            quantops.nn.quantize_linears(model, **options, activations="fp8")
    with pytest.raises(RuntimeError, match="'fp8' or None"):
        quantops.nn.quantize_linears(model, "fp8", -1, activations="int8")
    assert quantops.nn.quantize_linears(model, "fp8", -1, activations="fp8") == ["0", "2"]
    assert model[0].activations == "fp8" and "activations=fp8" in repr(model)
