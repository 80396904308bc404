"""Builds the release into dist/: a wheel for each supported CPython that is found, and the sdist.

All wheels come from one build folder, so the kernels and bindings compile once, and a second run
compiles only what changed. TORCH_CUDA_ARCH_LIST and QUANTOPS_KERNEL_LIBRARY apply as in any build.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.fetch_torch import fetch_torch
from tools.supported import CUDA_ARCHITECTURES, PYTHONS, TORCH_MINORS
from tools.target_torch import minor_name

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
MAX_WHEEL_BYTES = 50_000_000
# The user's torch provides these.
TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so")

_HAS_HEADERS = (
    "import os, sysconfig; assert os.path.isfile(sysconfig.get_config_var('INCLUDEPY') + '/Python.h')"
)


def find_python(version: str) -> Path | None:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    on_path = [Path(folder) / f"python{version}" for folder in os.get_exec_path()]
    for python in [*on_path, *sorted(pyenv.glob(f"versions/{version}.*/bin/python"))]:
        # pyenv's shims exist for versions that they refuse to run.
        if python.exists() and subprocess.call([python, "-c", _HAS_HEADERS], stderr=subprocess.DEVNULL) == 0:
            return python
    return None


def run_module(*arguments: str | Path) -> None:
    subprocess.check_call([sys.executable, "-m", *arguments], cwd=ROOT)


def build_wheel(python: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        built, tagged = Path(scratch, "built"), Path(scratch, "tagged")
        run_module("pip", "--python", python, "wheel", "--verbose", "--no-deps", "--wheel-dir", built, ".")
        excluded = [f"--exclude={library}" for library in TORCH_LIBRARIES]
        run_module("auditwheel", "repair", *excluded, "--wheel-dir", tagged, *built.iterdir())
        (wheel,) = tagged.iterdir()
        if (size := wheel.stat().st_size) > MAX_WHEEL_BYTES:
            raise SystemExit(f"{wheel.name} has {size} bytes, and the limit is {MAX_WHEEL_BYTES}")
        return Path(shutil.move(wheel, DIST / wheel.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="append", choices=PYTHONS, help="only this one; may be repeated")
    parser.add_argument("--torch", action="append", metavar="MINOR", help="only this one; may be repeated")
    arguments = parser.parse_args()

    pythons = {version: find_python(version) for version in arguments.python or PYTHONS}
    if not any(pythons.values()):
        parser.error(f"found no CPython with headers among {', '.join(pythons)}")

    minors = arguments.torch or map(minor_name, TORCH_MINORS)
    os.environ["QUANTOPS_TORCH_DIRS"] = os.pathsep.join(str(fetch_torch(minor)) for minor in minors)
    os.environ.setdefault("QUANTOPS_BUILD_DIR", str(ROOT / "build/release"))
    os.environ.setdefault("QUANTOPS_CUDA", "ON")
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", CUDA_ARCHITECTURES)

    DIST.mkdir(exist_ok=True)
    wheels = {version: python and build_wheel(python) for version, python in pythons.items()}
    run_module("build", "--sdist", "--outdir", DIST)

    for version, wheel in wheels.items():
        outcome = (
            f"dist/{wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB" if wheel else "not found, so no wheel"
        )
        print(f"Python {version}: {outcome}")


if __name__ == "__main__":
    main()
