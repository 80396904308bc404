"""peft's adapters on quantized layers."""

import copy

import pytest
import torch

import quantops
from tests.nn.models import quantized_copy
from tests.support.asserts import assert_same_bytes, relative_error
from tests.support.tiny_models import logits, tiny_model, tokens

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")]


def lora(**options):
    from peft import LoraConfig

    return LoraConfig(**{"r": 8, "lora_alpha": 32, "target_modules": "all-linear"} | options)


def with_adapter(model, config):
    from peft import get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, config).eval()


def losses(model, steps=12):
    ids, optimizer = tokens(model.device), torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize("order", ["quantize first", "adapt first", "add_adapter"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_and_saves(device, family, order, tmp_path):
    from peft import PeftModel

    model = tiny_model(family).to(device, torch.bfloat16)
    base = quantized_copy(model, "nvfp4")
    if order == "adapt first":
        model = with_adapter(model, lora())
        assert not any("lora" in name for name in quantops.nn.quantize_linears(model, "nvfp4"))
    elif order == "quantize first":
        model = with_adapter(copy.deepcopy(base), lora())
    else:
        model = copy.deepcopy(base)
        model.add_adapter(lora())
    first, *_, last = losses(model)
    assert last < first - 0.3

    model.save_pretrained(tmp_path)
    assert relative_error(logits(PeftModel.from_pretrained(base, tmp_path)), logits(model)) < 0.02


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dora_reads_the_quantized_weight(family):
    plain = with_adapter(tiny_model(family), lora(use_dora=True, init_lora_weights=False, lora_alpha=1))
    assert 0 < relative_error(logits(quantized_copy(plain)), logits(plain)) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_preparing_for_training_keeps_the_values_of_int4_scales(device, dtype):
    from peft import prepare_model_for_kbit_training

    base = quantized_copy(tiny_model("llama").to(device, dtype), "int4", group_size=32)
    model = prepare_model_for_kbit_training(copy.deepcopy(base))
    for before, after in zip(base.modules(), model.modules(), strict=True):
        if isinstance(before, quantops.nn.Linear):
            assert_same_bytes(after.weight.dequantize(torch.float32), before.weight.dequantize(torch.float32))
    base.load_state_dict(model.state_dict())
    first, *_, last = losses(with_adapter(model, lora()))
    assert last < first - 0.3


def test_all_that_peft_trains_stays_float():
    from peft import PromptEncoderConfig

    for config in (
        lora(modules_to_save=["lm_head"]),
        PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, encoder_hidden_size=64),
    ):
        model = with_adapter(tiny_model("llama"), config)
        trained = {name for name, each in model.named_parameters() if each.requires_grad}
        assert quantops.nn.quantize_linears(model, "int8")
        assert trained and trained == {name for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_raises_and_unloading_works(safe_merge):
    base = quantized_copy(tiny_model("llama"))
    model = with_adapter(copy.deepcopy(base), lora(init_lora_weights=False))
    expected = logits(model)
    with pytest.raises(RuntimeError, match=r"cannot be written.*merging an adapter.*float layer"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same_bytes(logits(model), expected)
    assert_same_bytes(logits(model.unload()), logits(base))


def test_pissa_raises():
    with pytest.raises(RuntimeError, match="cannot be written"):
        with_adapter(quantized_copy(tiny_model("llama")), lora(init_lora_weights="pissa"))
