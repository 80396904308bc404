"""`quantize_linears` with calibration data."""

import copy

import pytest
import torch
from torch import nn

import quantops
from tests.nn.models import mlp
from tests.support import data
from tests.support.asserts import relative_error


def uneven_inputs(device, seed):
    """A few columns are far larger than the rest, as in a trained model."""
    sizes = torch.where(torch.arange(64, device=device) % 13 == 0, 20, 1)
    return data.noise((4, 32, 64), torch.bfloat16, device, seed) * sizes


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
@torch.no_grad()
def test_the_importance_is_the_mean_square_of_each_column(device, format):
    plain, batches = mlp(device), [uneven_inputs(device, 0), uneven_inputs(device, 1)[:1]]
    model = copy.deepcopy(plain).train()
    assert quantops.nn.quantize_linears(model, format, calibration=(each.cpu() for each in batches)) == [
        "0",
        "2",
    ]
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    for index in (0, 2):
        importance = torch.cat([plain[:index](each) for each in batches]).float().square().mean((0, 1))
        expected = quantops.Quantized.from_float(
            plain[index].weight, format, scale_rule="search", importance=importance
        )
        assert (model[index].q == expected.q).float().mean() > 0.999


@torch.no_grad()
def test_it_lowers_the_error_on_other_inputs(device):
    plain, x = mlp(device), uneven_inputs(device, 1)
    searched, calibrated = copy.deepcopy(plain), copy.deepcopy(plain)
    quantops.nn.quantize_linears(searched, "nvfp4", scale_rule="search")
    quantops.nn.quantize_linears(calibrated, "nvfp4", calibration=uneven_inputs(device, 0))
    assert relative_error(calibrated[0](x), plain[0](x)) < 0.6 * relative_error(searched[0](x), plain[0](x))


class Masked(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.dropout, self.mlp, self.unused = nn.Dropout(0.5), mlp(device), mlp(device, 1)

    def forward(self, x, attention_mask=None):
        return self.mlp(self.dropout(x))


def test_padding_and_dropout_are_left_out_and_an_unused_layer_is_searched_plainly(device):
    x, mask = uneven_inputs(device, 0), torch.ones(4, 32, dtype=torch.long)
    padded, mask[:, 20:] = x.clone(), 0
    padded[:, 20:] = torch.nan
    models = [Masked(device) for _ in range(3)]
    quantops.nn.quantize_linears(models[0], "nvfp4", calibration=[{"x": padded, "attention_mask": mask}])
    quantops.nn.quantize_linears(models[1], "nvfp4", calibration=[x[:, :20]])
    quantops.nn.quantize_linears(models[2], "nvfp4", scale_rule="search")
    assert (models[0].mlp[0].q == models[1].mlp[0].q).float().mean() > 0.999
    assert not torch.equal(models[0].mlp[0].q, models[2].mlp[0].q)
    assert torch.equal(models[0].unused[0].q, models[2].unused[0].q)


def test_empty_or_failing_data_changes_nothing(device):
    def interrupted():
        yield x
        raise KeyboardInterrupt

    model, x = mlp(device).train(), uneven_inputs(device, 0)
    model[1].eval()
    before = copy.deepcopy(model)
    for options, error, cause in [
        ({"calibration": []}, ValueError, "empty"),
        ({"calibration": [x[:0]]}, ValueError, "empty"),
        ({"calibration": [x, x[..., :5]]}, RuntimeError, None),
        ({"calibration": [x, x * torch.inf]}, ValueError, r"0\.weight an input that is not finite"),
        ({"calibration": ["a text"]}, TypeError, "hf.load"),
        ({"calibration": interrupted()}, KeyboardInterrupt, None),
        ({"calibration": [x], "format": "fp8"}, RuntimeError, "one of the formats"),
        ({"calibration": [x], "scale_rule": "four_over_six"}, RuntimeError, "search"),
    ]:
        with pytest.raises(error, match=cause):
            quantops.nn.quantize_linears(model, **{"format": "nvfp4"} | options)
        assert repr(model) == repr(before) and torch.equal(model(x), before(x))
        assert [each.training for each in model.modules()] == [True, True, False, True]
        assert not any(each._forward_pre_hooks or each._forward_hooks for each in model.modules())
