"""A quantized layer's `weight` reads as the decoded values, and refuses every write."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.asserts import assert_same_bytes

from .models import each_format, quantized_mlp

each_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
READS = """
    w + 0
    w.data
    w.detach()
    w.T
    w[3]
    w[2:5, 1::2].t()[1]
    w[torch.tensor([4, 1])]
    w.reshape(-1)
    w.T.reshape(-1)
    w.view(torch.int16)
    w.chunk(2)[1]
    w.float().mul_(2)
    w.clone().mul_(2)
    w.T.contiguous().mul_(2)
    w.to(w.device).cpu()
    w.abs().max()
    w @ w.T
    torch.cat([w, w.data])
    torch.zeros_like(w).copy_(w)
    w.new_ones(2)
    torch.tensor(w.tolist())
    torch.tensor(w[1, 2].item())
    torch.tensor(w.view(torch.int16).numpy(force=True))
    functional.linear(w[:2], w[:5].clone(), w[0, :5])
    functional.linear(w[:2].clone(), w[:5])
    functional.embedding(torch.tensor([1], device=w.device), w)
    torch.tensor(float(f"{w[1, 2]:.3f}"))
    copy.deepcopy(w)
    pickle.loads(pickle.dumps(w))
"""
WRITES = """
    layer.weight = nn.Parameter(new)
    layer.weight = new
    layer.weight = model[2].weight
    layer.register_parameter("weight", nn.Parameter(new))
    layer.reset_parameters()
    w.data = new
    w.data += 1
    w.data.copy_(new)
    w.data[0] = 1
    w[0] = 1
    w[:] = new
    w[0][1] = 1
    w[new > 0] = 1
    w.T.data = new.T
    w.detach().zero_()
    w.T[0].mul_(2)
    w.view(-1)[3:].fill_(1)
    w.reshape(-1).zero_()
    w.contiguous().zero_()
    w.to(w.dtype).zero_()
    w.chunk(2)[0].zero_()
    w.unbind()[0].zero_()
    w.diagonal().zero_()
    w.as_strided((2,), (1,)).zero_()
    w.t_()
    w.set_(new)
    w.apply_(abs)
    torch.add(new, 1, out=w)
    torch._foreach_mul_([w], 2)
    nn.init.normal_(w)
    nn.init.zeros_(w)
    w.requires_grad = True
    w.requires_grad_()
"""


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


@each_format
def test_it_is_a_tensor_like_the_one_it_replaced(device, options):
    weight = quantized_mlp(device, options)[0][0].weight
    assert isinstance(weight, torch.Tensor) and type(weight.dequantize()) is torch.Tensor
    assert (weight.shape, weight.dtype, weight.device.type) == ((128, 64), torch.bfloat16, device)
    assert_same_bytes(weight.dequantize(torch.float32), weight.quantized.dequantize(torch.float32))


@each_mode
def test_reads_see_the_decoded_values(device, mode):
    weight = quantized_mlp(device, {"format": "nvfp4"})[0][0].weight
    names = {"torch": torch, "functional": functional, "copy": copy, "pickle": pickle}
    for read in lines(READS):
        with mode():
            actual, expected = (eval(read, names | {"w": w}).clone() for w in (weight, weight.dequantize()))
        assert_same_bytes(actual, expected, read)


@each_mode
def test_writes_raise(device, mode):
    model, _ = quantized_mlp(device, {"format": "nvfp4"})
    before = model[0].weight.dequantize()
    names = {"torch": torch, "nn": nn, "model": model, "layer": model[0], "new": torch.ones_like(before)}
    for write in lines(WRITES):
        with mode(), pytest.raises(RuntimeError, match=r"cannot be written.*dequantize\(\)"):
            exec(write, names | {"w": model[0].weight})  # noqa: S102 (the lines above)
            pytest.fail(f"{write} did not raise")
    assert_same_bytes(model[0].weight.dequantize(), before)


def test_a_float_layer_can_take_its_data(device):
    weight, layer = quantized_mlp(device, {"format": "int8"})[0][0].weight, nn.Linear(64, 128, device=device)
    layer.weight.data = weight.data
    assert_same_bytes(layer.weight.detach(), weight.dequantize())
    layer.weight.data = weight[3:9]
    assert_same_bytes(layer.weight.detach(), weight.dequantize()[3:9])


def test_other_libraries_get_no_memory_to_write_to():
    weight = quantized_mlp("cpu", {"format": "int8"})[0].float()[0].weight
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    for share in (lambda: torch.from_dlpack(weight), weight.data_ptr):
        with pytest.raises(RuntimeError, match="no memory of its own"):
            share()


@each_format
def test_functional_linear_runs_our_kernel(device, options):
    model, x = quantized_mlp(device, options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = functional.linear(x, weight=model[0].weight, bias=model[0].bias)
    assert "quantops::linear" in {event.name for event in profile.events()}
    assert torch.equal(actual, model[0](x))


class Reader(nn.Module):
    """Uses a layer's weight as T5, Mamba and attention modules do."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        x = x.to(self.layer.weight.dtype)
        return (
            functional.linear(x, self.layer.weight),
            self.layer.weight @ x.T,
            x @ self.layer.weight.data[:8].T,
        )


@each_format
def test_a_module_that_reads_it_compiles_exports_and_has_gradients(device, options):
    model, x = quantized_mlp(device, options)
    reader, x = Reader(model[0]), x.requires_grad_()

    def results(run):
        outputs = run(x)
        return [*outputs, *(torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in outputs)]

    expected = results(reader)
    torch.testing.assert_close(expected[-1], model[0].weight.dequantize()[:8].sum(0).expand(3, -1))
    torch.compiler.reset()
    for run in (
        torch.compile(reader, fullgraph=True, backend="aot_eager"),
        torch.export.export(reader, (x,)).module(),
        torch.export.export(reader, (x,), strict=True).module(),
    ):
        assert all(map(torch.equal, results(run), expected))


class Writer(Reader):
    def forward(self, x):
        self.layer.weight[0].mul_(2)
        return self.layer(x)


def test_a_write_raises_in_compiled_and_exported_code():
    model, x = quantized_mlp("cpu", {"format": "int8"})
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="cannot be written"):
        torch.compile(Writer(model[0]), backend="aot_eager")(x)
    with pytest.raises(RuntimeError, match="cannot be written"):
        torch.export.export(Writer(model[0]), (x,))
