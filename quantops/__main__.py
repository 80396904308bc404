"""`python -m quantops`: what was built, what runs here, and a short self-check."""

import argparse
import platform
import sys
from collections.abc import Sequence

import torch

import quantops
from quantops import _info
from quantops._loader import bindings
from quantops._self_check import self_check


def _cuda_name(cuda_version: int) -> str:
    return f"CUDA {cuda_version // 1000}.{cuda_version % 1000 // 10}"


def _show(label: str, text: str) -> None:
    print(f"  {label:<10} {text}", flush=True)


def _show_build() -> None:
    print(f"quantops {quantops.__version__}")
    build = _info.cuda_build()
    kernels = f"{_cuda_name(build.version)} for {build.architectures}"
    _show("kernels", f"CPU, and {kernels}" if build.version else "CPU-only")
    _show("bindings", f"torch {', '.join(bindings())}")
    _show("library", quantops.library_path())


def _show_machine() -> list[str]:
    """Returns the devices that torch can use."""
    print("This machine")
    _show("software", f"Python {platform.python_version()}, torch {torch.__version__}")
    _show("cpu", f"{_info.cpu_instruction_set()} loops, {torch.get_num_threads()} threads")
    early = "on, so the next kernel must wait before it reads" if _info.early_launch() else "off"
    _show("launch", f"early launch is {early} (QUANTOPS_EARLY_LAUNCH)")
    if driver := _info.driver_version():
        _show("driver", f"up to {_cuda_name(driver)}")
    for device in range(max(1, _info.gpu_count())):
        gpu = _info.find_gpu(device)
        if gpu is None or not gpu.code_path:
            _show(f"cuda:{device}", f"not usable: {_info.why_cuda_fails(device)}")
            continue
        caveat = (
            ""
            if torch.cuda.is_available()
            else ", but this torch cannot use it; install a CUDA build of torch"
        )
        _show(
            f"cuda:{device}", f"{gpu.name} (sm_{gpu.capability}) runs the code for sm_{gpu.code_path}{caveat}"
        )
    return ["cpu", *(f"cuda:{device}" for device in range(torch.cuda.device_count()))]


def main(arguments: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(
        prog="python -m quantops",
        description="Print what was built and what runs on this machine, and check each device.",
        epilog="The exit status is 1 if a check fails.",
    ).parse_args(arguments)
    _show_build()
    devices = _show_machine()
    print("Self-check")
    status = 0
    for device in devices:
        try:
            _show(device, f"passed: {', '.join(self_check(device))}")
        except RuntimeError as error:
            _show(device, f"FAILED: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
