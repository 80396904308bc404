"""Devices, markers and options of the test suite."""

import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from quantops import _info  # noqa: E402 (also registers the operators)
from tests.support.fp8_products import fp8_products  # noqa: E402, F401 (a fixture)
from tests.support.plans import LIMITS  # noqa: E402

MARKERS = {
    "cuda": "needs a GPU; deselected without one",
    "hopper": "needs a compute capability 9 GPU, for torch's FP8 matrix products; deselected without one",
    "nvcc": "compiles CUDA source; deselected when nvcc is not on the path",
    "sm_90_code": "reads the library's sm_90 machine code; deselected for a build without any",
    "interop": "compares with the libraries in tools/requirements/interop.txt; some tests download a model",
    "huge": "more than 2^32 elements and up to 30 GB of GPU memory; runs only with -m huge, in one process",
    "slow": "compiles each operator on its own with symbolic sizes, which takes minutes; CI leaves these out",
    "sanitize": "small calls that reach every kernel, for compute-sanitizer and ASan",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), help="test one device (default: all that are here)")
    parser.addoption("--multiprocessors", type=int, default=0, help="plan for a GPU with no more than these")
    parser.addoption("--shared-kb", type=int, default=0, help="plan for this much shared memory in a block")
    parser.addoption("--examples", type=int, default=40, help="Hypothesis examples for each operator")
    parser.addoption("--examples-seed", type=int, default=0, help="seed of those examples")


def _devices(config):
    chosen = config.getoption("--device", None)
    return [chosen] if chosen else ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("--device", None) == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda was given, but torch finds no GPU")
    LIMITS["multiprocessors"] = config.getoption("--multiprocessors", 0)
    LIMITS["shared_bytes"] = config.getoption("--shared-kb", 0) << 10
    _info.limit_gpus(**LIMITS)
    settings.register_profile(
        "quantops", deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("quantops")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        # Idle threads spin, so more of them than cores slows every worker down.
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", _devices(metafunc.config))


def pytest_collection_modifyitems(config, items):
    missing = {
        "cuda": "cuda" not in _devices(config),
        "hopper": "cuda" not in _devices(config) or torch.cuda.get_device_capability()[0] != 9,
        "nvcc": shutil.which("nvcc") is None,
        "sm_90_code": "sm_90" not in _info.cuda_build().architectures.split(),
        "huge": "huge" not in config.getoption("markexpr"),
    }
    dropped = {item for item in items if any(missing.get(mark.name) for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
