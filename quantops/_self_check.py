"""A few calls whose results are known exactly."""

import torch

_ops = torch.ops.quantops
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _round_trip(x: torch.Tensor, format: str) -> torch.Tensor:
    return _ops.dequantize_groups(*_ops.quantize_groups(x, format), format)


def self_check(device: str) -> list[str]:
    """Returns the names of the checks, or raises RuntimeError at the first that fails."""

    def rows_of(values: tuple[float, ...]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.bfloat16, device=device).repeat(4, 256 // len(values))

    fp4, fp8, ones = rows_of(_E2M1_VALUES), rows_of((-448.0, 0.25, 3.0, 96.0)), rows_of((1.0,))
    checks = {
        "fp8": (_round_trip(fp8, "fp8"), fp8),
        "nvfp4": (_round_trip(fp4, "nvfp4"), fp4),
        "mxfp4": (_round_trip(fp4 * 32, "mxfp4"), fp4 * 32),
        "silu_and_mul": (_ops.silu_and_mul(torch.cat([ones, ones], dim=1)), rows_of((0.73046875,))),
        "rms_norm": (_ops.rms_norm(ones * 4, fp4[0], 0.0), fp4),
    }
    for name, (got, expected) in checks.items():
        if not torch.equal(got, expected):
            raise RuntimeError(f"{name} gave wrong values in {int((got != expected).sum())} places")
    return list(checks)
