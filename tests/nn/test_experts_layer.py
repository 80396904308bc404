"""`quantops.nn.Experts`, and the stacks of `Quantized` that it is made from."""

import copy
import io
from dataclasses import replace

import pytest
import torch

import quantops
from quantops import Quantized
from tests.deploy import torchscript
from tests.support.asserts import assert_same_bytes, assert_same_results, relative_error

from .models import each_format
from .test_linear_layer import reassigned, stored, unpickled

EXPERTS, WIDTH, INNER = 4, 64, 32
NVFP4 = {"format": "nvfp4"}


def stack(device="cpu", rows=2 * INNER, columns=WIDTH):
    sizes = torch.logspace(-1.5, -0.5, EXPERTS).view(-1, 1, 1)
    return (torch.randn(EXPERTS, rows, columns) * sizes).to(device)


def experts(device="cpu", options=NVFP4, activation="swiglu_oai", limit=2, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    stacks = stack(device).to(dtype), stack(device, WIDTH, INNER).to(dtype)
    biases = (torch.randn(each.shape[:2]).to(each).requires_grad_() for each in stacks)
    quantized = (Quantized.from_float(each, **options) for each in stacks)
    return quantops.nn.Experts(*quantized, activation, limit, *biases)


def routed(device="cpu", tokens=5, dtype=torch.bfloat16):
    """Some indices name no expert, and some tokens name one twice."""
    torch.manual_seed(tokens)
    indices = torch.randint(-1, EXPERTS + 1, (tokens, 3))
    return torch.randn(tokens, WIDTH).to(device, dtype), indices.to(device), torch.rand(tokens, 3).to(device)


def by_hand(layer, hidden, indices, weights):
    def project(stack, expert, x):
        return x @ stack.weight.dequantize(torch.float32)[expert].T + stack.bias[expert].float()

    total = 0
    for expert in range(EXPERTS):
        inner = quantops.act_and_mul(
            project(layer.gate_up, expert, hidden.float()), layer.activation, layer.limit
        )
        total += project(layer.down, expert, inner) * (weights * (indices == expert)).sum(1, keepdim=True)
    return total


def assert_indexing_keeps_the_values(weight):
    whole = weight.dequantize()
    for index in (0, -1, torch.tensor(2), slice(1, 3), slice(None, None, 2)):
        assert weight[index].layout == weight.layout
        assert_same_bytes(weight[index].dequantize(), whole[index])


@each_format
def test_a_stack_holds_each_matrix_as_it_would_be_alone(device, options):
    values = stack(device, 40, 104).mT.contiguous().mT
    values[1, 3, 5] = torch.inf
    weight = Quantized.from_float(values, **options)
    assert_indexing_keeps_the_values(weight)
    for part, matrix in zip(weight, values, strict=True):
        alone = Quantized.from_float(matrix, **options)
        assert_same_results([part.q, part.scale], [alone.q, alone.scale])
        assert_same_bytes(part.dequantize(), alone.dequantize())
    assert weight[2].q.data_ptr() == weight.q[2].data_ptr()


@pytest.mark.parametrize(
    ("format", "layout"),
    [("nvfp4", "swizzled"), ("mxfp4", "swizzled_batched"), ("fp8", "column_tma"), ("fp8", "packed_tma")],
)
def test_indexing_keeps_the_layout(device, format, layout):
    rule = "ceil" if layout == "packed_tma" else None
    assert_indexing_keeps_the_values(Quantized.from_float(stack(device, 10), format, None, layout, rule))


def unusual_stacks():
    """Forms of scales that decoders take, and that `from_float` does not make."""
    torch.manual_seed(0)
    nvfp4, int4, int8 = (
        Quantized.from_float(stack(), *each) for each in [["nvfp4"], ["int4", 32], ["int8", -1]]
    )
    for shape in ((), (1, 1, 1), (2 * INNER, 1), (EXPERTS, 2 * INNER), (EXPERTS * 2 * INNER,)):
        yield replace(nvfp4, global_scale=nvfp4.global_scale.amin() * (1 + torch.rand(shape)))
    yield replace(int4, zero_point=torch.randint(16, int4.scale.shape, dtype=torch.uint8))
    yield replace(int4, scale=int4.scale.flatten())
    yield replace(int8, scale=int8.scale.squeeze(-1))
    yield replace(int8, scale=int8.scale.amin())
    yield replace(int4, scale=int4.scale.amin(), zero_point=torch.tensor(7, dtype=torch.uint8))
    yield replace(mxfp4 := Quantized.from_float(stack(), "mxfp4"), scale=mxfp4.scale[0, 0])


def test_indexing_and_the_layer_take_every_form_of_scale():
    down, inputs = Quantized.from_float(stack("cpu", WIDTH, INNER), "int8"), routed(dtype=torch.float32)
    for weight in unusual_stacks():
        assert_indexing_keeps_the_values(weight)
        layer = quantops.nn.Experts(weight, down, "silu", None, *torch.zeros(2, EXPERTS, WIDTH))
        assert_same_bytes(layer.gate_up.weight.dequantize(), weight.dequantize())
        assert relative_error(layer(*inputs), by_hand(layer, *inputs)) < 1e-5


def test_only_a_stacks_first_dimension_is_indexed():
    weight = Quantized.from_float(stack(), "int8")
    with pytest.raises(RuntimeError, match=r"a stack of \[E, N, K\] to index, got \[64, 64\]"):
        weight[0][0]
    with pytest.raises(TypeError, match="an integer or a slice, got tuple"):
        weight[:, 0]
    with pytest.raises(IndexError):
        weight[EXPERTS]


@each_format
@pytest.mark.parametrize(("activation", "limit"), [("silu", None), ("swiglu_oai", 2)])
def test_it_is_a_weighted_sum_of_mlps_with_their_gradients(device, options, activation, limit):
    layer = experts(device, options, activation, limit, dtype=torch.float32)
    hidden, indices, weights = routed(device, dtype=torch.float32)
    leaves = hidden.requires_grad_(), weights.requires_grad_(), layer.gate_up.bias, layer.down.bias
    results = layer(hidden, indices, weights), by_hand(layer, hidden, indices, weights)
    gradients = (torch.autograd.grad(each.square().sum(), leaves) for each in results)
    for ours, theirs in (results, *zip(*gradients, strict=True)):
        assert relative_error(ours, theirs) < 1e-5
    assert layer(*routed(device, 0, torch.float32)).shape == (0, WIDTH)


@pytest.mark.parametrize("options", [NVFP4, {"format": "int4", "group_size": 32}], ids=str)
@torch.no_grad()
def test_it_compiles_whole_exports_and_scripts(device, options):
    layer, file = experts(device, options, limit=2 if options is NVFP4 else None), io.BytesIO()
    tokens = {0: torch.export.Dim("tokens")}
    torch.export.save(torch.export.export(layer, routed(device), dynamic_shapes=(tokens,) * 3), file)
    torch.compiler.reset()
    for run in (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        torch.export.load(file).module(),
        torchscript.script(layer),
        torchscript.trace(layer, routed(device)),
        torch.fx.symbolic_trace(layer),
    ):
        for inputs in (routed(device), routed(device, 9)):
            assert_same_bytes(run(*inputs), layer(*inputs))


@each_format
@torch.no_grad()
def test_it_survives_a_state_dict_a_pickle_and_a_copy(device, options):
    layer, other, inputs = experts(device, options), experts(device, options, seed=1), routed(device)
    other.to("meta").to_empty(device=device).load_state_dict(layer.state_dict())
    for each in (other, copy.deepcopy(layer), unpickled(layer), reassigned(copy.deepcopy(layer))):
        assert_same_bytes(each(*inputs), layer(*inputs))
        trained = [name for name, p in each.requires_grad_().named_parameters() if p.requires_grad]
        assert trained == ["gate_up.bias", "down.bias"]


def test_its_state_has_the_keys_of_two_linear_layers_and_is_its_own():
    weights = [each.weight.quantized for each in experts().children()]
    expected, layer = [each.dequantize() for each in weights], quantops.nn.Experts(*weights)
    names = [f"{part}.{name}" for part in ("gate_up", "down") for name in ("q", "scale", "global_scale")]
    assert list(layer.state_dict()) == names
    layer.load_state_dict(experts(seed=1).state_dict(), strict=False)
    assert_same_results([each.dequantize() for each in weights], expected)


@each_format
def test_casts_keep_the_stored_bytes(device, options):
    layer = experts("cpu", options)
    moved = copy.deepcopy(layer).to(device, torch.float16)
    for each in (moved, copy.deepcopy(layer).type(torch.float32)):
        assert_same_results(stored(each), stored(layer))
    assert moved.down.bias.dtype == moved.down.weight.dtype == torch.float16
    assert relative_error(moved(*routed(device, dtype=torch.float16)).cpu(), layer(*routed())) < 0.03


def test_what_would_change_the_weights_raises():
    layer = experts(options={"format": "fp8"})
    with pytest.raises(RuntimeError, match=r"gate_up\.q to be torch\.float8_e4m3fn"):
        layer.load_state_dict(experts(options={"format": "int8"}).state_dict())
    with pytest.raises(RuntimeError, match="cannot be written"):
        layer.down.weight[0] = 0
    layer.down.scale.data = layer.down.scale.data.bfloat16()
    with pytest.raises(RuntimeError, match=r"were cast from .* to .*bfloat16"):
        layer(*routed())


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_it_follows_autocast(device, cast):
    layer = experts(device, dtype=torch.float32)
    hidden, indices, weights = routed(device, dtype=torch.float32)
    weights = weights.bfloat16()
    with torch.autocast(device, cast):
        actual, scripted = (each(hidden, indices, weights) for each in (layer, torchscript.script(layer)))
    assert actual.dtype == cast and relative_error(actual, layer(hidden, indices, weights)) < 0.02
    assert_same_bytes(scripted, actual)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"down": torch.ones(4, 64, 32)}, TypeError, "down to be a Quantized, got Tensor"),
        (
            {"down": Quantized.empty((3, 64, 32), "int8")},
            RuntimeError,
            r"got \[4, 64, 64\] and \[3, 64, 32\]",
        ),
        ({"gate_up": Quantized.empty((64, 64), "int8")}, RuntimeError, r"gate_up of \[E, 2 \* I, width\]"),
        ({"down_bias": torch.ones(64)}, RuntimeError, r"down_bias to be \[4, 64\], got \[64\]"),
        ({"activation": "relu2"}, RuntimeError, "activation"),
        ({"limit": -1}, RuntimeError, "limit"),
    ],
)
def test_wrong_arguments_raise_at_once(changes, error, message):
    stacks = {name: child.weight.quantized for name, child in experts().named_children()}
    with pytest.raises(error, match=message):
        quantops.nn.Experts(**stacks | changes)
