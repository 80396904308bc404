"""`hf.load` on whole checkpoints in each convention, against the decoding of whoever wrote them."""

import copy
import json

import pytest
import torch

import quantops
from tests.checkpoints import writers
from tests.interop.test_checkpoint_writers import PRESETS, compress
from tests.support.asserts import relative_error
from tests.support.hub_folders import config_in, packed_and_decoded, saved, tensors_in, write
from tests.support.tiny_models import decoded_state, logits, tiny_model

pytestmark = pytest.mark.interop

WIDE = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 1}
FAMILIES = {"qwen2": WIDE, "qwen3_moe": WIDE | {"moe_intermediate_size": 128}, "mixtral": WIDE}
each_family = pytest.mark.parametrize("family", FAMILIES)


def formats_of(model):
    return {each.format for each in model.modules() if hasattr(each, "tile_rows")}


def assert_loads_packed(packed, decoded, device="cpu", error=1e-5):
    from transformers import AutoModelForCausalLM

    from quantops import hf

    ours = hf.load(packed, dtype=torch.float32, device_map=device)
    theirs = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32, device_map=device)
    assert type(ours) is type(theirs)
    assert not [name for name in ours.state_dict() if name.endswith(("_proj.weight", "_proj"))]
    actual = decoded_state(ours, theirs)
    for name, expected in theirs.state_dict().items():
        torch.testing.assert_close(actual[name], expected, rtol=error, atol=0, msg=name)
    assert relative_error(logits(ours), logits(theirs)) < 2 * error
    return ours


def compressed(presets):
    """`presets` gives a layer's. The library computes its values in bfloat16."""

    def pack(layer, weight):
        preset = presets(layer)
        return compress(preset, (PRESETS | {"W8A16": "pack-quantized"})[preset], weight)[:2]

    return pack


def library_config(preset, format):
    return json.loads(compress(preset, format, writers.noise(128, 128))[2].model_dump_json())


@each_family
@pytest.mark.parametrize(("preset", "format"), [*PRESETS.items(), ("W8A16", "pack-quantized")])
def test_compressed_tensors(tmp_path, device, family, preset, format):
    source = saved(tmp_path / "source", family, **FAMILIES[family])
    folders = packed_and_decoded(source, compressed(lambda _: preset), library_config(preset, format))
    assert_loads_packed(*folders, device, 2**-7)


def test_a_mixture_of_formats_loads_and_saves(tmp_path):
    from transformers import AutoModelForCausalLM

    from quantops import hf

    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {}}
    for preset, target in (("FP8_DYNAMIC", "re:.*self_attn.*"), ("W4A16", "re:.*experts.*")):
        group = library_config(preset, PRESETS[preset])["config_groups"]["group_0"]
        config["config_groups"][preset] = group | {"targets": [target], "format": PRESETS[preset]}
    pack = compressed(lambda layer: "W4A16" if "experts" in layer else "FP8_DYNAMIC")
    packed, decoded = packed_and_decoded(saved(tmp_path / "source", "mixtral", **WIDE), pack, config)
    assert formats_of(assert_loads_packed(packed, decoded, error=2**-7)) == {"fp8", "int4"}
    hf.load(packed).save_pretrained(tmp_path / "again")
    assert_loads_packed(tmp_path / "again", decoded, error=2**-7)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert relative_error(logits(stock), logits(hf.load(packed))) < 0.02


def fp8_tiles(side, key="weight_scale_inv"):
    def pack(layer, weight):
        q, scale, values = writers.eight_bit(weight.shape, (side, side))
        return {"weight": q, key: scale / 64}, values / 64

    return pack


