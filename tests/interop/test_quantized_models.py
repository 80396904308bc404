"""transformers' and diffusers' models after `quantize_linears`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import quantops
from tests.nn.models import quantized_copy
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.tiny_models import logits, tiny_config, tiny_model
from tools import sweep_models

pytestmark = pytest.mark.interop

TEXT = "A prism splits white light into colours, because each colour is bent by a different angle."


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def tiny_flux():
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    sizes = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    return FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads).eval()


def flux_output(model):
    torch.manual_seed(0)
    image, text, pooled = torch.randn(1, 6, 16), torch.randn(1, 4, 32), torch.randn(1, 32)
    return model(image, text, pooled, torch.ones(1), torch.rand(6, 3), torch.zeros(4, 3)).sample


@pytest.mark.parametrize(
    ("family", "verdict"),
    [
        ("llama", "right"),
        ("gemma3_text", "right"),
        ("gpt2", "right"),
        ("bloom", "right"),
        ("mamba", "right"),
        ("qwen3_moe", "right"),
        ("falcon", "right, with a warning"),
    ],
)
def test_a_sample_of_the_sweep(device, family, verdict):
    outcome = sweep_models.check(family, device)
    assert outcome.verdict == verdict, outcome.detail


def test_the_sweep_notices_a_wrong_layer(monkeypatch):
    forward = quantops.nn.Linear.forward
    monkeypatch.setattr(quantops.nn.Linear, "forward", lambda layer, x: forward(layer, x) * 1.01)
    assert sweep_models.check("llama").verdict == "WRONG"


def test_flan_t5_in_float16(device):
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    plain = T5ForConditionalGeneration.from_pretrained("google/flan-t5-small", dtype=torch.float16).to(device)
    model = quantized_copy(plain)
    prompt = tokenizer("Translate to German: The house is small.", return_tensors="pt").to(device)
    actual, expected = (each.encoder(**prompt).last_hidden_state for each in (model, plain))
    assert 0 < relative_error(actual, expected) < 0.05
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=6) for each in (model, plain)))


def test_t5_widens_the_input_of_its_float32_layer(device):
    """The same fault as in flan-t5-small, with no download: `wo` gives more than float16 holds."""
    from transformers import T5Config
    from transformers.models.t5.modeling_t5 import T5DenseGatedActDense

    torch.manual_seed(0)
    plain = T5DenseGatedActDense(T5Config(d_model=64, d_ff=128)).to(device, torch.float16).eval()
    plain.wo.float().weight.mul_(1e6)
    x = torch.randn(3, 64, device=device).half()
    assert relative_error(quantized_copy(plain)(x), plain(x)) < 0.03


def test_gpt2(device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained("openai-community/gpt2")(TEXT, return_tensors="pt").input_ids.to(
        device
    )
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device)
    expected = model(ids, labels=ids).loss
    assert len(quantops.nn.quantize_linears(model, "int8")) == 12 * 4
    assert 0 < abs(model(ids, labels=ids).loss - expected) < 0.05


def test_a_state_with_float_conv1d_layers_loads_once_skip_names_them():
    plain, model = tiny_model("gpt2"), tiny_model("gpt2")
    with pytest.raises(RuntimeError, match=r"name 'transformer\.h\.0\.attn\.c_attn' in its skip"):
        quantized_copy(model).load_state_dict(plain.state_dict())
    assert quantops.nn.quantize_linears(model, "int8", skip=["c_attn", "c_proj", "c_fc"]) == []
    model.load_state_dict(plain.state_dict())


def test_the_models_dtype_is_not_that_of_the_codes():
    model = quantized_copy(tiny_model("llama").bfloat16(), "fp8")
    del model.model.embed_tokens
    assert model.dtype == torch.bfloat16 and model.half().dtype == torch.float16


def test_flux_fuses_its_projections():
    plain = tiny_flux()
    model = quantized_copy(plain)
    unfused = flux_output(model)
    model.fuse_qkv_projections()
    assert relative_error(flux_output(model), unfused) < 1e-5
    assert 0 < relative_error(unfused, flux_output(plain)) < 0.03


@pytest.mark.parametrize("skeleton", ["init_empty_weights", "meta device", "moved to meta"])
def test_a_skeleton_with_tied_embeddings_loads(skeleton):
    from accelerate import init_empty_weights
    from transformers import AutoModelForCausalLM

    saved = quantized_copy(tiny_model("llama", tie_word_embeddings=True))
    with init_empty_weights() if skeleton == "init_empty_weights" else torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config("llama", tie_word_embeddings=True))
    model = tiny_model("llama", tie_word_embeddings=True).to("meta") if skeleton == "moved to meta" else model
    quantops.nn.quantize_linears(model, "int8")
    model.load_state_dict(saved.state_dict(), assign=True)
    model.model.rotary_emb = saved.model.rotary_emb  # its buffers are not part of a state
    assert_same_bytes(logits(model.eval()), logits(saved))


@pytest.mark.parametrize("build", [lambda: tiny_model("llama"), tiny_flux], ids=["transformers", "diffusers"])
def test_save_pretrained_raises_before_it_writes(build, tmp_path):
    model = quantized_copy(build())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(RuntimeError, match=r"save_pretrained cannot.*state_dict"):
            each.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("case", ["transformers", "transformers, given the state", "diffusers"])
def test_save_pretrained_writes_no_weights_if_a_part_was_quantized(case, tmp_path):
    model = tiny_flux() if case == "diffusers" else tiny_model("llama")
    quantops.nn.quantize_linears(
        model.transformer_blocks if case == "diffusers" else model.model.layers[1], "fp8"
    )
    options = {"state_dict": model.state_dict()} if case.endswith("state") else {}
    with pytest.raises(RuntimeError, match="save_pretrained cannot"):
        model.save_pretrained(tmp_path, **options)
    with pytest.raises(OSError, match="no file named"):
        type(model).from_pretrained(tmp_path)


def test_float_models_still_save(tmp_path):
    plain = tiny_model("llama")
    restored = quantized_copy(plain, skip=["lm_head"])
    restored.model.layers = plain.model.layers
    for name, model in (("plain", plain), ("restored", restored)):
        model.save_pretrained(tmp_path / name)
        assert_same_bytes(logits(type(plain).from_pretrained(tmp_path / name)), logits(plain))


def test_a_quantized_model_is_freed_without_the_cycle_collector():
    model = quantized_copy(tiny_model("llama"))
    codes = weakref.ref(model.lm_head.q)
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


def test_diffusers_group_offloading_is_refused(tmp_path):
    model = tiny_flux()
    cpu, expected = torch.device("cpu"), flux_output(model)
    model.enable_group_offload(cpu, cpu, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    with pytest.raises(RuntimeError, match=r"changed nothing.*offloaded"):
        quantops.nn.quantize_linears(model, "int8")
    torch.testing.assert_close(flux_output(model), expected)
