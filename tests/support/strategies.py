"""Hypothesis strategies for valid calls of every operator."""

import math

import numpy as np
import torch
from hypothesis import strategies as st

from tests.oracle.groups import ALL_FORMATS, FORMATS
from tests.oracle.layouts import MATRIX_LAYOUTS, ceil_div

from . import data, formats
from .calls import call, call_from
from .catalog import E4M3, E5M2, E8M0, oracle_results
from .memory import PLACEMENTS, place

_LEADING = st.sampled_from([1, 2, 3, 5, 8, 1, 2, 3, 4, 7, 33, 130, 0])
_WIDTHS = st.integers(0, 70) | st.sampled_from([96, 128, 136, 256, 272, 520, 1024, 2880, 4104, 9000])
_GROUP_SIZES = st.sampled_from([*formats.GROUP_SIZES[:-1], 2**40]) | st.integers(1, 140)
_EVEN_GROUP_SIZES = _GROUP_SIZES.map(lambda size: size + size % 2) | st.just(-1) | st.none()
_MOST_ELEMENTS = 40_000


class _Draws:
    """Draws the arguments of one call. A method named after an operator returns what `call_from` takes."""

    def __init__(self, draw, device):
        self.draw, self.device = draw, device
        self.dtype = self.pick(*data.FLOAT_DTYPES)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def perhaps(self, make, *args):
        return make(*args) if self.pick(False, True) else None

    def shape(self, least_dims=1, most_dims=4, multiple=1):
        width = ceil_div(self.draw(_WIDTHS), multiple) * multiple
        leading = self.draw(st.lists(_LEADING, min_size=least_dims - 1, max_size=most_dims - 1))
        while math.prod(leading) * max(width, 1) > _MOST_ELEMENTS:
            leading[leading.index(max(leading))] //= 2
        return (*leading, width)

    def broadcast(self, shape):
        return tuple(self.pick(size, 1) for size in shape[self.draw(st.integers(0, len(shape))) :])

    def values(self, shape, dtype=None):
        dtype, seed = dtype or self.dtype, self.draw(st.integers(0, 999))
        kind = self.pick("noise", "few special", "many special", "any bits")
        if kind == "any bits":
            return data.random_bytes(shape, dtype, self.device, seed)
        if kind == "noise":
            return data.noise(shape, dtype, self.device, seed)
        return data.spiked(
            shape, dtype, self.device, seed, 0.001 if kind == "few special" else 0.3, self.pick(True, False)
        )

    def integers(self, shape, choices, dtype=None):
        values = np.random.default_rng(self.draw(st.integers(0, 999))).choice(choices, shape)
        return data.tensor(values, dtype or self.pick(torch.int32, torch.int64), self.device)

    def global_scale(self, leading):
        shape = self.pick((), (1,), (math.prod(leading),), (*leading, 1), (*self.broadcast(leading), 1))
        return self.values(shape, torch.float32).abs()

    def counted(self, shape, options):
        if len(shape) != 3 or self.pick(False, True):
            return options
        return options | {"row_counts": self.integers(shape[:1], range(-1, shape[1] + 2))}

    def format(self):
        """A shape, and the format arguments that suit it, by name."""
        hadamard = self.pick(0, 0, 0, 0, 0, 0, *formats.HADAMARD_SIZES)
        if self.pick(False, False, False, True):
            scale = self.values(self.pick((), (1,), (1, 1)), self.pick(*data.FLOAT_DTYPES))
            options = {"format": self.pick(*formats.ANY_GROUP_FORMATS), "static_scale": scale}
            return self.shape(multiple=hadamard or 1), options | {"hadamard": hadamard}
        format = self.pick(*FORMATS)
        options = self.pick(*formats.options_of(format)) | {"hadamard": hadamard}
        shape = self.shape(
            2 if options["layout"] in MATRIX_LAYOUTS else 1,
            multiple=hadamard or (2 if format in formats.FP4_FORMATS else 1),
        )
        sizes = (
            _GROUP_SIZES | st.just(-1)
            if format in formats.ANY_GROUP_FORMATS
            else st.just(FORMATS[format].group_size)
        )
        global_scale = self.global_scale(shape[:-1]) if format == "nvfp4" and self.pick(True, False) else None
        group_size = self.draw(sizes | st.none())
        return shape, {"format": format, "group_size": group_size, "global_scale": global_scale, **options}

    def int4_format(self):
        hadamard = self.pick(0, 0, 0, 0, 32)
        options = {"group_size": self.draw(_EVEN_GROUP_SIZES), "scale_rule": self.pick("exact", "search")}
        return self.shape(multiple=hadamard or 2), {"format": "int4", "hadamard": hadamard, **options}

    def zero_point(self, format, scale):
        is_given = format == "int4" and self.pick(True, False)
        return {"zero_point": self.integers(scale.shape, range(256), torch.uint8) if is_given else None}

    def gate_and_up(self, shape):
        return self.values((*shape[:-1], 2 * shape[-1]))

    def experts(self, shape):
        step = self.pick(1, 2, 5, 1000)
        count = ceil_div(math.prod(shape[:-1]), step) + self.pick(0, 3)
        return (self.integers((count,), [-1, -1, 0, 9]), step) if self.pick(False, True) else (None, 1)

    def gated(self, shape, options):
        options = options | {"limit": self.pick(None, 0.0, 0.7, 7.0), "up": self.perhaps(self.values, shape)}
        options = self.counted(shape, options)
        if "row_counts" not in options or self.pick(False, False, True):
            options["expert_ids"], options["expert_step"] = self.experts(shape)
        x = self.gate_and_up(shape) if options["up"] is None else self.values(shape)
        activation = self.pick(*formats.GATED_ACTIVATIONS)
        options["round_activation"] = activation in formats.ROUNDED_ACTIVATIONS and self.pick(False, True)
        return x, activation, options

    def operand(self, shape):
        return self.values(shape, self.pick(self.dtype, torch.float32))

    def norm(self, shape, options, adds=False):
        columns = (1,) * self.draw(st.integers(0, len(shape) - 1)) + shape[-1:]
        weight = None if self.pick(False, False, True) else self.operand(columns)
        options = options | {"bias": self.perhaps(self.operand, columns)}
        options["weight_offset"] = 0.0 if weight is None else self.pick(0.0, 0.0, 1.0, -0.3)
        for name in ("mod_scale", "mod_shift", "gate")[: 2 + adds]:
            options[name] = self.perhaps(self.operand, self.broadcast(shape))
        residual = [self.operand(shape)] if adds else []
        return self.values(shape), *residual, weight, self.pick(1e-6, 0.0, 1.0), options

    def scale_and_offset(self, shape, code):
        scale = self.values(self.broadcast(shape), self.pick(*data.FLOAT_DTYPES))
        if code.is_floating_point or self.pick(False, True):
            return scale, None
        dtype = self.pick(torch.int32, torch.int8, torch.uint8, torch.int16, torch.int64)
        return scale, self.integers(self.broadcast(shape), range(-300, 300), dtype)

    def dynamic(self, *codes):
        shape = self.shape()
        dims = self.draw(st.lists(st.integers(0, len(shape) - 1), unique=True))
        dims = [dim - self.pick(0, len(shape)) for dim in dims]
        return self.values(shape), dims, self.pick(*data.FLOAT_DTYPES), self.pick(*codes)

    def per_token_group_quant_8bit(self):
        shape, group_size = self.shape(), self.draw(_GROUP_SIZES)
        scale_dtype = self.pick(torch.float32, torch.uint8, E8M0, torch.int32)
        groups = ceil_div(shape[-1], group_size * (4 if scale_dtype == torch.int32 else 1))
        q = torch.empty(shape, dtype=self.pick(E4M3, E5M2, torch.int8), device=self.device)
        scale = torch.empty((*shape[:-1], groups), dtype=scale_dtype, device=self.device)
        limits = -self.pick(448.0, 128.0, 0.5, 57344.0), self.pick(448.0, 127.0, 3.3, 57344.0)
        ue8m0 = scale_dtype != torch.float32 or self.pick(False, True)
        return self.values(shape), q, scale, group_size, self.pick(1e-10, 0.0, 2.0), *limits, ue8m0

    def sorted_rows(self, shape):
        rows = math.prod(shape[:-1])
        return {
            "sorted_token_ids": self.integers((rows + self.pick(0, 2),), range(-1, 9)),
            "num_tokens_post_padded": self.integers(self.pick((), (1,)), range(-1, rows + 2)),
            "num_valid_tokens": self.pick(7, 0, -1, 2**40),
        }

    def per_token_group_quant(self):
        is_column_major, fuses = self.pick(False, True), self.pick(False, True)
        shape = self.shape(1 + is_column_major)
        counts = self.counted(shape, {}).get("row_counts")
        options = self.sorted_rows(shape) if counts is None and self.pick(False, True) else {}
        options["silu_and_mul_mode"] = self.pick("legacy", "dense")
        x = self.gate_and_up(shape) if fuses else self.values(shape)
        size, ue8m0, code = self.draw(_GROUP_SIZES), self.pick(False, True), self.pick(E4M3, torch.int8)
        return x, size, ue8m0, fuses, counts, code, is_column_major, options

    def silu_and_mul(self):
        shape = self.shape()
        expert_ids, step = self.experts(shape)
        sorting = self.sorted_rows(shape) if expert_ids is not None and self.pick(False, True) else {}
        return self.gate_and_up(shape), expert_ids, step, sorting

    gelu_and_mul = gelu_tanh_and_mul = silu_and_mul

    def relu2(self):
        return (self.values(self.shape()),)

    def residual_gate_add(self):
        shape = self.shape()
        gate = self.values(self.broadcast(shape), self.pick(self.dtype, torch.float32))
        return self.values(shape), self.values(shape), gate

    diffusion_residual_gate_add = residual_gate_add

    def fp4_quantize(self):
        size = self.pick(16, 32)
        shape = self.shape(2, multiple=size)
        global_scale = self.global_scale(shape[:-1]) if size == 16 else None
        return (
            self.values(shape, self.pick(self.dtype, E4M3)),
            global_scale,
            size,
            size == 32,
            self.pick(True, False),
        )

    def fp4_dequantize(self):
        quantizer = call("fp4_quantize", *self.fp4_quantize())
        return *oracle_results(quantizer, self.device), *quantizer.args[1:], self.pick(*data.FLOAT_DTYPES)

    def calculate_nvfp4_global_scale(self):
        shape = self.shape(2, 3)
        counts = (
            self.integers(shape[:-2] or (1,), range(-1, shape[-2] + 2)) if self.pick(False, True) else None
        )
        return self.values(shape), counts

    def quantize(self):
        shape, code = self.shape(), self.pick(torch.int8, torch.uint8, E4M3, E5M2)
        return self.values(shape), *self.scale_and_offset(shape, code), code

    def dequantize(self):
        shape, code = self.shape(), self.pick(torch.int8, torch.uint8, E4M3, E5M2)
        return data.random_bytes(shape, code, self.device), *self.scale_and_offset(shape, code), self.dtype

    def dynamic_quantize_symmetric(self):
        return self.dynamic(torch.int8, E4M3, E5M2)

    def dynamic_quantize_asymmetric(self):
        return self.dynamic(torch.int8, torch.uint8)

    def dynamic_quantize_mxfp4(self):
        return (
            self.values(self.shape()),
            self.draw(_GROUP_SIZES),
            self.pick(False, True),
            self.pick(E8M0, torch.uint8),
        )

    def quantize_groups(self, takes_int4=True):
        shape, format = (
            self.int4_format() if takes_int4 and self.pick(False, False, False, True) else self.format()
        )
        return self.values(shape), self.counted(shape, format)

    def gather_quantize(self):
        (*leading, width), format = self.format()
        tokens = self.pick(3, 1, 0)
        return (
            self.values((tokens, width)),
            self.integers(leading, [*range(-1, tokens + 1), 2**31 - 1]),
            format,
        )

    def dequantize_groups(self, takes_int4=True):
        quantizer = call_from("quantize_groups", self.quantize_groups(takes_int4))
        _, format, group_size, layout, _, global_scale = quantizer.args
        out_dtype = self.pick(*data.FLOAT_DTYPES)
        q, scale = oracle_results(quantizer, self.device)
        return q, scale, format, group_size, layout, global_scale, out_dtype, self.zero_point(format, scale)

    def convert_layout(self):
        q, scale, format, group_size, source, *_ = self.dequantize_groups(takes_int4=False)
        targets = {each["layout"] for each in formats.options_of(format)} - set(
            MATRIX_LAYOUTS if q.dim() < 2 else ()
        )
        return q, scale, format, source, self.pick(*sorted(targets)), group_size

    def weights(self, width, *experts):
        """The arguments of a GEMM from `q` on."""
        format = self.pick(*ALL_FORMATS)
        leading = (*experts, min(self.pick(1, 3, 17, 40, 0), _MOST_ELEMENTS // (width + 1)))
        weight = self.values((*leading, width))
        size = self.draw(_GROUP_SIZES | st.none()) if format in formats.ANY_GROUP_FORMATS else None
        if format == "int4":
            size, weight = (
                self.draw(_EVEN_GROUP_SIZES),
                self.values(weight.shape, self.pick(*data.FLOAT_DTYPES)),
            )
        global_scale = self.perhaps(self.global_scale, leading) if format == "nvfp4" else None
        if experts and global_scale is not None and global_scale.shape == (math.prod(leading),):
            global_scale = global_scale.view(*leading, 1)
        tile_rows = self.pick(1, 2, 128) if format == "fp8" else 1
        quantizer = call("quantize_groups", weight, format, size, global_scale=global_scale)
        if tile_rows > 1:
            quantizer = call("quantize_tiles", weight, tile_rows, size or 128)
        stored, bias = oracle_results(quantizer, self.device), self.perhaps(self.operand, leading)
        return *stored, format, size, global_scale, bias, tile_rows, self.zero_point(format, stored[1])

    def linear(self):
        shape = self.shape(multiple=self.pick(2, 32))
        return self.values(shape), *self.weights(shape[-1])

    def route_topk(self):
        *leading, width = self.shape()
        experts = max(width, 1)
        k, score = min(self.pick(1, 2, 8, 40), experts), self.pick("softmax", "sigmoid")
        bias = self.perhaps(self.values, (experts,), self.pick(*data.FLOAT_DTYPES))
        return self.values((*leading, experts)), k, score, self.pick(True, False), bias

    def expert_linear(self):
        shape, experts = self.shape(2, 3, multiple=self.pick(2, 64)), self.pick(1, 2, 5)
        slots = shape[:2] if len(shape) == 3 else (shape[0], self.pick(1, 2, 8, 0))
        indices = self.integers(slots, [*range(-1, experts + 1), 2**31 - 1])
        return self.values(shape), indices, *self.weights(shape[-1], experts)

    def combine_experts(self):
        shape = self.shape(3, 3)
        return self.values(shape), self.operand(shape[:2])

    def hadamard_transform(self):
        size = self.pick(*formats.HADAMARD_SIZES)
        return self.values(self.shape(multiple=size)), size

    def quantize_tiles(self):
        return (
            self.values(self.shape(2)),
            self.draw(_GROUP_SIZES),
            self.draw(_GROUP_SIZES),
            self.pick("exact", "ceil"),
        )

    def dequantize_tiles(self):
        quantizer = call("quantize_tiles", *self.quantize_tiles())
        return *oracle_results(quantizer, self.device), *quantizer.args[1:3], self.pick(*data.FLOAT_DTYPES)

    def act(self):
        return self.values(self.shape()), self.pick(*formats.ACTIVATIONS)

    def act_quantize(self):
        shape, format = self.format()
        return self.values(shape), self.pick(*formats.ACTIVATIONS), self.counted(shape, format)

    def act_and_mul(self):
        return self.gated(self.shape(), {})

    def act_and_mul_quantize(self):
        return self.gated(*self.format())

    def gated_norm(self, shape, options):
        gate, activation = self.perhaps(self.values, shape), self.pick(*formats.OUTPUT_ACTIVATIONS)
        return self.norm(shape, options | {"output_gate": gate, "output_activation": activation})

    def rms_norm(self):
        return self.gated_norm(self.shape(), {})

    def rms_norm_quantize(self):
        return self.gated_norm(*self.format())

    def layer_norm(self):
        return self.norm(self.shape(), {})

    def layer_norm_quantize(self):
        return self.norm(*self.format())

    def add_rms_norm(self):
        return self.norm(self.shape(), {}, adds=True)

    def add_rms_norm_quantize(self):
        return self.norm(*self.format(), adds=True)

    add_layer_norm, add_layer_norm_quantize = add_rms_norm, add_rms_norm_quantize

    def rope(self):
        *tokens, heads, size = self.shape(2)
        q, k = (self.values((*tokens, count, size)) for count in (heads, self.pick(1, 2, heads, 0)))
        half = self.draw(st.just(size // 2) | st.just(size // 4) | st.integers(0, size // 2))
        if self.pick(True, False):
            length = self.pick(9, 1, 0)
            table, positions = (length, half), self.integers(self.broadcast(tokens), range(-1, length + 1))
        else:
            table, positions = (*self.broadcast(tokens), half), None
        return q, k, self.operand(table), self.operand(table), positions, self.pick(False, True)

    def qk_norm_rope(self):
        q, k, *rotation = self.rope()
        weights = (self.operand(q.shape[-1:]) for _ in range(2))
        return q, k, *weights, self.pick(1e-6, 0.0, 1.0), *rotation, self.pick(0.0, 1.0)


@st.composite
def calls(draw, operator, device):
    """A valid call, with each tensor in a placement of its own."""
    dense = call_from(operator, getattr(_Draws(draw, device), operator)())
    return dense.map_tensors(
        lambda tensor: place(tensor, draw(st.just("contiguous") | st.sampled_from(PLACEMENTS)))
    )