DOCUMENTED = {
    "gptq": (
        lambda _, weight: writers.gptq(weight, 32),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False},
    ),
    "symmetric gptq_v2": (
        lambda _, weight: writers.gptq(weight, 128, 4, True, "gptq_v2"),
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (lambda _, weight: writers.awq(weight, 64), {"quant_method": "awq", "bits": 4, "group_size": 64}),
    "fp8": (fp8_tiles(128), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    # An expert's up rows start in the middle of a tile of the stack.
    "fp8, short tiles": (fp8_tiles(96, "scale"), {"quant_method": "fp8", "weight_block_size": [96, 96]}),
}


@each_family
@pytest.mark.parametrize("convention", DOCUMENTED)
def test_documented_layouts(tmp_path, device, family, convention):
    source = saved(tmp_path / "source", family, **FAMILIES[family])
    assert_loads_packed(*packed_and_decoded(source, *DOCUMENTED[convention]), device)


def test_zero_points_survive_saving(tmp_path):
    from transformers import AutoModelForCausalLM

    from quantops import hf

    packed, decoded = packed_and_decoded(
        saved(tmp_path / "source", "qwen2", torch.float16, **WIDE), *DOCUMENTED["awq"]
    )
    hf.load(packed).save_pretrained(tmp_path / "again")
    assert_loads_packed(tmp_path / "again", decoded)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert relative_error(logits(stock), logits(hf.load(packed))) < 0.005


def test_what_older_exports_add_and_keep_elsewhere(tmp_path):
    packed, decoded = packed_and_decoded(saved(tmp_path / "source", "llama", **WIDE), *DOCUMENTED["gptq"])
    config, attention = config_in(packed), "model.layers.0.self_attn"
    (packed / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    extra = {f"{attention}.o_proj.bias": torch.zeros(128), f"{attention}.k_scale": torch.ones(())}
    assert_loads_packed(write(packed, tensors_in(packed) | extra, config), decoded)
    with pytest.raises(ValueError, match=r"o_proj\.bias, for which the model has no place"):
        assert_loads_packed(
            write(packed, tensors_in(packed) | {f"{attention}.o_proj.bias": torch.ones(128)}, config), decoded
        )


def test_a_packed_matrix_that_transformers_splits(tmp_path):
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    split = WeightConverter(
        "mlp.both_proj.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(0)]
    )
    register_checkpoint_conversion_mapping("helium", [split], overwrite=True)
    try:
        source = saved(tmp_path / "source", "helium", hidden_size=128, head_dim=32)
        assert "model.layers.0.mlp.both_proj.weight" in tensors_in(source)
        assert_loads_packed(*packed_and_decoded(source, *DOCUMENTED["awq"]))
    finally:
        register_checkpoint_conversion_mapping("helium", [], overwrite=True)


def test_gpt_oss_loads_and_saves_in_its_own_convention(tmp_path, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    from quantops import hf

    source = saved(tmp_path / "source", "gpt_oss")
    packed, decoded = tensors_in(source), tensors_in(source)
    for key in [key for key in packed if key.endswith("_proj")]:
        q, scale, _ = writers.mxfp4(packed.pop(key).mT.shape)
        packed |= {f"{key}_blocks": q.unflatten(-1, (-1, 16)), f"{key}_scales": scale - 5}
        decoded[key] = convert_moe_packed_tensors(packed[f"{key}_blocks"], packed[f"{key}_scales"]).cpu()
    write(tmp_path / "packed", packed, config_in(source) | {"quantization_config": {"quant_method": "mxfp4"}})
    ours, theirs = (
        hf.load(each, dtype=torch.float32, device_map=device)
        for each in (tmp_path / "packed", write(tmp_path / "decoded", decoded, config_in(source)))
    )
    assert isinstance(ours.model.layers[0].mlp.experts, quantops.nn.Experts)
    assert relative_error(logits(ours), logits(theirs)) < 1e-5
    hf.load(tmp_path / "packed").save_pretrained(tmp_path / "again")
    again = tensors_in(tmp_path / "again")
    assert again.keys() == packed.keys() and all(torch.equal(again[key], packed[key]) for key in packed)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(
            (family, recipe)
            for family in ("qwen3", "qwen3_moe", "gpt_oss")
            for recipe in ("NVFP4_DEFAULT", "FP8_DEFAULT")
        ),
        *(
            ("qwen3_moe", recipe)
            for recipe in (
                "MXFP4_DEFAULT",
                "MXFP8_DEFAULT",
                "INT8_WEIGHT_ONLY",
                "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
            )
        ),
    ],
)
def test_what_modelopt_exported(tmp_path, family, recipe):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    from quantops import hf

    model = tiny_model(family, num_hidden_layers=2).bfloat16()
    plain, model.config.architectures = copy.deepcopy(model), [type(model).__name__]
    quantization.quantize(model, getattr(quantization, f"{recipe}_CFG"), logits)
    export_hf_checkpoint(model, export_dir=tmp_path)
    ours = hf.load(tmp_path)
    assert not [name for name in ours.state_dict() if name.endswith(("_proj.weight", "_proj"))]
    actual = decoded_state(ours, plain)
    for name, expected in plain.state_dict().items():
        assert (actual[name] - expected).norm() <= (0.13 if "FP4" in recipe else 0.03) * expected.norm(), name
    if recipe == "NVFP4_DEFAULT":
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        stored, name = tensors_in(tmp_path), "model.layers.1.self_attn.k_proj.weight"
        theirs = NVFP4QTensor(actual[name].shape, torch.float32, stored[name]).dequantize(
            scale=stored[f"{name}_scale"], double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
        )
        torch.testing.assert_close(actual[name], theirs, rtol=2**-21, atol=0)


def test_what_no_layer_can_hold_is_decoded_with_a_warning(tmp_path):
    from quantops import hf

    source = saved(tmp_path / "source", "llama", **WIDE)
    stored, values = writers.awq(tensors_in(source)["model.embed_tokens.weight"], 64)
    tensors = tensors_in(source) | {f"model.embed_tokens.{key}": each for key, each in stored.items()}
    del tensors["model.embed_tokens.weight"]
    write(source, tensors, config_in(source) | {"quantization_config": DOCUMENTED["awq"][1]})
    with pytest.warns(UserWarning, match=r"decoded model\.embed_tokens\.weight"):
        assert torch.equal(hf.load(source).model.embed_tokens.weight, values.bfloat16())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, "g_idx"),
        ({"quant_method": "gptq"}, "malformed.*bits"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (
            writers.compressed_tensors_config()
            | {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}},
            "online transform",
        ),
    ],
)
def test_an_unsupported_scheme_is_refused_from_the_config_alone(tmp_path, config, cause):
    from quantops import hf

    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": config}}))
    with pytest.raises(ValueError, match=cause):
        hf.load(tmp_path)


