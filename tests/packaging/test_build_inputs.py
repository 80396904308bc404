"""How a build reads the torch and the GPUs that it is for."""

import os
import subprocess
from pathlib import Path

import pytest

from tools import build_backend
from tools.supported import CUDA_ARCHITECTURES
from tools.target_torch import requirement, torch_dirs

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("minors", "expected"),
    [
        ([(2, 13)], "torch==2.13.*"),
        ([(2, 12), (2, 11), (2, 13)], "torch>=2.11,<2.14"),
        ([(2, 11), (2, 14)], "torch>=2.11,<2.15,!=2.12.*,!=2.13.*"),
    ],
)
def test_requirement(minors, expected):
    assert requirement(minors) == expected


def test_an_installed_torch_is_not_requested_again(monkeypatch):
    monkeypatch.delenv("QUANTOPS_TORCH_DIRS", raising=False)
    assert build_backend.get_requires_for_build_wheel() == []


def test_a_torch_that_is_too_old_stops_the_build(monkeypatch, tmp_path):
    (tmp_path / "version.py").write_text("__version__ = '2.9.1+cpu'\n")
    monkeypatch.setenv("QUANTOPS_TORCH_DIRS", str(tmp_path))
    with pytest.raises(SystemExit, match=r"found torch 2\.9 .* needs 2\.11 or newer"):
        torch_dirs()


def test_a_folder_that_is_not_torch_stops_the_build(monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTOPS_TORCH_DIRS", f"{tmp_path}{os.pathsep}")
    with pytest.raises(SystemExit, match="expected a torch folder"):
        torch_dirs()


def parse_architectures(requested, folder, nvcc="13.0.88", detected=False):
    """With `detected`, `requested` is what nvidia-smi prints."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho {requested}")
    (folder / "nvidia-smi").chmod(0o755)
    choose = "quantops_default_architectures(list)" if detected else f'set(list "{requested}")'
    script = folder / "parse.cmake"
    script.write_text(
        f'cmake_policy(VERSION 3.18)\ninclude("{ROOT}/cmake/architectures.cmake")\n'
        f"set(CMAKE_CUDA_COMPILER_VERSION {nvcc})\n{choose}\n"
        'quantops_parse_architectures("${list}" flags names)\nmessage(STATUS "${flags}")'
    )
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        ["cmake", "-P", script], env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("requested", "pairs"),
    [
        ("9.0", "90:sm_90"),
        ("7.0;8.6 9.0a+PTX", "86:sm_86 90a:sm_90a 90a:compute_90a"),
        ("Hopper;9.0;Ada", "90:sm_90 89:sm_89"),
        ("compute_75 compute_80:sm_90", "75:compute_75 80:sm_90"),
        ("Blackwell 10.3a", "100f:sm_100f 120f:sm_120f 103a:sm_103a"),
        ("12.0+PTX", "120f:sm_120f 120:compute_120"),
        (CUDA_ARCHITECTURES, "75:sm_75 80:sm_80 89:sm_89 90:sm_90 90:compute_90 100f:sm_100f 120f:sm_120f"),
    ],
)
def test_architecture_list(requested, pairs, tmp_path):
    flags = [f"-gencode=arch=compute_{pair.replace(':', ',code=')}" for pair in pairs.split()]
    assert parse_architectures(requested, tmp_path).stdout == f"-- {';'.join(flags)}\n"


@pytest.mark.parametrize(
    ("capability", "nvcc", "target"),
    [
        ("10.0", "13.0.88", "100f"),
        ("12.0", "12.9.41", "120f"),
        ("12.0", "12.8.93", "120"),
        ("9.0", "13.0.88", "90"),
    ],
)
def test_a_detected_blackwell_gets_its_family_where_nvcc_has_it(capability, nvcc, target, tmp_path):
    flags = parse_architectures(capability, tmp_path, nvcc, detected=True).stdout
    assert flags == f"-- -gencode=arch=compute_{target},code=sm_{target}\n"


@pytest.mark.parametrize(("requested", "message"), [("90", "got '90'"), ("6.1 7.0", "7.5 or newer")])
def test_a_bad_architecture_list_stops_the_build(requested, message, tmp_path):
    result = parse_architectures(requested, tmp_path)
    assert result.returncode != 0
    assert message in " ".join(result.stderr.split())
