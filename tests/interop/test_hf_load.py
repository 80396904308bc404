"""`hf.load` with a format, its options, and `save_pretrained` on what it returns."""

import ast
import copy
import gc
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import quantops
from tests.support.asserts import relative_error
from tests.support.hub_folders import config_in, contents, saved, tensors_in, write
from tests.support.process import run_in_new_process
from tests.support.tiny_models import logits, tokens

pytestmark = pytest.mark.interop

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("nvfp4", "mxfp4", "int4", "fp8", "int8", "mxfp8")
FLUX = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
FLUX |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)}


def load(*arguments, **options):
    from quantops import hf

    return hf.load(*arguments, **options)


def quantized_names(model):
    return [name.removesuffix(".q") for name in model.state_dict() if name.endswith(".q")]


@pytest.fixture
def llama(tmp_path):
    return saved(tmp_path / "source", "llama", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("family", "format", "verdict"),
    [
        *(("llama", format, "right") for format in FORMATS),
        *(("qwen3_moe", format, "right") for format in ("mxfp4", "int4", "fp8", "int8")),
        ("qwen3_moe", "nvfp4", "right, with experts in nvfp4"),
        ("qwen3_moe", "mxfp8", "loads, but refuses to save"),
        *((family, "mxfp4", "right") for family in ("mixtral", "deepseek_v3", "gemma3", "exaone", "bloom")),
        *(
            (family, "mxfp4", "loads, but refuses to save")
            for family in ("gpt2", "gpt_oss", "gpt_bigcode", "rwkv")
        ),
    ],
)
def test_a_family_goes_through_loading_and_saving(tmp_path, family, format, verdict):
    from tools.sweep_loading import check

    outcome = check(family, format, tmp_path, ThreadPoolExecutor(1))
    assert outcome.verdict == verdict, outcome


def expect_the_saved_logits():
    import os

    folder = os.environ["FOLDER"]
    assert torch.equal(logits(load(folder)), torch.load(f"{folder}/logits.pt"))


def test_smollm2(tmp_path):
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = load(SMOLLM2, "nvfp4")
    assert len(quantized_names(model)) == 210 and model.lm_head.weight is model.model.embed_tokens.weight
    assert model.name_or_path == SMOLLM2 and not model.training
    model.save_pretrained(tmp_path, max_shard_size="40MB")
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == 2
    torch.save(logits(model), tmp_path / "logits.pt")
    run_in_new_process(expect_the_saved_logits, FOLDER=str(tmp_path))
    logits(stock := AutoModelForCausalLM.from_pretrained(tmp_path))  # decodes its weights
    # transformers rounds the decoded weights to bfloat16, and we do not.
    assert relative_error(logits(torch.nn.Module.float(stock)), logits(model.float())) < 0.02


def test_the_defaults(tmp_path):
    source = saved(
        tmp_path / "source",
        "qwen2_moe",
        torch.float16,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=192,
    )
    weights, model = tensors_in(source), load(source, "nvfp4")
    assert model.dtype == torch.bfloat16 and not [
        name for name in quantized_names(model) if name.endswith("gate")
    ]
    names = [f"model.layers.1.self_attn.{each}_proj" for each in "qkv"]
    joined = quantops.Quantized.from_float(
        torch.cat([weights[f"{name}.weight"] for name in names]), "nvfp4", scale_rule="search"
    )
    assert torch.equal(torch.cat([model.get_submodule(name).q for name in names]), joined.q)
    assert all(model.get_submodule(name).global_scale == joined.global_scale for name in names)
    for format, size in (("int4", 64), ("fp8", -1), ("int8", -1)):
        model = load(source, format)
        assert (model.dtype, model.get_submodule(names[0]).group_size) == (torch.float16, size)


def test_skip_group_size_and_the_options_of_from_pretrained(llama):
    model = load(
        llama,
        "int4",
        group_size=32,
        skip="layers.0",
        dtype="float32",
        attn_implementation="eager",
        use_cache=False,
    )
    assert {name.split(".")[2] for name in quantized_names(model)} == {"1"}
    assert (model.dtype, model.model.layers[1].mlp.up_proj.group_size) == (torch.float32, 32)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)


