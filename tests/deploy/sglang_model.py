"""The Python functions whose signatures are SGLang's rather than a schema's."""

import torch

import quantops
from tests.support.asserts import assert_same_results
from tests.support.data import noise


class SGLangModel(torch.nn.Module):
    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor):
        silu = quantops.silu_and_mul(x)
        gelu = quantops.gelu_and_mul(x, torch.ones_like(silu), expert_ids)
        tanh = quantops.gelu_tanh_and_mul(x, out=torch.empty_like(silu).flatten())
        named = quantops.run_activation("gelu", x, None, expert_ids, 2)
        named_into = quantops.run_activation("silu", x, torch.empty_like(silu))
        squared = quantops.relu2(silu, torch.empty_like(silu))
        unary = quantops.run_unary_activation("relu2", x)
        if quantops.can_use_residual_gate_add_cuda(silu, gelu, named):
            gated = quantops.residual_gate_add_cuda(silu, gelu, named)
        else:
            gated = quantops.residual_gate_add(silu, gelu, named)
        q = torch.empty_like(x, dtype=torch.int8)
        scale = x.new_empty([x.shape[0], 2], dtype=torch.float32)
        q, scale = quantops.per_token_group_quant_8bit(x, q, scale, 128, 1e-10, -127.0, 127.0)
        wide = quantops.silu_and_mul_with_fp32_gate(x)
        limited = quantops.silu_and_mul_with_activation_rounding(x, clamp_limit=0.7)
        rounded = quantops.gelu_and_mul_with_activation_rounding(x, torch.empty_like(silu))
        overwritten = x.clone()
        half = quantops.silu_and_mul_with_activation_rounding_(overwritten)
        new_q, new_scale = quantops.per_token_group_quant(x, scale_ue8m0=True, fuse_silu_and_mul=True)
        own_q, own_scale = quantops.per_token_group_quant(x, torch.empty_like(q), torch.empty_like(scale))
        return (
            silu, gelu, tanh, named, named_into, squared, unary, gated, q, scale,
            wide, limited, rounded, overwritten, half, new_q, new_scale, own_q, own_scale,
        )  # fmt: skip


def sglang_inputs(device, rows):
    return noise((rows, 256), torch.bfloat16, device, rows), torch.arange(rows, device=device) % 3 - 1


def check_sglang_model(function, device, rows):
    __tracebackhide__ = True
    inputs = sglang_inputs(device, rows)
    assert_same_results(function(*inputs), SGLangModel()(*inputs))
