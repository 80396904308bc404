"""Cross-compiles a CPU-only package for aarch64, and tests it under qemu with an aarch64 Python and torch.

Needs Debian's g++-aarch64-linux-gnu and qemu-user. Arguments replace the pytest arguments below.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tools import conda_forge
from tools.supported import GLIBC, TORCH_MINORS
from tools.target_torch import minor_name

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/aarch64"
COMPILER, EMULATOR, SYSROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"
# On qemu 7.2's default processor, NumPy's matrix products are wrong, and the oracle with them.
PROCESSOR = "neoverse-n1"
PYTHON = "3.12"
# Every operator against the oracle, then with flush-to-zero and the other roundings.
TESTS = ["tests/test_kernel_shapes.py", "tests/rules/test_values.py", "tests/rules/test_float_modes.py"]


def emulated_python() -> tuple[Path, Path]:
    """Returns a script that runs the interpreter, and the folder of its torch."""
    prefix = conda_forge.install(f"python={PYTHON}", platform="linux-aarch64")
    site = prefix / f"lib/python{PYTHON}/site-packages"
    target = [f"--python-platform=aarch64-manylinux_{GLIBC.replace('.', '_')}", f"--python-version={PYTHON}"]
    packages = [f"torch=={minor_name(TORCH_MINORS[0])}.*", "hypothesis", "ml_dtypes", "pybind11", "pytest"]
    subprocess.check_call(
        [sys.executable, "-m", "uv", "pip", "install", *target, "--target", site, *packages]
    )
    script = BUILD / "python"
    command = shlex.join([EMULATOR, "-cpu", PROCESSOR, "-L", SYSROOT, f"{prefix}/bin/python"])
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script, site / "torch"


def build_package(python: Path, torch_dir: Path) -> Path:
    options = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": COMPILER,
        "QUANTOPS_CUDA": "OFF",
        "QUANTOPS_WERROR": "ON",
        "QUANTOPS_PYTHONS": python,
        "QUANTOPS_TORCH_DIRS": torch_dir,
    }
    site = BUILD / "site"
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.check_call(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *definitions])
    subprocess.check_call(["cmake", "--build", BUILD])
    shutil.copytree(ROOT / "quantops", site / "quantops", dirs_exist_ok=True)
    subprocess.check_call(["cmake", "--install", BUILD, "--prefix", site])
    return site


def main() -> None:
    if missing := [program for program in (COMPILER, EMULATOR) if not shutil.which(program)]:
        sys.exit(f"{' and '.join(missing)} not found: apt-get install g++-aarch64-linux-gnu qemu-user")
    BUILD.mkdir(parents=True, exist_ok=True)
    python, torch_dir = emulated_python()
    environment = os.environ | {"PYTHONPATH": str(build_package(python, torch_dir))}
    pytest = [str(python), "-m", "pytest", "-q", "--device", "cpu", *(sys.argv[1:] or TESTS)]
    sys.exit(subprocess.call(pytest, cwd=ROOT, env=environment))


if __name__ == "__main__":
    main()
