"""Calibrating transformers' models: experts, encoders and decoders, `hf.load` and the converter."""

import copy

import pytest
import torch

import quantops
from quantops.nn.calibration import PRIOR_TOKENS, measure_importance
from tests.support.hub_folders import saved
from tests.support.tiny_models import logits, tiny_config, tiny_model, tokens

pytestmark = pytest.mark.interop

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Assignment statements bind names to values, and modify attributes or items of mutable objects. " * 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_each_expert_has_its_own_tokens_and_leans_on_its_layer(device, family):
    model, name, calls = tiny_model(family).to(device), "model.layers.1.mlp.experts", []
    experts, mask = model.get_submodule(name), torch.zeros(2, 12, dtype=torch.long)
    mask[0, -1] = 1  # one token, so two experts see none
    experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    importance = measure_importance(model, [name], [{"input_ids": tokens(), "attention_mask": mask}])
    hidden, chosen = calls[0][0][11], calls[0][1][11]
    torch.testing.assert_close(importance[f"{name}.gate_up_proj"], hidden.square().expand(4, 1, -1))

    stack = experts.gate_up_proj.mT if experts.is_transposed else experts.gate_up_proj
    squares = experts._apply_gate(stack @ hidden + getattr(experts, "gate_up_proj_bias", 0)).square()
    mean = squares[chosen].mean()
    expected = mean.expand_as(squares).clone()
    expected[chosen] = (squares[chosen] + PRIOR_TOKENS * mean) / (1 + PRIOR_TOKENS)
    torch.testing.assert_close(importance[f"{name}.down_proj"][:, 0], expected, rtol=1e-4, atol=0)

    calibrated = copy.deepcopy(tiny_model(family).to(device))
    quantops.nn.quantize_linears(
        calibrated, "mxfp4", calibration=[{"input_ids": tokens(), "attention_mask": mask}]
    )
    gate_up = quantops.Quantized.from_float(stack, "mxfp4", scale_rule="search", importance=hidden.square())
    assert (calibrated.get_submodule(name).gate_up.scale == gate_up.scale).float().mean() > 0.999


def test_an_encoder_and_a_decoder_each_have_their_own_padding():
    from transformers import AutoModelForSeq2SeqLM

    model, ids = AutoModelForSeq2SeqLM.from_config(tiny_config("t5")), tokens()
    names = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    masks = {
        "attention_mask": torch.arange(12).expand(2, 12) < 9,
        "decoder_attention_mask": torch.arange(12).expand(2, 12) < 4,
    }
    padded = measure_importance(model, names, {"input_ids": ids, "decoder_input_ids": ids, **masks})
    cut = measure_importance(model, names, {"input_ids": ids[:, :9], "decoder_input_ids": ids[:, :4]})
    torch.testing.assert_close(padded, cut, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_load_calibrates_as_quantize_linears_does_also_when_offloaded(tmp_path, family):
    from quantops import hf

    source = saved(tmp_path / "source", family)
    expected = hf.load(source, fuse=False)
    quantops.nn.quantize_linears(expected, "mxfp4", skip=["lm_head"], calibration=[tokens()])
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    for options in (
        {},
        {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "disk"},
    ):
        model = hf.load(source, "mxfp4", calibration=[tokens()], fuse=False, **options)
        assert torch.equal(logits(model), logits(expected))
    assert not torch.equal(logits(hf.load(source, "mxfp4", fuse=False)), logits(expected))
    for arguments, cause in (((), "need a format"), (("mxfp4",), "empty"), (("int8",), "one of the formats")):
        with pytest.raises((ValueError, RuntimeError), match=cause):
            hf.load(source, *arguments, calibration=[" "])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_converter_reads_a_text_file(tmp_path, family):
    from transformers import AutoTokenizer

    from quantops import hf
    from quantops.hf.__main__ import main

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.save_pretrained(source := saved(tmp_path / "source", family, vocab_size=len(tokenizer)))
    options = ["--format", "mxfp4", "--device", "cpu", "--calibration", str(tmp_path / "text.txt")]
    for content, cause in ((b"", "empty"), (TEXT.encode("utf-16"), "text.txt is not UTF-8")):
        (tmp_path / "text.txt").write_bytes(content)
        with pytest.raises(SystemExit, match=cause):
            main([str(source), str(tmp_path / "target"), *options])
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig")
    main([str(source), str(tmp_path / "target"), *options])
    converted = logits(hf.load(tmp_path / "target"))
    assert torch.equal(converted, logits(hf.load(source, "mxfp4", calibration=TEXT)))
    assert not torch.equal(converted, logits(hf.load(source, "mxfp4")))
