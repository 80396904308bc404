"""Every operator takes any strides and offsets, defines every byte and writes nowhere else."""

import math
import mmap
import re
from pathlib import Path

import pytest
import torch

from tests.oracle.layouts import COLUMN_LAYOUTS
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import GEMMS
from tests.support.calls import call as make_call
from tests.support.catalog import ELEMENTWISE, NORMS, SAMPLES, samples_of
from tests.support.convert import as_bits
from tests.support.memory import PLACEMENTS, Guarded, place, poison_allocator

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)
SIZES = ((torch.bfloat16, 256), (torch.float32, 96))


@each_sample
def test_each_input_in_each_placement(device, sample):
    for dtype, width in SIZES:
        call = sample.call(device, dtype, 5, width)
        expected = call.check()
        for name, tensor in call.inputs.items():
            for placement in PLACEMENTS[1:]:
                moved = call.replace(**{name: place(tensor, placement)})
                if sample.operator in GEMMS:  # the order of its sums follows the kernel that it takes
                    moved.check()
                else:
                    assert_same_results(moved.run(), expected, f"{moved} with {name} {placement}")


@each_sample
def test_each_buffer_in_each_placement(device, sample):
    for dtype, width in SIZES:
        call = sample.call(device, dtype, 5, width)
        expected = call.check_out()
        for position in range(len(expected)):
            for placement in PLACEMENTS:
                buffers = call.buffers()
                buffers[position] = call.buffers(placement)[position]
                results = call.check_out(buffers)
                if sample.operator not in GEMMS:
                    assert_same_results(results, expected, f"{call} into {placement}")


@each_sample
def test_expanded_inputs(device, sample):
    call = sample.call(device)
    for name, tensor in call.inputs.items():
        for dim in range(tensor.dim()):
            call.replace(**{name: tensor.narrow(dim, 0, 1).expand(tensor.shape)}).check()


@each_sample
def test_no_rows_and_no_columns(device, sample):
    for rows, width in ((0, 256), (3, 0), (0, 0)):
        call = sample.call(device, rows=rows, width=width)
        call.check()
        call.check_out()


@each_sample
def test_results_do_not_show_what_the_allocator_held(device, sample):
    call = sample.call(device, rows=5, width=96)
    sizes = [result.untyped_storage().nbytes() for result in call.check()]
    poison_allocator(device, sizes)
    call.check()


@each_sample
def test_meta_results_have_the_real_shapes_and_strides(device, sample):
    def describe(results):
        return [(result.shape, result.dtype, result.stride()) for result in results]

    call = sample.call(device, rows=5)
    meta = call.map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"))
    assert describe(meta.run()) == describe(call.run())
    assert meta.run_out(meta.run()) is None


@pytest.mark.parametrize("layout", COLUMN_LAYOUTS)
def test_storage_of_a_column_layout_covers_the_last_gap(device, layout):
    x = data.noise((3, 5, 640), torch.bfloat16, device)
    _, scale = make_call("quantize_groups", x, "fp8", 128, layout, "ceil").check()
    elements = scale.storage_offset() + scale.shape[0] * scale.shape[2] * scale.stride(2)
    assert scale.untyped_storage().nbytes() >= elements * scale.element_size()


