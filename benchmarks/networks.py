"""Whole models of real sizes with random weights, and the ways to quantize them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import quantops
from benchmarks.timing import Call

QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}
QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": False}
FLUX_TEXT_TOKENS = 512
_LARGEST_WEIGHT, _UNMASKED = 0.25, "unmasked"


def language_model(family: str, sizes: dict[str, Any], device: str) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.CONFIG_MAPPING[family](**_QWEN3 | sizes)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With one largest value, the projections of a module share a global scale, as they do after `hf.load`.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.detach()[0, 0] = _LARGEST_WEIGHT
    return model.eval()


def flux(sizes: dict[str, Any], device: str) -> Any:
    torch.manual_seed(0)
    model_class = importlib.import_module("diffusers").FluxTransformer2DModel
    with torch.device("meta"):
        model = model_class(**sizes).bfloat16()
    for name, parameter in model.to_empty(device=device).requires_grad_(False).named_parameters():
        if parameter.dim() == 2:
            parameter.normal_(0, (3 * parameter.shape[1]) ** -0.5)
        else:
            parameter.normal_(0 if name.endswith("bias") else 1, 0.02)
    return model.eval()


def token_ids(model: Any, *shape: int) -> Tensor:
    ids = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def forward_pass(model: Any, sequences: int, tokens: int) -> Call:
    """With no cache and no mask, for the logits of each sequence's last token."""
    ids, interface = (
        token_ids(model, sequences, tokens),
        importlib.import_module("transformers").AttentionInterface,
    )
    # Under capture transformers would build a causal mask, but not for a name that it does not know.
    interface.register(_UNMASKED, interface()["sdpa"])

    def call() -> Any:
        stock, model.config._attn_implementation = model.config._attn_implementation, _UNMASKED
        try:
            return model(ids, use_cache=False, logits_to_keep=1).logits
        finally:
            model.config._attn_implementation = stock

    return call


def denoising_step(model: Any, tokens: int) -> Call:
    generator, config = torch.Generator().manual_seed(0), model.config

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(model.device, model.dtype)

    image, text = (
        noise(1, tokens - FLUX_TEXT_TOKENS, 64),
        noise(1, FLUX_TEXT_TOKENS, config.joint_attention_dim),
    )
    positions = (16 * noise(each.shape[1], 3) for each in (image, text))
    inputs = image, text, noise(1, config.pooled_projection_dim), noise(1).abs(), *positions
    return lambda: model(*inputs).sample


def with_nvfp4(model: Any, **options: Any) -> None:
    quantops.nn.quantize_linears(model, "nvfp4", scale_rule="search", skip=["lm_head"], **options)


def with_fp8(model: Any) -> None:
    blocks = torch.nn.ModuleList([model.transformer_blocks, model.single_transformer_blocks])
    quantops.nn.quantize_linears(blocks, "fp8", -1, activations="fp8")


def _with_torchao(blocks: list[Any], config: Callable[[Any], Any]) -> None:
    torchao = importlib.import_module("torchao.quantization")
    for block in blocks:
        torchao.quantize_(block, config(torchao))
        block.compile(fullgraph=True, dynamic=False)


def with_torchao_int4(model: Any) -> None:
    _with_torchao(
        [*model.model.layers], lambda ao: ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")
    )


def with_torchao_fp8(model: Any) -> None:
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    _with_torchao(blocks, lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()))


@dataclass(frozen=True, eq=False)
class Network:
    name: str
    build: Callable[[str], Any]
    quantize: Callable[[Any], None]
    with_torchao: Callable[[Any], None] | None = None


DENSE = Network(
    "Qwen3-8B", lambda device: language_model("qwen3", QWEN3_8B, device), with_nvfp4, with_torchao_int4
)
MOE = Network("Qwen3-30B-A3B", lambda device: language_model("qwen3_moe", QWEN3_30B, device), with_nvfp4)
FLUX = Network("Flux", lambda device: flux({}, device), with_fp8, with_torchao_fp8)
