"""What is timed. A workload is an operator with a recipe for its arguments, and a case gives it an input."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

import quantops  # noqa: F401  (registers the operators)

ops = torch.ops.quantops

Arguments = tuple[Any, ...]
# Returns a new random `[rows, width]` input each time.
New = Callable[[], torch.Tensor]
# format, group_size, layout, scale_rule
Format = tuple[str, int | None, str, str | None]

E4M3 = torch.float8_e4m3fn
EPS = 1e-6
LARGE_ROWS = 16384

GROUP_FP8: Format = ("fp8", 128, "row", None)
TOKEN_FP8: Format = ("fp8", -1, "row", None)
NVFP4: Format = ("nvfp4", None, "swizzled", None)
MXFP8: Format = ("mxfp8", None, "swizzled", None)


@dataclass(frozen=True)
class Workload:
    name: str
    operator: str
    arguments: Callable[[New], Arguments]
    width: int = 7168
    # A scale shared across rows makes any implementation read its input twice.
    reads: int = 1
    # The share of rows that is not skipped. A workload that sets it is timed through `.out`.
    live: float | None = None
    # So is one that names its buffers, given its arguments.
    buffers: Callable[[Arguments], tuple[torch.Tensor, ...]] | None = None
    # The names of the last arguments, where the operator takes them only by keyword.
    keywords: tuple[str, ...] = ()
    # Weights come from memory however few the rows are, since a model has many.
    is_never_cached: bool = False

    @property
    def writes_to_buffers(self) -> bool:
        return self.live is not None or self.buffers is not None

    def split(self, arguments: Arguments) -> tuple[Arguments, dict[str, Any]]:
        count = len(arguments) - len(self.keywords)
        return arguments[:count], dict(zip(self.keywords, arguments[count:], strict=True))

    def bind(self, function: Callable[..., Any], arguments: Arguments) -> functools.partial[Any]:
        """A call of a function that has the operator's signature."""
        positional, named = self.split(arguments)
        return functools.partial(function, *positional, **named)


@dataclass(frozen=True)
class Case:
    workload: Workload
    rows: int
    # What sets this case apart from the workload's ordinary input.
    variant: str = ""
    dtype: torch.dtype = torch.bfloat16
    # The input is a column slice of rows this wide.
    row_stride: int | None = None
    # The input starts this many elements into its allocation.
    offset: int = 0

    @property
    def name(self) -> str:
        return f"{self.workload.name}, {self.variant}" if self.variant else self.workload.name

    def arguments(self, device: str) -> Arguments:
        def new() -> torch.Tensor:
            stride = self.row_stride or self.workload.width
            # Drawn in float32: some torch versions give many exact zeros in 16 bits.
            flat = torch.randn(self.offset + self.rows * stride, device=device).to(self.dtype)
            return flat[self.offset :].view(self.rows, stride)[:, : self.workload.width]

        return self.workload.arguments(new)


def _scalar(x: torch.Tensor, value: float) -> torch.Tensor:
    return torch.full((1,), value, device=x.device)


def _global_scale(x: torch.Tensor) -> torch.Tensor:
    # Suits normal random data, whose magnitude stays below 8.
    return _scalar(x, 448 * 6 / 8)


def _format(x: torch.Tensor, form: Format) -> Arguments:
    return (*form, _global_scale(x) if form[0] == "nvfp4" else None)


def on_input(name: str, operator: str, *options: Any, **fields: Any) -> Workload:
    return Workload(name, operator, lambda new: (new(), *options), **fields)


def groups(name: str, form: Format, **fields: Any) -> Workload:
    return Workload(name, "quantize_groups", lambda new: (x := new(), *_format(x, form)), **fields)


def quantized(producer: Workload, name: str, form: Format, **fields: Any) -> Workload:
    """The fused form of an activation or a norm."""

    def arguments(new: New) -> Arguments:
        given, named = producer.split(producer.arguments(new))
        return (*given, *_format(given[0], form), *named.values())

    fused = replace(producer, name=name, operator=f"{producer.operator}_quantize", arguments=arguments)
    return replace(fused, **fields)


def _sglang_groups(layout: str) -> Callable[[New], Arguments]:
    def arguments(new: New) -> Arguments:
        x = new()
        q, scale = ops.quantize_groups(x.to("meta"), "fp8", 128, layout)
        buffers = (
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=x.device) for t in (q, scale)
        )
        return (x, *buffers, 128, 1e-10, -448.0, 448.0)

    return arguments