def test_without_a_format_a_float_model_is_what_transformers_loads(tmp_path):
    from transformers import AutoModelForCausalLM

    source = saved(tmp_path, "mixtral")
    ours, theirs = load(source), AutoModelForCausalLM.from_pretrained(source)
    assert ours.config.to_dict() == theirs.config.to_dict() and "save_pretrained" not in vars(ours)
    assert all(torch.equal(each, theirs.state_dict()[name]) for name, each in ours.state_dict().items())


@pytest.mark.parametrize(
    ("auto", "family", "kept"),
    [
        ("AutoModelForSequenceClassification", "bert", ("classifier", "pooler")),
        ("AutoModelForSeq2SeqLM", "t5", ("lm_head", ".wo")),
        ("AutoModelForImageTextToText", "gemma3", ("vision", "projector")),
    ],
)
def test_other_heads_and_vision_towers(tmp_path, auto, family, kept):
    import transformers

    from tests.support.tiny_models import tiny_config

    torch.manual_seed(0)
    plain = getattr(transformers, auto).from_config(tiny_config(family), dtype=torch.float16).eval()
    plain.save_pretrained(tmp_path)
    model = load(tmp_path, "int8")
    assert type(model) is type(plain) and quantized_names(model)
    assert not [name for name in quantized_names(model) if any(part in name for part in kept)]
    inputs = {"input_ids": tokens()} | ({"decoder_input_ids": tokens()} if family == "t5" else {})
    assert relative_error(model(**inputs).logits, plain(**inputs).logits) < 0.05


def test_model_class(tmp_path):
    from transformers import AutoModel, LlamaForSequenceClassification, LlamaModel

    source = saved(tmp_path, "llama", tie_word_embeddings=True)
    for model_class in (AutoModel, LlamaModel):
        assert type(load(source, "fp8", model_class=model_class)) is LlamaModel
    with pytest.raises(ValueError, match=r"lacks score\.weight"):
        load(source, "fp8", model_class=LlamaForSequenceClassification)


OWN_CODE = """
import torch
from transformers import LlamaForCausalLM

TWO = torch.tensor(2.0)


class DoubledForCausalLM(LlamaForCausalLM):
    def forward(self, **options):
        output = super().forward(**options)
        output.logits *= TWO.item()
        return output
"""


def test_a_model_with_code_of_its_own(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    expected = 2 * logits(load(llama, "nvfp4"))
    (llama / "doubled.py").write_text(OWN_CODE)
    names = {
        "architectures": ["DoubledForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "doubled.DoubledForCausalLM"},
    }
    write(llama, tensors_in(llama), config_in(llama) | names)
    from transformers.models.auto.auto_factory import _LazyAutoMapping

    monkeypatch.setattr(
        _LazyAutoMapping, "register", lambda *_, **__: None
    )  # or it would serve every later Llama
    assert torch.equal(logits(load(llama, "nvfp4", trust_remote_code=True)), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "int4"])
def test_offloading(tmp_path, device, family, format):
    source = saved(tmp_path / "source", family)
    places = dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0"), device
    )
    places |= {"model.layers.1": "cpu", "model.layers.2": "disk", "model.layers.3": "disk"}
    model = load(source, format, device_map=places, offload_folder=tmp_path / "offloaded")
    assert model.model.layers[2].self_attn.q_proj.q.is_meta
    assert torch.equal(logits(model), expected := logits(load(source, format, device_map=device)))
    if device == "cpu":
        model.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(load(tmp_path / "saved")), expected)


def test_an_automatic_device_map_counts_the_quantized_size(llama, tmp_path):
    room = {"cpu": int(1.5 * load(llama, "nvfp4").get_memory_footprint())}
    assert room["cpu"] < load(llama).get_memory_footprint()
    assert not any(
        each.is_meta for each in load(llama, "nvfp4", device_map="auto", max_memory=room).parameters()
    )


