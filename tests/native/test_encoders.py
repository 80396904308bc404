"""The FP8 and FP4 encoders and decoders equal those of cuda_fp8.h and cuda_fp4.h."""

import subprocess

import pytest

from tests.support.nvcc import compile_native


@pytest.mark.nvcc
def test_encoders_equal_cudas(device, tmp_path):
    program = compile_native("encoders.cu", tmp_path / "encoders")
    report = subprocess.run([program, device], capture_output=True, text=True, check=True).stdout
    count = 2**32 if device == "cuda" else 2**22
    assert report.splitlines() == [f"{name}: {count} checked, 0 wrong" for name in ("E4M3", "E5M2", "E2M1")]
