"""Meta and fake results have the real shapes, dtypes and strides."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from .programs import Program

PROGRAM = Program()


def describe(inputs):
    results = PROGRAM.results(inputs, PROGRAM.model()(inputs))
    return {label: (tensor.shape, tensor.dtype, tensor.stride()) for label, tensor in results.items()}


@pytest.mark.parametrize("rows", [0, 1, 5, 131])
def test_meta_and_fake_results(device, rows):
    inputs = PROGRAM.inputs(device, rows)
    real = describe(inputs)
    assert (
        describe([torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in inputs])
        == real
    )
    with FakeTensorMode() as mode:
        assert describe([mode.from_tensor(tensor) for tensor in inputs]) == real
