"""Lets the binding, which does not link Python, raise a Python warning.

Under `torch.ops`, torch only prints a C++ warning, and no filter sees it.
"""

import inspect
import warnings

import torch


def _warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("quantops", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def forward_warnings() -> None:
    if not hasattr(torch.ops.quantops_python, "warn"):
        torch.library.define("quantops_python::warn", "(str message) -> ()")
        torch.library.impl("quantops_python::warn", "cpu", _warn)
