"""Every operator's values: the oracle's bytes, independent rows, and NaN and Inf kept in their groups."""

import numpy as np
import pytest
import torch

from tests.oracle import Bounded
from tests.oracle.groups import FORMATS
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import GEMMS, check
from tests.support.catalog import SAMPLES
from tests.support.convert import as_bits, to_numpy

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)


@each_sample
def test_both_forms_match_the_oracle_and_leave_inputs_alone(device, sample):
    for dtype in data.FLOAT_DTYPES:
        for rows in (1, 6, 131):
            call = sample.call(device, dtype, rows)
            before = [to_numpy(tensor) for tensor in call.inputs.values()]
            call.check()
            call.check_out()
            assert_same_results(call.inputs.values(), before, f"inputs of {call}")


@each_sample
def test_special_values_in_each_float_input(device, sample):
    for seed, dtype in enumerate(data.FLOAT_DTYPES):
        call = sample.call(device, dtype, 9)
        for name, tensor in call.inputs.items():
            # A stored scale of any sign or size is not something that a quantizer hands on.
            if tensor.is_floating_point() and not (
                name == "scale" and sample.operator.startswith("dequantize_")
            ):
                call.replace(**{name: data.spiked(tensor.shape, tensor.dtype, device, seed, 0.01)}).check()


@each_sample
def test_a_row_does_not_depend_on_its_batch(device, sample):
    batch = sample.call(device, torch.bfloat16, 4097, 96)
    results = batch.check()
    if not isinstance(batch.expected[0], Bounded):
        return  # exact results equal the oracle's, which works row by row
    if sample.operator in GEMMS:
        return  # only its bound is promised
    dims, dim = sample.row_dims(), results[0].dim() - 2
    for row in (0, 1025, 4096):
        changes = {name: batch.arguments[name].narrow(at, row, 1) for name, at in dims.items()}
        alone = batch.replace(
            **changes | {name: None for name in ("expert_ids", "row_counts") if name in batch.arguments}
        )
        live = ~np.broadcast_to(batch.skipped()[0], results[0].shape).take([row], dim)
        for single, whole in zip(alone.run(), results, strict=True):
            assert_same_bytes(single, whole.narrow(dim, row, 1), f"row {row} of {batch}", live)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [float("nan"), -float("nan"), float("inf"), -float("inf")], ids=str)
def test_a_value_that_is_not_finite_spoils_exactly_its_group(device, format, value):
    size = FORMATS[format].group_size
    clean = data.noise((size, 3 * size), torch.bfloat16, device)
    x = clean.clone()
    x[:, size : 2 * size].fill_diagonal_(value)
    q, scale = (as_bits(result).view(size, 3, -1) for result in check("quantize_groups", x, format))
    clean_q, clean_scale = (
        as_bits(result).view(size, 3, -1) for result in check("quantize_groups", clean, format)
    )
    assert_same_results((q[:, ::2], scale[:, ::2]), (clean_q[:, ::2], clean_scale[:, ::2]))
    assert (q[:, 1] == 0).all()
    if scale.dtype == torch.uint8:
        assert (scale[:, 1] == (0x7F if format == "nvfp4" else 0xFF)).all()
    (decoded,) = check("dequantize_groups", *check("quantize_groups", x, format), format)
    assert decoded.isnan().view(size, 3, size).sum((0, 2)).tolist() == [0, size * size, 0]


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_one_thread_gives_the_bytes_of_many(sample):
    # With more tokens, the order of a product's sums is torch's.
    shape = (8, 8192) if sample.operator in GEMMS else (300, 1024)
    call, threads = sample.call("cpu", torch.float32, *shape), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        serial = call.run()
        torch.set_num_threads(3)
        assert_same_results(call.run(), serial, repr(call))
    finally:
        torch.set_num_threads(threads)
