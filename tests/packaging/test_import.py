"""Importing the installed package, and failing to."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import quantops
from quantops import _loader

ROOT = Path(__file__).parents[2]
PACKAGE = Path(quantops.__file__).parent


def python(*arguments, cwd, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_the_checkout_does_not_hide_the_installed_package():
    code = "import quantops.__main__ as main, quantops; print(quantops.__file__, main.__file__)"
    assert python("-c", code, cwd=ROOT).stdout.split() == [
        str(PACKAGE / "__init__.py"),
        str(PACKAGE / "__main__.py"),
    ]


def test_sources_alone_say_how_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(_loader, "_LIB", tmp_path / "lib")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ImportError, match=r"holds only sources.*pip install \."):
        _loader.load()


@pytest.mark.parametrize("version", ["2.1.0", "2.99.0+cu130", "3.11.0"])
def test_another_torch_is_named_with_the_remedy(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    bundled = ", ".join(_loader.bindings())
    with pytest.raises(
        ImportError, match=re.escape(f"torch {version}, but this build is for torch {bundled}")
    ) as error:
        _loader.load()
    assert "pip install" in str(error.value)


def test_a_load_error_is_passed_on(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "quantops", ignore=shutil.ignore_patterns("*.so"))
    (copy / "lib" / Path(quantops.library_path()).name).write_bytes(b"not a library")
    errors = python("-c", "import quantops", cwd=tmp_path).stderr
    assert re.search(r"ImportError: .*could not load .* too short.*pip install", errors)


IMPORT_AGAIN = """
import importlib, sys, torch, quantops.distributed
importlib.reload(quantops)
importlib.reload(quantops.distributed)
def forget():
    for name in [name for name in sys.modules if name.startswith("quantops")]:
        del sys.modules[name]
forget()
import quantops.distributed
print(quantops.relu2(torch.tensor(3.0)).item())
forget()
sys.path.insert(0, sys.argv[1])
import quantops
"""


def test_importing_again_works_and_a_second_copy_is_refused(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "second" / "quantops")
    result = python("-c", IMPORT_AGAIN, tmp_path / "second", cwd=PACKAGE.parent)
    assert (result.stdout, result.returncode) == ("9.0\n", 1), result.stderr
    assert re.search(r"ImportError: quantops: another copy .*second", result.stderr)


def test_the_metadata_admits_exactly_the_bundled_minors():
    # Another build's egg-info in the checkout would come first on sys.path.
    (installed,) = distributions(name="torch-quantops", path=[str(PACKAGE.parent)])
    (requirement,) = (each for each in map(Requirement, installed.requires) if each.marker is None)
    admitted = [f"2.{minor}" for minor in range(100) if f"2.{minor}.1" in requirement.specifier]
    assert (requirement.name, admitted) == ("torch", list(_loader.bindings()))


def test_the_kernels_link_neither_torch_nor_cuda():
    linked = subprocess.check_output(["ldd", PACKAGE / "lib" / "libquantops_kernels.so"], text=True)
    assert "libstdc++" in linked
    assert not re.findall(r"lib(?:torch|c10|cuda|python)\S*", linked)


RUN_EVERY_OPERATOR = """
import sys, quantops
from tests.support.catalog import SAMPLES
starts_a_program = ("subprocess.", "os.exec", "os.system")
sys.addaudithook(lambda event, args: event.startswith(starts_a_program) and sys.exit(event))
for sample in SAMPLES:
    sample.call(sys.argv[1]).check()
"""


def test_no_toolkit_and_no_writable_home_are_needed(device, tmp_path):
    # A file for a home stops root too, who may write to a read-only folder.
    home = tmp_path / "home"
    home.touch()
    bare = {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path), "HOME": str(home), "XDG_CACHE_HOME": str(home)}
    assert shutil.which("nvcc", path=bare["PATH"]) is None
    result = python("-c", RUN_EVERY_OPERATOR, device, cwd=ROOT, **bare)
    assert result.returncode == 0, result.stderr
