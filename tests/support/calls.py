"""One operator call, which can be run in either form and checked against the oracle."""

import functools
import inspect
from dataclasses import dataclass

import numpy as np
import torch

from tests import oracle
from tests.oracle import fusions, layouts
from tests.oracle.groups import scale_mask
from tests.oracle.skipping import outside, skipped_rows, unquantized_rows

from .asserts import assert_matches
from .convert import numpy_dtype, to_numpy, torch_dtype
from .memory import GUARD_BYTE, Guarded

_OUTPUT, _QUANTIZED = ("output",), ("q", "scale")
RESULTS = {
    "per_token_group_quant_8bit": ("output_q", "output_s"),
    "per_token_group_quant": ("output_q", "output_s"),
    "silu_and_mul": _OUTPUT,
    "gelu_and_mul": _OUTPUT,
    "gelu_tanh_and_mul": _OUTPUT,
    "relu2": _OUTPUT,
    "residual_gate_add": _OUTPUT,
    "diffusion_residual_gate_add": _OUTPUT,
    "fp4_quantize": _QUANTIZED,
    "fp4_dequantize": _OUTPUT,
    "calculate_nvfp4_global_scale": _OUTPUT,
    "quantize": ("q",),
    "dequantize": _OUTPUT,
    "dynamic_quantize_symmetric": _QUANTIZED,
    "dynamic_quantize_asymmetric": (*_QUANTIZED, "offset"),
    "dynamic_quantize_mxfp4": _QUANTIZED,
    "quantize_groups": _QUANTIZED,
    "gather_quantize": _QUANTIZED,
    "dequantize_groups": _OUTPUT,
    "hadamard_transform": _OUTPUT,
    "convert_layout": _OUTPUT,
    "linear": _OUTPUT,
    "route_topk": ("weights", "indices"),
    "expert_linear": _OUTPUT,
    "combine_experts": _OUTPUT,
    "quantize_tiles": _QUANTIZED,
    "dequantize_tiles": _OUTPUT,
    "act": _OUTPUT,
    "act_quantize": _QUANTIZED,
    "act_and_mul": _OUTPUT,
    "act_and_mul_quantize": _QUANTIZED,
    "rms_norm": _OUTPUT,
    "rms_norm_quantize": _QUANTIZED,
    "add_rms_norm": ("output", "sum"),
    "add_rms_norm_quantize": (*_QUANTIZED, "sum"),
    "layer_norm": _OUTPUT,
    "layer_norm_quantize": _QUANTIZED,
    "add_layer_norm": ("output", "sum"),
    "add_layer_norm_quantize": (*_QUANTIZED, "sum"),
    "rope": ("q_out", "k_out"),
    "qk_norm_rope": ("q_out", "k_out"),
}
OPERATORS = tuple(RESULTS)
GEMMS = ("linear", "expert_linear")
# These take their buffers as ordinary arguments, return nothing and have no `.out` overload.
MUTATING = frozenset({"per_token_group_quant_8bit"})


@functools.cache
def signature(operator):
    """The operator's arguments and defaults, as the oracle has them."""
    parameters = inspect.signature(getattr(oracle, operator)).parameters.values()
    return inspect.Signature(
        parameter.replace(default=torch_dtype(parameter.default))
        if parameter.name.endswith("_dtype")
        else parameter
        for parameter in parameters
        if parameter.name != "produced"
    )


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _for_oracle(value):
    if isinstance(value, torch.Tensor):
        return to_numpy(value)
    return numpy_dtype(value) if isinstance(value, torch.dtype) else value


