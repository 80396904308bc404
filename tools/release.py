"""Builds the release into dist/: a wheel for each supported CPython, and the sdist.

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

from tools import conda_forge
from tools.fetch_torch import fetch_torch
from tools.supported import CUDA_ARCHITECTURES, GLIBC, PYTHONS, TORCH_MINORS
from tools.target_torch import minor_name

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
MAX_WHEEL_BYTES = 50_000_000
# The user's torch provides these.
TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so")


def portable_toolchain() -> dict[str, str]:
    """The environment variables for binaries that need no more than manylinux's glibc and libstdc++."""
    toolchain = conda_forge.install("gxx_impl_linux-64=12", f"sysroot_linux-64={GLIBC}")
    compiler = str(toolchain / "bin/x86_64-conda-linux-gnu-g++")
    for specs in toolchain.glob("lib/gcc/*/*/specs"):
        specs.unlink()  # they would put this folder on each binary's run path
    # Exceptions and streams are shared with torch, so only what the oldest libstdc++ lacks is linked in.
    oldest = conda_forge.install("libstdcxx-ng=7.5")
    (oldest / "libstdc++.so").write_text(f'INPUT("{oldest}/lib/libstdc++.so.6" -l:libstdc++.a)\n')
    return {"CXX": compiler, "CUDAHOSTCXX": compiler, "LDFLAGS": f"-L{oldest} -Wl,--exclude-libs,ALL"}


def run_module(*arguments: str | Path) -> None:
    subprocess.check_call([sys.executable, "-m", *arguments], cwd=ROOT)


def build_wheel(version: str) -> Path:
    python = conda_forge.install(f"python={version}") / "bin/python"
    with tempfile.TemporaryDirectory() as scratch:
        built, tagged = Path(scratch, "built"), Path(scratch, "tagged")
        run_module("pip", "--python", python, "wheel", "--verbose", "--no-deps", "--wheel-dir", built, ".")
        excluded = [f"--exclude={library}" for library in TORCH_LIBRARIES]
        platform = f"--plat=manylinux_{GLIBC.replace('.', '_')}_x86_64"
        run_module(
            "auditwheel",
            "repair",
            platform,
            "--only-plat",
            *excluded,
            "--wheel-dir",
            tagged,
            *built.iterdir(),
        )
        (wheel,) = tagged.iterdir()
        if (size := wheel.stat().st_size) > MAX_WHEEL_BYTES:
            raise SystemExit(f"{wheel.name} has {size} bytes, and the limit is {MAX_WHEEL_BYTES}")
        return Path(shutil.move(wheel, DIST / wheel.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="append", choices=PYTHONS, help="only this one; may be repeated")
    parser.add_argument("--torch", action="append", metavar="MINOR", help="only this one; may be repeated")
    arguments = parser.parse_args()

    minors = arguments.torch or map(minor_name, TORCH_MINORS)
    os.environ["QUANTOPS_TORCH_DIRS"] = os.pathsep.join(str(fetch_torch(minor)) for minor in minors)
    os.environ.update(portable_toolchain())
    os.environ.setdefault("QUANTOPS_BUILD_DIR", str(ROOT / "build/release"))
    os.environ.setdefault("QUANTOPS_CUDA", "ON")
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", CUDA_ARCHITECTURES)

    DIST.mkdir(exist_ok=True)
    wheels = [build_wheel(version) for version in arguments.python or PYTHONS]
    run_module("build", "--sdist", "--outdir", DIST)
    for wheel in wheels:
        print(f"dist/{wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
