"""examples/cpp gives eager's bytes without Python."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import quantops
from tests.support.asserts import assert_same_bytes

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


def build_example(folder):
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", folder, f"-DTORCH_DIR={torch.__path__[0]}"], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "run_model"


def test_torchscript_file_and_aotinductor_package(device, tmp_path):
    with ThreadPoolExecutor() as pool:
        build = pool.submit(build_example, tmp_path / "build")
        subprocess.run(
            [sys.executable, EXAMPLE / "export_model.py", tmp_path, "--device", device], check=True
        )
    program, library = build.result(), quantops.library_path()

    for model in ("model.pt", "model.pt2"):
        output = tmp_path / f"{model}.output"
        subprocess.run(
            [program, library, tmp_path / model, tmp_path / "input.pt", output, device], check=True
        )
        # C++ writes a pickle protocol that the restricted loader does not read in every version.
        assert_same_bytes(torch.load(output, weights_only=False), torch.load(tmp_path / "expected.pt"), model)

    linked = subprocess.check_output(["ldd", program, library], text=True)
    assert "libtorch_cpu" in linked
    assert "libpython" not in linked
    assert "libtorch_python" not in linked
