"""Which layers `quantize_linears` replaces, and what they keep."""

import copy
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import quantops
from tests.deploy import torchscript
from tests.support.asserts import assert_same_bytes, relative_error

from .models import mlp, quantized_copy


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
    with pytest.warns(UserWarning, match="attention.out_proj.weight .*subclass"):
        names = quantops.nn.quantize_linears(model, "mxfp4", skip=["head"])
    assert names == ["lm_head", "twice", "again"]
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


@pytest.mark.parametrize(
    ("skip", "quantized"),
    [
        ("a", ["b.up", "b.down", "ab.up", "ab.down"]),
        ("up", ["a.down", "b.down", "ab.down"]),
        ("b.up", ["a.up", "a.down", "b.down", "ab.up", "ab.down"]),
        ("a*", ["b.up", "b.down"]),
        ("*.d?wn", ["a.up", "b.up", "ab.up"]),
    ],
)
def test_skip_covers_what_is_under_a_name_and_takes_globs(skip, quantized):
    blocks = {
        name: nn.ModuleDict({"up": nn.Linear(8, 8), "down": nn.Linear(8, 8)}) for name in ("a", "b", "ab")
    }
    assert quantops.nn.quantize_linears(nn.ModuleDict(blocks), "int8", skip=[skip]) == quantized


def test_forward_and_backward_hooks_keep_their_effect_and_their_handles(device):
    model, x = mlp(device, dtype=torch.float32), torch.randn(3, 64, device=device, requires_grad=True)
    unhooked = quantized_copy(model)
    handles = [
        model[2].register_forward_hook(lambda layer, args, kwargs, y: y * layer.gain, with_kwargs=True),
        model[0].register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0] * 2,)),
    ]
    model[2].gain = 4
    assert quantops.nn.quantize_linears(model, "int8") == ["0", "2"]
    assert torch.equal(model(x), 4 * unhooked(x))
    hooked, plain = (torch.autograd.grad(each(x).sum(), x)[0] for each in (model, unhooked))
    assert torch.equal(hooked, 8 * plain)
    for handle in handles:
        handle.remove()
    assert torch.equal(model(x), unhooked(x))


def clamp_weight(layer, inputs):
    layer.weight.data.clamp_(-0.01, 0.01)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        lambda layer: layer.register_forward_pre_hook(clamp_weight),
        lambda layer: setattr(layer, "forward", lambda x: -nn.Linear.forward(layer, x)),
    ],
)
def test_a_layer_that_does_more_than_multiply_keeps_its_function(change):
    model, trained = (mlp("cpu", seed, torch.float32).eval() for seed in (0, 1))
    for each in (model, trained):
        change(each[0])
    model.load_state_dict(trained.state_dict())
    x = torch.randn(3, 64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantops.nn.quantize_linears(model, "int8")
    assert 0 < relative_error(model(x), trained(x)) < 0.02
    assert len(caught) == 1 and "unquantized: 0." in str(caught[0].message)


@pytest.mark.parametrize(("rows", "skip", "warns"), [(16, [], False), (17, [], True), (64, ["stack"], False)])
def test_one_warning_names_what_is_left_if_that_is_over_a_fifth(rows, skip, warns):
    model = nn.ModuleDict(
        {"up": nn.Linear(8, 64), "embed": nn.Embedding(999, 8), "lm_head": nn.Linear(8, 999)}
    )
    model.stack = nn.Parameter(torch.ones(1, rows, 8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantops.nn.quantize_linears(model, "int8", skip=skip)
    expected = "left 21% of the matrix weights unquantized: stack (ModuleDict is not a linear layer)"
    assert [expected in str(warning.message) for warning in caught] == [True] * warns


@pytest.mark.filterwarnings("ignore:.*unquantized")
def test_scripted_and_lazy_modules_stay():
    model = nn.Sequential(torchscript.script(nn.Linear(8, 8)), nn.LazyLinear(8), nn.Linear(8, 8))
    assert quantops.nn.quantize_linears(model, "int8") == ["2"]


def test_a_skeleton_loads_a_state(device):
    model, x = quantized_copy(mlp(device), "nvfp4"), torch.randn(3, 64, device=device).bfloat16()
    skeleton = quantized_copy(mlp("meta"), "nvfp4")
    skeleton.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert_same_bytes(skeleton(x).detach(), model(x).detach())


def test_each_float_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model, alive, from_float = mlp("cpu"), [], quantops.Quantized.from_float
    first = weakref.ref(model[0].weight)

    def watched(weight, *args):
        alive.extend([] if weight.is_meta else [first() is not None])
        return from_float(weight, *args)

    monkeypatch.setattr(quantops.Quantized, "from_float", watched)
    quantops.nn.quantize_linears(model, "int8")
    assert alive == [True, False]
