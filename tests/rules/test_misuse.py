"""Misuse raises a clear error before anything is written; absurd but valid arguments work."""

import pytest
import torch

import quantops
from tests.oracle.groups import ALL_FORMATS, FORMATS
from tests.support import data
from tests.support.asserts import assert_same_results
from tests.support.calls import call as make_call
from tests.support.calls import check
from tests.support.catalog import E4M3, E5M2, E8M0, ELEMENTWISE, NORMS, SAMPLES
from tests.support.convert import as_bits, to_numpy
from tests.support.formats import ACTIVATIONS, GATED_ACTIVATIONS, LAYOUTS
from tests.support.misuse import assert_out_refused, assert_refused, bad_buffers, bad_inputs, raises_naming

NAN = float("nan")
BY_NAME = {str(sample): sample for sample in SAMPLES}

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)


def samples_taking(*names):
    return [sample for sample in SAMPLES if set(names) & sample.call(rows=1, width=32).arguments.keys()]


@each_sample
def test_wrong_dtype_shape_or_device_of_an_input(device, sample):
    call = sample.call(device)
    for name, tensor in bad_inputs(call):
        assert_refused(call, name, **{name: tensor})


@each_sample
def test_wrong_or_self_overlapping_buffer(device, sample):
    call = sample.call(device)
    for name, buffers in bad_buffers(call):
        assert_out_refused(call, name, buffers)


def carve(arena, like, start):
    size = like.numel() * like.element_size()
    return arena[start : start + size].view(like.dtype).view(like.shape)


@each_sample
def test_buffer_that_overlaps_an_input_or_another_buffer(device, sample):
    call = sample.call(device)
    right = dict(zip(call.result_names, call.run(), strict=True))
    for written, buffer in right.items():
        for other, tensor in (call.inputs | right).items():
            if other == written:
                continue
            # The buffer starts in the other tensor's last eight bytes.
            arena = torch.ones(2**17, dtype=torch.uint8, device=device)
            start = (tensor.numel() * tensor.element_size() - 1) // 8 * 8
            tensors = (
                call.inputs | right | {other: carve(arena, tensor, 0), written: carve(arena, buffer, start)}
            )
            with raises_naming(call.operator, f"{written}|{other}"):
                call.replace(**{k: tensors[k] for k in call.inputs}).run_out([tensors[k] for k in right])
                pytest.fail(f"{written} may overlap {other}")
            assert (arena == 1).all()


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.operator in (*ELEMENTWISE, *NORMS)], ids=str)
def test_output_that_is_an_input_transposed(device, sample):
    call = sample.call(device, rows=32, width=32)
    x, before = call.args[0], to_numpy(call.args[0])
    with raises_naming(call.operator, "output"):
        call.run_out([x.mT, *call.run()[1:]])
    assert_same_results([x], [before])


@pytest.mark.parametrize("sample", samples_taking("format", "activation", "scale_rule"), ids=str)
def test_unknown_names_get_the_list_of_known_ones(device, sample):
    call = sample.call(device)
    known = {
        "format": FORMATS if sample.operator.endswith("_quantize") else ALL_FORMATS,
        "layout": LAYOUTS,
        "activation": GATED_ACTIVATIONS if "mul" in sample.operator else ACTIVATIONS,
        "scale_rule": ALL_FORMATS[call.arguments.get("format", "fp8")].rules,
    }
    for name in known.keys() & call.arguments.keys():
        for unknown in ("", "bogus"):
            assert_refused(call, name, **{name: unknown})
        with pytest.raises(RuntimeError, match="bogus") as error:
            call.replace(**{name: "bogus"}).run()
        assert all(choice in str(error.value) for choice in known[name]), error.value


@pytest.mark.parametrize(
    "sample", samples_taking("eps", "limit", "group_size", "expert_step", "tile_rows"), ids=str
)
def test_numbers_out_of_range(device, sample):
    call = sample.call(device)
    sizes, reals = (0, -2, -(2**63)), (-1e-6, NAN, -float("inf"))
    bad = {"eps": reals, "limit": reals, "group_size": sizes, "tile_rows": sizes, "tile_cols": sizes}
    if call.arguments.get("expert_ids") is not None:
        bad["expert_step"] = sizes
    for name in bad.keys() & call.arguments.keys():
        for value in bad[name]:
            assert_refused(call, name, **{name: value})


@pytest.mark.parametrize("sample", samples_taking("out_dtype", "scale_dtype"), ids=str)
def test_python_functions_take_nothing_else_for_a_dtype(sample):
    arguments = sample.call().arguments
    for name in {"out_dtype", "scale_dtype"} & arguments.keys():
        # Torch numbers uint8 0, int8 1 and float32 6.
        for value in (torch.tensor(0), torch.tensor([1]), torch.tensor(6.0), 6, True):
            with raises_naming(sample.operator, f"{name} to be a torch.dtype"):
                getattr(quantops, sample.operator)(**arguments | {name: value})


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


