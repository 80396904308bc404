"""Creates the Makefile's virtual environment, with this interpreter's torch if it has a supported one.

Usage: python -m tools.create_environment FOLDER TORCH_REQUIREMENT
"""

import subprocess
import sys
import venv
from pathlib import Path

from tools.supported import TORCH_MINORS
from tools.target_torch import installed_torch, minor_of


def create_environment(folder: Path, torch_requirement: str) -> None:
    venv.create(folder, with_pip=True, symlinks=True)
    torch_dir = installed_torch()
    if torch_dir is None or minor_of(torch_dir) < TORCH_MINORS[0]:
        print(f"Installing {torch_requirement} into {folder}", flush=True)
        subprocess.check_call(
            [folder / "bin/python", "-m", "pip", "install", "--quiet", torch_requirement, "numpy"]
        )
        return
    # --system-site-packages would miss a torch that is itself in a virtual environment.
    print(f"Using the torch in {torch_dir}")
    site_packages = folder / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    (site_packages / "outer.pth").write_text(f"import site; site.addsitedir({str(torch_dir.parent)!r})\n")


if __name__ == "__main__":
    create_environment(Path(sys.argv[1]), sys.argv[2])
