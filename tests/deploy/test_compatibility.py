"""What users saved with an earlier version still runs."""

import pytest
import torch

from tests.support.asserts import assert_same_results

from . import torchscript
from .saved.model import EXPORTED, FOLDER, SCRIPT, EveryOperator, example_inputs


def test_schemas_are_the_published_ones():
    """A new operator adds lines to schemas.txt. A changed line breaks saved programs."""
    registered = [
        str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("quantops::")
    ]
    assert sorted(registered) == (FOLDER / "schemas.txt").read_text().splitlines()


@pytest.mark.parametrize("rows", [1, 131])
def test_saved_torchscript(device, rows):
    inputs = example_inputs(rows, device)
    assert_same_results(torchscript.load(SCRIPT)(*inputs), EveryOperator()(*inputs))


def test_saved_exported_program():
    module = torch.export.load(EXPORTED).module()
    for rows in (1, 131):
        assert_same_results(module(*example_inputs(rows)), EveryOperator()(*example_inputs(rows)))
