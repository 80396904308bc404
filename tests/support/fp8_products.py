"""torch's FP8 products for the CPU, so that the code around them is tested without a GPU."""

import pytest
import torch
import torch.nn.functional as F

from quantops.nn import fp8


def _by_row(a, b, a_scale, b_scale, bias, _, dtype, uses_fast_sums):
    assert a.stride(1) == b.stride(0) == 1 and a_scale.is_contiguous() and b_scale.is_contiguous()
    assert a_scale.shape == (len(a), 1) and b_scale.shape == (1, b.shape[1])
    return ((a.float() @ b.float()) * a_scale * b_scale + (0 if bias is None else bias)).to(dtype)


def _in_tiles(a, b, a_scale, _, b_scale, __, output_dtype):
    assert len(a) % 4 == len(b_scale) % 4 == 0 and a_scale.stride(0) == b_scale.stride(0) == 1
    weight = b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(b)]
    return ((a.float() * a_scale.repeat_interleave(128, 1)) @ weight).to(output_dtype)


@pytest.fixture
def fp8_products(device, monkeypatch):
    if device == "cpu" or torch.cuda.get_device_capability()[0] != 9:
        monkeypatch.setattr(fp8, "_products_of", lambda device: (True, True))
        monkeypatch.setattr(torch, "_scaled_mm", _by_row)
        monkeypatch.setattr(F, "scaled_mm", _in_tiles)
