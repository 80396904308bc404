"""The kernels' launch bounds assume each architecture's real limit on resident threads."""

import subprocess

import pytest

from tests.support.nvcc import TESTS


@pytest.mark.nvcc
def test_the_assumed_limit_is_the_most_that_ptxas_accepts(tmp_path):
    numbers = [
        name[8:] for name in subprocess.getoutput("nvcc --list-gpu-arch").split() if int(name[8:]) >= 75
    ]
    command = ["nvcc", "-std=c++20", "-fatbin", f"-I{TESTS.parent / 'include'}", f"-I{TESTS.parent / 'csrc'}"]
    command += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    command += [
        "--expt-relaxed-constexpr",
        TESTS / "native" / "resident_threads.cu",
        "-o",
        tmp_path / "fatbin",
    ]
    warnings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert (warnings.count("at_the_limit"), warnings.count("past_the_limit")) == (0, len(numbers))
