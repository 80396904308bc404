"""The models behind the saved programs in this folder. They stand for files that users have saved, so
they are not regenerated to make a test pass.

A release with new operators adds a model, and saves it with the oldest supported torch:
python -m tests.deploy.saved.model 0_3
"""

import sys
import zipfile
from pathlib import Path

import torch

import quantops  # noqa: F401 (registers the operators)
from tests.deploy import torchscript

FOLDER = Path(__file__).parent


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


class WholeModelOperators(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor):
        results: list[torch.Tensor] = []
        y = torch.ops.quantops.layer_norm(x, weight, 1e-5, bias=weight)
        results += [y, torch.ops.quantops.rms_norm(x, weight, 1e-6, weight_offset=1.0)]
        output, total = torch.ops.quantops.add_layer_norm(x, y, None, 1e-6, mod_scale=weight, gate=weight)
        results += [output, total]
        q, scale = torch.ops.quantops.layer_norm_quantize(x, None, 1e-6, "fp8", -1, mod_shift=weight)
        results += [q, scale]
        static = x.new_full([1], 0.125, dtype=torch.float32)
        q, scale, total = torch.ops.quantops.add_layer_norm_quantize(
            x, y, weight, 1e-6, "int8", static_scale=static
        )
        results += [q, scale, total, torch.ops.quantops.act_and_mul(x, "silu", up=y)]

        heads, cos, sin = x.unflatten(1, [2, 64]), x[:, :32], y[:, :32]
        q, k = torch.ops.quantops.rope(heads, heads[:, :1], cos, sin)
        results += [q, k]
        q, k = torch.ops.quantops.qk_norm_rope(q, k, weight[:64], weight[64:], 1e-6, cos, sin, None, True)
        results += [q, k]

        indices = torch.arange(-1, 7, device=x.device).view(2, 4)
        q, scale = torch.ops.quantops.gather_quantize(x, indices, "mxfp8", layout="swizzled_batched")
        results += [q, scale, torch.ops.quantops.hadamard_transform(x, 32)]
        q, scale = torch.ops.quantops.quantize_groups(x, "mxfp4", scale_rule="search", hadamard=32)
        results += [q, scale, torch.ops.quantops.convert_layout(q, scale, "mxfp4", "row", "swizzled")]
        q, scale = torch.ops.quantops.quantize_groups(
            weight.view(1, 128), "nvfp4", scale_rule="four_over_six"
        )
        results += [q, scale, torch.ops.quantops.linear(x, q, scale, "nvfp4", bias=weight[:1])]
        results += [torch.ops.quantops.fp4_dequantize(q, scale.flatten(), static, 16, False, False)]
        return results


class LowBitModelOperators(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor):
        results: list[torch.Tensor] = []
        y = torch.ops.quantops.act_and_mul(x, "sigmoid", up=x, round_activation=True)
        results += [y, torch.ops.quantops.rms_norm(x, weight, 1e-6, output_gate=y)]
        q, scale = torch.ops.quantops.per_token_group_quant(x, 64, False, True)
        results += [q, scale]

        stack = torch.outer(weight[:32], weight).view(4, 8, 128)
        importance = weight.float().square()
        q, scale = torch.ops.quantops.quantize_groups(
            stack, "int4", 32, "row", "search", importance=importance
        )
        zero_point = q[:, :, :4].contiguous()
        results += [
            q,
            scale,
            torch.ops.quantops.dequantize_groups(q, scale, "int4", 32, zero_point=zero_point),
        ]
        logits = torch.ops.quantops.linear(x, q[0], scale[0], "int4", 32, zero_point=zero_point[0])
        weights, indices = torch.ops.quantops.route_topk(logits[:, :4], 2)
        outputs = torch.ops.quantops.expert_linear(x, indices, q, scale, "int4", 32)
        results += [logits, weights, indices, outputs, torch.ops.quantops.combine_experts(outputs, weights)]
        return results


MODELS = {"0_1": EveryOperator, "0_2": WholeModelOperators, "0_3": LowBitModelOperators}


def script_path(release):
    return FOLDER / f"scripted_{release}.pt"


def exported_path(release):
    return FOLDER / f"exported_{release}.pt2"


def example_inputs(rows, device="cpu"):
    x = torch.randn(rows + 1, 128, generator=torch.Generator().manual_seed(rows)).to(device, torch.bfloat16)
    return x[1:].clone(), x[0].clone()


def save_scripted(model, path):
    """Leaves out the debug records, which name files on the machine that saved them."""
    torchscript.script(model).save(str(path))
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in kept.items():
            archive.writestr(name, data)


def save_exported(model, inputs, dynamic_shapes, path):
    """Leaves out the stack traces, for the same reason."""
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, path)


def save(release):
    model = MODELS[release]()
    save_scripted(model, script_path(release))
    save_exported(model, example_inputs(4), [{0: torch.export.Dim("rows")}, None], exported_path(release))


if __name__ == "__main__":
    save(sys.argv[1])
