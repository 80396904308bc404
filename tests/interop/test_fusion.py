"""`hf.fuse` on transformers' models."""

import copy
import gc
import weakref

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

import quantops
from tests.deploy import torchscript
from tests.support.asserts import relative_error
from tests.support.hub_folders import saved
from tests.support.operators_run import OperatorsRun
from tests.support.tiny_models import logits, tiny_model, tokens

pytestmark = pytest.mark.interop

ROUNDING = 1e-5
WHOLE = "norms, gated MLPs, rotary embeddings, whole layers"
OF_EXPERTS = "norms, routers, rotary embeddings, whole layers"


def fuse(model):
    from quantops import hf

    return hf.fuse(model)


def pair(family, device="cpu", format=None, **changes):
    """A stock model of two layers, and a fused copy."""
    from tools.sweep_fusion import with_uneven_norms

    plain = with_uneven_norms(tiny_model(family, num_hidden_layers=2, **changes)).to(device)
    if format:
        quantops.nn.quantize_linears(plain, format, skip=["lm_head"])
    model = copy.deepcopy(plain)
    fuse(model)
    return plain, model


def counted(model):
    logits(model)
    with OperatorsRun() as run:
        logits(model)
    return run.counts


def assert_alike(model, plain):
    assert relative_error(logits(model), logits(plain)) < ROUNDING


@pytest.mark.parametrize(
    ("family", "fusions"),
    [
        *((family, WHOLE) for family in ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")),
        *((family, OF_EXPERTS) for family in ("qwen3_moe", "mixtral", "gpt_oss")),
        *(
            (family, "norms, gated MLPs, rotary embeddings")
            for family in ("phi3", "glm", "qwen3_5_text", "olmo2")
        ),
        ("cohere", "gated MLPs, rotary embeddings"),
        ("deepseek_v3", "norms, gated MLPs"),  # its router picks by groups
        ("gpt2", ""),
    ],
)
def test_logits_gradients_and_generated_tokens(device, family, fusions):
    from tools.sweep_fusion import check

    assert check(family, device) == ("right", fusions)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8"])
def test_a_layer_takes_four_gemms_and_four_other_calls(device, format):
    plain, model = pair("qwen3", device, format, attention_bias=True)
    assert_alike(model, plain)
    ours = {name: count for name, count in counted(model).items() if "::" not in name}
    assert ours == {"linear": 8, "rms_norm": 3, "add_rms_norm": 2, "qk_norm_rope": 2, "act_and_mul": 2}
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert relative_error(logits(model.bfloat16()), logits(plain.bfloat16())) < 0.03


def test_the_names_and_that_no_other_model_changes():
    plain, model = pair("llama")
    inside = ["self_attn", "mlp", "input_layernorm", "post_attention_layernorm"]
    assert fuse(model)[:5] == ["model.layers.0", *(f"model.layers.0.{name}" for name in inside)]
    assert repr(model) == repr(plain) and all("::" in name for name in counted(plain))
    assert counted(model)["aten::mm"] == counted(plain)["aten::mm"] - 2 * 3


def test_the_gated_norm(device):
    plain, model = (each.model.layers[0].linear_attn.norm for each in pair("qwen3_5_text", device))
    x, gate = torch.randn(2, 7, len(plain.weight), device=device).unbind()
    with OperatorsRun() as run:
        assert relative_error(model(x, gate), plain(x, gate)) < ROUNDING
    assert run.counts["rms_norm"] == 1


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt_oss"])
def test_a_hook_on_any_module_takes_effect(family):
    def shifted(value):
        if isinstance(value, tuple):
            return shifted(value[0]), *value[1:]
        # It depends on the layout, too.
        return (
            value * torch.linspace(0.5, 1.5, value.shape[-2])[:, None] if value.is_floating_point() else value
        )

    plain, model = pair(family, format="nvfp4")
    expected = logits(plain)
    names = [name for name, _ in plain.named_modules() if name.startswith(("model.layers.1", "model.rotary"))]
    for name in names:
        for register in (
            lambda module: module.register_forward_hook(lambda _, args, output: shifted(output)),
            lambda module: module.register_forward_pre_hook(lambda _, args: shifted(args) if args else None),
        ):
            with register(plain.get_submodule(name)), register(model.get_submodule(name)):
                assert relative_error(logits(model), logits(plain)) < ROUNDING, name
    assert relative_error(logits(model), expected) < ROUNDING and counted(model)["add_rms_norm"] == 2

    called = {plain: [], model: []}
    for each, seen in called.items():
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, *_, seen=seen: seen.append(repr(module))
        ):
            logits(each)
    assert called[plain] == called[model]


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_an_adapter_takes_effect_and_trains(device, format):
    from peft import LoraConfig

    models = pair("llama", device, format)
    for model in models:
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False))
        model(tokens(device), labels=tokens(device)).loss.backward()
    assert_alike(*models)
    gradients = [each.model.layers[0].self_attn.k_proj.lora_A.default.weight.grad for each in models]
    assert relative_error(*gradients) < 1e-4


