"""Models whose linear layers are quantized."""

import copy
import io

import pytest
import torch
from torch import nn

import quantops
from tests.support.asserts import assert_same_bytes, relative_error

from . import torchscript

each_format = pytest.mark.parametrize(
    "options",
    [{"format": "nvfp4", "scale_rule": "search"}, {"format": "mxfp4"}, {"format": "fp8", "tile_rows": 16}],
    ids=str,
)


def mlp(device, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 32, bias=False)).to(device, dtype)


def quantized_mlp(device, options, seed=0):
    model = mlp(device, seed)
    assert quantops.nn.quantize_linears(model, **options) == ["0", "2"]
    return model, torch.randn(3, 64, dtype=torch.bfloat16, device=device)


@each_format
def test_it_is_close_to_the_float_model_and_has_its_gradients(device, options):
    (model, x), plain = quantized_mlp(device, options), mlp(device)
    x.requires_grad_()
    assert 0 < relative_error(model(x), plain(x)) < 0.25
    for ours, theirs in zip(
        *(torch.autograd.grad(each(x).sum(), [x, each[0].bias]) for each in (model, plain)), strict=True
    ):
        assert relative_error(ours, theirs) < 0.25


@each_format
@torch.no_grad()
def test_it_compiles_whole_and_exports(device, options):
    model, x = quantized_mlp(device, options)
    model[1], file = nn.ReLU(), io.BytesIO()
    torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("tokens")},)), file
    )
    torch.compiler.reset()
    for run in (
        torch.compile(model, fullgraph=True),
        torch.export.load(file).module(),
        torchscript.script(model),
    ):
        for tokens in (x, x.repeat(3, 1)):
            assert_same_bytes(run(tokens), model(tokens))


@each_format
def test_it_survives_a_state_dict_and_a_copy(device, options):
    (model, x), (other, _), file = (
        quantized_mlp(device, options),
        quantized_mlp(device, options, 1),
        io.BytesIO(),
    )
    torch.save(model.state_dict(), file)
    other.to("meta").to_empty(device=device).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bytes(other(x).detach(), model(x).detach())
    assert_same_bytes(copy.deepcopy(model)(x).detach(), model(x).detach())


@each_format
def test_to_moves_the_stored_bytes_and_never_converts_them(device, options):
    model, x = quantized_mlp("cpu", options)
    before, expected = copy.deepcopy(model), model(x)
    model.to(device, torch.float16)
    for moved, buffer in zip(model.buffers(), before.buffers(), strict=True):
        assert_same_bytes(moved, buffer)
    assert model[0].bias.dtype == model[0].weight.dtype == torch.float16
    assert relative_error(model(x.to(device, torch.float16)).cpu(), expected) < 0.02


def test_skipped_and_tied_layers_stay():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("head", "lm_head", "tied", "twice")})
    model.update(
        {
            "embedding": nn.Embedding(32, 32),
            "again": model["twice"],
            "attention": nn.MultiheadAttention(32, 2),
        }
    )
    model["embedding"].weight = model["tied"].weight
    assert quantops.nn.quantize_linears(model, "mxfp4", skip=["head"]) == ["lm_head", "twice", "again"]
    assert model["again"] is model["twice"] and isinstance(model["twice"], quantops.nn.Linear)
    assert type(model["head"]) is type(model["tied"]) is nn.Linear


def test_a_layer_that_the_format_cannot_hold_is_reported_before_any_change():
    model = nn.Sequential(nn.Linear(32, 25), nn.Linear(25, 8))
    with pytest.raises(RuntimeError, match=r"changed nothing.* 1 \(.*25"):
        quantops.nn.quantize_linears(model, "nvfp4")
    assert all(type(layer) is nn.Linear for layer in model)


def test_a_name_in_skip_that_fits_no_layer_warns():
    with pytest.warns(UserWarning, match="'lmhead' in skip"):
        quantops.nn.quantize_linears(mlp("cpu"), "fp8", skip=["lmhead", "2"])


def test_the_state_of_another_format_is_refused():
    (fp8, _), (int8, x) = (quantized_mlp("cpu", {"format": format}) for format in ("fp8", "int8"))
    expected = int8(x).detach()
    with pytest.raises(RuntimeError, match=r"0\.q to be torch\.int8"):
        int8.load_state_dict(fp8.state_dict())
    assert_same_bytes(int8(x).detach(), expected)


def test_type_leaves_the_stored_bytes():
    model, _ = quantized_mlp("cpu", {"format": "nvfp4"})
    for converted, buffer in zip(
        copy.deepcopy(model).type(torch.float32).buffers(), model.buffers(), strict=True
    ):
        assert_same_bytes(converted, buffer)


def test_a_layer_takes_only_quantized_weights():
    with pytest.raises(TypeError, match="a Quantized, got Tensor"):
        quantops.nn.Linear(torch.ones(4, 32))
