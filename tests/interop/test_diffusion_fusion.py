"""`hf.fuse` on diffusers' Flux and Wan."""

import copy

import pytest
import torch

import quantops
from tests.support.asserts import relative_error
from tests.support.operators_run import OperatorsRun

pytestmark = pytest.mark.interop

ROUNDING = 1e-5
HEADS = {"attention_head_dim": 64, "num_attention_heads": 2}


def noise(model, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        model.device, model.dtype
    )


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (16, 24, 24)}
    return FluxTransformer2DModel(num_layers=1, num_single_layers=2, **HEADS, **sizes)


def wan(**options):
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel(num_layers=1, text_dim=32, freq_dim=32, ffn_dim=256, **HEADS, **options)


MODELS = {"flux": flux, "wan": wan, "wan without a cross norm": lambda: wan(cross_attn_norm=False)}
each_model = pytest.mark.parametrize("name", MODELS)


def run(model, batch=2, by_token=False):
    if hasattr(model, "single_transformer_blocks"):
        inputs = (noise(model, batch, *shape) for shape in ((80, 64), (70, 32), (32,), ()))
        return model(*inputs, 4 * noise(model, 80, 3), noise(model, 70, 3)).sample
    steps = 100 * noise(model, batch, *[72] * by_token).abs()
    return model(noise(model, batch, 16, 2, 12, 12), steps, noise(model, batch, 7, 32)).sample


def pair(name, device="cpu", dtype=torch.float32, **options):
    from quantops import hf

    torch.manual_seed(0)
    plain = MODELS[name]().eval()
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.detach().add_(torch.randn_like(parameter) / 8)
    plain.to(device, dtype)
    if options:
        quantops.nn.quantize_linears(plain, **options)
    hf.fuse(model := copy.deepcopy(plain))
    return plain, model


@each_model
@pytest.mark.parametrize("options", [{}, {"format": "nvfp4"}], ids=str)
@torch.no_grad()
def test_the_results_match(device, name, options):
    plain, model = pair(name, device, **options)
    for batch, by_token in ((1, False), (2, False), (2, True)):
        with OperatorsRun() as ran:
            output = run(model, batch, by_token)
        assert relative_error(output, run(plain, batch, by_token)) < ROUNDING
        fusions = (
            "layer_norm",
            "add_layer_norm",
            "residual_gate_add",
            "qk_norm_rope" if name == "flux" else "rope",
        )
        assert all(ran.counts[each] for each in fusions)
    for dtype in (torch.float16, torch.bfloat16):
        assert relative_error(run(model.to(dtype)), run(plain.to(dtype))) < 0.03


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_the_gradients_match(device, name):
    models = pair(name, device)
    for model in models:
        run(model).square().sum().backward()
    assert relative_error(*(next(model.parameters()).grad for model in models)) < 1e-4


@pytest.mark.parametrize("name", ["flux", "wan"])
@torch.no_grad()
def test_a_hook_on_any_module_takes_effect(name):
    def scaled(module, args, output):
        return (1.5 * output[0], *output[1:]) if isinstance(output, tuple) else 1.5 * output

    plain, model = pair(name)
    for path, module in plain.named_modules():
        if "blocks.0" in path or path in ("pos_embed", "rope"):
            with (
                module.register_forward_hook(scaled),
                model.get_submodule(path).register_forward_hook(scaled),
            ):
                assert relative_error(run(model), run(plain)) < ROUNDING, path


@torch.inference_mode()
def test_tables_that_are_changed_in_place_take_effect():
    models = pair("flux")
    for model in models:
        model.pos_embed.register_forward_hook(lambda _, args, tables: (tables[0].mul_(2), tables[1]))
    assert relative_error(*map(run, models)) < ROUNDING


@torch.no_grad()
def test_adapters_processors_and_caches_still_work():
    from diffusers.hooks import FirstBlockCacheConfig
    from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
    from peft import LoraConfig

    class Doubling(FluxAttnProcessor):
        def __call__(self, *args):
            return 2 * super().__call__(*args)

    changes = [
        lambda model: model.add_adapter(
            LoraConfig(target_modules=["to_k", "proj_out"], init_lora_weights=False)
        ),
        lambda model: model.single_transformer_blocks[1].attn.set_processor(Doubling()),
        lambda model: model.fuse_qkv_projections(),
        lambda model: model.enable_cache(FirstBlockCacheConfig()),
    ]
    for change in changes:
        outputs = []
        for model in pair("flux"):
            torch.manual_seed(0)
            change(model)
            with model.cache_context("cond"):
                outputs.append(run(model))
        assert relative_error(*outputs) < ROUNDING


@pytest.mark.parametrize("name", ["flux", "wan"])
@pytest.mark.parametrize("options", [{"group_size": -1}, {"tile_rows": 128}], ids=str)
@torch.no_grad()
def test_fp8_inputs_are_quantized_by_the_operator_before(device, fp8_products, name, options):
    plain, model = pair(name, device, torch.bfloat16, format="fp8", activations="fp8", **options)
    with OperatorsRun() as ran:
        output = run(model, 1)
    assert all(ran.counts[f"{each}_quantize"] for each in ("layer_norm", "add_layer_norm", "act"))
    assert relative_error(output, run(plain, 1)) < 0.05