@pytest.mark.parametrize("layout", ["column_tma", "packed_tma"])
@pytest.mark.parametrize("shape", [(1, 640), (3, 6, 640), (35, 138), (2, 3, 40000)], ids=str)
def test_gaps_are_zero_in_new_scales_and_untouched_in_buffers(device, layout, shape):
    x, rows = data.noise(shape, torch.bfloat16, device), shape[-2]
    ids = torch.full((x.numel() // shape[-1],), -1, device=device)
    rule = "ceil" if layout == "packed_tma" else None
    for format, size in (("fp8", None), ("int8", -1), ("mxfp8", None)):
        options = format, size, layout, rule
        for call in (
            make_call("quantize_groups", x, *options),
            make_call("act_quantize", x, "relu2", *options),
            make_call("act_and_mul_quantize", x, "silu", *options, expert_ids=ids),
            make_call("rms_norm_quantize", x, x.flatten()[: shape[-1]], 1e-6, *options),
        ):
            poison_allocator(device, [call.check()[1].untyped_storage().nbytes()])
            scale = as_bits(call.run()[1])
            assert (
                scale.as_strided((scale.numel() // rows, scale.stride(-1)), (scale.stride(-1), 1))[:, rows:]
                == 0
            ).all(), call
            call.check_out()


def test_aligned_row_strides_need_no_copy(device):
    calls = []
    for sample in SAMPLES:
        call = sample.call(device)
        wide = {
            k: place(v, "aligned_rows") for k, v in call.inputs.items() if v.dim() > 1 and v.shape[-1] >= 128
        }
        pairs = zip(call.buffers(), call.buffers("aligned_rows"), strict=True)
        buffers = [(b if b.tensor.dim() > 1 and b.tensor.shape[-1] >= 128 else a).tensor for a, b in pairs]
        calls.append((sample, call.replace(**wide), buffers))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        for sample, call, buffers in calls:
            with torch.profiler.record_function(str(sample)):
                call.run_out(buffers)
    assert sum(event.name.startswith("quantops::") for event in profile.events()) >= len(calls)
    copiers = set()
    for event in profile.events():
        if event.name == "aten::copy_" and math.prod(event.input_shapes[0]) >= 6 * 128:
            while event.cpu_parent is not None:
                event = event.cpu_parent
            copiers.add(event.name)
    # On some processors, even these few tokens go to torch's GEMM.
    copiers = {name for name in copiers if device == "cuda" or "linear-" not in name}
    # A kept axis between reduced ones has to be adjacent to the last, and converting is copying.
    assert copiers <= {"dynamic_quantize_asymmetric-axes", "convert_layout-to_swizzled"}


@pytest.mark.parametrize("sample", samples_of(*ELEMENTWISE, *NORMS), ids=str)
def test_output_may_be_exactly_an_input(device, sample):
    for placement in ("contiguous", "misaligned", "aligned_rows", "transposed"):
        call = sample.call(device)
        expected = call.check()
        like = expected[0].shape, expected[0].dtype
        for name in (name for name, tensor in call.inputs.items() if (tensor.shape, tensor.dtype) == like):
            both = place(call.arguments[name], placement)
            buffers = [both, *(torch.empty_like(result) for result in expected[1:])]
            call.replace(**{name: both}).run_out(buffers)
            assert_same_results(buffers, expected, f"{call} into its {placement} {name}")


def test_column_slices_of_one_buffer(device):
    x, weight = data.noise((5, 256), torch.bfloat16, device), data.noise((256,), torch.bfloat16, device)
    wide = Guarded((5, 1024), torch.bfloat16, device)
    first, second, third, fourth = wide.tensor.split(256, dim=1)
    first.copy_(x)
    third.copy_(x.flip(0))
    for call, buffers in (
        (make_call("add_rms_norm", first, third, weight, 1e-6), (second, fourth)),
        (make_call("silu_and_mul", first), (second[:, :128],)),
        (
            make_call("quantize_groups", third, "int8"),
            (fourth.view(torch.int8)[:, :256], second.view(torch.float32)[:, :2]),
        ),
    ):
        call.run_out(buffers)
        call.verify(buffers)
    assert_same_bytes(first, x)
    wide.assert_guards_intact()


def test_only_a_new_cpu_result_is_advised_to_use_huge_pages():
    def is_advised(tensor):
        middle = tensor.data_ptr() + tensor.nbytes // 2
        for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
            start, end = (int(address, 16) for address in mapping.split()[0].split("-"))
            if start <= middle < end:
                return "hg" in mapping.partition("VmFlags:")[2].split()
        raise AssertionError("the tensor is in no mapping")

    x = torch.ones(1 << 24)
    buffer = torch.frombuffer(mmap.mmap(-1, x.nbytes), dtype=x.dtype)
    torch.ops.quantops.relu2.out(x, output=buffer)
    assert not is_advised(buffer)
    assert is_advised(torch.ops.quantops.relu2(x)) == Path("/sys/kernel/mm/transparent_hugepage").exists()