SGLANG, I32, F32 = "per_token_group_quant_8bit", torch.int32, torch.float32
# For each sample: the argument that the error must name, and the changes that make the call invalid.
UNFIT = {
    f"{SGLANG}-fp8": [
        ("fp8_min", {"fp8_min": 1.0}),
        ("fp8_min", {"fp8_min": NAN}),
        ("fp8_max", {"fp8_max": 0.0}),
        ("fp8_max", {"fp8_max": NAN}),
        ("group_size", {"group_size": -1}),
        ("input", {"input": ones()}),
    ],
    f"{SGLANG}-e5m2_packed": [("output_s|scale_ue8m0", {"scale_ue8m0": False})],
    "per_token_group_quant-fp8": [
        ("out_dtype", {"out_dtype": E5M2}),
        ("silu_and_mul_mode", {"silu_and_mul_mode": "fast"}),
        ("input", {"input": ones(6, 513), "fuse_silu_and_mul": True}),
        ("input", {"input": ones(256), "column_major_scales": True}),
        ("masked_m", {"masked_m": ones(6, dtype=I32)}),
    ],
    "per_token_group_quant-masked": [("sorted_token_ids", {"sorted_token_ids": ones(18, dtype=I32)})],
    "per_token_group_quant-sorted_int8": [
        ("num_tokens_post_padded", {"num_tokens_post_padded": None}),
        ("sorted_token_ids", {"sorted_token_ids": ones(5, dtype=I32)}),
    ],
    "silu_and_mul-plain": [("input", {"input": ones(6, 511)}), ("input", {"input": ones()})],
    "silu_and_mul-expert_ids": [("expert_ids", {"expert_ids": ones(5, dtype=I32)})],
    "gelu_tanh_and_mul-expert_step": [("expert_ids", {"expert_ids": ones(2, dtype=I32)})],
    "residual_gate_add-channel_gate": [
        ("update", {"update": ones(6, 256, dtype=torch.float16)}),
        ("update", {"update": ones(1, 256)}),
        ("gate", {"gate": ones(256, dtype=torch.float16)}),
        ("gate", {"gate": ones(2, 6, 256)}),
    ],
    "fp4_quantize-nvfp4": [
        ("globalScale", {"globalScale": None}),
        ("globalScale", {"globalScale": ones(1)}),
        ("globalScale", {"globalScale": ones(5, dtype=F32)}),
        ("sfVecSize", {"sfVecSize": 32}),
        ("sfVecSize", {"sfVecSize": 0}),
        ("sfVecSize", {"sfUseUE8M0": True}),
        ("input", {"input": ones(256)}),
        ("input", {"input": ones(6, 250)}),
        ("input", {"input": ones(6, 256, dtype=E5M2)}),
    ],
    "fp4_dequantize-nvfp4": [
        ("globalScale", {"globalScale": None}),
        ("globalScale", {"globalScale": ones(5, dtype=F32)}),
        ("sfVecSize", {"sfVecSize": 32}),
        ("sfVecSize", {"sfUseUE8M0": True}),
        ("scale", {"isSfSwizzledLayout": False}),
        ("q", {"q": ones(dtype=torch.uint8)}),
        ("out_dtype", {"out_dtype": torch.int8}),
    ],
    "calculate_nvfp4_global_scale-plain": [
        ("input", {"input": ones(256)}),
        ("input", {"input": ones(1, 1, 6, 256)}),
        ("tokensPerBatch", {"tokensPerBatch": ones(6, dtype=I32)}),
    ],
    "quantize-fp8": [
        ("offset", {"offset": ones(1, dtype=I32)}),
        ("out_dtype", {"out_dtype": I32}),
        ("scale", {"scale": ones(2, 1, 1)}),
    ],
    "quantize-int8_rows": [("offset", {"offset": ones(1, dtype=F32)})],
    "dequantize-fp8": [("offset", {"offset": ones(1, dtype=I32)}), ("out_dtype", {"out_dtype": torch.int8})],
    "dynamic_quantize_symmetric-rows": [
        *(("dims", {"dims": dims}) for dims in ([1, 1], [1, -1], [2], [-3], [2**62], [-(2**63)], [0, 1, 0])),
        ("out_dtype", {"out_dtype": torch.uint8}),
        ("scale_dtype", {"scale_dtype": torch.float64}),
    ],
    "dynamic_quantize_asymmetric-rows": [("dims", {"dims": [0, -2]}), ("out_dtype", {"out_dtype": E4M3})],
    "dynamic_quantize_mxfp4-per_row": [
        ("scale_dtype", {"scale_dtype": F32}),
        ("group_size", {"group_size": -1}),
    ],
    "quantize_groups-fp8": [
        ("layout", {"layout": "swizzled"}),
        ("layout|scale_rule", {"layout": "packed_tma"}),
        ("scale_rule", {"scale_rule": "floor"}),
        ("global_scale", {"global_scale": ones(1, dtype=F32)}),
        ("x|layout", {"x": ones(256), "layout": "column"}),
        ("x", {"x": ones()}),
        ("x", {"x": ones(6, 256, dtype=E4M3)}),
    ],
    "quantize_groups-mxfp4": [
        ("x", {"x": ones(6, 255)}),
        ("group_size", {"group_size": 16}),
        ("group_size", {"group_size": -1}),
        ("scale_rule", {"scale_rule": "exact"}),
    ],
    "quantize_groups-nvfp4_swizzled": [
        ("group_size", {"group_size": 32}),
        ("layout|scale_rule", {"layout": "packed_tma"}),
        ("scale_rule", {"scale_rule": "ceil"}),
    ],
    "dequantize_groups-fp8": [
        ("q", {"format": "int8"}),
        ("scale", {"group_size": 64}),
        ("scale", {"scale": ones(6, 2, dtype=E4M3)}),
        ("out_dtype", {"out_dtype": torch.float64}),
    ],
    "dequantize_groups-nvfp4_swizzled": [
        ("scale", {"layout": "row"}),
        ("scale", {"scale": ones(2048, dtype=E8M0)}),
    ],
    "quantize_tiles-plain": [("x", {"x": ones(256)}), ("scale_rule", {"scale_rule": "floor"})],
    "dequantize_tiles-plain": [("scale", {"tile_cols": 64}), ("q", {"q": ones(6, 256, dtype=torch.int8)})],
    "act-gelu": [("activation", {"activation": "swiglu_oai"})],
    "act_and_mul-swiglu_oai": [
        ("activation", {"activation": "relu2"}),
        ("round_activation", {"round_activation": True}),
        ("row_counts|x", {"row_counts": ones(6, dtype=I32)}),
    ],
    "act_and_mul_quantize-silu_fp8": [("x", {"x": ones(6, 510), "format": "nvfp4"})],
    "rms_norm-plain": [
        ("weight", {"weight": ones(256, dtype=torch.float16)}),
        ("weight", {"weight": ones(6, 256)}),
    ],
    "rms_norm-output_gate": [
        ("output_gate", {"output_gate": ones(256)}),
        ("output_gate", {"output_gate": ones(6, 256, dtype=F32)}),
        ("output_activation", {"output_activation": "gelu"}),
        ("output_activation", {"output_gate": None, "output_activation": ""}),
    ],
    "add_rms_norm-plain": [
        ("residual", {"residual": ones(6, 256, dtype=torch.float16)}),
        ("residual", {"residual": ones(256)}),
        ("residual", {"x": ones(6, 256, dtype=F32), "weight": None}),
        ("gate", {"gate": ones(256, dtype=torch.float16)}),
        ("gate", {"gate": ones(2, 6, 256)}),
    ],
    "layer_norm-affine": [
        ("bias", {"bias": ones(256, dtype=torch.float16)}),
        ("bias", {"bias": ones(6, 256)}),
        ("bias", {"bias": ones(1)}),
        ("weight", {"weight": ones(256, 1)}),
        ("weight_offset", {"weight": None, "weight_offset": 1.0}),
        *(("weight_offset", {"weight_offset": value}) for value in (NAN, float("inf"), -1e39)),
    ],
    "layer_norm-modulated": [
        ("mod_scale", {"mod_scale": ones(3, 256)}),
        ("mod_scale", {"mod_scale": ones(256, dtype=torch.float16)}),
        ("mod_shift", {"mod_shift": ones(2, 3, 1, 256)}),
    ],
    "quantize_groups-static": [
        ("static_scale", {"static_scale": ones(2)}),
        ("static_scale", {"static_scale": ones(0)}),
        ("static_scale", {"static_scale": ones(1, dtype=I32)}),
        *(("static_scale", {"format": format}) for format in ("mxfp8", "mxfp4", "nvfp4")),
        *(("static_scale", {"group_size": size}) for size in (64, -1)),
        ("static_scale", {"layout": "column"}),
        ("static_scale", {"scale_rule": "ceil"}),
    ],
    "dequantize_groups-static": [("scale", {"format": "mxfp8"}), ("scale", {"scale": ones(dtype=I32)})],
    "act_and_mul-up": [
        ("up", {"up": ones(6, 256, dtype=F32)}),
        ("up", {"up": ones(1, 256)}),
        ("up", {"up": ones(6, 128)}),
    ],
    "rope-positions": [
        ("q", {"q": ones(256)}),
        ("k", {"k": ones(6, 2, 256, dtype=F32)}),
        ("k", {"k": ones(5, 2, 256)}),
        ("k", {"k": ones(6, 256)}),
        ("cos", {"cos": ones(5, 129), "sin": ones(5, 129)}),
        ("cos", {"cos": ones(128), "sin": ones(128)}),
        ("cos", {"cos": ones(5, 128, dtype=torch.float16)}),
        ("cos", {"positions": None}),
        ("sin", {"sin": ones(5, 64)}),
        ("sin", {"sin": ones(4, 128)}),
        ("positions", {"positions": ones(5, dtype=I32)}),
        ("positions", {"positions": ones(6, 4, dtype=I32)}),
        ("positions", {"positions": ones(6, dtype=torch.int16)}),
    ],
    "qk_norm_rope-positions": [
        ("q_weight", {"q_weight": ones(4, 256)}),
        ("k_weight", {"k_weight": ones(256, dtype=torch.float16)}),
        ("weight_offset", {"weight_offset": NAN}),
    ],
}


