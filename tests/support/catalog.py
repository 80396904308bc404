"""Sample calls of every operator, for the tests that must cover them all."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from tests.oracle import layouts

from . import data
from .calls import OPERATORS, RESULTS, call, call_from
from .convert import as_bits, to_torch

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
WIDTH = 256

GATED = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "act_and_mul")
ELEMENTWISE = ("relu2", "act", "residual_gate_add", "diffusion_residual_gate_add")
NORMS = ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm")
ROTARY = ("rope", "qk_norm_rope")
EXPERTS = ("route_topk", "expert_linear", "combine_experts")
DIFFERENTIABLE = (*GATED, *ELEMENTWISE, *NORMS, *ROTARY, *EXPERTS, "hadamard_transform", "linear")


def scale_buffer(shape, dtype, device, layout="row"):
    if layout not in layouts.COLUMN_LAYOUTS:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.empty_strided(
        shape, layouts.column_strides(layout, shape), dtype=dtype, device=device
    ).zero_()


def oracle_results(quantizer, device):
    """What a quantizer should return, as tensors with its strides, without running the library."""
    tensors = []
    for name, array in zip(quantizer.result_names, quantizer.expected, strict=True):
        dense = to_torch(array, device)
        layout = quantizer.arguments.get("layout", "row") if name == "scale" else "row"
        tensors.append(scale_buffer(dense.shape, dense.dtype, device, layout))
        as_bits(tensors[-1]).copy_(as_bits(dense))
    return tensors


@dataclass
class Inputs:
    """Makes the tensors of one sample call. Each has its own values."""

    device: str
    dtype: torch.dtype
    rows: int
    width: int
    seed: int

    def noise(self, *shape, dtype=None):
        self.seed += 1000
        return data.noise(shape, dtype or self.dtype, self.device, self.seed)

    def x(self, dtype=None):
        return self.noise(self.rows, self.width, dtype=dtype)

    def gate_and_up(self):
        return self.noise(self.rows, 2 * self.width)

    def batch(self, widen=1):
        return self.noise(3, self.rows, widen * self.width)

    def weight(self, dtype=None):
        return self.noise(self.width, dtype=dtype)

    def per_batch(self, dtype=None):
        return self.noise(3, 1, self.width, dtype=dtype)

    def modulation(self, make, **others):
        return {"mod_scale": make(), "mod_shift": make(), **others}

    def heads(self, *batch):
        return self.noise(*batch, self.rows, 4, self.width), self.noise(*batch, self.rows, 2, self.width)

    def head_norms(self, dtype=None):
        return self.weight(dtype), self.weight(dtype), 1e-6

    def angles(self, share=1):
        """A cosine and a sine for each row, which rotate one in `share` of its columns."""
        return tuple(self.noise(self.rows, self.width // (2 * share), dtype=torch.float32) for _ in range(2))

    def tables(self, dtype):
        """Cosines and sines, and a position in them for each row."""
        cos, sin = (self.noise(5, self.width // 2) for _ in range(2))
        return cos, sin, self.integers((3 * np.arange(self.rows) + self.seed) % 5, dtype)

    def blocks(self, widen=1):
        """As `x`, with the width rounded up to whole Hadamard blocks."""
        return self.noise(self.rows, widen * layouts.round_up(self.width, 32))

    def positive(self, *shape, dtype=torch.float32):
        return (self.noise(*shape, dtype=torch.float32).abs() / 16 + 0.03).to(dtype)

    def global_scale(self, *shape):
        return self.positive(*shape) * 300

    def static(self, *shape, dtype=torch.float32, **others):
        return {"static_scale": self.positive(*shape, dtype=dtype), **others}

    def integers(self, values, dtype=torch.int32):
        return data.tensor(values, dtype, self.device)

    def codes(self, dtype):
        return data.random_bytes((self.rows, self.width), dtype, self.device, self.seed)

    def expert_ids(self, dtype=torch.int32):
        return self.integers(np.resize([0, -1, 3], self.rows), dtype)

    def row_counts(self):
        return self.integers([self.rows, self.rows // 2, 0])

    def sorted_rows(self):
        return {
            "sorted_token_ids": self.integers(np.resize([2, 0, 9, 1, -1], self.rows)),
            "num_tokens_post_padded": self.integers([self.rows - 1], torch.int64),
            "num_valid_tokens": 9,
        }

    def tokens(self):
        return self.noise(5, self.width)

    def token_indices(self, *batch, dtype=torch.int32):
        return self.integers(
            np.resize(np.roll([4, 0, 5, 2, -1, 1, 1], self.seed), (*batch, self.rows)), dtype
        )

    def group_quant(self, q_dtype, scale_dtype, layout, group_size, limit, ue8m0=False):
        groups = layouts.ceil_div(self.width, group_size * (4 if scale_dtype == torch.int32 else 1))
        q = torch.zeros(self.rows, self.width, dtype=q_dtype, device=self.device)
        scale = scale_buffer((self.rows, groups), scale_dtype, self.device, layout)
        return self.x(), q, scale, group_size, 1e-10, -limit, limit, ue8m0

    def quantized_groups(self, format, group_size=None, layout="row", global_scale=None):
        x = self.batch() if layout == "swizzled_batched" else self.x()
        rule = "ceil" if layout == "packed_tma" else None
        quantizer = call("quantize_groups", x, format, group_size, layout, rule, global_scale)
        return *oracle_results(quantizer, self.device), format, group_size, layout, global_scale, self.dtype

    def converted(self, format, source, target):
        return *self.quantized_groups(format, None, source)[:3], source, target

    def linear(self, format, tile_rows=1, bias=None):
        weight, global_scale = self.noise(22, self.width), self.global_scale(1) if format == "nvfp4" else None
        quantizer = call("quantize_groups", weight, format, global_scale=global_scale)
        stored = oracle_results(
            quantizer if tile_rows == 1 else call("quantize_tiles", weight, tile_rows), self.device
        )
        return self.x(), *stored, format, None, global_scale, bias, tile_rows

    def stored_int4(self, weight, group_size):
        """Codes, scales, and the zero points as a keyword."""
        q, scale = oracle_results(call("quantize_groups", weight, "int4", group_size), self.device)
        return q, scale, {"zero_point": data.random_bytes(scale.shape, torch.uint8, self.device, self.seed)}

    def quantized_int4(self, group_size):
        q, scale, zero_point = self.stored_int4(self.x(), group_size)
        return q, scale, "int4", group_size, "row", None, self.dtype, zero_point

    def linear_int4(self, group_size):
        q, scale, zero_point = self.stored_int4(self.noise(22, self.width), group_size)
        return self.x(), q, scale, "int4", group_size, zero_point

    def choices(self, dtype=torch.int32):
        """Three for each row, among four experts and indices that name none."""
        return self.integers(np.resize(np.roll([3, 0, 4, 2, -1, 0, 0], self.seed), (self.rows, 3)), dtype)

    def experts(self, format, tile_rows=1, bias=None):
        """The arguments of `expert_linear` from `q` on."""
        weights = self.noise(4, 22, self.width)
        if format == "int4":
            q, scale, zero_point = self.stored_int4(weights, 32)
            return q, scale, format, 32, zero_point
        global_scale = self.global_scale(4, 1, 1) if format == "nvfp4" else None
        quantizer = call("quantize_groups", weights, format, global_scale=global_scale)
        stored = oracle_results(
            quantizer if tile_rows == 1 else call("quantize_tiles", weights, tile_rows), self.device
        )
        return *stored, format, None, global_scale, bias, tile_rows

    def logits(self):
        """Of enough experts to choose from, even at a width of 0."""
        return self.noise(self.rows, self.width or 4)

    def quantized_fp4(self, *format):
        quantizer = call("fp4_quantize", self.x(), *format)
        return *oracle_results(quantizer, self.device), *quantizer.args[1:], self.dtype

    def quantized_tiles(self, x, *tile):
        return *oracle_results(call("quantize_tiles", x, *tile), self.device), *tile, self.dtype


@dataclass(frozen=True)
class Sample:
    operator: str
    label: str
    make: Callable[[Inputs], tuple]  # the arguments, as `call_from` takes them
    shares_scales: bool = False  # a scale covers several rows

    def __str__(self):
        return f"{self.operator}-{self.label}"

    @property
    def result_names(self):
        return RESULTS[self.operator]

    def call(self, device="cpu", dtype=torch.bfloat16, rows=6, width=WIDTH, seed=0):
        """`width` is that of the values that are quantized or returned; a gated input is twice as wide."""
        return call_from(self.operator, self.make(Inputs(device, dtype, rows, width, seed)))

    def row_dims(self):
        """For each tensor argument with a dimension of `rows`, that dimension."""
        rows = 37
        tensors = self.call(rows=rows).arguments.items()
        return {k: v.shape.index(rows) for k, v in tensors if isinstance(v, torch.Tensor) and rows in v.shape}


def _samples(operator, shares_scales=False, **makers):
    return [Sample(operator, label, make, shares_scales) for label, make in makers.items()]


_F16, _BF16, _F32, _I8, _U8, _I32 = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.int8,
    torch.uint8,
    torch.int32,
)
_NO_FORMAT_OPTIONS = (None, "row", None, None)

SAMPLES = (
    *_samples(
        "per_token_group_quant_8bit",
        fp8=lambda m: m.group_quant(E4M3, _F32, "row", 128, 448.0),
        int8_column=lambda m: m.group_quant(_I8, _F32, "column_tma", 64, 127.0),
        e5m2_packed=lambda m: m.group_quant(E5M2, _I32, "packed_tma", 48, 57344.0, True),
    ),
    *_samples(
        "per_token_group_quant",
        fp8=lambda m: (m.x(),),
        masked=lambda m: (m.batch(2), 32, True, True, m.row_counts(), E4M3, True),
        sorted_int8=lambda m: (m.x(), 32, False, False, None, _I8, m.sorted_rows()),
        dense=lambda m: (m.gate_and_up(), 128, True, True, {"silu_and_mul_mode": "dense"}),
    ),
    *_samples(
        "silu_and_mul",
        plain=lambda m: (m.gate_and_up(),),
        expert_ids=lambda m: (m.gate_and_up(), m.expert_ids()),
    ),
    *_samples(
        "gelu_and_mul",
        plain=lambda m: (m.gate_and_up(),),
        sorted_rows=lambda m: (m.gate_and_up(), m.expert_ids(), 2, m.sorted_rows()),
    ),
    *_samples(
        "gelu_tanh_and_mul",
        plain=lambda m: (m.batch(2),),
        expert_step=lambda m: (m.gate_and_up(), m.expert_ids(torch.int64), 2),
    ),
    *_samples("relu2", plain=lambda m: (m.x(),)),
    *_samples(
        "residual_gate_add",
        channel_gate=lambda m: (m.x(), m.x(), m.weight()),
        float32_batch_gate=lambda m: (m.batch(), m.batch(), m.noise(3, 1, m.width, dtype=_F32)),
        token_gate=lambda m: (m.x(), m.x(), m.noise(m.rows, 1)),
    ),
    *_samples("diffusion_residual_gate_add", full_gate=lambda m: (m.x(), m.x(), m.x())),
    *_samples(
        "fp4_quantize",
        nvfp4=lambda m: (m.x(), m.global_scale(1), 16),
        nvfp4_linear=lambda m: (m.x(), m.global_scale(m.rows), 16, False, False),
        mxfp4=lambda m: (m.x(), None, 32, True),
        e4m3_input=lambda m: (m.x(E4M3), m.global_scale(1), 16),
    ),
    *_samples(
        "fp4_dequantize",
        nvfp4=lambda m: m.quantized_fp4(m.global_scale(1), 16),
        nvfp4_linear=lambda m: m.quantized_fp4(m.global_scale(m.rows), 16, False, False),
        mxfp4=lambda m: m.quantized_fp4(None, 32, True),
    ),
    *_samples(
        "calculate_nvfp4_global_scale",
        plain=lambda m: (m.x(),),
        counts=lambda m: (m.batch(), m.row_counts()),
    ),
    *_samples(
        "quantize",
        fp8=lambda m: (m.x(), m.positive(1), None, E4M3),
        int8_rows=lambda m: (m.x(), m.positive(m.rows, 1)),
        uint8_columns=lambda m: (m.x(), m.positive(m.width, dtype=m.dtype), m.integers(range(m.width)), _U8),
    ),
    *_samples(
        "dequantize",
        int8=lambda m: (m.codes(_I8), m.positive(m.rows, 1), m.integers([3]), m.dtype),
        fp8=lambda m: (m.x(E4M3), m.positive(m.width, dtype=m.dtype)),
    ),
    *_samples("dynamic_quantize_symmetric", rows=lambda m: (m.x(), [-1])),
    *_samples(
        "dynamic_quantize_symmetric",
        shares_scales=True,
        tensor=lambda m: (m.x(), [], _F32, E4M3),
        columns=lambda m: (m.x(), [0], _BF16),
    ),
    *_samples("dynamic_quantize_asymmetric", rows=lambda m: (m.x(), [-1])),
    *_samples(
        "dynamic_quantize_asymmetric", shares_scales=True, axes=lambda m: (m.batch(), [0, 2], _F16, _U8)
    ),
    *_samples("dynamic_quantize_mxfp4", per_row=lambda m: (m.x(), 32, True, _U8)),
    *_samples("dynamic_quantize_mxfp4", shares_scales=True, shared_e8m0=lambda m: (m.x(), 32)),
    *_samples(
        "quantize_groups",
        fp8=lambda m: (m.x(), "fp8"),
        fp8_column=lambda m: (m.batch(), "fp8", 64, "column"),
        fp8_packed=lambda m: (m.x(), "fp8", 128, "packed_tma", "ceil"),
        int8_column_tma=lambda m: (m.x(), "int8", 24, "column_tma"),
        int8_whole_row=lambda m: (m.x(), "int8", -1),
        mxfp8_swizzled=lambda m: (m.x(), "mxfp8", None, "swizzled", "floor"),
        mxfp4=lambda m: (m.x(), "mxfp4", None, "row", "even"),
        nvfp4_swizzled=lambda m: (m.x(), "nvfp4", None, "swizzled", None, m.global_scale(1)),
        nvfp4_search=lambda m: (m.x(), "nvfp4", None, "row", "search", m.global_scale(1)),
        int4=lambda m: (m.x(), "int4"),
        int4_search=lambda m: (m.batch(), "int4", 48, "row", "search", {"row_counts": m.row_counts()}),
        mxfp4_importance=lambda m: (
            m.x(),
            "mxfp4",
            None,
            "row",
            "search",
            {"importance": m.weight(torch.float32).abs()},
        ),
        mxfp4_hadamard=lambda m: (m.blocks(), "mxfp4", None, "row", "search", {"hadamard": 32}),
        static=lambda m: (m.x(), "int8", m.static(1, dtype=m.dtype)),
        experts=lambda m: (
            m.batch(),
            "nvfp4",
            None,
            "swizzled_batched",
            None,
            m.global_scale(3, 1, 1),
            {"row_counts": m.row_counts()},
        ),
    ),
    *_samples(
        "gather_quantize",
        fp8=lambda m: (m.tokens(), m.token_indices(), "fp8"),
        experts=lambda m: (
            m.tokens(),
            m.token_indices(3, dtype=torch.int64),
            "mxfp8",
            None,
            "swizzled_batched",
        ),
    ),
    *_samples(
        "dequantize_groups",
        fp8=lambda m: m.quantized_groups("fp8"),
        int8_column=lambda m: m.quantized_groups("int8", 64, "column"),
        mxfp8_packed=lambda m: m.quantized_groups("mxfp8", None, "packed_tma"),
        mxfp4=lambda m: m.quantized_groups("mxfp4"),
        nvfp4_swizzled=lambda m: m.quantized_groups("nvfp4", None, "swizzled", m.global_scale(1)),
        experts=lambda m: m.quantized_groups("nvfp4", None, "swizzled_batched", m.global_scale(3, 1, 1)),
        int4=lambda m: m.quantized_int4(32),
        static=lambda m: (m.x(E4M3), m.positive(), "fp8", None, "row", None, m.dtype),
    ),
    *_samples(
        "quantize_tiles",
        shares_scales=True,
        plain=lambda m: (m.x(),),
        experts=lambda m: (m.batch(), 4, 48, "ceil"),
    ),
    *_samples(
        "dequantize_tiles",
        shares_scales=True,
        plain=lambda m: m.quantized_tiles(m.x(), 128, 128),
        experts=lambda m: m.quantized_tiles(m.batch(), 4, 48),
    ),
    *_samples(
        "convert_layout",
        to_swizzled=lambda m: m.converted("nvfp4", "row", "swizzled"),
        unpacked=lambda m: m.converted("fp8", "packed_tma", "column_tma"),
    ),
    *_samples(
        "linear",
        nvfp4=lambda m: m.linear("nvfp4", bias=m.noise(22)),
        tiles=lambda m: m.linear("fp8", 8),
        int4=lambda m: m.linear_int4(32),
    ),
    *_samples(
        "route_topk",
        softmax=lambda m: (m.logits(), 3),
        unnormalized=lambda m: (m.logits(), 2, "softmax", False),
        sigmoid=lambda m: (m.logits(), 4, "sigmoid", True, m.noise(m.width or 4, dtype=_F32)),
    ),
    *_samples(
        "expert_linear",
        nvfp4=lambda m: (m.x(), m.choices(), *m.experts("nvfp4", bias=m.noise(4, 22))),
        tiles=lambda m: (m.noise(m.rows, 3, m.width), m.choices(torch.int64), *m.experts("fp8", 8)),
        int4=lambda m: (m.x(), m.choices(), *m.experts("int4")),
    ),
    *_samples(
        "combine_experts",
        float32_weights=lambda m: (m.noise(m.rows, 3, m.width), m.noise(m.rows, 3, dtype=_F32)),
        plain=lambda m: (m.noise(m.rows, 2, m.width), m.noise(m.rows, 2)),
    ),
    *_samples("hadamard_transform", plain=lambda m: (m.blocks(), 32)),
    *_samples(
        "act",
        gelu=lambda m: (m.x(), "gelu"),
        relu2=lambda m: (m.x(), "relu2"),
        sigmoid=lambda m: (m.x(), "sigmoid"),
    ),
    *_samples(
        "act_quantize",
        silu_fp8=lambda m: (m.x(), "silu", "fp8"),
        relu2_nvfp4=lambda m: (m.x(), "relu2", "nvfp4", None, "swizzled", None, m.global_scale(1)),
        row_counts=lambda m: (m.batch(), "relu2", "int8", -1, {"row_counts": m.row_counts()}),
        static=lambda m: (m.x(), "gelu_tanh", "fp8", m.static()),
    ),
    *_samples(
        "act_and_mul",
        swiglu_oai=lambda m: (m.gate_and_up(), "swiglu_oai", 7.0),
        row_counts=lambda m: (m.batch(2), "silu", None, None, 1, m.row_counts()),
        up=lambda m: (m.x(), "silu", 3.0, m.expert_ids(), {"up": m.x()}),
        rounded_sigmoid=lambda m: (m.x(), "sigmoid", {"up": m.x(), "round_activation": True}),
    ),
    *_samples(
        "act_and_mul_quantize",
        silu_fp8=lambda m: (m.gate_and_up(), "silu", "fp8"),
        rounded=lambda m: (m.gate_and_up(), "silu", "fp8", {"round_activation": True}),
        expert_ids=lambda m: (m.gate_and_up(), "gelu", "mxfp4", *_NO_FORMAT_OPTIONS, 3.0, m.expert_ids()),
        row_counts=lambda m: (m.batch(2), "silu", "fp8", 128, "column_tma", *[None] * 4, 1, m.row_counts()),
        up=lambda m: (m.x(), "swiglu_oai", "mxfp8", {"up": m.x(), "expert_ids": m.expert_ids()}),
        hadamard=lambda m: (
            m.blocks(2),
            "swiglu_oai",
            "nvfp4",
            None,
            "row",
            "four_over_six",
            m.global_scale(1),
            {"hadamard": 16},
        ),
        static=lambda m: (m.batch(2), "silu", "fp8", m.static(1, row_counts=m.row_counts())),
    ),
    *_samples(
        "rms_norm",
        plain=lambda m: (m.x(), m.weight(), 1e-6),
        float32_weight=lambda m: (m.batch(), m.weight(_F32), 1e-5),
        weight_offset=lambda m: (m.x(), m.noise(1, m.width), 1e-6, {"weight_offset": 1.0}),
        output_gate=lambda m: (m.x(), m.weight(), 1e-6, {"output_gate": m.x()}),
        modulated_sigmoid=lambda m: (
            m.batch(),
            m.weight(),
            1e-6,
            m.modulation(m.per_batch, bias=m.weight(), output_gate=m.batch(), output_activation="sigmoid"),
        ),
    ),
    *_samples(
        "rms_norm_quantize",
        fp8_whole_row=lambda m: (m.x(), m.weight(), 1e-6, "fp8", -1),
        nvfp4=lambda m: (m.x(), m.weight(), 1e-6, "nvfp4", None, "swizzled", None, m.global_scale(m.rows)),
        static=lambda m: (m.x(), m.weight(), 1e-6, "fp8", m.static(1)),
        output_gate=lambda m: (m.x(), m.weight(), 1e-6, "fp8", {"output_gate": m.x()}),
    ),
    *_samples(
        "add_rms_norm",
        plain=lambda m: (m.x(), m.x(), m.weight(), 1e-6),
        float32_residual=lambda m: (
            m.x(),
            m.x(_F32),
            None,
            1e-6,
            {"gate": m.weight(), "mod_scale": m.noise(m.rows, 1)},
        ),
    ),
    *_samples(
        "add_rms_norm_quantize",
        fp8=lambda m: (m.x(), m.x(), m.weight(), 1e-6, "fp8"),
        mxfp8_packed=lambda m: (m.x(), m.x(), m.weight(_F32), 1e-6, "mxfp8", None, "packed_tma"),
    ),
    *_samples(
        "layer_norm",
        affine=lambda m: (m.x(), m.weight(), 1e-5, {"bias": m.weight()}),
        modulated=lambda m: (m.batch(), None, 1e-6, m.modulation(m.per_batch)),
    ),
    *_samples(
        "layer_norm_quantize",
        modulated=lambda m: (m.batch(), None, 1e-6, "fp8", -1, m.modulation(m.per_batch)),
    ),
    *_samples(
        "add_layer_norm",
        everything=lambda m: (
            m.x(),
            m.x(),
            m.weight(_F32),
            1e-6,
            m.modulation(m.x, bias=m.weight(_F32), weight_offset=0.5, gate=m.x()),
        ),
    ),
    *_samples(
        "add_layer_norm_quantize",
        gated=lambda m: (
            m.batch(),
            m.batch(),
            None,
            1e-6,
            "nvfp4",
            m.modulation(m.per_batch, gate=m.per_batch(_F32), global_scale=m.global_scale(1)),
        ),
        static=lambda m: (m.x(), m.x(_F32), m.weight(), 1e-5, "int8", m.static(bias=m.weight())),
    ),
    *_samples(
        "rope",
        positions=lambda m: (*m.heads(), *m.tables(torch.int64)),
        partial_interleaved=lambda m: (*m.heads(3), *m.angles(2), None, True),
    ),
    *_samples(
        "qk_norm_rope",
        positions=lambda m: (*m.heads(), *m.head_norms(), *m.tables(_I32)),
        weight_offset=lambda m: (*m.heads(), *m.head_norms(_F32), *m.angles(), None, True, 1.0),
    ),
)


def samples_of(*operators):
    return [sample for sample in SAMPLES if sample.operator in operators]


FIRST_SAMPLES = tuple(samples_of(operator)[0] for operator in OPERATORS)