def _describe(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    strides = f" strides {value.stride()}" if value.layout == torch.strided else ""
    return f"<{value.dtype} {list(value.shape)}{strides} {value.device}>".replace("torch.", "")


def call(operator, *args, **kwargs):
    bound = signature(operator).bind(*args, **kwargs)
    bound.apply_defaults()
    return Call(operator, dict(bound.arguments))


def call_from(operator, arguments):
    """A call with a tuple of positional arguments, which may end in a dict of keyword arguments."""
    *args, kwargs = arguments if isinstance(arguments[-1], dict) else (*arguments, {})
    return call(operator, *args, **kwargs)


@dataclass(frozen=True, repr=False, eq=False)
class Call:
    operator: str
    arguments: dict

    def __repr__(self):
        return f"{self.operator}({', '.join(f'{k}={_describe(v)}' for k, v in self.arguments.items())})"

    @property
    def args(self):
        """The positional arguments."""
        keywords = self.kwargs
        return tuple(value for name, value in self.arguments.items() if name not in keywords)

    @property
    def kwargs(self):
        """The keyword-only arguments."""
        parameters = signature(self.operator).parameters
        return {k: v for k, v in self.arguments.items() if parameters[k].kind == parameters[k].KEYWORD_ONLY}

    @property
    def result_names(self):
        return RESULTS[self.operator]

    @property
    def inputs(self):
        """The tensors that the call reads, by name."""
        tensors = {k: v for k, v in self.arguments.items() if isinstance(v, torch.Tensor)}
        return {k: v for k, v in tensors.items() if k not in self.result_names}

    @property
    def float_inputs(self):
        """Without the weights of a GEMM, which get no gradient."""
        weights = ("q", "scale", "global_scale") if self.operator in GEMMS else ()
        return {k: v for k, v in self.inputs.items() if v.is_floating_point() and k not in weights}

    @property
    def device(self):
        return self.args[0].device

    @property
    def packet(self):
        return getattr(torch.ops.quantops, self.operator)

    def replace(self, **changes):
        assert changes.keys() <= self.arguments.keys(), f"{self.operator} does not take {list(changes)}"
        return Call(self.operator, self.arguments | changes)

    def map_tensors(self, function):
        return self.replace(
            **{k: function(v) for k, v in self.arguments.items() if isinstance(v, torch.Tensor)}
        )

    def run(self):
        """The results, always as a tuple, and always in new tensors."""
        if self.operator not in MUTATING:
            return as_tuple(self.packet.default(*self.args, **self.kwargs))
        given = (self.arguments[name] for name in self.result_names)
        buffers = tuple(
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in given
        )
        self.run_out(buffers)
        return buffers

    def run_out(self, buffers):
        named = dict(zip(self.result_names, buffers, strict=True))
        if self.operator in MUTATING:
            return self.packet.default(*self.replace(**named).args)
        return self.packet.out(*self.args, **self.kwargs, **named)

    def producer(self):
        """The first half of a fused call."""
        operator = fusions.PRODUCERS[self.operator]
        return Call(operator, {name: self.arguments[name] for name in signature(operator).parameters})

    def head_norms(self):
        """The first half of `qk_norm_rope`."""
        given = self.arguments
        return [
            call(
                "rms_norm", given[x], given[f"{x}_weight"], given["eps"], weight_offset=given["weight_offset"]
            )
            for x in "qk"
        ]

    @functools.cached_property
    def expected(self):
        """The oracle's results, worked out once. For a fused call, this runs its unfused producer."""
        arguments = {name: _for_oracle(value) for name, value in self.arguments.items()}
        if self.operator in fusions.PRODUCERS:
            arguments["produced"] = to_numpy(self.producer().run()[0])
        elif self.arguments.get("fuse_silu_and_mul"):
            rounds = self.arguments["silu_and_mul_mode"] == "legacy"
            (produced,) = call("act_and_mul", self.args[0], "silu", round_activation=rounds).run()
            arguments["produced"] = to_numpy(produced)
        elif self.operator == "qk_norm_rope":
            arguments["produced"] = [to_numpy(norm.run()[0]) for norm in self.head_norms()]
        elif self.operator == "route_topk":
            arguments["produced"] = to_numpy(self.run()[1])
        return as_tuple(getattr(oracle, self.operator)(**arguments))

    def result_strides(self, name, shape):
        """None for a contiguous result."""
        if self.operator in MUTATING:
            return self.arguments[name].stride()
        if name == "output_s" and self.arguments["column_major_scales"]:
            return layouts.column_strides("column_tma", shape)
        layout = self.arguments.get("layout" if name == "scale" else "target")
        return layouts.column_strides(layout, shape) if layout in layouts.COLUMN_LAYOUTS else None

    def skipped(self):
        """For each result, a mask of the elements in skipped rows."""
        given = self.arguments
        gating = {k: _for_oracle(given[k]) for k in inspect.signature(skipped_rows).parameters if k in given}
        *leading, width = self.args[0].shape or (1,)
        if "masked_m" in given:
            names = list(inspect.signature(unquantized_rows).parameters)[1:]
            return [unquantized_rows(tuple(leading), *(_for_oracle(given[k]) for k in names))[..., None]] * 2
        if "row_indices" in given:
            rows = outside(to_numpy(given["row_indices"]), *leading)
        elif gating:
            rows = skipped_rows(tuple(leading), **gating)
        else:
            return [np.False_] * len(self.result_names)
        masks = [rows[..., None]]
        if given.get("static_scale") is not None:
            masks.append(np.False_)
        elif "format" in given:
            is_halved = "up" in given and given["up"] is None
            options = (given[name] for name in ("format", "group_size", "layout"))
            masks.append(scale_mask(rows, width // (2 if is_halved else 1), *options))
        return masks

    def buffers(self, placement=None):
        """A guarded buffer for each result, with the result's own strides or in a named placement."""
        buffers = []
        for name, result in zip(self.result_names, self.expected, strict=True):
            spec = (result.shape, torch_dtype(result.dtype), self.device)
            strides = self.result_strides(name, result.shape)
            buffers.append(Guarded.placed(*spec, placement) if placement else Guarded(*spec, strides))
        return buffers

    def verify(self, results, skipped_byte=0):
        """Checks the results' values. Each byte of a skipped row must be `skipped_byte`."""
        __tracebackhide__ = True
        for name, result, expected, skipped in zip(
            self.result_names, as_tuple(results), self.expected, self.skipped(), strict=True
        ):
            label, result = f"{name} of {self}", to_numpy(result)
            assert_matches(result, expected, label, ~skipped)
            if skipped.any():
                left = result[np.broadcast_to(skipped, result.shape)].view(np.uint8)
                assert (left == skipped_byte).all(), f"{label}: skipped rows are not all {skipped_byte:#x}"

    def check(self):
        """Runs the allocating form, checks values, device and strides, and returns the results."""
        __tracebackhide__ = True
        results = self.run()
        self.verify(results)
        for name, result in zip(self.result_names, results, strict=True):
            strides = self.result_strides(name, result.shape)
            as_promised = result.is_contiguous() if strides is None else result.stride() == strides
            assert as_promised or result.numel() == 0, f"{name} of {self} has strides {result.stride()}"
            assert result.device == self.device, f"{name} of {self} is on {result.device}"
        return results

    def check_out(self, buffers=None):
        """Runs the `.out` form into guarded buffers, checks values and guards, and returns the tensors."""
        __tracebackhide__ = True
        buffers = self.buffers() if buffers is None else buffers
        tensors = tuple(buffer.tensor for buffer in buffers)
        assert self.run_out(tensors) is None
        self.verify(tensors, GUARD_BYTE)
        for name, buffer in zip(self.result_names, buffers, strict=True):
            buffer.assert_guards_intact(f"{name} of {self}")
        return tensors


def check(operator, *args, **kwargs):
    """Calls an operator, compares it with the oracle and returns its results as a tuple."""
    __tracebackhide__ = True
    return call(operator, *args, **kwargs).check()
