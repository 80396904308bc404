"""transformers' mixtures of experts after `quantize_linears`."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F

import quantops
from tests.interop.test_peft import lora, losses, with_adapter
from tests.nn.models import quantized_copy
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.tiny_models import logits, tiny_model, tokens, with_decoded_weights

pytestmark = pytest.mark.interop

FORMATS = {
    "qwen3_moe": {"format": "nvfp4"},
    "mixtral": {"format": "int4", "group_size": 32},
    "deepseek_v3": {"format": "fp8", "group_size": 32, "tile_rows": 16},
    "gpt_oss": {"format": "mxfp4"},
}
each_family = pytest.mark.parametrize("family", FORMATS)


def moe(family="qwen3_moe", layers=1, **changes):
    """Its experts' weights and biases are large enough to decide the logits, and to reach a clamp."""
    changes |= {"first_k_dense_replace": 0} if family == "deepseek_v3" else {}
    changes |= {"layer_types": ["full_attention"] * layers} if family == "gpt_oss" else {}
    model = tiny_model(family, num_hidden_layers=layers, **changes)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.detach().normal_(std=0.5 if "gate_up" in name else 0.02)
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


@each_family
def test_it_matches_the_model_with_decoded_weights(device, family):
    plain = moe(family).to(device)
    model, unrounded = copy.deepcopy(plain), logits(plain)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        names = quantops.nn.quantize_linears(model, **FORMATS[family])
    assert "model.layers.0.mlp.experts" in names and type(experts_of(model)) is quantops.nn.Experts
    expected = logits(with_decoded_weights(plain, names, **FORMATS[family]))
    assert relative_error(logits(model), expected) < 1e-4 < relative_error(unrounded, expected)
    prompt = {"input_ids": tokens(device)[:1], "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**prompt), plain.generate(**prompt))


@pytest.mark.parametrize(
    ("family", "backend"),
    [("gpt_oss", "aot_eager"), *(pytest.param(each, "inductor", marks=pytest.mark.slow) for each in FORMATS)],
)
def test_it_compiles_whole(device, family, backend):
    model = quantized_copy(moe(family).to(device), **FORMATS[family])
    torch.compiler.reset()
    assert relative_error(logits(torch.compile(model, fullgraph=True, backend=backend)), logits(model)) < 1e-4


@each_family
def test_lora_on_the_attention_trains_through_the_experts(device, family):
    plain = moe(family).to(device)
    model = copy.deepcopy(plain)
    with_decoded_weights(plain, quantops.nn.quantize_linears(model, **FORMATS[family]), **FORMATS[family])
    config = lora(target_modules=r".*self_attn\.(q|q_b|o)_proj")
    actual, expected = (list(losses(with_adapter(each, config), 6)) for each in (model, plain))
    assert actual[-1] < actual[0] - 0.05
    assert actual[:3] == pytest.approx(expected[:3], abs=2e-3)


def gate_of(formula, **attributes):
    """Gives gpt-oss's experts another gate, which every implementation of them calls."""

    def change(experts):
        def apply_gate(self, x):
            return formula(self, *(x.chunk(2, -1) if self.is_concatenated else (x[..., ::2], x[..., 1::2])))

        experts.__class__ = type("Changed", (type(experts),), {"_apply_gate": apply_gate})
        vars(experts).update(attributes)

    return change


def oai(_, gate, up):
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pytest.mark.parametrize(
    ("change", "activation", "limit"),
    [
        (gate_of(oai, is_concatenated=True), "swiglu_oai", None),
        (gate_of(lambda _, gate, up: F.gelu(gate) * up), "gelu", None),
        (gate_of(lambda _, gate, up: F.gelu(gate, approximate="tanh") * up), "gelu_tanh", None),
        (gate_of(lambda _, gate, up: F.silu(gate.clamp(max=3)) * up.clamp(-3, 3), limit=3), "silu", 3),
    ],
)
def test_the_probes_find_the_gate_in_either_order_of_rows(change, activation, limit):
    plain = moe("gpt_oss")
    change(experts_of(plain))
    model = copy.deepcopy(plain)
    names = quantops.nn.quantize_linears(model, "int8")
    assert (experts_of(model).activation, experts_of(model).limit) == (activation, limit)
    assert relative_error(logits(model), logits(with_decoded_weights(plain, names, "int8"))) < 1e-4


def doubling_subclass(experts):
    base = type(experts)
    experts.__class__ = type("Doubled", (base,), {"forward": lambda *args: 2 * base.forward(*args)})


def doubling_loop(experts):
    from transformers.integrations.moe import use_experts_implementation

    doubling_subclass(experts)
    use_experts_implementation(type(experts))


OTHER = "another function"
CHANGES = {
    "alpha": (lambda experts: setattr(experts, "alpha", 1.7), OTHER),
    "a far clamp": (gate_of(lambda _, gate, up: oai(_, gate, up).clamp(max=1e9)), OTHER),
    "an epsilon": (gate_of(lambda _, gate, up: oai(_, gate + 1e-10, up)), OTHER),
    "a late clamp": (gate_of(lambda _, gate, up: F.silu(gate).clamp(max=7) * up.clamp(-7, 7)), OTHER),
    "dropout": (gate_of(lambda self, gate, up: F.dropout(oai(self, gate, up), 0.1, self.training)), OTHER),
    "another loop": (doubling_loop, OTHER),
    "a subclass": (doubling_subclass, "a forward of its own"),
    "a pre-hook": (lambda experts: experts.register_forward_pre_hook(lambda *_: None), "a pre-hook"),
    "a buffer": (lambda experts: experts.register_buffer("gain", torch.ones(4)), "something other"),
    "a submodule": (lambda experts: experts.add_module("act_fn", torch.nn.PReLU()), "a submodule"),
}


@pytest.mark.parametrize(("change", "reason"), CHANGES.values(), ids=CHANGES)
def test_other_experts_are_left_and_named_in_one_warning(change, reason):
    model = moe("gpt_oss")
    change(experts := experts_of(model))
    expected = logits(model)
    with pytest.warns(UserWarning, match=rf"unquantized: .*experts\.gate_up_proj.*{reason}") as caught:
        assert quantops.nn.quantize_linears(model, "int8", skip=["self_attn", "lm_head"]) == []
    assert len(caught) == 1 and experts_of(model) is experts
    assert_same_bytes(logits(model), expected)


def test_shared_adapted_and_half_skipped_experts_are_left():
    shared = moe(layers=2)
    shared.model.layers[1].mlp.experts.down_proj = experts_of(shared).down_proj
    adapted = with_adapter(moe(), lora(target_modules=[], target_parameters=["experts.down_proj"]))
    cases = (shared, [], "is shared"), (adapted, [], "peft adds"), (moe(), ["down_proj"], "skip names")
    for model, skip, reason in cases:
        with pytest.warns(UserWarning, match=rf"gate_up_proj.*{reason}"):
            names = quantops.nn.quantize_linears(model, "int8", skip=skip)
        assert names and not any("experts" in name for name in names)


def test_a_refusal_changes_nothing():
    from accelerate import cpu_offload

    odd = moe(moe_intermediate_size=33, experts_implementation="eager")
    for model, problem in ((odd, "even"), (cpu_offload(moe(), torch.device("cpu")), "offloaded")):
        before = repr(model)
        with pytest.raises(RuntimeError, match=rf"changed nothing.*mlp\.experts.*{problem}"):
            quantops.nn.quantize_linears(model, "mxfp4")
        assert repr(model) == before


def test_hooks_carry_over_and_the_random_state_stays():
    model, calls = moe(), []
    handle = experts_of(model).register_forward_hook(lambda module, *_: calls.append(type(module)))
    state = torch.get_rng_state()
    quantops.nn.quantize_linears(model, "int8")
    assert torch.equal(torch.get_rng_state(), state)
    logits(model)
    handle.remove()
    logits(model)
    assert calls == [quantops.nn.Experts]


def test_a_state_with_float_experts_loads_once_skip_names_them():
    saved, model = quantized_copy(moe(), skip=["experts"]), tiny_model("qwen3_moe", num_hidden_layers=1)
    with pytest.raises(RuntimeError, match=r"name 'model\.layers\.0\.mlp\.experts'.*skip=\['experts'\]"):
        quantized_copy(model).load_state_dict(saved.state_dict(), strict=False)
    quantops.nn.quantize_linears(model, "int8", skip=["experts"])
    model.load_state_dict(saved.state_dict())
    assert_same_bytes(logits(model), logits(saved))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_skeleton_loads_and_offloads(family):
    from accelerate import cpu_offload

    saved = quantized_copy(plain := moe(family).bfloat16(), **FORMATS[family])
    with torch.device("meta"):
        model = plain.to("meta")
        quantops.nn.quantize_linears(model, **FORMATS[family])
    model.load_state_dict(saved.state_dict(), assign=True)
    model.model.rotary_emb = saved.model.rotary_emb  # its buffers are not part of a state
    assert_same_bytes(logits(model), logits(saved))
    with torch.no_grad():
        offloaded = cpu_offload(model, torch.device("cpu"))(tokens(), use_cache=False).logits
    assert experts_of(model).down.q.is_meta
    assert_same_bytes(offloaded, logits(saved))


def test_save_pretrained_raises_if_only_experts_were_quantized(tmp_path):
    whole, part = quantized_copy(moe(), skip=["self_attn", "lm_head"]), moe()
    assert quantops.nn.quantize_linears(part.model.layers[0].mlp, "int8") == ["experts"]
    for model in (whole, part):
        with pytest.raises(RuntimeError, match="save_pretrained cannot"):
            model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
