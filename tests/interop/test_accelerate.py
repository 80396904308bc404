"""accelerate's offloading and loading of quantized models."""

import pytest
import torch

import quantops
from tests.nn.models import quantized_copy
from tests.support.asserts import assert_same_bytes
from tests.support.tiny_models import tiny_config, tiny_model, tokens

pytestmark = pytest.mark.interop

each_format = pytest.mark.parametrize("format", ["int8", "fp8", "mxfp8", "mxfp4", "nvfp4", "int4"])
each_way = pytest.mark.parametrize("way", ["cpu_offload", "disk_offload", "dispatch_model"])


@torch.no_grad()
def logits(model, device):
    return model(tokens(device)).logits


def device_map(device):
    """The layers go to disk."""
    resident = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
    return dict.fromkeys(resident, 0 if device == "cuda" else device) | {"model.layers": "disk"}


def offload(model, way, device, folder):
    import accelerate

    if way == "cpu_offload":
        return accelerate.cpu_offload(model, torch.device(device))
    if way == "disk_offload":
        return accelerate.disk_offload(model, folder, torch.device(device))
    return accelerate.dispatch_model(model, device_map(device), offload_dir=folder)


def loaded(saved, format, device, folder, skeleton_dtype=torch.float32, **options):
    import accelerate
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    save_file(saved.state_dict(), file := folder / "state.safetensors", {"format": "pt"})
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(tiny_config("llama"), dtype=skeleton_dtype).eval()
        quantops.nn.quantize_linears(model, format)
    return accelerate.load_checkpoint_and_dispatch(
        model, str(file), device_map(device), offload_folder=folder / "offloaded", **options
    )


@each_way
@each_format
def test_offloading_moves_the_codes_and_scales(device, format, way, tmp_path):
    model = quantized_copy(tiny_model("llama"), format)
    expected = logits(model.to(device), device)
    model = offload(model.cpu(), way, device, tmp_path)
    for _ in range(2):
        assert_same_bytes(logits(model, device), expected)
        assert all(tensor.is_meta for tensor in model.model.layers[0].mlp.state_dict().values())


@each_way
def test_an_offloaded_model_is_refused_and_unchanged(device, way, tmp_path):
    model = offload(tiny_model("llama"), way, device, tmp_path)
    expected = logits(model, device)
    for part in (model, model.model.layers[0].mlp):
        with pytest.raises(RuntimeError, match=r"changed nothing.*offloaded"):
            quantops.nn.quantize_linears(part, "int8")
    assert_same_bytes(logits(model, device), expected)


def test_a_layer_keeps_the_hook_of_a_device_map(device):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module

    model, x = torch.nn.Sequential(torch.nn.Linear(32, 8, device=device)), torch.randn(3, 32)
    expected = quantized_copy(model)(x.to(device)).detach()
    add_hook_to_module(model[0], hook := AlignDevicesHook(device))
    assert quantops.nn.quantize_linears(model, "int8") == ["0"] and model[0]._hf_hook is hook
    assert_same_bytes(model(x).detach(), expected)
    assert_same_bytes(remove_hook_from_module(model, recurse=True)(x.to(device)).detach(), expected)


@each_format
def test_a_skeleton_loads_and_dispatches(device, format, tmp_path):
    saved = quantized_copy(tiny_model("llama"), format)
    model = loaded(saved, format, device, tmp_path)
    assert_same_bytes(logits(model, device), logits(saved.to(device), device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_skeleton_of_another_dtype_keeps_the_values_of_int4_scales(device, dtype, tmp_path):
    saved = quantized_copy(tiny_model("llama").to(dtype), "int4")
    model = loaded(saved, "int4", device, tmp_path, torch.bfloat16)
    assert_same_bytes(model.lm_head.scale.float(), saved.lm_head.scale.float())


@pytest.mark.parametrize("format", ["int8", "fp8", "mxfp8", "nvfp4", "int4"])
def test_loading_with_a_dtype_ends_in_an_error_that_names_the_cast(device, format, tmp_path):
    model = loaded(
        quantized_copy(tiny_model("llama"), format), format, device, tmp_path, dtype=torch.bfloat16
    )
    with pytest.raises(RuntimeError, match=r"were cast from .* to .*bfloat16.*without a dtype"):
        logits(model, device)
