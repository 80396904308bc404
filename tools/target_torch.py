"""Finds the torch that a build is for, without importing it."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from tools.supported import TORCH_MINORS

Minor = tuple[int, int]

_PRINT_TORCH = "from importlib.util import find_spec; s = find_spec('torch'); print(s and s.origin or '')"


def minor_name(minor: Minor) -> str:
    return f"{minor[0]}.{minor[1]}"


def minor_of(torch_dir: Path) -> Minor:
    version_file = torch_dir / "version.py"
    text = version_file.read_text() if version_file.is_file() else ""
    match = re.search(r"^__version__\D*(\d+)\.(\d+)", text, re.MULTILINE)
    if not match:
        raise SystemExit(
            f"quantops: expected a torch folder, with version.py, include and lib; got {torch_dir}"
        )
    return int(match[1]), int(match[2])


def installed_torch() -> Path | None:
    if (spec := find_spec("torch")) and spec.origin:
        return Path(spec.origin).parent
    # pip isolates a build through PYTHON* variables, so an interpreter that ignores them sees the target.
    origin = subprocess.check_output([sys.executable, "-E", "-c", _PRINT_TORCH], cwd="/", text=True).strip()
    return Path(origin).parent if origin else None


def torch_dirs() -> list[Path]:
    """The folders in QUANTOPS_TORCH_DIRS, else the installed torch's, else none."""
    dirs = [
        Path(name).resolve() for name in os.environ.get("QUANTOPS_TORCH_DIRS", "").split(os.pathsep) if name
    ]
    if not dirs and (installed := installed_torch()):
        dirs = [installed]
    for torch_dir in dirs:
        if (minor := minor_of(torch_dir)) < TORCH_MINORS[0]:
            oldest = minor_name(TORCH_MINORS[0])
            raise SystemExit(
                f"quantops: found torch {minor_name(minor)} in {torch_dir}, but needs {oldest} or newer. "
                f"Upgrade it first: pip install 'torch>={oldest}'"
            )
    return dirs


def requirement(minors: Iterable[Minor]) -> str:
    """The requirement that admits these minors and no others."""
    wanted = sorted(set(minors))
    if len(wanted) == 1:
        return f"torch=={minor_name(wanted[0])}.*"
    (major, first), (_, last) = wanted[0], wanted[-1]
    gaps = "".join(f",!={major}.{n}.*" for n in range(first, last) if (major, n) not in wanted)
    return f"torch>={major}.{first},<{major}.{last + 1}{gaps}"