@pytest.mark.parametrize(
    ("dropped", "added", "cause"),
    [
        ("self_attn.q_proj.scales", None, r"self_attn\.q_proj' has no \.scales"),
        ("self_attn.q_proj.", None, r"lacks model\.layers\.0\.self_attn\.q_proj\.weight"),
        ("experts.2.up_proj.", None, r"experts\.gate_up_proj"),
        ("experts.3.", None, r"experts\.gate_up_proj has to be \[4, .*but is \[3, "),
        ("model.norm.", None, r"lacks model\.norm\.weight"),
        (None, "model.layers.0.self_attn.q_proj.rotation", r"unknown key .*q_proj\.rotation"),
        (None, "model.layers.0.mlp.act.scales", r"mlp\.act\.scales, for which the model has no place"),
    ],
)
def test_a_missing_or_extra_tensor_is_named(tmp_path, dropped, added, cause):
    from quantops import hf

    packed, _ = packed_and_decoded(
        saved(tmp_path / "source", "qwen3_moe", **FAMILIES["qwen3_moe"]), *DOCUMENTED["awq"]
    )
    tensors = {key: each for key, each in tensors_in(packed).items() if not dropped or dropped not in key}
    write(packed, tensors | ({added: torch.ones(1)} if added else {}), config_in(packed))
    with pytest.raises((ValueError, RuntimeError), match=cause):
        hf.load(packed)
