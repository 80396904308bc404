"""`torch.library.opcheck` on every overload."""

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.support import data
from tests.support.calls import MUTATING
from tests.support.catalog import DIFFERENTIABLE, SAMPLES
from tests.support.convert import as_bits


@pytest.fixture(autouse=True)
def compare_float8_as_bytes(monkeypatch):
    """Torch's own comparisons have no kernels for the one-byte float types."""

    def as_bytes(value):
        return as_bits(value) if isinstance(value, torch.Tensor) and value.element_size() == 1 else value

    def on_bytes(compare):
        return lambda *args, **kwargs: compare(*pytree.tree_map(as_bytes, args), **kwargs)

    monkeypatch.setattr(torch, "allclose", on_bytes(torch.allclose))
    monkeypatch.setattr(torch.testing, "assert_close", on_bytes(torch.testing.assert_close))


def opcheck(overload, args, kwargs):
    assert set(torch.library.opcheck(overload, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_default_overload(device, sample):
    call = sample.call(device, torch.float32 if sample.operator in DIFFERENTIABLE else torch.bfloat16)
    for tensor in call.inputs.values():
        tensor.requires_grad_(tensor.dtype in data.FLOAT_DTYPES)
    opcheck(call.packet.default, call.args, call.kwargs)


@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample.operator not in MUTATING], ids=str)
def test_out_overload(device, sample):
    call = sample.call(device)
    opcheck(call.packet.out, call.args, call.kwargs | dict(zip(call.result_names, call.run(), strict=True)))
