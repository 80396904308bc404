"""What every operator must return, in NumPy and ml_dtypes, sharing no code with the library.

Each function has its operator's name, arguments and defaults, with arrays for tensors and NumPy dtypes
for torch's. An exact result is an array. A result that only has to meet a bound is a `Bounded`.
"""

from .activations import act, act_and_mul, gelu_and_mul, gelu_tanh_and_mul, relu2, silu_and_mul
from .affine import dequantize, dynamic_quantize_asymmetric, dynamic_quantize_symmetric, quantize
from .bounds import Bounded
from .drop_ins import (
    calculate_nvfp4_global_scale,
    dynamic_quantize_mxfp4,
    fp4_dequantize,
    fp4_quantize,
    per_token_group_quant,
    per_token_group_quant_8bit,
)
from .experts import combine_experts, expert_linear, route_topk
from .fusions import (
    act_and_mul_quantize,
    act_quantize,
    add_layer_norm_quantize,
    add_rms_norm_quantize,
    layer_norm_quantize,
    rms_norm_quantize,
)
from .groups import convert_layout, dequantize_groups, gather_quantize, quantize_groups
from .hadamard import hadamard_transform
from .linear import linear
from .norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .residual import diffusion_residual_gate_add, residual_gate_add
from .rotary import qk_norm_rope, rope
from .tiles import dequantize_tiles, quantize_tiles

__all__ = [
    "Bounded",
    "act",
    "act_and_mul",
    "act_and_mul_quantize",
    "act_quantize",
    "add_layer_norm",
    "add_layer_norm_quantize",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "calculate_nvfp4_global_scale",
    "combine_experts",
    "convert_layout",
    "dequantize",
    "dequantize_groups",
    "dequantize_tiles",
    "diffusion_residual_gate_add",
    "dynamic_quantize_asymmetric",
    "dynamic_quantize_mxfp4",
    "dynamic_quantize_symmetric",
    "expert_linear",
    "fp4_dequantize",
    "fp4_quantize",
    "gather_quantize",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "hadamard_transform",
    "layer_norm",
    "layer_norm_quantize",
    "linear",
    "per_token_group_quant",
    "per_token_group_quant_8bit",
    "qk_norm_rope",
    "quantize",
    "quantize_groups",
    "quantize_tiles",
    "relu2",
    "residual_gate_add",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "route_topk",
    "silu_and_mul",
]
