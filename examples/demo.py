"""Run the steps of an MLP and a 4-bit linear layer on real activations, beside eager torch.

The activations come from SmolLM2-135M-Instruct; data/README.md has the credit.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import quantops

SAMPLE = Path(__file__).parent / "data" / "smollm2_mlp.pt"
GROUP = 128
ROUNDS, CALLS = 7, 3

Result = Tensor | tuple[Tensor, Tensor] | quantops.Quantized


class Step(NamedTuple):
    name: str
    ours: Callable[[], Result]
    eager: Callable[[], Result]
    exact: Tensor


def eager_silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def eager_residual(residual: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return residual + update * gate


def eager_quantize(x: Tensor, dtype: torch.dtype, largest: float) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (-1, GROUP))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / largest
    scaled = (groups / scale).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype).flatten(-2), scale.squeeze(-1)


def quantize(x: Tensor, dtype: torch.dtype, largest: float) -> tuple[Tensor, Tensor]:
    q = torch.empty_like(x, dtype=dtype)
    scale = x.new_empty((len(x), x.shape[1] // GROUP), dtype=torch.float32)
    torch.ops.quantops.per_token_group_quant_8bit(x, q, scale, GROUP, 1e-10, -largest, largest)
    return q, scale


def eager_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def eager_nvfp4(x: Tensor, global_scale: Tensor) -> quantops.Quantized:
    groups = x.float().unflatten(-1, (-1, 16))
    scale = (groups.abs().amax(-1, keepdim=True) / 6 * global_scale).to(torch.float8_e4m3fn)
    midpoints = groups.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = torch.bucketize(groups.abs() * global_scale / scale.float(), midpoints) + 8 * (groups < 0)
    q = (codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(-2).to(torch.uint8)
    return quantops.Quantized(q, scale.squeeze(-1), "nvfp4", 16, global_scale=global_scale)


def norm_step(x: Tensor, weight: Tensor) -> Step:
    return Step(
        "RMS norm + FP8",
        partial(quantops.rms_norm_quantize, x, weight, 1e-5, "fp8"),
        lambda: eager_quantize(eager_norm(x, weight), torch.float8_e4m3fn, 448.0),
        eager_norm(x.float(), weight.float()),
    )


def nvfp4_step(x: Tensor) -> Step:
    global_scale = quantops.calculate_nvfp4_global_scale(x).amin()
    ours = partial(quantops.Quantized.from_float, x, "nvfp4", scale_rule="search", global_scale=global_scale)
    return Step("NVFP4, searched scales", ours, partial(eager_nvfp4, x, global_scale), x.float())


def linear_step(token: Tensor, weight: Tensor) -> Step:
    layer = quantops.nn.Linear(quantops.Quantized.from_float(weight, "nvfp4"))
    eager = partial(F.linear, token, layer.weight.dequantize())
    return Step(
        "linear, NVFP4 weights", partial(layer, token), eager, F.linear(token.float(), weight.float())
    )


def make_steps(rows: int, device: str) -> list[Step]:
    sample = torch.load(SAMPLE, map_location=device)
    repeated = torch.arange(rows, device=device) % len(sample["gate_up"])
    gate_up, residual, update = (sample[name][repeated] for name in ("gate_up", "residual", "update"))
    hidden = quantops.silu_and_mul(gate_up)
    # This model does not gate its residual, so the gate is made up.
    gate = torch.linspace(0.5, 1.5, residual.shape[1], dtype=residual.dtype, device=device)

    def step(name: str, ours: Callable[..., Result], eager: Callable[..., Tensor], *inputs: Tensor) -> Step:
        exact = eager(*(tensor.float() for tensor in inputs))
        return Step(name, partial(ours, *inputs), partial(eager, *inputs), exact)

    def quantize_step(name: str, dtype: torch.dtype, largest: float) -> Step:
        ours, eager = (partial(function, hidden, dtype, largest) for function in (quantize, eager_quantize))
        return Step(f"{name}, groups of {GROUP}", ours, eager, hidden.float())

    return [
        step("silu_and_mul", quantops.silu_and_mul, eager_silu_and_mul, gate_up),
        quantize_step("FP8", torch.float8_e4m3fn, 448.0),
        quantize_step("INT8", torch.int8, 127.0),
        nvfp4_step(hidden),
        step("residual_gate_add", quantops.residual_gate_add, eager_residual, residual, update, gate),
        norm_step(gate_up, gate.new_ones(gate_up.shape[1])),
        # One token, with the activations standing in for weights. Eager torch has them decoded beforehand.
        linear_step(gate_up[:1], gate_up),
    ]


def relative_error(result: Result, exact: Tensor) -> float:
    if isinstance(result, quantops.Quantized):
        result = result.dequantize(torch.float32)
    if isinstance(result, tuple):
        q, scale = result
        result = q.float() * scale.repeat_interleave(GROUP, -1)
    return float((result.float() - exact).norm() / exact.norm())


def microseconds(call: Callable[[], Result], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(ROUNDS):
        synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        synchronize()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu") if gpu else ("cpu",), default="cuda" if gpu else "cpu"
    )
    parser.add_argument(
        "--rows", type=int, help="the sample is repeated to this many (default: 16384, CPU 2048)"
    )
    options = parser.parse_args()
    device = options.device
    rows = (16384 if device == "cuda" else 2048) if options.rows is None else options.rows
    if rows < 1:
        parser.error("--rows must be at least 1")

    where = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"SmolLM2-135M-Instruct MLP activations, repeated to {rows} bfloat16 rows, on {where}")
    print("Errors are relative to float32. Times are wall clock, in microseconds.\n")
    print(f"{'step':<24}{'error':>9}{'eager error':>13}{'time':>10}{'eager time':>12}{'speed-up':>10}")
    for step in make_steps(rows, device):
        error, eager_error = (relative_error(call(), step.exact) for call in (step.ours, step.eager))
        ours, eager = (microseconds(call, device) for call in (step.ours, step.eager))
        times = f"{ours:>10.1f}{eager:>12.1f}{eager / ours:>9.1f}x"
        print(f"{step.name:<24}{error:>9.3%}{eager_error:>13.3%}{times}")


if __name__ == "__main__":
    main()