def reloaded(model, assign):
    state = {name: each.clone() for name, each in model.state_dict().items()}
    state |= {
        name: (3 * each if each.dim() == 0 else each.flip(0))
        for name, each in state.items()
        if name.endswith(("k_proj.q", "k_proj.weight", "up_proj.global_scale"))
    }
    model.load_state_dict(state, assign=assign)


def first_parameter(layer):
    return layer.q if isinstance(layer, quantops.nn.Linear) else layer.weight


def with_new_data(model):
    parameter = first_parameter(model.model.layers[0].self_attn.v_proj)
    parameter.data = parameter.data.flip(0)


def with_swapped_layers(model):
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


def with_written_scale(model):
    layer = model.model.layers[0].mlp.up_proj
    getattr(layer, "global_scale", layer.weight).data.mul_(2)


def with_activation_function(model):
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = torch.relu


def with_written_table(module, args, tables):
    tables[0][..., 8:] = -3


CHANGES = {
    "a state": lambda model: reloaded(model, False),
    "an assigned state": lambda model: reloaded(model, True),
    "new data": with_new_data,
    "swapped layers": with_swapped_layers,
    "a written scale": with_written_scale,
    "a bias": lambda model: setattr(
        model.model.layers[0].self_attn.k_proj,
        "bias",
        torch.nn.Parameter(torch.arange(32.0, device=model.device)),
    ),
    "an epsilon": lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.1),
    "an activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "a norm": lambda model: setattr(model.model.layers[0], "post_attention_layernorm", torch.nn.Tanh()),
    "a forward": lambda model: setattr(model.model.layers[0].self_attn.q_proj, "forward", torch.sin),
    "a function": with_activation_function,
    "a written table": lambda model: model.model.rotary_emb.register_forward_hook(with_written_table),
    "quantizing": lambda model: quantops.nn.quantize_linears(model, "mxfp4"),
}


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(tmp_path, device, format, change):
    from quantops import hf

    source = saved(tmp_path, "llama", torch.float32, num_hidden_layers=1)
    plain, model = (
        hf.load(source, format, fuse=each, dtype="float32", device_map=device) for each in (False, True)
    )
    before = logits(model)
    CHANGES[change](plain), CHANGES[change](model)
    assert_alike(model, plain)
    assert relative_error(logits(model), before) > 10 * ROUNDING


def test_changed_arithmetic_is_left_alone():
    from transformers.models.llama import modeling_llama as llama

    class ClampedNorm(llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x.clamp(max=1e6))

    class OtherEpsilonNorm(llama.LlamaRMSNorm):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)

    class ClampedMLP(llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-3e4, 3e4))

    class NoisyMLP(llama.LlamaMLP):
        def forward(self, x):
            return torch.nn.functional.dropout(super().forward(x), 0.1, self.training)

    class SteeredMLP(llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x) + (1 if x.shape[1] == 1 else 0)

    plain = tiny_model("llama", num_hidden_layers=3)
    changed = {
        "2.mlp": SteeredMLP,
        "0.input_layernorm": ClampedNorm,
        "1.input_layernorm": OtherEpsilonNorm,
        "0.mlp": ClampedMLP,
        "1.mlp": NoisyMLP,
    }
    for name, kind in changed.items():
        plain.model.layers.get_submodule(name).__class__ = kind
    model, state = copy.deepcopy(plain), torch.get_rng_state()
    assert not {f"model.layers.{name}" for name in changed} & {*fuse(model)}
    assert torch.equal(torch.get_rng_state(), state)
    assert_alike(model, plain)


