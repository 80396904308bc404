"""Other implementations of the same workload. `requirements.txt` lists their packages."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case

PACKAGES = (
    "torch-quantops",
    "torch",
    "triton",
    "sglang",
    "comfy-kitchen",
    "torchao",
    "humming-kernels",
    "transformers",
    "diffusers",
)


@dataclass(frozen=True)
class Peer:
    name: str
    # Only this imports the peer's package.
    bind: Callable[[Case, Arguments], Call]
    supports: Callable[[Case], bool] = lambda _: True
    module: str = "torch"

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
