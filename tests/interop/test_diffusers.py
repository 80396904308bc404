"""diffusers' Flux and Wan blocks, rebuilt from their linear layers, torch's attention and quantops."""

import pytest
import torch

import quantops
from examples import dit_block
from examples.layers import EPS, HEAD, attention
from tests.support.asserts import relative_error

pytestmark = pytest.mark.interop

HEADS, BATCH, TEXT, TOKENS = 2, 2, 5, 24
WIDTH = HEADS * HEAD
# diffusers rounds to bfloat16 at other points than quantops does.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2}

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def randomized(block, dtype, device):
    for parameter in block.parameters():
        parameter.normal_(0, parameter.shape[-1] ** -0.5 if parameter.dim() == 2 else 0.7)
    return block.to(device, dtype).eval()


def by_head(x):
    return x.unflatten(-1, (HEADS, HEAD))


def flux_case(dtype, device):
    """A single-stream block, inputs in the example's form, and the block's output for them."""
    from diffusers.models.transformers.transformer_flux import FluxPosEmbed, FluxSingleTransformerBlock

    block = randomized(FluxSingleTransformerBlock(WIDTH, HEADS, HEAD), dtype, device)
    x, condition = (torch.randn(BATCH, rows, WIDTH, device=device).to(dtype) for rows in (TOKENS, 1))
    angles = FluxPosEmbed(10000, [16, 56, 56])(torch.randint(32, (TOKENS, 3), device=device))
    expected = torch.cat(block(x[:, TEXT:], x[:, :TEXT], condition[:, 0], angles), 1)
    # diffusers repeats each angle for both columns of its pair.
    return block, (x, condition, *(angle[:, ::2] for angle in angles)), expected


@each_dtype
def test_flux_block(dtype, device):
    block, (x, condition, cos, sin), expected = flux_case(dtype, device)
    attn = block.attn

    shift, scale, gate = block.norm.linear(quantops.act(condition, "silu")).chunk(3, -1)
    normed = quantops.layer_norm(x, None, EPS, mod_scale=scale, mod_shift=shift)
    q, k, v = (by_head(project(normed)) for project in (attn.to_q, attn.to_k, attn.to_v))
    q, k = quantops.qk_norm_rope(
        q, k, attn.norm_q.weight, attn.norm_k.weight, EPS, cos, sin, interleaved=True
    )
    joined = torch.cat(
        [attention(q, k, v, causal=False), quantops.act(block.proj_mlp(normed), "gelu_tanh")], -1
    )
    output = quantops.residual_gate_add(x, block.proj_out(joined), gate)

    assert relative_error(output, expected) < TOLERANCES[dtype]


def test_example_is_fluxs_block(device):
    block, inputs, expected = flux_case(torch.bfloat16, device)
    projections = (block.attn.to_q, block.attn.to_k, block.attn.to_v, block.proj_mlp)
    plain = dit_block.PlainBlock(WIDTH).to(device, torch.bfloat16)
    plain.load_state_dict(
        {
            "modulation.weight": block.norm.linear.weight,
            "modulation.bias": block.norm.linear.bias,
            "q_norm.weight": block.attn.norm_q.weight,
            "k_norm.weight": block.attn.norm_k.weight,
            "qkv_mlp.weight": torch.cat([layer.weight for layer in projections]),
            "qkv_mlp.bias": torch.cat([layer.bias for layer in projections]),
            "attention_out.weight": block.proj_out.weight[:, :WIDTH],
            "attention_out.bias": block.proj_out.bias,
            "mlp_out.weight": block.proj_out.weight[:, WIDTH:],
        }
    )
    assert relative_error(plain(*inputs), expected) < TOLERANCES[torch.bfloat16]
    assert relative_error(dit_block.Fp8Block(plain)(*inputs), expected) < dit_block.ERROR_BOUND


def wan_attention(attn, x, context, angles=None):
    # Wan normalizes all heads together, so the norm comes apart from the rotation.
    q = by_head(quantops.rms_norm(attn.to_q(x), attn.norm_q.weight, EPS))
    k = by_head(quantops.rms_norm(attn.to_k(context), attn.norm_k.weight, EPS))
    if angles:
        q, k = quantops.rope(q, k, *(angle[:, :, 0, ::2].float() for angle in angles), interleaved=True)
    return attn.to_out[0](attention(q, k, by_head(attn.to_v(context)), causal=False))


@each_dtype
@pytest.mark.parametrize("per_token", [False, True], ids=["one modulation an image", "one a token"])
def test_wan_block(per_token, dtype, device):
    from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock

    block = randomized(WanTransformerBlock(WIDTH, 3 * WIDTH, HEADS, cross_attn_norm=True), dtype, device)
    block.norm2.float()
    x, text = (torch.randn(BATCH, rows, WIDTH, device=device).to(dtype) for rows in (TOKENS, TEXT))
    time = 0.5 * torch.randn(BATCH, TOKENS if per_token else 1, 6, WIDTH, device=device)
    angles = WanRotaryPosEmbed(HEAD, (1, 1, 1), 16).to(device)(torch.empty(BATCH, 1, 2, 3, 4))
    expected = block(x, text, time if per_token else time[:, 0], angles)

    # These stay in float32 beside bfloat16 activations.
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (block.scale_shift_table + time).unbind(2)
    normed = quantops.layer_norm(x, None, EPS, mod_scale=scale, mod_shift=shift)
    update = wan_attention(block.attn1, normed, normed, angles)
    normed, x = quantops.add_layer_norm(update, x, block.norm2.weight, EPS, block.norm2.bias, gate=gate)
    update = wan_attention(block.attn2, normed, text)
    normed, x = quantops.add_layer_norm(update, x, None, EPS, mod_scale=mlp_scale, mod_shift=mlp_shift)
    update = block.ffn.net[2](quantops.act(block.ffn.net[0].proj(normed), "gelu_tanh"))
    output = quantops.residual_gate_add(x, update, mlp_gate)

    assert relative_error(output, expected) < TOLERANCES[dtype]