@pytest.mark.parametrize(
    ("name", "argument", "changes"),
    [
        pytest.param(name, *case, id=f"{name}-{i}")
        for name, cases in UNFIT.items()
        for i, case in enumerate(cases)
    ],
)
def test_arguments_that_do_not_fit(device, name, argument, changes):
    def moved(value):
        return as_bits(value).to(device).view(value.dtype) if isinstance(value, torch.Tensor) else value

    assert_refused(BY_NAME[name].call(device), argument, **{k: moved(v) for k, v in changes.items()})


@pytest.mark.parametrize("size", [2**31, 2**32 + 1, 2**62, 2**63 - 1])
def test_absurd_sizes_give_the_right_result(device, size):
    x = data.noise((5, 200), torch.bfloat16, device)
    check("dequantize_groups", *check("quantize_groups", x, "fp8", size), "fp8", size)
    check("dequantize_groups", *check("dynamic_quantize_mxfp4", x, size), "mxfp4", size)
    check("dynamic_quantize_mxfp4", x, size, True)
    check("rms_norm_quantize", x, x[0], 1e-6, "int8", size)
    for tile in ((size, size), (size, 3), (2, size)):
        check("dequantize_tiles", *check("quantize_tiles", x, *tile), *tile)
    for expert in (-1, 0):
        check("silu_and_mul", x, torch.tensor([expert], device=device), size)
    buffers = torch.empty_like(x, dtype=E4M3), torch.empty(5, 1, device=device)
    make_call(SGLANG, x, *buffers, size, 1e-10, -448.0, 448.0).check_out()


