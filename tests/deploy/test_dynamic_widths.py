"""torch.compile(dynamic=True) while widths change as well as rows."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import quantops
from tests.support.asserts import assert_same_bytes
from tests.support.calls import MUTATING
from tests.support.catalog import DIFFERENTIABLE, SAMPLES, samples_of
from tests.support.data import noise
from tests.support.formats import unit_global_scale

from .programs import ALIASES, Program

# Torch specialises on a size of 1, on sizes that are equal by chance, and on whether a buffer has gaps.
SHAPES = ((131, 1056), (301, 1536), (258, 2080))


def compile_dynamic(function):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_one_compilation_serves_every_shape(device, sample):
    allocating = [] if sample.operator in MUTATING else [Program((sample,), namespace=ALIASES)]
    for program in (*allocating, Program((sample,), out=True)):
        compiled, counter = compile_dynamic(program.model())
        for rows, width in SHAPES:
            program.check(compiled, device, rows, width=width)
        assert counter.frame_count == 1, program


@pytest.mark.slow
@pytest.mark.parametrize("sample", samples_of(*DIFFERENTIABLE), ids=str)
def test_one_compilation_serves_every_shape_of_gradient(device, sample):
    program = Program((sample,))
    compiled, counter = compile_dynamic(program.model())
    for rows, width in SHAPES:
        inputs = program.inputs(device, rows, dtype=torch.float32, width=width)
        leaves = program.leaves(inputs)
        ours, eager = (
            torch.autograd.grad(model(inputs)[0].sum(), leaves) for model in (compiled, program.model())
        )
        torch.testing.assert_close(ours, eager)
    assert counter.frame_count == 1


def groups(format, size=None, layout="row", rule=None):
    def chain(x):
        global_scale = unit_global_scale(format, x.device)
        q, scale = quantops.quantize_groups(x, format, size, layout, rule, global_scale)
        return quantops.dequantize_groups(q, scale, format, size, layout, global_scale)

    return chain


def flat_groups(format):
    def chain(x):
        global_scale = unit_global_scale(format, x.device)
        q, scale = quantops.quantize_groups(x, format, global_scale=global_scale)
        return quantops.dequantize_groups(q, scale.flatten(), format, global_scale=global_scale)

    return chain


def mxfp4(size, per_row):
    return lambda x: quantops.dequantize_groups(
        *quantops.dynamic_quantize_mxfp4(x, size, per_row), "mxfp4", size
    )


def fp4(*format):
    def chain(x):
        global_scale = quantops.calculate_nvfp4_global_scale(x)
        return quantops.fp4_dequantize(
            *quantops.fp4_quantize(x, global_scale, *format), global_scale, *format
        )

    return chain


CHAINS = {
    "fp8": groups("fp8"),
    "int8_whole_row": groups("int8", -1),
    "int8_column": groups("int8", 24, "column"),
    "fp8_packed": groups("fp8", 128, "packed_tma", "ceil"),
    "mxfp4": groups("mxfp4"),
    "nvfp4_swizzled": groups("nvfp4", None, "swizzled"),
    "mxfp4_flat": flat_groups("mxfp4"),
    "nvfp4_flat": flat_groups("nvfp4"),
    "fp4_swizzled": fp4(16),
    "fp4_linear": fp4(16, False, False),
    "fp4_mx_linear": fp4(32, True, False),
    "tiles": lambda x: quantops.dequantize_tiles(*quantops.quantize_tiles(x)),
    "symmetric": lambda x: quantops.dequantize(*quantops.dynamic_quantize_symmetric(x, [-1])),
    "asymmetric": lambda x: quantops.dequantize(*quantops.dynamic_quantize_asymmetric(x, [0])),
}


def check_chain(chain, shapes, device):
    compiled, counter = compile_dynamic(chain)
    for shape in shapes:
        x = noise(shape, torch.bfloat16, device)
        assert_same_bytes(compiled(x), chain(x), str(shape))
    assert counter.frame_count == 1


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_quantize_then_dequantize(device, chain):
    check_chain(chain, SHAPES, device)


@pytest.mark.parametrize("per_row", [False, True], ids=["shared", "per_row"])
@pytest.mark.parametrize("group_size", [32, 3])
def test_dynamic_mxfp4_then_dequantize_at_odd_and_even_widths(device, group_size, per_row):
    check_chain(mxfp4(group_size, per_row), [(5, 99), (7, 256), (4, 77), (9, 96)], device)


def test_an_ambiguous_scale_raises_when_the_compiled_code_runs(device):
    compiled, counter = compile_dynamic(CHAINS["nvfp4_flat"])
    compiled(noise((5, 96), torch.bfloat16, device))
    with pytest.raises(RuntimeError, match="layout"):
        compiled(noise((128, 64), torch.bfloat16, device))
    assert counter.frame_count == 1
