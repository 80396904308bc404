"""torch.compile(fullgraph=True) with Inductor."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.catalog import SAMPLES
from tests.support.data import noise

from .programs import ALIASES, TILED, UNTILED, CountingCompiler, Program, without_e8m0
from .sglang_model import SGLangModel, check_sglang_model

ops = torch.ops.quantops

BATCHES = (300, 2, 127, 128, 129)


def _has_padded_scale(sample):
    layout = sample.call().arguments.get("target" if sample.operator == "convert_layout" else "layout") or ""
    return layout.endswith("_tma") or sample.label in ("int8_column", "e5m2_packed", "masked")


PADDED = tuple(filter(_has_padded_scale, UNTILED))
UNPADDED = tuple(sample for sample in UNTILED if sample not in PADDED)


def count_compilations(program, device, batches=BATCHES):
    compiled = CountingCompiler(program, "inductor")
    for rows in batches:
        program.check(compiled, device, rows)
    return compiled.compilations


def test_one_compilation_serves_every_batch_size(device):
    assert count_compilations(Program(UNPADDED, namespace=ALIASES), device) == 1


def test_padded_scales_that_leave_the_graph_cost_at_most_one_more(device):
    assert count_compilations(Program(PADDED), device) <= 2


def test_out_forms_serve_every_batch_size(device):
    # Inductor cannot compile a write to float8_e8m0fnu.
    assert count_compilations(Program(without_e8m0(UNPADDED), out=True), device) == 1


def test_one_compilation_serves_several_rows_of_tiles(device):
    assert count_compilations(Program(TILED), device, batches=(300, 129, 256)) == 1


def test_out_forms_write_straight_into_their_buffers(device):
    program = Program(without_e8m0(SAMPLES), out=True)
    inputs = program.inputs(device, 6)
    returned, (code,) = run_and_get_code(torch.compile(program.model(), fullgraph=True), inputs)
    program.assert_matches_eager(program.results(inputs, returned), device, 6)
    assert len(re.findall(r"^ *torch\.ops\.quantops\.", code, re.MULTILINE)) == len(program.samples)
    assert not re.findall(r"^.*(?:= empty_strided_\w+\(|_fused_|\.copy_\().*$", code, re.MULTILINE)


def test_sglang_functions(device):
    compiled = torch.compile(SGLangModel(), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (6, 9):
        check_sglang_model(compiled, device, rows)


def test_writes_into_views_and_inputs_are_not_lost(device):
    def step(x, expert_ids, q, scale, stacked, hidden, residual, weight):
        ops.quantize_groups.out(x, "int8", q=q, scale=scale)
        ops.silu_and_mul.out(x, expert_ids, output=stacked[1])
        ops.add_rms_norm.out(hidden, residual, weight, 1e-6, output=hidden, sum=residual)

    def arguments():
        x, hidden, residual = (noise((5, 256), torch.bfloat16, device, seed) for seed in range(3))
        expert_ids = torch.tensor([0, -1, 1, -1, 2], device=device)
        q = torch.zeros_like(x, dtype=torch.int8)
        scale = torch.empty_strided((5, 2), (1, 8), device=device).zero_()
        stacked = torch.full((3, 5, 128), 7.0, dtype=x.dtype, device=device)
        return x, expert_ids, q, scale, stacked, hidden, residual, x[0].clone()

    compiled, eager = arguments(), arguments()
    torch.compile(step, fullgraph=True)(*compiled)
    step(*eager)
    assert_same_results(compiled, eager)
    skipped = compiled[4][1, [1, 3]]
    assert_same_bytes(skipped, torch.full_like(skipped, 7.0), "skipped rows")


def test_misuse_raises_the_operators_message(device):
    compiled = torch.compile(lambda x: ops.quantize_groups(x, "fp7"), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"quantops::quantize_groups.*format.*fp7"):
        compiled(torch.ones(4, 128, device=device))
