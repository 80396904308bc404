"""The model behind the saved programs in this folder. They stand for files that users have saved, so
they are not regenerated to make a test pass.

To add programs for new operators, copy this model under a new name and save it with the oldest
supported torch: python -m tests.deploy.saved.model
"""

import zipfile
from pathlib import Path

import torch

import quantops  # noqa: F401 (registers the operators)
from tests.deploy import torchscript

FOLDER = Path(__file__).parent
SCRIPT, EXPORTED = FOLDER / "scripted_0_1.pt", FOLDER / "exported_0_1.pt2"


class EveryOperator(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor):
        results: list[torch.Tensor] = []
        y = torch.ops.quantops.relu2(x)
        results += [y, torch.ops.quantops.act(x, "gelu"), torch.ops.quantops.silu_and_mul(x)]
        results += [torch.ops.quantops.gelu_and_mul(x), torch.ops.quantops.gelu_tanh_and_mul(x)]
        results += [torch.ops.quantops.act_and_mul(x, "swiglu_oai", 7.0)]
        results += [torch.ops.quantops.residual_gate_add(x, y, weight)]
        results += [torch.ops.quantops.diffusion_residual_gate_add(y, x, weight)]
        results += [torch.ops.quantops.rms_norm(x, weight, 1e-6)]
        output, total = torch.ops.quantops.add_rms_norm(x, y, weight, 1e-6)
        results += [output, total]

        q, scale = torch.empty_like(x, dtype=torch.int8), x.new_empty([x.shape[0], 2], dtype=torch.float32)
        torch.ops.quantops.per_token_group_quant_8bit(x, q, scale, 64, 1e-10, -127.0, 127.0)
        results += [q, scale]
        q, scale = torch.empty_like(q), torch.empty_like(scale)
        torch.ops.quantops.quantize_groups(y, "int8", 64, q=q, scale=scale)
        results += [q, scale]

        q, scale = torch.ops.quantops.fp4_quantize(x, torch.ops.quantops.calculate_nvfp4_global_scale(x), 16)
        results += [q, scale]
        q, scale = torch.ops.quantops.dynamic_quantize_symmetric(x, [-1])
        results += [q, scale, torch.ops.quantops.quantize(y, scale)]
        q, scale, offset = torch.ops.quantops.dynamic_quantize_asymmetric(x, [0])
        results += [torch.ops.quantops.dequantize(q, scale, offset)]
        q, scale = torch.ops.quantops.dynamic_quantize_mxfp4(x, 32, True, torch.uint8)
        results += [q, scale]
        q, scale = torch.ops.quantops.quantize_groups(x, "mxfp8", layout="swizzled")
        results += [torch.ops.quantops.dequantize_groups(q, scale, "mxfp8", layout="swizzled")]
        q, scale = torch.ops.quantops.quantize_tiles(weight.unsqueeze(0))
        results += [torch.ops.quantops.dequantize_tiles(q, scale)]

        q, scale = torch.ops.quantops.act_quantize(x, "silu", "fp8")
        results += [q, scale]
        q, scale = torch.ops.quantops.act_and_mul_quantize(x, "silu", "nvfp4")
        results += [q, scale]
        q, scale = torch.ops.quantops.rms_norm_quantize(x, weight, 1e-6, "mxfp4")
        results += [q, scale]
        q, scale, total = torch.ops.quantops.add_rms_norm_quantize(x, y, weight, 1e-6, "fp8", -1)
        results += [q, scale, total]
        return results


def example_inputs(rows, device="cpu"):
    x = torch.randn(rows + 1, 128, generator=torch.Generator().manual_seed(rows)).to(device, torch.bfloat16)
    return x[1:].clone(), x[0].clone()


def save():
    """Leaves out the debug records, which name files on the machine that saved them."""
    torchscript.script(EveryOperator()).save(str(SCRIPT))
    with zipfile.ZipFile(SCRIPT) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(SCRIPT, "w") as archive:
        for name, data in kept.items():
            archive.writestr(name, data)

    shapes = [{0: torch.export.Dim("rows")}, None]
    exported = torch.export.export(EveryOperator(), example_inputs(4), dynamic_shapes=shapes)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, EXPORTED)


if __name__ == "__main__":
    save()
