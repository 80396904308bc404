"""Imports SGLang's kernels without its server, whose dozens of dependencies the kernels do not need.

The kernels and their JIT build are unchanged. Their `torch.ops` wrapper is left out, so this suits
device time but not host time.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# Packages whose `__init__.py` would pull in the server.
BARE_PACKAGES = (
    "",
    ".srt",
    ".srt.utils",
    ".kernels",
    ".kernels.ops",
    ".kernels.ops.activation",
    ".kernels.ops.diffusion",
    ".kernels.ops.diffusion.common",
    ".kernels.ops.diffusion.norm",
    ".kernels.ops.layernorm",
    ".kernels.ops.moe",
    ".kernels.ops.quantization",
)


@functools.cache
def kernel_module(name: str) -> Any:
    _stand_in_for_server()
    return importlib.import_module(f"sglang.kernels.{name}")


def _undecorated(function: Callable[..., Any] | None = None, **_: Any) -> Any:
    return function if callable(function) else (lambda wrapped: wrapped)


def _unused(*_: Any) -> None:
    raise NotImplementedError("this part of SGLang's server is imported, but no timed kernel should call it")


def _define(name: str, **attributes: Any) -> None:
    module = sys.modules.setdefault(f"sglang{name}", types.ModuleType(f"sglang{name}"))
    vars(module).update(attributes)


@functools.cache
def _stand_in_for_server() -> None:
    spec = importlib.util.find_spec("sglang")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'sglang'")
    for name in BARE_PACKAGES:
        _define(name, __path__=[str(Path(spec.submodule_search_locations[0], *name.split(".")))])
    cuda_version = tuple(map(int, (torch.version.cuda or "0.0").split(".")))
    _define(
        ".srt.utils", is_cuda=lambda: True, is_cpu=lambda: False, is_hip=lambda: False, is_xpu=lambda: False
    )
    _define(
        ".srt.utils", is_musa=lambda: False, is_sail=lambda: False, ceil_div=_unused, get_device_sm=_unused
    )
    _define(".srt.utils.device", is_cuda=lambda: True, get_cuda_version=lambda: cuda_version)
    _define(".srt.utils.custom_op", register_custom_op=_undecorated)
    _define(".kernels.kernel_api_logging", debug_kernel_api=_undecorated)
    _define(".kernels.ops.diffusion.common.platform", is_cuda=lambda: True)
    _define(
        ".kernels.ops.quantization.fp8_kernel",
        fp8_dtype=torch.float8_e4m3fn,
        fp8_min=-448.0,
        fp8_max=448.0,
        sglang_per_token_group_quant_fp8=_unused,
    )