def gated_residual(batch: int, gate_dtype: torch.dtype | None = None) -> Callable[[New], Arguments]:
    def arguments(new: New) -> Arguments:
        residual, update = (new().unflatten(0, (batch, -1)) for _ in range(2))
        # Diffusion transformers cut their gates from one table of six modulations.
        shape = (batch, 6, residual.shape[-1])
        table = torch.randn(shape, dtype=gate_dtype or residual.dtype, device=residual.device)
        return residual, update, table[:, 2:3]

    return arguments


def _norm(inputs: int) -> Callable[[New], Arguments]:
    def arguments(new: New) -> Arguments:
        tensors = [new() for _ in range(inputs)]
        return (*tensors, 1 + 0.1 * torch.randn_like(tensors[0][0]), EPS)

    return arguments


def _group_codes(form: Format) -> Callable[[New], Arguments]:
    def arguments(new: New) -> Arguments:
        x = new()
        *_, global_scale = options = _format(x, form)
        return (*ops.quantize_groups(x, *options), *form[:3], global_scale, x.dtype)

    return arguments


def _tile_codes(new: New) -> Arguments:
    x = new()
    return (*ops.quantize_tiles(x), 128, 128, x.dtype)


def _static(new: New) -> Arguments:
    x = new()
    return x, _scalar(x, 8 / 448), None, E4M3


def _static_codes(new: New) -> Arguments:
    x, scale, *_ = given = _static(new)
    return ops.quantize(*given), scale, None, x.dtype


def _dynamic(name: str, dims: list[int], dtype: torch.dtype, **fields: Any) -> Workload:
    return on_input(name, "dynamic_quantize_symmetric", dims, torch.float32, dtype, **fields)


def _mxfp4(name: str, per_row: bool, **fields: Any) -> Workload:
    return on_input(name, "dynamic_quantize_mxfp4", 32, per_row, torch.uint8, **fields)


SILU_MUL = on_input("SiLU-mul", "act_and_mul", "silu", width=28672)
RMS_NORM = Workload("rms_norm", "rms_norm", _norm(1))
ADD_RMS_NORM = Workload("add_rms_norm", "add_rms_norm", _norm(2))

_TABLE = (
    Workload("group FP8", "per_token_group_quant_8bit", _sglang_groups("row")),
    Workload("group FP8, column_tma", "per_token_group_quant_8bit", _sglang_groups("column_tma")),
    on_input("silu_and_mul", "silu_and_mul", width=28672),
    on_input("gelu_and_mul", "gelu_and_mul", width=28672),
    on_input("gelu_tanh_and_mul", "gelu_tanh_and_mul", width=28672),
    on_input("relu2", "relu2", width=16384),
    Workload("residual_gate_add", "residual_gate_add", gated_residual(1), 5120),
    Workload("NVFP4", "fp4_quantize", lambda new: (x := new(), _global_scale(x), 16)),
    Workload("NVFP4 dequantize", "dequantize_groups", _group_codes(NVFP4)),
    _mxfp4("MXFP4", True),
    _mxfp4("MXFP4, shared scales", False, reads=2),
    groups("MXFP8", MXFP8),
    on_input("NVFP4 global scale", "calculate_nvfp4_global_scale"),
    Workload("static FP8", "quantize", _static),
    Workload("static FP8 dequantize", "dequantize", _static_codes),
    _dynamic("per-token FP8", [-1], E4M3),
    _dynamic("per-token INT8", [-1], torch.int8),
    on_input("per-token asymmetric INT8", "dynamic_quantize_asymmetric", [-1]),
    _dynamic("per-tensor FP8", [], E4M3, reads=2),
    _dynamic("per-column INT8", [0], torch.int8, reads=2),
    on_input("tiles", "quantize_tiles", 128, 128),
    Workload("tiles dequantize", "dequantize_tiles", _tile_codes),
    Workload("group FP8 dequantize", "dequantize_groups", _group_codes(GROUP_FP8)),
    RMS_NORM,
    ADD_RMS_NORM,
    quantized(SILU_MUL, "SiLU-mul + group FP8", GROUP_FP8),
    quantized(SILU_MUL, "SiLU-mul + per-token FP8", TOKEN_FP8),
    quantized(SILU_MUL, "SiLU-mul + NVFP4", NVFP4),
    quantized(ADD_RMS_NORM, "add-norm + group FP8", GROUP_FP8),
    quantized(ADD_RMS_NORM, "add-norm + per-token FP8", TOKEN_FP8),
    quantized(ADD_RMS_NORM, "add-norm + NVFP4", NVFP4),
)
TABLE = {workload.name: workload for workload in _TABLE}
