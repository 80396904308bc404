"""Drives CMake and Ninja. docs/install.md lists the environment variables."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

from tools.supported import TORCH_MINORS
from tools.target_torch import minor_of, requirement, torch_dirs

ROOT = Path(__file__).resolve().parent
TORCH_DIRS = torch_dirs()

# Passed on every configure, so that CMake's cache never outlives a change in the environment.
OPTION_DEFAULTS = {
    "QUANTOPS_CUDA": "AUTO",
    "QUANTOPS_KERNEL_LIBRARY": "",
    "QUANTOPS_SANITIZE": "OFF",
    "QUANTOPS_WERROR": "OFF",
    "TORCH_CUDA_ARCH_LIST": "",
}


def find_tool(name: str) -> str:
    # The interpreter's own folder counts as well, for an environment that was not activated.
    search = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if not (tool := shutil.which(name, path=search)):
        raise SystemExit(f"quantops: {name} was not found. Install it with: pip install {name}")
    return tool


class FreshBuild(build):
    """Keeps an earlier build's files, such as a binding for another torch, out of the wheel."""

    def run(self) -> None:
        shutil.rmtree(Path(self.build_lib) / "quantops", ignore_errors=True)
        super().run()


class CMakeBuild(build_ext):
    def run(self) -> None:
        if not TORCH_DIRS:
            raise SystemExit(
                "quantops: found no torch to build against. Install it, or set QUANTOPS_TORCH_DIRS."
            )
        build_dir = Path(os.environ.get("QUANTOPS_BUILD_DIR") or self.build_temp).resolve()
        options = {name: os.environ.get(name) or default for name, default in OPTION_DEFAULTS.items()}
        options |= {
            # An isolated build's ninja is gone by the next build.
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            "QUANTOPS_PYTHONS": sys.executable,
            "QUANTOPS_TORCH_DIRS": ";".join(map(str, TORCH_DIRS)),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        prefix = ROOT if self.inplace else Path(self.build_lib).resolve()

        cmake = find_tool("cmake")
        subprocess.check_call(
            [cmake, "-S", ROOT, "-B", build_dir, "-G", "Ninja", "--no-warn-unused-cli", *definitions]
        )
        subprocess.check_call([cmake, "--build", build_dir, "--parallel", jobs])
        strip = ["--strip"] if options["QUANTOPS_SANITIZE"] == "OFF" else []
        subprocess.check_call([cmake, "--install", build_dir, "--prefix", prefix, *strip])


setup(
    install_requires=[requirement([minor_of(torch_dir) for torch_dir in TORCH_DIRS] or TORCH_MINORS)],
    ext_modules=[Extension("quantops._info", sources=[])],
    cmdclass={"build": FreshBuild, "build_ext": CMakeBuild},
)
