"""Compiles the CUDA sources in tests/native."""

import subprocess
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1]


def compile_native(source, output, *flags):
    """Builds for this machine's GPU, or for Hopper if it has none."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    command = ["nvcc", "-std=c++20", "-O2", "-fmad=false", "-Xcompiler=-ffp-contract=off", *flags]
    command += [f"-arch=sm_{major}{minor}", f"-I{TESTS.parent / 'include'}", TESTS / "native" / source]
    built = subprocess.run([*command, "-o", output], capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stdout + built.stderr
    return output
