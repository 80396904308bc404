"""`python -m quantops`, and the messages for a machine that cannot run the CUDA kernels."""

import contextlib
import io
import os
import re

import pytest
import torch

import quantops
from quantops import __main__, _info, _self_check
from quantops._info import CudaBuild, Gpu
from tests.support.process import run_in_new_process

BUILD = CudaBuild(13000, "sm_80 sm_90")
H100 = Gpu("NVIDIA H100", 90, 90, "")
NO_IMAGE = "no kernel image is available"


@pytest.mark.parametrize(
    ("build", "driver", "gpu", "message"),
    [
        (BUILD, 13000, H100, "^$"),
        (CudaBuild(13020, "sm_90"), 13000, H100, "^$"),
        (CudaBuild(0, ""), 0, None, "CPU-only.*nvcc.*reinstall"),
        (BUILD, 0, None, r"CUDA 13\.0 \(release 580.*found no driver"),
        (BUILD, 12080, None, r"CUDA 13\.0 \(release 580.*supports CUDA 12\.8\. Upgrade"),
        (CudaBuild(12080, "sm_90"), 12020, H100, r"CUDA 12\.4 \(release 550.*supports CUDA 12\.2\. Upgrade"),
        (BUILD, 13000, Gpu("NVIDIA H100", 90, 0, "out of memory", False), "^CUDA error: out of memory$"),
        (BUILD, 13000, None, "no such GPU.*CUDA_VISIBLE_DEVICES"),
        (BUILD, 13000, Gpu("Tesla V100", 70, 0, NO_IMAGE), r"Tesla V100.*7\.0.*needs 7\.5 or newer"),
        (
            BUILD,
            13000,
            Gpu("RTX 5090", 120, 0, NO_IMAGE),
            r"RTX 5090.*sm_80 sm_90.*TORCH_CUDA_ARCH_LIST=12\.0",
        ),
    ],
)
def test_why_cuda_fails(build, driver, gpu, message):
    assert re.search(message, _info.why_cuda_fails(build, driver, gpu))


def test_a_gpu_that_is_not_there_has_a_reason():
    assert _info.find_gpu(_info.gpu_count()) is None
    assert _info.why_cuda_fails(_info.gpu_count())


@pytest.mark.cuda
def test_the_gpu_is_the_one_torch_sees():
    gpu, (major, minor) = _info.find_gpu(0), torch.cuda.get_device_capability(0)
    assert (gpu.name, gpu.capability) == (torch.cuda.get_device_name(0), major * 10 + minor)
    assert 75 <= gpu.code_path <= gpu.capability
    assert _info.why_cuda_fails(0) == ""


def test_the_report_names_the_build_and_passes(capsys):
    assert __main__.main([]) == 0
    report = capsys.readouterr().out
    for fact in (quantops.library_path(), torch.__version__, _info.cpu_instruction_set(), "passed: fp8"):
        assert fact in report
    assert (_info.cuda_build().architectures or "CPU-only") in report


def test_a_wrong_result_fails_the_report(capsys, monkeypatch):
    monkeypatch.setattr(_self_check, "_round_trip", lambda x, format: -x)
    assert __main__.main([]) == 1
    assert "FAILED: fp8 gave wrong values" in capsys.readouterr().out


def call_after_a_fault():
    x = torch.ones(4, 64, device="cuda")
    output = torch.empty_like(x)
    with pytest.raises(RuntimeError, match="device-side assert"):
        x[torch.tensor([99], device="cuda")].sum().item()
    with pytest.raises(RuntimeError, match=r"quantops::relu2: CUDA error: device-side assert triggered$"):
        quantops.relu2(x, output)
    assert "reinstall" not in _info.why_cuda_fails(0)


@pytest.mark.cuda
def test_another_kernels_fault_is_not_blamed_on_the_build():
    run_in_new_process(call_after_a_fault)


def report_early_launch():
    with contextlib.redirect_stdout(io.StringIO()) as report:
        __main__.main([])
    assert f"early launch is {os.environ['EXPECTED']}" in report.getvalue()


@pytest.mark.parametrize(("setting", "expected"), [("0", "off"), ("1", "on")])
def test_the_report_says_whether_early_launch_is_on(setting, expected):
    run_in_new_process(report_early_launch, QUANTOPS_EARLY_LAUNCH=setting, EXPECTED=expected)


def test_help_describes_the_command_and_checks_nothing(capsys):
    with pytest.raises(SystemExit, match="0"):
        __main__.main(["--help"])
    printed = capsys.readouterr().out
    assert "usage: python -m quantops" in printed and "Self-check" not in printed
