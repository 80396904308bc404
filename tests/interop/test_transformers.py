"""The operators reproduce transformers' norms and rotary embeddings, with random weights."""

import importlib

import pytest
import torch

import quantops
from tests.support.asserts import relative_error

pytestmark = pytest.mark.interop

WIDTH, HEAD, EPS = 192, 64, 1e-6
# transformers rounds to bfloat16 after each step, and quantops only once.
TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 5e-3}
# By module: its classes' prefix, its configuration, and what its norm adds to the weight.
FAMILIES = {
    "llama": ("Llama", "LlamaConfig", 0.0),
    "qwen3": ("Qwen3", "Qwen3Config", 0.0),
    "gemma3": ("Gemma3", "Gemma3TextConfig", 1.0),
}

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def randomized(module, like):
    for parameter in module.parameters():
        parameter.normal_()
    return module.to(like)


def their_norm(family, x):
    return randomized(getattr(modeling(family), f"{FAMILIES[family][0]}RMSNorm")(x.shape[-1], EPS), x)


def their_angles(family, x, positions):
    """Cosines and sines of `[batch, tokens, HEAD]`, whose halves are equal."""
    prefix, config, _ = FAMILIES[family]
    config = getattr(modeling(family), config)(head_dim=HEAD)
    embedding = getattr(modeling(family), f"{prefix}RotaryEmbedding")(config).to(x.device)
    return embedding(x, positions, *["sliding_attention"] * (family == "gemma3"))


def queries_and_keys(dtype, device):
    q, k, _ = torch.randn(2, 9, 8, HEAD, device=device).to(dtype).split([4, 2, 2], 2)
    return q, k, torch.randint(500, (2, 9), device=device)


def assert_near(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert relative_error(ours, theirs) < TOLERANCES[ours.dtype]


@each_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_rms_norm(family, dtype, device):
    x, residual = torch.randn(2, 2, 9, WIDTH, device=device).to(dtype)
    norm, offset = their_norm(family, x), FAMILIES[family][2]
    assert_near([quantops.rms_norm(x, norm.weight, EPS, weight_offset=offset)], [norm(x)])
    results = quantops.add_rms_norm(x, residual, norm.weight, EPS, weight_offset=offset)
    assert_near(results, [norm(residual + x), residual + x])


@each_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_rope(family, dtype, device):
    q, k, positions = queries_and_keys(dtype, device)
    cos, sin = their_angles(family, q, positions)
    expected = modeling(family).apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)
    assert_near(quantops.rope(q, k, cos[..., : HEAD // 2], sin[..., : HEAD // 2]), expected)

    tables = their_angles(family, q, torch.arange(500, device=device)[None])
    assert_near(quantops.rope(q, k, *(table[0, :, : HEAD // 2] for table in tables), positions), expected)


@each_dtype
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_qk_norm_rope(family, dtype, device):
    q, k, positions = queries_and_keys(dtype, device)
    q_norm, k_norm = their_norm(family, q), their_norm(family, k)
    angles = their_angles(family, q, positions)
    expected = modeling(family).apply_rotary_pos_emb(q_norm(q), k_norm(k), *angles, unsqueeze_dim=2)
    cos, sin = (angle[..., : HEAD // 2] for angle in angles)
    weights, offset = (q_norm.weight, k_norm.weight), FAMILIES[family][2]
    assert_near(quantops.qk_norm_rope(q, k, *weights, EPS, cos, sin, weight_offset=offset), expected)


@each_dtype
def test_gpt2_block(dtype, device):
    gpt2 = modeling("gpt2")
    config = gpt2.GPT2Config(n_embd=WIDTH, n_head=3, attn_implementation="eager")
    # A mean far from zero tells a layer norm from an RMS norm.
    x = (3 + torch.randn(2, 9, WIDTH, device=device)).to(dtype)
    block = gpt2.GPT2Block(config, layer_idx=0).to(x).eval()
    first, second = randomized(block.ln_1, x), randomized(block.ln_2, x)

    normed = quantops.layer_norm(x, first.weight, first.eps, first.bias)
    assert_near([normed], [first(x)])
    normed, total = quantops.add_layer_norm(block.attn(normed)[0], x, second.weight, second.eps, second.bias)
    hidden = quantops.act(block.mlp.c_fc(normed), "gelu_tanh")
    assert_near([total + block.mlp.c_proj(hidden)], [block(x)])
