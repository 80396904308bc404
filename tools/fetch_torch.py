"""Fetches what a binding needs of each supported torch, and prints the folders.

Usage: python -m tools.fetch_torch [MINOR ...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tools.supported import TORCH_MINORS
from tools.target_torch import minor_name

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantops"

_NEEDED = ("torch/include/", "torch/version.py", "torch/lib/libc10.so", "torch/lib/libtorch_cpu.so")


def fetch_torch(minor: str) -> Path:
    folder = CACHE / f"torch-{minor}"
    if folder.is_dir():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        download = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--dest",
            scratch,
            f"torch=={minor}.*",
        ]
        subprocess.check_call(download, stdout=sys.stderr)
        (wheel,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch, [name for name in archive.namelist() if name.startswith(_NEEDED)])
        # Moved last, so an interrupted run leaves nothing that looks complete.
        shutil.move(Path(scratch) / "torch", folder)
    return folder


if __name__ == "__main__":
    print(os.pathsep.join(str(fetch_torch(minor)) for minor in sys.argv[1:] or map(minor_name, TORCH_MINORS)))
