"""What only INT4 layers have: zero points, and scales of the model's dtype."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

import quantops
from tests.deploy import torchscript
from tests.support import data
from tests.support.asserts import assert_same_bytes, relative_error

from .models import mlp, quantized_copy

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)


def with_zero_points(device, seed=0):
    weight = quantops.Quantized.from_float(data.noise((24, 64), torch.bfloat16, device, seed), "int4", 32)
    return replace(weight, zero_point=data.random_bytes(weight.scale.shape, torch.uint8, device, seed))


@torch.no_grad()
def test_every_way_to_run_a_layer_uses_its_zero_points(device):
    weight, x = with_zero_points(device), data.noise((3, 64), torch.bfloat16, device)
    layer, loaded = quantops.nn.Linear(weight), quantops.nn.Linear(with_zero_points(device, 1))
    expected = layer(x)
    assert relative_error(expected, x.float() @ weight.dequantize(torch.float32).T) < 0.01
    assert_same_bytes(layer.weight.detach() + 0, weight.dequantize() + 0)
    assert list(layer.state_dict()) == ["q", "scale", "zero_point"]
    loaded.load_state_dict(layer.state_dict())

    def by_weight(x):
        return torch.nn.functional.linear(x, layer.weight)

    torch.compiler.reset()
    for run in (
        loaded,
        by_weight,
        copy.deepcopy(layer).type(torch.float32),
        pickle.loads(pickle.dumps(layer)),
        torchscript.script(layer),
        torch.fx.symbolic_trace(layer),
        torch.export.export(layer, (x,)).module(),
        torch.compile(by_weight, fullgraph=True, backend="aot_eager"),
    ):
        assert_same_bytes(run(x), expected)


def test_a_layer_without_zero_points_refuses_a_state_with_them():
    weight = with_zero_points("cpu")
    layer = quantops.nn.Linear(replace(weight, zero_point=None))
    with pytest.raises(RuntimeError, match="has a zero_point, but that layer has none"):
        layer.load_state_dict(quantops.nn.Linear(weight).state_dict(), strict=False)


@each_dtype
@pytest.mark.parametrize("saved_dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("is_skeleton", [False, True])
def test_a_state_keeps_the_bytes_of_its_scales_in_a_model_of_any_dtype(dtype, saved_dtype, is_skeleton):
    saved = quantized_copy(mlp("cpu", dtype=saved_dtype), "int4")
    model = quantized_copy(mlp("meta" if is_skeleton else "cpu", 1, dtype), "int4")
    model.load_state_dict(saved.state_dict(), assign=is_skeleton)
    x = data.noise((3, 128), dtype, "cpu")
    assert_same_bytes(model[2].scale, saved[2].scale)
    assert_same_bytes(model[2](x), saved[2](x))


def test_scales_of_another_shape_do_not_change_the_dtype():
    model = quantized_copy(mlp("cpu", dtype=torch.float32), "int4", group_size=16)
    before = model[0].scale.clone()
    with pytest.raises(RuntimeError, match="scale"):
        model.load_state_dict(quantized_copy(mlp("cpu"), "int4").state_dict())
    assert_same_bytes(model[0].scale, before)


def test_widened_scales_work_and_rounded_ones_are_named():
    layer, x = quantops.nn.Linear(with_zero_points("cpu")), data.noise((3, 64), torch.bfloat16, "cpu")
    expected = layer(x)
    layer.scale.data = layer.scale.data.float()
    assert_same_bytes(layer(x), expected)
    layer.scale.data = layer.scale.data.half()
    with pytest.raises(RuntimeError, match=r"were cast from .*bfloat16 to .*float16"):
        layer(x)
