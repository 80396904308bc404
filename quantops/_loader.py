"""Picks the binding that was built for the running torch, and loads it."""

import ctypes
import os
import re
from pathlib import Path

import torch

from quantops._aot_inductor import protect_dtype_arguments
from quantops._checkout import use_installed_copy

_LIB = Path(__file__).resolve().parent / "lib"


def bindings() -> dict[str, Path]:
    """The bundled bindings by torch minor ("2.13"), oldest first."""
    found = []
    for path in _LIB.iterdir():
        if match := re.fullmatch(r"libquantops_torch(\d+)_(\d+)\.so", path.name):
            found.append((int(match[1]), int(match[2]), path))
    return {f"{major}.{minor}": path for major, minor, path in sorted(found)}


def library_path() -> str:
    """The shared library that registers the operators with the running torch.

    A C++ program that links the same torch minor can `dlopen` it. It needs no Python, only
    `libquantops_kernels.so` in the same folder.
    """
    bundled = bindings()
    minor = ".".join(torch.__version__.split(".")[:2])
    if minor not in bundled:
        remedy = "rebuild quantops for this torch (2.11 or newer) in its source folder"
        raise ImportError(
            f"quantops: found torch {torch.__version__}, but this build is for torch {', '.join(bundled)}. "
            f"Either install a torch that fits (pip install 'torch=={[*bundled][-1]}.*'), or {remedy} "
            "(pip install --force-reinstall --no-deps .)."
        )
    return str(bundled[minor])


def _refuse_a_second_copy(path: str) -> None:
    """Registering the operators from two libraries would abort the process."""
    if not hasattr(torch.ops.quantops, "quantize"):
        return
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        raise ImportError(
            f"quantops: another copy has already registered the operators, so {path} cannot be loaded. "
            "Keep one copy on sys.path, or use a new process."
        ) from None


def load() -> None:
    """Registers `torch.ops.quantops`."""
    if not _LIB.is_dir():
        use_installed_copy()
        return
    path = library_path()
    _refuse_a_second_copy(path)
    try:
        torch.ops.load_library(path)
    except OSError as error:
        raise ImportError(
            f"quantops: could not load {path} into torch {torch.__version__}: {error.__cause__ or error}. "
            "A nightly or custom torch needs its own build: run `pip install --force-reinstall --no-deps .` "
            "in the quantops source folder."
        ) from error
    protect_dtype_arguments()
