"""Runs the tests on the release wheel under each torch minor that it bundles, on CPU and without nvcc.

Arguments that this script does not know go to pytest, to select tests.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.fetch_torch import CACHE
from tools.supported import TORCH_MINORS
from tools.target_torch import minor_name

ROOT = Path(__file__).resolve().parent.parent
PYTHON_TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"


def uv(*arguments: str | Path) -> None:
    subprocess.check_call([sys.executable, "-m", "uv", "--quiet", *arguments])


def prepare_environment(minor: str) -> Path:
    """Returns the interpreter. uv hard-links the CUDA libraries that the environments have in common."""
    folder = CACHE / f"env-{PYTHON_TAG}-torch-{minor}"
    python = folder / "bin" / "python"
    if not python.exists():
        uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", python, f"torch=={minor}.*", "-r", ROOT / "tools/requirements/test.txt")
    return python


def path_without_nvcc(scratch: Path) -> str:
    """PATH, with each folder that holds nvcc replaced by links to its other programs."""
    folders = [Path(folder) for folder in os.get_exec_path()]
    for index, folder in enumerate(folders):
        if (folder / "nvcc").exists():
            folders[index] = scratch / str(index)
            folders[index].mkdir()
            for program in folder.iterdir():
                if program.name != "nvcc":
                    (folders[index] / program.name).symlink_to(program)
    return os.pathsep.join(map(str, folders))


def passes(wheel: Path, minor: str, pytest_arguments: list[str]) -> bool:
    print(f"=== {wheel.name} under torch {minor}", flush=True)
    python = prepare_environment(minor)
    uv(
        "pip",
        "install",
        "--python",
        python,
        "--reinstall-package",
        "torch-quantops",
        wheel,
        f"torch=={minor}.*",
    )
    with tempfile.TemporaryDirectory() as scratch:
        environment = {k: v for k, v in os.environ.items() if k not in ("CUDA_HOME", "CUDACXX", "PYTHONPATH")}
        environment |= {"PATH": path_without_nvcc(Path(scratch)), "CUDA_VISIBLE_DEVICES": ""}
        pytest = [str(python), "-m", "pytest", "-q", "-n", "auto", "-m", "not (interop or nvcc or huge)"]
        return subprocess.call([*pytest, *pytest_arguments], cwd=ROOT, env=environment) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--wheel", type=Path, help="default: the one in dist/ for this Python")
    parser.add_argument("--torch", action="append", metavar="MINOR", help="only this minor; may be repeated")
    arguments, pytest_arguments = parser.parse_known_args()

    wheel = arguments.wheel or max(
        (ROOT / "dist").glob(f"*-{PYTHON_TAG}-*.whl"), key=os.path.getmtime, default=None
    )
    if wheel is None or not wheel.is_file():
        parser.error(f"found no wheel at {wheel or f'dist/*-{PYTHON_TAG}-*.whl'}; run `make wheel` first")

    minors = arguments.torch or map(minor_name, TORCH_MINORS)
    results = {minor: passes(wheel, minor, pytest_arguments) for minor in minors}
    for minor, passed in results.items():
        print(f"torch {minor}: {'passed' if passed else 'FAILED'}")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