def test_other_stock_code_is_left_alone(monkeypatch):
    from transformers.models.llama import modeling_llama as llama

    plain, earlier = pair("llama")
    stock = llama.apply_rotary_pos_emb
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: stock(q, k, cos, -3 * sin))
    fuse(later := copy.deepcopy(plain))
    for model in (earlier, later):
        assert_alike(model, plain)
        assert not counted(model)["rope"]


@pytest.mark.parametrize(
    "path", ["", "input_layernorm", "mlp", "mlp.act_fn", "mlp.up_proj", "self_attn.o_proj"]
)
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_class_that_is_patched_later_takes_effect(monkeypatch, path, format):
    plain, model = pair("llama", format=format)
    kind = type(plain.model.layers[0].get_submodule(path))
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **options: stock(*args, **options) + 0.1)
    assert_alike(model, plain)


@pytest.mark.parametrize("format", [None, "int8"])
def test_savers_do_not_take_joined_weights_for_tied_ones(tmp_path, device, format):
    from accelerate import Accelerator
    from safetensors.torch import load_file, load_model, save_model

    plain, model = pair("llama", device, format)
    Accelerator(cpu=True).save_model(model, tmp_path)
    save_model(model, tmp_path / "other.safetensors")
    for name in ("model", "other"):
        torch.testing.assert_close(
            load_file(tmp_path / f"{name}.safetensors", device), dict(plain.state_dict()), rtol=0, atol=0
        )
    expected = logits(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert not first_parameter(model.model.layers[0].self_attn.k_proj).any()
    load_model(model, tmp_path / "other.safetensors")
    assert torch.equal(logits(model), expected)


def test_autocast_shared_memory_and_scripting():
    plain, _ = pair("llama", format="fp8")
    with torch.autocast("cpu", torch.bfloat16):
        fuse(model := copy.deepcopy(plain))
    assert_alike(model, plain)
    x = torch.randn(3, 64)
    assert torch.equal(torchscript.script(model.model.norm)(x), plain.model.norm(x))
    fuse(plain.share_memory())
    assert all(each.is_shared() for each in plain.parameters())


@pytest.mark.parametrize("targets", [["v_proj"], ["up_proj"], ["o_proj", "down_proj"]], ids=str)
def test_fp8_activations_cut_no_gradient(device, fp8_products, targets):
    from peft import LoraConfig

    model, ids = (
        tiny_model("llama", num_hidden_layers=2).to(device, torch.bfloat16),
        tokens(device).repeat(1, 4),
    )
    quantops.nn.quantize_linears(model, "fp8", -1, activations="fp8")
    fuse(model)
    model.add_adapter(LoraConfig(target_modules=targets, init_lora_weights=False))
    model(ids, labels=ids).loss.backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


def test_tables_that_do_not_repeat_are_not_halved():
    plain, model = (each.model.layers[0] for each in pair("qwen3"))
    x, tables = torch.randn(1, 5, 64), torch.randn(2, 1, 5, 16).unbind()
    outputs = [layer(x, attention_mask=None, position_embeddings=tables) for layer in (model, plain)]
    assert relative_error(*outputs) < ROUNDING


def test_copies_casts_and_saving(tmp_path, device):
    from transformers import AutoModelForCausalLM

    plain, model = pair("qwen3")
    expected = counted(model.to(device))
    torch.save(model, tmp_path / "model.pt")
    for each in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert torch.equal(logits(each), logits(model)) and counted(each) == expected
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(plain))
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(logits(model), logits(plain.to(device)))
    assert torch.equal(logits(model.double()), logits(plain.double()))


