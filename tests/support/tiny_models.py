"""transformers' causal language models at a tiny size, with seeded random weights and no download."""

import torch

import quantops

VOCABULARY, MAX_PARAMETERS = 256, 30_000_000
# Families have several names for each size. A configuration gets the ones that it has.
_SIZES = {
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_topk moe_k "
    "top_k_experts linear_num_key_heads index_n_heads o_groups",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth "
    "num_encoder_layers num_blocks num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
    "zero_expert_num",
    8: "mamba_n_heads mamba_num_heads n_mamba_heads rotary_dim",
    16: "head_dim d_head kv_channels global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "mamba_d_head mamba_head_dim mamba_headdim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "state_size mamba_d_state ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input",
    32: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim moe_intermediate_size expert_ffn_hidden_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size",
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size",
    128: "intermediate_size n_inner d_inner d_ff dff dim_ff ffn_dim ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# What a family's own constraints need beyond that.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_FAMILIES = {
    "bailing_hybrid": {"num_expert_group": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_families():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _shrunk(config):
    """The arguments that make a small configuration of the same class."""
    fields, changes = config.to_dict(), {}
    depth = next((fields[name] for name in _DEPTHS if name in fields), None)
    for name, value in fields.items():
        if name in config.sub_configs and hasattr(part := getattr(config, name), "to_dict"):
            changes[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
        elif name in SIZES and type(value) is int and value > 0:
            changes[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index", "pad_index")) and type(value) is int:
            changes[name] = min(value, VOCABULARY - 1)
        elif isinstance(value, list) and len(value) == depth and depth > 4:
            # One entry for each layer: every kind of layer should remain.
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            changes[name] = [SIZES.get(name, each) for each in (kinds * 4)[:4]]
    if "kv_lora_rank" in changes and "num_key_value_heads" in changes:
        # Latent attention has no grouped heads.
        changes["num_key_value_heads"] = SIZES["num_attention_heads"]
    return changes | _FAMILIES.get(config.model_type, {})


def tiny_config(family, **changes):
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[family]
    fields = _shrunk(config_class()) | changes
    if "num_hidden_layers" in changes and "layer_types" in fields:
        fields["layer_types"] = fields["layer_types"][: changes["num_hidden_layers"]]
    return config_class(**fields)


def tiny_model(family, **changes):
    """In float32 and in eval mode. It raises if the family does not shrink this way."""
    from transformers import AutoModelForCausalLM

    def build():
        return AutoModelForCausalLM.from_config(tiny_config(family, **changes), dtype=torch.float32)

    with torch.device("meta"):
        if (count := build().num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{family} still has {count} parameters")
    torch.manual_seed(0)
    return build().eval()


def tokens(device="cpu"):
    return torch.randint(3, VOCABULARY - 8, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)


@torch.no_grad()
def logits(model):
    torch.manual_seed(0)  # some families draw random numbers even in eval mode
    return model(input_ids=tokens(model.device), use_cache=False).logits


def with_decoded_weights(model, names, format, **options):
    """Rounds the weights of these layers of a float model in place, as `quantize_linears` would."""
    for layer in {model.get_submodule(name) for name in names}:
        is_transposed = getattr(layer, "is_transposed", hasattr(layer, "nf"))  # experts, or GPT-2's Conv1D
        for name, parameter in layer.named_parameters(recurse=False):
            if not name.endswith("bias"):
                weight = parameter.detach().mT if is_transposed else parameter.detach()
                weight.copy_(quantops.Quantized.from_float(weight, format, **options).dequantize())
    return model


def decoded_state(model, plain):
    """The state of a quantized model in float32, as its float counterpart `plain` keeps it."""
    state = {name: each for name, each in model.state_dict().items() if name in plain.state_dict()}
    for name, layer in model.named_modules():
        if isinstance(layer, quantops.nn.Linear):
            values = layer.weight.dequantize(torch.float32)
            state[f"{name}.weight"] = values.T if hasattr(plain.get_submodule(name), "nf") else values
        elif isinstance(layer, quantops.nn.Experts):
            original = plain.get_submodule(name)
            for part in ("gate_up", "down"):
                stack = getattr(layer, part)
                for suffix, rows in (("", stack.weight.dequantize(torch.float32)), ("_bias", stack.bias)):
                    if rows is None:
                        continue
                    if part == "gate_up" and original.is_concatenated == (layer.activation == "swiglu_oai"):
                        rows = rows.unflatten(1, (-1, 2) if original.is_concatenated else (2, -1))
                        rows = rows.transpose(1, 2).flatten(1, 2)
                    is_transposed = original.is_transposed and not suffix
                    state[f"{name}.{part}_proj{suffix}"] = rows.mT if is_transposed else rows
    return state
