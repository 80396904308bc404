"""`quantops.nn.Linear` stands in for `torch.nn.Linear`."""

import copy
import io

import pytest
import torch
from torch import nn

import quantops
from tests.deploy import torchscript
from tests.support.asserts import assert_same_bytes, assert_same_results, relative_error

from .models import each_format, mlp, quantized_copy, quantized_mlp


def stored(model):
    tensors = [tensor for name, tensor in model.state_dict().items() if not name.endswith("bias")]
    assert len(tensors) >= 2
    return tensors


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
        torchscript.trace(model, x),
        torch.fx.symbolic_trace(model),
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
    assert_same_results(stored(model), stored(before))
    assert model[0].bias.dtype == model[0].weight.dtype == torch.float16
    assert relative_error(model(x.to(device, torch.float16)).cpu(), expected) < 0.02


def test_the_state_of_another_format_is_refused():
    (fp8, _), (int8, x) = (quantized_mlp("cpu", {"format": format}) for format in ("fp8", "int8"))
    expected = int8(x).detach()
    with pytest.raises(RuntimeError, match=r"0\.q to be torch\.int8"):
        int8.load_state_dict(fp8.state_dict())
    assert_same_bytes(int8(x).detach(), expected)


def test_type_leaves_the_stored_bytes():
    model, _ = quantized_mlp("cpu", {"format": "nvfp4"})
    assert_same_results(stored(copy.deepcopy(model).type(torch.float32)), stored(model))


def test_a_layer_takes_only_quantized_weights():
    with pytest.raises(TypeError, match="a Quantized, got Tensor"):
        quantops.nn.Linear(torch.ones(4, 32))


def test_it_converts_when_torch_swaps_parameters(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model, _ = quantized_mlp("cpu", {"format": "nvfp4"})
    assert_same_results(stored(copy.deepcopy(model).half()), stored(model))


def test_it_is_a_linear_with_the_same_state_keys():
    model, _ = quantized_mlp("cpu", {"format": "nvfp4"})
    assert isinstance(model[0], nn.Linear)
    assert set(model[0].state_dict()) == {"q", "scale", "global_scale", "bias"}


@pytest.mark.parametrize("shared", ["global_scale", "everything"])
def test_loading_one_layer_changes_nothing_else(shared):
    torch.manual_seed(0)
    scale = torch.tensor(100.0)
    first, second, third = (
        quantops.Quantized.from_float(torch.randn(8, 32), "nvfp4", global_scale=each)
        for each in (scale, scale, torch.tensor(7.0))
    )
    second = first if shared == "everything" else second
    bias, expected = torch.zeros(8), second.dequantize()
    loaded, other = quantops.nn.Linear(first, bias), quantops.nn.Linear(second, bias)
    loaded.load_state_dict(quantops.nn.Linear(third, torch.ones(8)).state_dict())
    assert_same_bytes(loaded.weight.dequantize(), third.dequantize())
    assert_same_results([other.weight.dequantize(), second.dequantize()], [expected, expected])
    assert not other.bias.any()


@pytest.mark.parametrize("strict", [True, False])
def test_a_float_state_is_refused_with_the_way_out(strict):
    model, _ = quantized_mlp("cpu", {"format": "int8"})
    with pytest.raises(RuntimeError, match=r"float 0\.weight.*'0' in its skip"):
        model.load_state_dict(mlp("cpu").state_dict(), strict)


@pytest.mark.parametrize("name", ["q", "scale"])
def test_a_cast_of_the_stored_tensors_is_named(name):
    model, x = quantized_mlp("cpu", {"format": "fp8"})
    getattr(model[0], name).data = getattr(model[0], name).data.bfloat16()
    for use in (lambda: model(x), lambda: model[0].weight):
        with pytest.raises(RuntimeError, match=r"were cast from .* to .*bfloat16"):
            use()


def unpickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def reassigned(model):
    model.load_state_dict(model.state_dict(), assign=True)
    return model


@pytest.mark.parametrize(
    "rebuild",
    [
        copy.deepcopy,
        reassigned,
        unpickled,
        lambda model: model.to("meta").to_empty(device="cpu"),
    ],
)
def test_only_the_bias_can_be_trained_or_counts_as_float(rebuild):
    model = rebuild(quantized_mlp("cpu", {"format": "nvfp4"})[0]).requires_grad_()
    for parameter in model.parameters():
        parameter.requires_grad = True
    assert [name for name, p in model.named_parameters() if p.requires_grad or p.is_floating_point()] == [
        "0.bias"
    ]


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_it_follows_autocast(device, dtype, cast):
    plain = mlp(device, dtype=dtype)[:1]
    model, x = quantized_copy(plain), torch.randn(3, 64, device=device, requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, cast):
        actual, expected = model(x), plain(x)
        others = [
            compiled(x),
            torchscript.script(model)(x),
            nn.functional.linear(x, model[0].weight, model[0].bias),
        ]
    assert actual.dtype == cast and relative_error(actual, expected) < 0.02
    assert all(torch.equal(other, actual) and other.dtype == cast for other in others)
    for ours, theirs in zip(
        torch.autograd.grad(actual.sum(), [x, model[0].bias]),
        torch.autograd.grad(expected.sum(), [x, plain[0].bias]),
        strict=True,
    ):
        assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < 0.02


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("skip", [[], ["layers.0"]], ids=str)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_transformer_encoder_runs_in_eval_mode(device, mode, skip):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    plain, x = nn.TransformerEncoder(layer, 2).to(device).eval(), torch.randn(2, 5, 32, device=device)
    model = quantized_copy(plain, skip=["self_attn", *skip])
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with mode():
        actual, expected = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, plain))
    assert 0 < relative_error(actual, expected) < 0.02
