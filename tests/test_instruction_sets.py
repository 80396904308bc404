"""Each build of the CPU loops that this processor can run gives the oracle's values, and the same bytes."""

import os

import pytest
import torch

from quantops import _info
from tests.operators.test_backward import all_calls, backward_of
from tests.support import data
from tests.support.asserts import assert_same_results
from tests.support.calls import GEMMS
from tests.support.catalog import SAMPLES
from tests.support.process import run_in_new_process

BUILDS = ["portable", "avx2", "avx512"]
NARROWER = BUILDS[: BUILDS.index(_info.cpu_instruction_set())]


def checked_results():
    """Without those of the GEMMs, whose order of sums follows the width of a vector."""
    # The second width leaves a part of a vector, in a row's second block.
    calls = [
        sample.call("cpu", dtype, 9, width)
        for sample in SAMPLES
        for dtype in data.FLOAT_DTYPES
        for width in ((288,) if sample.operator == "fp4_quantize" else (288, 2094))
    ]
    results = [(call.operator, call.check()) for call in calls]
    backward = [
        backward_of(each)[0]() for dtype in data.FLOAT_DTYPES for each in all_calls("cpu", dtype, (40, 1077))
    ]
    forward = [result for operator, result in results if operator not in GEMMS]
    return forward + [tuple(gradients.values()) for gradients in backward]


def save_results():
    assert _info.cpu_instruction_set() == os.environ["QUANTOPS_CPU"]
    torch.save(checked_results(), os.environ["RESULTS"])


@pytest.mark.parametrize("build", NARROWER or ["portable"])
def test_a_narrower_build_gives_the_same_bytes(build, tmp_path):
    run_in_new_process(save_results, QUANTOPS_CPU=build, RESULTS=str(tmp_path / "results.pt"))
    pairs = zip(torch.load(tmp_path / "results.pt"), checked_results(), strict=True)
    for index, (narrower, widest) in enumerate(pairs):
        assert_same_results(narrower, widest, f"call {index}")
