"""The FP8 MLP block of `examples/`."""

from __future__ import annotations

import functools

import torch

from benchmarks import formulas
from benchmarks.calls import Tensors
from benchmarks.checks import Check, some_rows
from benchmarks.peers import Peer
from benchmarks.peers.inductor import compiled
from benchmarks.results import EARLY, OURS, Record
from benchmarks.suite import Suite
from benchmarks.tables import cell, table
from benchmarks.timing import Call
from benchmarks.workloads import Arguments, Case, New, Workload
from examples import fp8_mlp
from quantops.nn import Linear


def _arguments(new: New) -> Arguments:
    x, residual = new(), new()
    norm_weight, gate_up, down = fp8_mlp.random_weights(x.shape[-1], x.shape[-1] * 7 // 2, x.device)
    return x, residual, norm_weight, fp8_mlp.fp8_layer(gate_up), fp8_mlp.fp8_layer(down)


def _compiled_mlp(
    x: torch.Tensor,
    residual: torch.Tensor,
    norm_weight: torch.Tensor,
    gate_up: Linear,
    down: Linear,
) -> tuple[torch.Tensor, torch.Tensor]:
    # The GEMMs stay outside the compiled code, because they need the scales' exact strides.
    form = ("fp8", 128, "column")
    q, scale, residual = compiled(formulas.add_rms_norm_quantize)(
        x, residual, norm_weight, fp8_mlp.EPS, *form
    )
    q, scale = compiled(formulas.act_and_mul_quantize)(gate_up(fp8_mlp.in_groups(q, scale)), "silu", *form)
    return down(fp8_mlp.in_groups(q, scale)), residual


def _bfloat16(_: Case, arguments: Arguments) -> Call:
    return functools.partial(
        fp8_mlp.plain_mlp, *arguments[:3], *(layer.weight.dequantize() for layer in arguments[3:])
    )


def _check(arguments: Arguments, results: Tensors) -> None:
    x, residual, norm_weight, *layers = arguments
    rows = some_rows(len(x))
    operands = (x[rows], residual[rows], norm_weight, *(layer.weight.dequantize() for layer in layers))
    expected, _ = fp8_mlp.plain_mlp(*(operand.float() for operand in operands))
    error = fp8_mlp.relative_error(results[0][rows], expected)
    assert error < fp8_mlp.ERROR_BOUND, f"relative error {error:.3f} against float32"


class Mlp(Suite):
    name = "mlp"
    cases = tuple(
        Case(Workload("FP8 MLP block", "fp8_mlp", _arguments, fp8_mlp.HIDDEN), rows)
        for rows in (16, 256, 8192)
    )
    peers = (
        Peer("torch.compile", lambda _, arguments: functools.partial(_compiled_mlp, *arguments)),
        Peer("bfloat16", _bfloat16),
    )
    times_early_launch = True

    def call(self, workload: Workload, arguments: Arguments) -> Call:
        return functools.partial(fp8_mlp.fp8_mlp, *arguments)

    def checker(self, workload: Workload, arguments: Arguments) -> Check:
        return functools.partial(_check, arguments)

    def tables(self, records: list[Record]) -> dict[str, str]:
        rows = [
            (r.rows, *(cell(r, who) for who in (OURS, EARLY, "torch.compile", "bfloat16"))) for r in records
        ]
        header = ("Tokens", "FP8, quantops", "With early launch", "FP8, `torch.compile`", "bfloat16")
        return {"mlp": table(header, rows)}
