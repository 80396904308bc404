"""The fused steps between the matrix products of a whole decoder layer or diffusion block."""

from __future__ import annotations

from dataclasses import replace

import torch

from benchmarks import workloads
from benchmarks.workloads import EPS, TOKEN_FP8, Arguments, New, Workload, quantized
from examples.layers import HEAD, rotary_tables


def _static(producer: Workload, name: str) -> Workload:
    fused = quantized(producer, f"{name} + static FP8", ("fp8", None, "row", None))

    def arguments(new: New) -> Arguments:
        given = fused.arguments(new)
        return (*given, torch.full((1,), 8 / 448, device=given[0].device))

    return replace(fused, arguments=arguments, keywords=("static_scale",))


def _modulated(name: str, operator: str, inputs: int, keywords: tuple[str, ...]) -> Workload:
    def arguments(new: New) -> Arguments:
        # Two images, unless there is only one row.
        tensors = [x.unflatten(0, (min(2, len(x)), -1)) for x in (new() for _ in range(inputs))]
        batch, _, width = tensors[0].shape
        table = torch.randn(batch, 6, width, device=tensors[0].device).to(tensors[0].dtype)
        return (*tensors, None, EPS, *table.chunk(6, 1)[: len(keywords)])

    return Workload(name, operator, arguments, 3072, keywords=keywords)


def _queries_and_keys(new: New) -> Arguments:
    """As vLLM has them: slices of a QKV buffer, and the halves of one table. The width is that of both."""
    x = new()
    q, k, _ = torch.cat([x, x[:, : x.shape[1] // 2]], 1).unflatten(1, (3, -1, HEAD)).unbind(1)
    weights = (1 + 0.1 * torch.randn_like(q[0, 0]) for _ in range(2))
    table = torch.cat(rotary_tables(len(x), x.dtype, x.device), 1)
    return (q, k, *weights, EPS, *table.chunk(2, 1), torch.arange(len(x), device=x.device))


_MODULATION = ("mod_scale", "mod_shift")
_NORM = _modulated("layer norm + modulate", "layer_norm", 1, _MODULATION)
_GATED_NORM = _modulated("gate + add + layer norm + modulate", "add_layer_norm", 2, (*_MODULATION, "gate"))

BLOCKS = (
    _static(workloads.RMS_NORM, "norm"),
    _static(workloads.ADD_RMS_NORM, "add-norm"),
    _static(workloads.SILU_MUL, "SiLU-mul"),
    _NORM,
    quantized(_NORM, f"{_NORM.name} + per-token FP8", TOKEN_FP8),
    _GATED_NORM,
    quantized(_GATED_NORM, f"{_GATED_NORM.name} + per-token FP8", TOKEN_FP8),
    Workload(
        "QK norm + RoPE",
        "qk_norm_rope",
        _queries_and_keys,
        48 * HEAD,
        buffers=lambda arguments: arguments[:2],
    ),
)
