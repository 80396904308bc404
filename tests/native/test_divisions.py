"""The GPU's quick divisions give the codes that true division gives."""

import subprocess

import pytest

from tests.support.nvcc import TESTS, compile_native


@pytest.mark.cuda
@pytest.mark.nvcc
def test_every_16_bit_significand_over_every_scale(tmp_path):
    flags = ("--expt-relaxed-constexpr", f"-I{TESTS.parent / 'csrc'}")
    program = compile_native("divisions.cu", tmp_path / "divisions", *flags)
    report = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    assert report == f"{2**33} checked, 0 wrong in Divisor, 0 in ShortDivisor\n"
