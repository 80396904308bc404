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


def parse_architectures(requested, folder):
    script = folder / "parse.cmake"
    script.write_text(
        f'cmake_policy(VERSION 3.18)\ninclude("{ROOT}/cmake/architectures.cmake")\n'
        f'quantops_parse_architectures("{requested}" flags names)\nmessage(STATUS "${{flags}}")'
    )
    return subprocess.run(["cmake", "-P", script], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("requested", "pairs"),
    [
        ("9.0", "90:sm_90"),
        ("7.0;8.6 9.0a+PTX", "86:sm_86 90a:sm_90a 90a:compute_90a"),
        ("Hopper;9.0;Ada", "90:sm_90 89:sm_89"),
        ("compute_75 compute_80:sm_90", "75:compute_75 80:sm_90"),
        (CUDA_ARCHITECTURES, "75:sm_75 80:sm_80 89:sm_89 90:sm_90 90:compute_90 100f:sm_100f 120f:sm_120f"),
    ],
)
def test_architecture_list(requested, pairs, tmp_path):
    flags = [f"-gencode=arch=compute_{pair.replace(':', ',code=')}" for pair in pairs.split()]
    assert parse_architectures(requested, tmp_path).stdout == f"-- {';'.join(flags)}\n"


@pytest.mark.parametrize(("requested", "message"), [("90", "got '90'"), ("6.1 7.0", "7.5 or newer")])
def test_a_bad_architecture_list_stops_the_build(requested, message, tmp_path):
    result = parse_architectures(requested, tmp_path)
    assert result.returncode != 0
    assert message in " ".join(result.stderr.split())