def test_a_damaged_or_missing_shard_is_named(tmp_path):
    load(saved(tmp_path / "float", "llama"), "fp8").save_pretrained(tmp_path / "fp8", max_shard_size="80KB")
    shard = max((tmp_path / "fp8").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        load(tmp_path / "fp8")
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing"):
        load(tmp_path / "fp8")


def test_bad_arguments(llama, tmp_path):
    load(llama, "fp8").save_pretrained(tmp_path / "fp8")
    for arguments, options, cause in [
        ((tmp_path / "fp8", "nvfp4"), {}, "quantized already"),
        ((llama, "fp3"), {}, "fp3"),
        ((llama, "nvfp4"), {"scale_rule": "best"}, "best"),
        ((llama,), {"skip": ["mlp"]}, "need a format"),
        ((llama,), {"dtype": torch.float64}, "float64"),
        ((llama,), {"tp_plan": "auto"}, "quantops.distributed"),
        ((tmp_path / "sorce",), {}, "sorce"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError, FileNotFoundError), match=cause):
            load(*arguments, **options)
    write(llama, tensors_in(llama), config_in(llama) | {"intermediate_size": 64})
    with pytest.raises(ValueError, match=r"down_proj\.weight has to be \[64, 64\]"):
        load(llama, "fp8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "int4", "group_size": 48}, "no multiple of 48"),
        ({"format": "mxfp4", "dtype": "float16"}, "bfloat16"),
    ],
)
def test_a_refused_save_writes_nothing(llama, options, cause):
    before = contents(llama)
    with pytest.raises(ValueError, match=f"cannot save this LlamaForCausalLM: .*{cause}"):
        load(llama, **options).save_pretrained(llama)
    assert contents(llama) == before


def test_saving_over_the_source_and_saving_copies(llama, tmp_path):
    model = load(llama, "nvfp4")
    expected = logits(model)
    model.save_pretrained(llama)
    copy.deepcopy(model).save_pretrained(tmp_path / "copy")
    torch.save(model, tmp_path / "model.pt")
    torch.load(tmp_path / "model.pt", weights_only=False).save_pretrained(tmp_path / "pickled")
    for each in (model, *map(load, (llama, tmp_path / "copy", tmp_path / "pickled"))):
        assert torch.equal(logits(each), expected)
    with pytest.raises(RuntimeError, match="whole"):
        model.model.save_pretrained(tmp_path / "part")


def test_the_model_is_freed_without_the_collector(llama):
    model = load(llama, "nvfp4")
    gc.collect()
    gc.disable()
    try:
        codes = weakref.ref(model.model.layers[0].mlp.up_proj.q)
        del model
        assert codes() is None
    finally:
        gc.enable()


def test_an_adapter_trains_and_saves_alone(llama, tmp_path):
    from peft import LoraConfig

    model = load(llama, "nvfp4")
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model(tokens(), labels=tokens()).loss.backward()
    assert model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad.any()
    model.save_pretrained(tmp_path / "adapter")
    again = load(llama, "nvfp4")
    again.load_adapter(tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))


@torch.no_grad()
def flux_output(model):
    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)

    return model(
        noise(2, 16, 64), noise(2, 5, 32), noise(2, 32), noise(2).abs(), 4 * noise(16, 3), noise(5, 3)
    ).sample


@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8"])
def test_flux(tmp_path, device, format):
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    plain = FluxTransformer2DModel(**FLUX).bfloat16().eval()
    plain.save_pretrained(tmp_path / "pipeline" / "transformer", max_shard_size="200KB")
    model = load(tmp_path / "pipeline", format, subfolder="transformer", device_map=device)
    assert type(model) is FluxTransformer2DModel and all("blocks" in name for name in quantized_names(model))
    assert 0 < relative_error(flux_output(model), flux_output(plain.to(device))) < 0.1
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved", device_map=device)
    assert quantized_names(again) == quantized_names(model) and torch.equal(
        flux_output(again), flux_output(model)
    )
    with pytest.raises(ValueError, match="compressed-tensors"):
        FluxTransformer2DModel.from_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="offloaded to disk"):
        load(tmp_path / "saved", device_map={"": "disk"})


def test_the_readme_generates_from_what_the_converter_wrote(tmp_path):
    from tests.test_docs import ROOT, blocks

    command = re.search(r"`python (-m quantops.hf \S+ \S+)`", (ROOT / "README.md").read_text())[1]
    for arguments in (
        command.split(),
        ["-c", "import torch; torch.manual_seed(0)" + blocks(ROOT / "README.md", "py")[0]],
    ):
        finished = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert finished.returncode == 0, finished.stderr
    (result,) = ast.literal_eval(finished.stdout)
    assert re.match(r"A prism is( [\w'-]+,?){2}", result["generated_text"])