def test_many_dimensions(device):
    x = data.noise((2,) * 11 + (4,), torch.bfloat16, device).permute(*range(10, -1, -1), 11)
    check("quantize_groups", x, "fp8")
    check("residual_gate_add", x, x, x[(slice(0, 1), slice(None)) * 6])
    check("quantize", x, x[(slice(None), slice(0, 1)) * 6].abs())
    check("dynamic_quantize_asymmetric", x, list(range(0, 12, 2)))


def test_absurdly_many_empty_rows(device):
    x = torch.empty(2**40, 0, device=device)
    assert torch.ops.quantops.relu2(x).shape == x.shape
    assert torch.ops.quantops.rms_norm(x, x[0], 1e-6).shape == x.shape
    assert torch.ops.quantops.quantize_groups(x, "fp8")[1].shape == x.shape


@each_sample
def test_lazily_negated_inputs_are_read_with_their_sign(device, sample):
    call = sample.call(device)
    for name, tensor in call.inputs.items():
        if tensor.dtype in data.FLOAT_DTYPES:
            call.verify(call.replace(**{name: torch._neg_view(-tensor)}).run())


@pytest.mark.parametrize("name", ["relu2-plain", "calculate_nvfp4_global_scale-plain", "rms_norm-plain"])
def test_a_lazily_negated_buffer_is_right_or_refused(device, name):
    call = BY_NAME[name].call(device)
    buffer = torch._neg_view(torch.zeros_like(call.run()[0]))
    try:
        call.run_out([buffer])
    except RuntimeError:
        assert (buffer == 0).all()
    else:
        call.verify(buffer)


@each_sample
def test_sparse_inputs_are_refused(device, sample):
    call = sample.call(device)
    for name, tensor in call.inputs.items():
        if tensor.dtype in data.FLOAT_DTYPES:
            with pytest.raises(RuntimeError, match=r"(?i)sparse"):
                call.replace(**{name: tensor.to_sparse()}).run()
