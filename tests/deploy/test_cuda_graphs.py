"""Every operator inside a CUDA graph."""

import pytest
import torch

from tests.support.catalog import FIRST_SAMPLES
from tests.support.convert import as_bits

from .programs import Program, each_form

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("program", each_form(), ids=str)
def test_a_replay_reads_the_new_inputs(program):
    model, inputs = program.model(), program.inputs("cuda", 131)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = model(inputs)
    for seed in (1, 2):
        for tensor, values in zip(inputs, program.inputs("cuda", 131, seed), strict=True):
            as_bits(tensor).copy_(as_bits(values))
        graph.replay()
        program.assert_matches_eager(program.results(inputs, returned), "cuda", 131, seed)


def test_inductors_cuda_graphs():
    program = Program(FIRST_SAMPLES)
    compiled = torch.compile(program.model(), fullgraph=True, mode="reduce-overhead")
    # A warm-up, a capture, then replays.
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        program.check(compiled, "cuda", 6, seed)
