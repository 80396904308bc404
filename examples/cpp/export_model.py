"""Saves a small model as TorchScript and as an AOTInductor package, with an input and eager's result."""

import argparse
from pathlib import Path

import torch
from torch.jit._script import script  # torch.jit.script, which torch 2.16 no longer has by that name

import quantops

WIDTH = 512


class Model(torch.nn.Module):
    """A norm rounded through FP8, then a gated activation rounded through NVFP4."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Buffer(torch.rand(WIDTH, dtype=torch.bfloat16) + 0.5)
        # Calibrated ahead of time, here for activations of up to 64.
        self.global_scale = torch.nn.Buffer(
            quantops.calculate_nvfp4_global_scale(torch.tensor([[64.0]])).amin()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, scale = quantops.rms_norm_quantize(x, self.weight, 1e-6, "fp8")
        hidden = quantops.dequantize_groups(q, scale, "fp8")
        q, scale = quantops.act_and_mul_quantize(
            hidden, "silu", "nvfp4", layout="swizzled", global_scale=self.global_scale
        )
        return quantops.dequantize_groups(
            q, scale, "nvfp4", layout="swizzled", global_scale=self.global_scale
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    folder, device = arguments.folder, arguments.device
    folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = Model().to(device)
    script(model).save(str(folder / "model.pt"))

    example = torch.randn(8, WIDTH, dtype=torch.bfloat16, device=device)
    program = torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))

    x = torch.randn(300, WIDTH, dtype=torch.bfloat16)
    torch.save(x, folder / "input.pt")
    torch.save(model(x.to(device)).cpu(), folder / "expected.pt")


if __name__ == "__main__":
    main()
