"""The CPU decodes whole vectors by a route of their own, which has to give the oracle's bytes too."""

import pytest
import torch

from tests.support import data
from tests.support.calls import call

# A row is several runs long, and ends within a vector.
COLUMNS = 16384 + 1024 + 22


def scales_for(format, shape):
    if format in ("mxfp4", "mxfp8"):
        return data.random_bytes(shape, torch.uint8, "cpu", 1) % 132
    if format == "nvfp4":
        return data.random_bytes(shape, torch.uint8, "cpu", 1) & 0xFE
    scale = data.noise(shape, torch.float32, "cpu", 1) / 64
    scale[1] *= 2.0**-125  # subnormal products
    scale[2, -1], scale[3, 0] = torch.finfo(torch.float32).max, torch.nan
    return scale


@pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("format", "size"),
    [
        ("nvfp4", 16),
        ("mxfp4", 32),
        ("mxfp8", 32),
        *((format, size) for format in ("fp8", "int8", "int4") for size in (16, 48, 96, -1)),
    ],
)
def test_any_codes_in_long_rows(format, size, dtype):
    q = data.random_bytes((6, COLUMNS // 2 if "4" in format else COLUMNS), torch.uint8, "cpu")
    if "fp8" in format:  # only the last row keeps its NaN codes
        q[:-1][q[:-1] & 0x7F == 0x7F] = 0x7E
    scale = scales_for(format, (6, 1 if size == -1 else -(-COLUMNS // size)))
    zero_point = data.random_bytes(scale.shape, torch.uint8, "cpu", 2) if format == "int4" else None
    global_scale = torch.linspace(0.3, 900, 6) if format == "nvfp4" else None
    call(
        "dequantize_groups", q, scale, format, size, "row", global_scale, dtype, zero_point=zero_point
    ).check()
