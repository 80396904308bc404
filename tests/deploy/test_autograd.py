"""Gradients are eager's, or refused, in compiled and scripted code too."""

import pytest
import torch

from tests.support.catalog import DIFFERENTIABLE, FIRST_SAMPLES, samples_of
from tests.support.data import noise

from . import torchscript
from .programs import CountingCompiler, Program

ops = torch.ops.quantops

WITH_GRADIENTS = Program(tuple(samples_of(*DIFFERENTIABLE)))

TRANSFORMS = {
    "eager": lambda model: model,
    "scripted": torchscript.script,
    "compiled": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
}
transforms = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def needing_gradients(inputs):
    return [tensor.requires_grad_(tensor.dtype == torch.float32) for tensor in inputs]


def gradients(model, device, rows):
    inputs = WITH_GRADIENTS.inputs(device, rows, dtype=torch.float32)
    leaves = WITH_GRADIENTS.leaves(inputs)
    results = [result for result in model(inputs) if result.is_floating_point()]
    upstream = [noise(result.shape, result.dtype, device, seed) for seed, result in enumerate(results)]
    return torch.autograd.grad(results, leaves, upstream)


def assert_eagers_gradients(model, device, rows):
    expected = gradients(WITH_GRADIENTS.model(), device, rows)
    torch.testing.assert_close(gradients(model, device, rows), expected)


def test_scripted_gradients(device):
    assert_eagers_gradients(torchscript.script(WITH_GRADIENTS.model()), device, rows=6)


def test_compiled_gradients_keep_rows_dynamic(device):
    compiled = CountingCompiler(WITH_GRADIENTS, "aot_eager")
    for rows in (6, 9):
        assert_eagers_gradients(compiled, device, rows)
    assert compiled.compilations == 1


@transforms
def test_quantizers_take_such_inputs_and_return_no_gradient(transform, device):
    program = Program(tuple(sample for sample in FIRST_SAMPLES if sample.operator not in DIFFERENTIABLE))
    inputs = needing_gradients(program.inputs(device, 6, dtype=torch.float32))
    results = program.results(inputs, transform(program.model())(inputs))
    assert [label for label, result in results.items() if result.requires_grad] == []


class SkipConnection(torch.nn.Module):
    def forward(self, residual: torch.Tensor, update: torch.Tensor, gate: torch.Tensor):
        return (torch.ops.quantops.residual_gate_add(residual, update, gate) + residual).sum()


@pytest.mark.parametrize(
    "transform",
    [*TRANSFORMS.values(), lambda model: torch.compile(model, fullgraph=True)],
    ids=[*TRANSFORMS, "inductor"],
)
def test_a_gradient_is_not_lost_beside_a_skip_connection(transform, device):
    residual, update, gate = (noise((3, 16), torch.float32, device, seed) for seed in range(3))
    transform(SkipConnection())(residual.requires_grad_(), update, gate).backward()
    assert torch.equal(residual.grad, torch.full_like(residual, 2.0))


@transforms
@pytest.mark.parametrize("operator", DIFFERENTIABLE)
def test_out_forms_refuse_when_a_gradient_is_needed(transform, operator, device):
    program = Program(tuple(samples_of(operator)[:1]), out=True)
    inputs = program.inputs(device, 6)
    inputs[0].requires_grad_()
    with pytest.raises(RuntimeError, match=rf"quantops::{operator}.*grad"):
        transform(program.model())(inputs)
