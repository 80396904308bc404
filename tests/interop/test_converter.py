"""`python -m quantops.hf`, on SmolLM2-135M-Instruct (Apache-2.0) and on small random models."""

import json
import re
import signal

import pytest
import torch

import quantops
from tests.support.hub_folders import config_in, contents, tensors_in

pytestmark = pytest.mark.interop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(*arguments):
    from quantops.hf.__main__ import main

    main(list(map(str, arguments)))


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


SIZES = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 64)
SIZES |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2)
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def save_tiny(folder, family, dtype=torch.bfloat16, auto="AutoModelForCausalLM", **sizes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    getattr(transformers, auto).from_config(config, dtype=dtype).save_pretrained(folder / "source")
    return folder / "source"


@torch.no_grad()
def assert_converts(source, *options, auto="AutoModelForCausalLM"):
    """Stock transformers, with its defaults, runs the result and finds each weight of the source in it."""
    import transformers

    convert(source, target := source.with_name("target"), *options)
    plain, converted = (getattr(transformers, auto).from_pretrained(each) for each in (source, target))
    expected, logits = (model(torch.arange(2, 10)[None]).logits.float() for model in (plain, converted))
    assert 0 < (logits - expected).norm() < 0.35 * expected.norm()
    for name, weight in plain.named_parameters():
        assert (converted.get_parameter(name).float() - weight).norm() <= 0.15 * weight.norm(), name
    return target


def assert_refused(source, cause, *options):
    before = contents(source.parent), sorted(source.parent.rglob("*"))
    with pytest.raises(SystemExit, match=f"^cannot convert .*{cause}.*$"):
        convert(source, source.with_name("target"), *options)
    assert (contents(source.parent), sorted(source.parent.rglob("*"))) == before


@pytest.fixture
def small_model(tmp_path):
    """In several shards, and with down projections whose width holds no whole number of groups."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=72, num_hidden_layers=2, num_attention_heads=2
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "source", max_shard_size="12KB")
    return tmp_path / "source"


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
@torch.no_grad()
def test_transformers_loads_the_converted_model_and_gives_our_logits(tmp_path, format):
    from transformers import AutoTokenizer

    target = tmp_path / format
    convert(MODEL, target, "--format", format, "--shard-mb", 40, "--device", "cpu")
    stored, ours, theirs = tensors_in(target), load(MODEL), load(target)
    ids = AutoTokenizer.from_pretrained(target)(
        "A prism splits white light into", return_tensors="pt"
    ).input_ids
    theirs(ids)  # decodes its weights
    for model in (ours, theirs):
        torch.nn.Module.float(model)  # transformers refuses this for a quantized model
    plain = ours(ids).logits
    for name in [name for name, _ in ours.named_modules() if name.endswith("_proj")]:
        ours.set_submodule(name, quantops.nn.Linear(quantops.Quantized.from_checkpoint(stored, name)))
    our_logits, their_logits = (model(ids).logits for model in (ours, theirs))
    # transformers rounds the decoded weights to bfloat16, and we do not.
    assert (our_logits - their_logits).norm() < 0.02 * their_logits.norm()
    assert (our_logits - their_logits).norm() < 0.25 * (our_logits - plain).norm()


def test_joined_layers_share_a_global_scale_and_others_are_listed_and_kept(small_model, tmp_path, capsys):
    before, source = contents(small_model), tensors_in(small_model)
    convert(small_model, tmp_path / "target", "--shard-mb", 0.01)
    stored, printed = tensors_in(tmp_path / "target"), capsys.readouterr().out
    assert contents(small_model) == before and len(list((tmp_path / "target").glob("*.safetensors"))) > 2
    for joined in (
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        ["mlp.gate_proj", "mlp.up_proj"],
    ):
        names = [f"model.layers.1.{name}" for name in joined]
        whole = quantops.Quantized.from_float(
            torch.cat([source[f"{name}.weight"] for name in names]), "nvfp4", scale_rule="search"
        )
        assert all(stored[f"{name}.weight_global_scale"] == whole.global_scale for name in names)
        assert torch.equal(torch.cat([stored[f"{name}.weight_packed"] for name in names]), whole.q)
    ignored = config_in(tmp_path / "target")["quantization_config"]["ignore"]
    assert ignored == [
        "model.layers.0.mlp.down_proj",
        "model.layers.1.mlp.down_proj",
        "lm_head",
        "model.embed_tokens",
    ]
    for name in ignored:
        assert f"kept {name}:" in printed and torch.equal(stored[f"{name}.weight"], source[f"{name}.weight"])
    assert load(tmp_path / "target")(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@torch.no_grad()
def test_experts_are_converted_and_load(tmp_path, capsys, family, format):
    save_tiny(tmp_path, family, **EXPERTS)
    convert(tmp_path / "source", tmp_path / "target", "--format", format)
    stored, model = tensors_in(tmp_path / "target"), load(tmp_path / "target")
    name = "block_sparse_moe.experts.2.w2" if family == "mixtral" else "mlp.experts.2.down_proj"
    expected = quantops.Quantized.from_checkpoint(stored, f"model.layers.1.{name}").dequantize()
    source = tensors_in(tmp_path / "source")[f"model.layers.1.{name}.weight"]
    assert (expected - source).norm() < 0.15 * source.norm()
    if format == "nvfp4":
        assert "ignores the global scales of experts" in capsys.readouterr().out
        return
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()
    torch.testing.assert_close(model.model.layers[1].mlp.experts.down_proj[2].bfloat16(), expected)


@pytest.mark.parametrize(
    "fault", ["target exists", "target in source", "bad rule", "broken shard", "quantized"]
)
def test_a_failed_run_changes_nothing(small_model, tmp_path, fault):
    source, target = small_model, (small_model if fault == "target in source" else tmp_path) / "target"
    if fault == "target exists":
        target.mkdir()
    if fault == "broken shard":
        max(source.glob("*.safetensors")).write_bytes(b"cut short")
    if fault == "quantized":
        convert(small_model, source := tmp_path / "first")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match="cannot convert"):
        convert(
            source, target, "--shard-mb", 0.001, "--scale-rule", "best" if fault == "bad rule" else "search"
        )
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_model_with_experts_defaults_to_mxfp4(tmp_path, family):
    target = assert_converts(save_tiny(tmp_path, family, **EXPERTS))
    assert config_in(target)["quantization_config"]["format"] == "mxfp4-pack-quantized"


def test_fp8_experts_declare_the_activations_that_engines_need(tmp_path):
    target = assert_converts(save_tiny(tmp_path, "mixtral", **EXPERTS), "--format", "fp8")
    inputs = config_in(target)["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    assert (inputs["num_bits"], inputs["strategy"], inputs["dynamic"]) == (8, "token", True)


def test_stacked_experts_are_ignored_under_the_names_that_engines_look_up(tmp_path):
    target = assert_converts(save_tiny(tmp_path, "gpt_oss", **EXPERTS))
    patterns = [each[3:] for each in config_in(target)["quantization_config"]["ignore"] if each[:3] == "re:"]
    assert any(re.match(each, "model.layers.1.mlp.experts.0.gate_proj") for each in patterns)
    assert not any(re.match(each, "model.layers.1.self_attn.q_proj") for each in patterns)


@pytest.mark.parametrize(
    ("family", "sizes", "cause"),
    [
        ("llama4_text", EXPERTS | {"intermediate_size_mlp": 64}, "experts.* would be missing"),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 48}, "experts"),
        ("falcon", {}, "could not load FalconForCausalLM in mxfp4"),
        ("gpt_bigcode", {}, "could not load GPTBigCodeForCausalLM in mxfp4"),
        ("mamba", {}, "could not load MambaForCausalLM in mxfp4"),
        ("ctrl", {"dff": 64}, "casts a buffer"),
        ("gpt2", {}, "not a linear layer"),
    ],
)
def test_a_model_that_transformers_could_not_load_is_refused(tmp_path, family, sizes, cause):
    assert_refused(save_tiny(tmp_path, family, **sizes), cause, "--format", "mxfp4")


def test_fp8_is_refused_where_its_scales_would_load_in_float32(small_model, monkeypatch):
    from transformers import LlamaForCausalLM

    monkeypatch.setattr(LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["scale"])
    assert_refused(small_model, "float32", "--format", "fp8")


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_model_that_is_not_bfloat16_runs_in_fp4(tmp_path, dtype, format):
    assert_converts(save_tiny(tmp_path, "llama", dtype), "--format", format)


LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 2}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
LINEAR_ATTENTION |= {f"linear_num_{each}_heads": 2 for each in ("key", "value")}


@pytest.mark.parametrize(
    ("family", "sizes", "pairs"),
    [
        ("deepseek_v3", LATENT, [("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")]),
        (
            "qwen3_5_text",
            LINEAR_ATTENTION,
            [[f"linear_attn.in_proj_{each}" for each in pair] for pair in (("qkv", "z"), ("b", "a"))],
        ),
    ],
)
def test_every_pair_that_engines_join_shares_a_global_scale(tmp_path, family, sizes, pairs):
    stored = tensors_in(assert_converts(save_tiny(tmp_path, family, **sizes), "--format", "nvfp4"))
    for pair in pairs:
        first, second = (stored[f"model.layers.0.{name}.weight_global_scale"] for name in pair)
        assert first == second


def test_joined_layers_are_kept_together(tmp_path):
    from safetensors.torch import save_file

    tensors = tensors_in(source := save_tiny(tmp_path, "llama"))
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    tensors["model.layers.0.self_attn.k_proj.weight"][0, 0] = torch.inf
    save_file(tensors, source / "model.safetensors")
    convert(source, tmp_path / "target")
    stored = tensors_in(tmp_path / "target")
    assert [each for each in "qkvo" if f"model.layers.0.self_attn.{each}_proj.weight" in stored] == [*"qkv"]


@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_has_its_language_model_converted(tmp_path, family, auto):
    text = SIZES | (LINEAR_ATTENTION if family == "qwen3_5" else {"head_dim": 32})
    vision = SIZES | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
    source = save_tiny(
        tmp_path, family, auto="AutoModelForImageTextToText", text_config=text, vision_config=vision
    )
    packed = [key for key in tensors_in(assert_converts(source, auto=auto)) if key.endswith("_packed")]
    assert packed and all("language_model" in key for key in packed)


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp8"])
def test_the_other_formats(tmp_path, format):
    target = assert_converts(save_tiny(tmp_path, "llama", intermediate_size=96), "--format", format)
    weights = config_in(target)["quantization_config"]["config_groups"]["group_0"]["weights"]
    assert weights.get("group_size") == {"int4": 32, "int8": None, "mxfp8": 32}[format]


def test_experts_in_mxfp8_are_refused(tmp_path):
    assert_refused(save_tiny(tmp_path, "mixtral", **EXPERTS), "misreads experts", "--format", "mxfp8")


def test_stacks_of_experts_become_layers(tmp_path):
    from transformers import AutoModelForCausalLM

    source = save_tiny(tmp_path, "qwen3_moe", **EXPERTS)
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(
        tmp_path / "stacks", save_original_format=False
    )
    assert "model.layers.1.mlp.experts.down_proj" in tensors_in(tmp_path / "stacks")
    assert "model.layers.1.mlp.experts.2.up_proj.weight_packed" in tensors_in(
        assert_converts(tmp_path / "stacks")
    )


@pytest.mark.parametrize(("family", "sizes"), [("llama", {}), ("mixtral", EXPERTS)])
def test_the_result_is_what_load_makes_of_the_source(tmp_path, family, sizes):
    from quantops import hf

    source = save_tiny(tmp_path, family, **sizes)
    convert(source, tmp_path / "target", "--format", "nvfp4")
    ids = torch.arange(2, 10)[None]
    assert torch.equal(hf.load(tmp_path / "target")(ids).logits, hf.load(source, "nvfp4")(ids).logits)


def test_a_model_saved_without_its_prefix_converts(tmp_path):
    assert_converts(save_tiny(tmp_path, "bloom", auto="AutoModel"))


@pytest.mark.parametrize("stale", ["shards", "index"])
def test_one_file_of_weights_wins_over_an_index_as_in_transformers(small_model, tmp_path, stale):
    from safetensors.torch import save_file

    tensors = {key: -tensor for key, tensor in tensors_in(small_model).items()}
    if stale == "index":
        max(small_model.glob("*.safetensors")).unlink()
    save_file(tensors, small_model / "model.safetensors")
    assert_converts(small_model)


def test_the_weights_that_the_config_names_are_converted(small_model):
    from safetensors.torch import save_file

    save_file(
        {key: -tensor for key, tensor in tensors_in(small_model).items()}, small_model / "new.safetensors"
    )
    config = config_in(small_model) | {"transformers_weights": "new.safetensors"}
    (small_model / "config.json").write_text(json.dumps(config))
    assert_converts(small_model)


def test_other_files_are_copied_or_listed(small_model, tmp_path, capsys):
    needed = ["tokenization.py", "a.tiktoken", "NOTICE", "additional_chat_templates/a.jinja", "LICENSES/MIT"]
    for name in [*needed, "pytorch_model.bin"]:
        (small_model / name).parent.mkdir(exist_ok=True)
        (small_model / name).write_text(name)
    convert(small_model, target := tmp_path / "target")
    assert [(target / name).read_text() for name in needed] == needed
    assert "left out pytorch_model.bin" in capsys.readouterr().out
    assert not (target / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("model.safetensors", "cut short", "model.safetensors is damaged"),
        ("config.json", "{", "config.json is not JSON"),
        ("config.json", "[]", "config.json holds no JSON object"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ("adapter_config.json", "{}", "adapter"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, cause):
    ((source := save_tiny(tmp_path, "llama")) / name).write_text(text)
    assert_refused(source, cause)


def test_a_source_that_lacks_weights_is_refused(tmp_path):
    source = save_tiny(tmp_path, "llama")
    (source / "config.json").write_text(json.dumps(config_in(source) | {"num_hidden_layers": 3}))
    assert_refused(source, "layers.2.* would be missing")


def test_a_device_that_is_not_there_is_refused(small_model):
    assert_refused(small_model, "not available", "--device", f"cuda:{torch.cuda.device_count()}")


@pytest.mark.parametrize("name", ["sorce", "source/sorce", "./elsewhere/sorce"])
def test_a_mistyped_path_does_not_reach_the_hub(small_model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("quantops.hf.files.snapshot_download", lambda *_, **__: pytest.fail("asked"))
    with pytest.raises(SystemExit, match="folder"):
        convert(name, "target")


def test_sigterm_leaves_nothing_behind(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr("quantops.hf.__main__.save_file", lambda *_: signal.raise_signal(signal.SIGTERM))
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("SIGTERM was not handled"))
    try:
        with pytest.raises(SystemExit, match="143"):
            convert(small_model, tmp_path / "target")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert list(tmp_path.iterdir()) == [small_model]
