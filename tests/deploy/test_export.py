"""torch.export with a dynamic number of rows."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import quantops
from tests.support.asserts import assert_same_bytes
from tests.support.data import noise

from .programs import TILED, UNTILED, each_form, without_e8m0
from .sglang_model import SGLangModel, check_sglang_model, sglang_inputs

# Torch 2.11 cannot save a program that holds float8_e8m0fnu.
SAVABLE = without_e8m0(UNTILED) if torch.__version__ < "2.12" else UNTILED

RUN_SAVED = """
import sys, torch, quantops
module = torch.export.load(sys.argv[1]).module()
torch.save([(inputs, module(inputs)) for inputs in torch.load(sys.argv[2])], sys.argv[2])
"""


@pytest.mark.parametrize("program", each_form(SAVABLE), ids=str)
def test_export_save_and_load_in_a_new_process(program, device, tmp_path):
    # A named Dim makes export fail if an operator puts any condition on it.
    rows = Dim("rows")
    sizes = {None: Dim.AUTO, 1: rows, 16: 16 * rows}
    shapes = [{dim: sizes[multiple] for dim, multiple in dims.items()} for dims in program.varying_dims()]
    exported = torch.export.export(program.model(), (program.inputs(device, 150),), dynamic_shapes=[shapes])
    saved, calls = tmp_path / "program.pt2", tmp_path / "calls.pt"
    torch.export.save(exported, saved)

    batches = (1, 5, 256)
    torch.save([program.inputs(device, rows) for rows in batches], calls)
    subprocess.run([sys.executable, "-c", RUN_SAVED, saved, calls], check=True)
    for rows, (inputs, returned) in zip(batches, torch.load(calls), strict=True):
        program.assert_matches_eager(program.results(inputs, returned), device, rows)


@pytest.mark.parametrize("program", each_form(TILED), ids=str)
def test_export_of_several_rows_of_tiles(program, device):
    shapes = [dict.fromkeys(dims, Dim.DYNAMIC) for dims in program.varying_dims()]
    exported = torch.export.export(program.model(), (program.inputs(device, 150),), dynamic_shapes=[shapes])
    program.check(exported.module(), device, rows=300)


@pytest.mark.parametrize("program", each_form(), ids=str)
def test_graphs_hold_dtypes_as_dtypes(program):
    """AOTInductor cannot load a call whose dtype was left to the schema's default."""
    graph = make_fx(program.model())(program.inputs("cpu", 6)).graph
    calls = [node for node in graph.nodes if getattr(node.target, "namespace", "") == "quantops"]
    dtypes = [
        node.args[index]
        for node in calls
        for index, parameter in enumerate(node.target._schema.arguments)
        if parameter.name.endswith("_dtype")
    ]
    eager = [sample.call().arguments for sample in program.samples]
    assert dtypes == [value for each in eager for name, value in each.items() if name.endswith("_dtype")]


@pytest.mark.parametrize("strict", [False, True], ids=["non_strict", "strict"])
def test_export_sglang_functions(device, strict):
    rows = {0: Dim("rows")}
    exported = torch.export.export(
        SGLangModel(), sglang_inputs(device, 6), dynamic_shapes=[rows, rows], strict=strict
    )
    check_sglang_model(exported.module(), device, rows=9)
    check_sglang_model(exported.run_decompositions().module(), device, rows=9)


class FlatScales(torch.nn.Module):
    def forward(self, x):
        q, scale = quantops.fp4_quantize(x, None, 32, True, False)
        return quantops.dequantize_groups(q, scale, "mxfp4")


def test_an_ambiguous_scale_puts_no_condition_on_the_rows(device):
    example, x = (noise((rows, 128), torch.bfloat16, device) for rows in (128, 5))
    module = torch.export.export(FlatScales(), (example,), dynamic_shapes=[{0: Dim("rows")}]).module()
    assert_same_bytes(module(x), FlatScales()(x))
    with pytest.raises(RuntimeError, match="layout"):
        module(example)
