"""examples/convert_checkpoint.py, on SmolLM2-135M-Instruct (Apache-2.0) and on a small random model."""

import json

import pytest
import torch

import quantops

pytestmark = pytest.mark.interop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(*arguments):
    from examples import convert_checkpoint

    convert_checkpoint.main(list(map(str, arguments)))


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def tensors_in(folder):
    from safetensors.torch import load_file

    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    ignored = json.loads((tmp_path / "target/config.json").read_text())["quantization_config"]["ignore"]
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
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 64)
    counts = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok")
    config = AutoConfig.for_model(family, **sizes, **dict.fromkeys(counts, 2), num_local_experts=3)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / "source")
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
