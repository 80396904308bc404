"""torch.jit.script and torch.jit.trace, through a save and a load."""

import io

import pytest

from . import torchscript
from .programs import each_form
from .sglang_model import SGLangModel, check_sglang_model, sglang_inputs


def reloaded(module):
    file = io.BytesIO()
    torchscript.save(module, file)
    file.seek(0)
    return torchscript.load(file)


@pytest.mark.parametrize("program", each_form(), ids=str)
def test_script(program, device):
    module = reloaded(torchscript.script(program.model()))
    # The executor profiles the first call and runs an optimised graph from the third.
    for rows in (6, 6, 6, 131):
        program.check(module, device, rows)


@pytest.mark.parametrize("program", each_form(), ids=str)
def test_trace_keeps_rows_dynamic(program, device):
    module = reloaded(torchscript.trace(program.model(), (program.inputs(device, 6),), check_trace=False))
    program.check(module, device, rows=131, seed=1)


def test_script_sglang_functions(device):
    check_sglang_model(reloaded(torchscript.script(SGLangModel())), device, rows=9)


def test_trace_sglang_functions(device):
    module = reloaded(torchscript.trace(SGLangModel(), sglang_inputs(device, 6), check_trace=False))
    check_sglang_model(module, device, rows=9)