def test_outputs_checkpointing_and_other_attention(device):
    plain, model = pair("qwen3_moe", device)
    outputs, gradients = [], []
    for each in (plain, model):
        each.set_attn_implementation("eager")
        with torch.inference_mode():
            output = each(
                tokens(device), output_hidden_states=True, output_attentions=True, output_router_logits=True
            )
        outputs.append([*output.hidden_states, *output.attentions, *output.router_logits])
        each.train().gradient_checkpointing_enable()
        each(tokens(device), labels=tokens(device)).loss.backward()
        gradients.append([parameter.grad for parameter in each.parameters()])
    for actual, expected in zip(outputs[1] + gradients[1], outputs[0] + gradients[0], strict=True):
        assert relative_error(actual, expected) < 1e-4


def test_torch_func_still_works():
    def gradient(model):
        embeddings = model.get_input_embeddings()(tokens()).detach()
        return torch.func.grad(lambda x: model(inputs_embeds=x).logits.square().sum())(embeddings)

    assert torch.equal(*map(gradient, pair("llama")))


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3", "nvfp4"), ("llama", None), ("gpt_oss", "mxfp4"), ("olmo2", "int4")]
)
@torch.no_grad()
def test_it_compiles_and_exports(device, family, format):
    torch.compiler.reset()
    plain, model = pair(family, device, format)
    options = {"input_ids": tokens(device), "use_cache": False}
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(model, fullgraph=True, backend=graphs)
    assert relative_error(compiled(**options).logits, logits(plain)) < ROUNDING
    assert ("joined_linear" in graphs.graphs[0].code) == (format is not None)
    with_new_data(plain), with_new_data(model)
    assert relative_error(compiled(**options).logits, logits(plain)) < ROUNDING
    if family == "qwen3":
        exported = torch.export.export(model, (), options, strict=True).module()
        assert "joined_linear" not in exported.code
        assert relative_error(exported(**options).logits, logits(plain)) < ROUNDING


def test_nothing_outlives_a_call_or_the_model():
    _, model = pair("llama", format="nvfp4")
    held = [weakref.ref(model.model.layers[0].mlp.up_proj.q)]
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, options: held.append(weakref.ref(options["position_embeddings"][0])), with_kwargs=True
    )
    gc.collect()
    gc.disable()
    try:
        logits(model)
        del model
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{"group_size": -1}, {"tile_rows": 128}], ids=str)
@torch.no_grad()
def test_fp8_inputs_are_quantized_once_by_the_operator_before(device, fp8_products, options):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "num_hidden_layers": 1}
    plain, ids = tiny_model("qwen3", **sizes).to(device, torch.bfloat16), tokens(device).repeat(1, 4)[:, :-1]
    quantops.nn.quantize_linears(plain, "fp8", **options, skip=["lm_head"], activations="fp8")
    fuse(model := copy.deepcopy(plain))
    with OperatorsRun() as run:
        output = model(ids).logits
    quantizers = ("rms_norm_quantize", "quantize_groups", "add_rms_norm_quantize", "act_and_mul_quantize")
    assert [run.counts[name] for name in quantizers] == [1] * 4 and not run.counts["linear"]
    assert relative_error(output, plain(ids).logits) < 0.05


def test_load_takes_activations(tmp_path):
    from quantops import hf

    source = saved(tmp_path / "source", "llama")
    hf.load(source, "fp8").save_pretrained(tmp_path / "fp8")
    for arguments in ((source, "fp8"), (tmp_path / "fp8",)):
        assert hf.load(*arguments, activations="fp8").model.layers[0].mlp.up_proj.activations == "fp8"
    for arguments in ((source,), (source, "nvfp4")):
        with pytest.raises((ValueError, RuntimeError), match="'fp8'"):
            hf.load(*arguments, activations="fp8")


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@torch.no_grad()
def test_a_cuda_graph_follows_its_inputs(family):
    _, model = pair(family, "cuda", "nvfp4")
    model.bfloat16()
    ids, graph = tokens("cuda"), torch.cuda.CUDAGraph()
    options = {
        "attention_mask": torch.zeros(2, 1, 12, 12, device="cuda", dtype=torch.bfloat16),
        "use_cache": False,
    }
    model(ids, **options)
    with torch.cuda.graph(graph):
        output = model(ids, **options).logits
    ids.copy_(ids.flip(1))
    graph.replay()
    assert torch.equal(output, model(ids, **options).logits)
