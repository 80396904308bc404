"""Runs the kernels' tests on this machine's GPU with the code that older GPUs get.

Builds a kernel library that holds only compute_75 PTX, and one for compute_80, and tests a copy of the
installed package with each. Arguments that this script does not know go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import quantops

ROOT = Path(__file__).resolve().parent.parent
KERNELS = "libquantops_kernels.so"
ARCHITECTURES = ("compute_75", "compute_80")
HOPPER = 90
# These test what surrounds the kernels, which is the same on every GPU.
IGNORED = (
    "deploy",
    "examples",
    "interop",
    "native",
    "packaging",
    "test_docs.py",
    "test_instruction_sets.py",
    "test_opcheck.py",
)

_PRINT_CODE_PATH = "from quantops import _info; gpu = _info.find_gpu(0); print(gpu.code_path if gpu else 0)"


def build_kernels(architecture: str) -> Path:
    folder = ROOT / "build" / architecture
    options = ["-DQUANTOPS_CUDA=ON", f"-DTORCH_CUDA_ARCH_LIST={architecture}"]
    subprocess.check_call(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options])
    subprocess.check_call(["cmake", "--build", folder])
    return folder / KERNELS


def passes(library: Path, pytest_arguments: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as site:
        package = shutil.copytree(Path(quantops.__file__).parent, Path(site, "quantops"))
        shutil.copy(library, package / "lib" / KERNELS)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
            # Room for the workers to share what the driver compiles.
            "CUDA_CACHE_MAXSIZE": str(2**31),
        }
        code_path = int(
            subprocess.check_output([sys.executable, "-c", _PRINT_CODE_PATH], cwd=ROOT, env=environment)
        )
        if not 0 < code_path < HOPPER:
            raise SystemExit(
                f"expected a GPU that runs pre-Hopper code from {library}; see `python -m quantops`"
            )
        print(f"=== {library}: the GPU runs the code for compute_{code_path}", flush=True)
        pytest = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--device", "cuda", "-m", "not interop"]
        pytest += [f"--ignore=tests/{name}" for name in IGNORED]
        return subprocess.call([*pytest, *pytest_arguments], cwd=ROOT, env=environment) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--library", action="append", type=Path, help="one built elsewhere; may be repeated")
    arguments, pytest_arguments = parser.parse_known_args()
    results = [
        passes(library, pytest_arguments)
        for library in arguments.library or map(build_kernels, ARCHITECTURES)
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
