"""Other implementations of the same workload.

Each module has `supports(case)`, which imports nothing of the peer, and `bind(case, arguments)`, which
returns a call. `requirements.txt` lists the packages.
"""

from __future__ import annotations

import importlib.metadata
from types import ModuleType

from benchmarks.peers import bfloat16, comfy_kitchen, eager, humming, inductor, sglang, torchao, unfused

PEERS: dict[str, ModuleType] = {
    "sglang": sglang,
    "comfy-kitchen": comfy_kitchen,
    "torchao": torchao,
    "torch.compile": inductor,
    "bfloat16": bfloat16,
    "humming": humming,
    "unfused": unfused,
    "eager": eager,
}


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in (
        "torch-quantops",
        "torch",
        "triton",
        "sglang",
        "comfy-kitchen",
        "torchao",
        "humming-kernels",
    ):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
