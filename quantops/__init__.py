"""Quantization and activation kernels for inference, compiled ahead of time.

Every operator is both `torch.ops.quantops.NAME` and `quantops.NAME`.
"""

from quantops._loader import library_path, load

__version__ = "0.3.0"

load()

from quantops import nn  # noqa: E402
from quantops._quantized import Quantized  # noqa: E402
from quantops.ops.activations import act, act_and_mul, act_and_mul_quantize, act_quantize  # noqa: E402
from quantops.ops.experts import combine_experts, expert_linear, route_topk  # noqa: E402
from quantops.ops.formats import (  # noqa: E402
    convert_layout,
    dequantize_groups,
    dequantize_tiles,
    gather_quantize,
    hadamard_transform,
    quantize_groups,
    quantize_tiles,
)
from quantops.ops.linear import linear  # noqa: E402
from quantops.ops.norms import (  # noqa: E402
    add_layer_norm,
    add_layer_norm_quantize,
    add_rms_norm,
    add_rms_norm_quantize,
    layer_norm,
    layer_norm_quantize,
    rms_norm,
    rms_norm_quantize,
)
from quantops.ops.rope import qk_norm_rope, rope  # noqa: E402
from quantops.ops.sglang.activations import (  # noqa: E402
    SUPPORTED_ACTIVATIONS,
    SUPPORTED_UNARY_ACTIVATIONS,
    gelu_and_mul,
    gelu_and_mul_with_activation_rounding,
    gelu_tanh_and_mul,
    relu2,
    run_activation,
    run_unary_activation,
    silu_and_mul,
    silu_and_mul_with_activation_rounding,
    silu_and_mul_with_activation_rounding_,
    silu_and_mul_with_fp32_gate,
)
from quantops.ops.sglang.groups import per_token_group_quant, per_token_group_quant_8bit  # noqa: E402
from quantops.ops.sglang.residual import (  # noqa: E402
    can_use_residual_gate_add_cuda,
    diffusion_residual_gate_add,
    residual_gate_add,
    residual_gate_add_cuda,
)
from quantops.ops.tensor_cast import (  # noqa: E402
    dequantize,
    dynamic_quantize_asymmetric,
    dynamic_quantize_mxfp4,
    dynamic_quantize_symmetric,
    quantize,
)
from quantops.ops.tensorrt_llm import calculate_nvfp4_global_scale, fp4_dequantize, fp4_quantize  # noqa: E402

__all__ = [
    "SUPPORTED_ACTIVATIONS",
    "SUPPORTED_UNARY_ACTIVATIONS",
    "Quantized",
    "act",
    "act_and_mul",
    "act_and_mul_quantize",
    "act_quantize",
    "add_layer_norm",
    "add_layer_norm_quantize",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "calculate_nvfp4_global_scale",
    "can_use_residual_gate_add_cuda",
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
    "gelu_and_mul_with_activation_rounding",
    "gelu_tanh_and_mul",
    "hadamard_transform",
    "layer_norm",
    "layer_norm_quantize",
    "library_path",
    "linear",
    "nn",
    "per_token_group_quant",
    "per_token_group_quant_8bit",
    "qk_norm_rope",
    "quantize",
    "quantize_groups",
    "quantize_tiles",
    "relu2",
    "residual_gate_add",
    "residual_gate_add_cuda",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "route_topk",
    "run_activation",
    "run_unary_activation",
    "silu_and_mul",
    "silu_and_mul_with_activation_rounding",
    "silu_and_mul_with_activation_rounding_",
    "silu_and_mul_with_fp32_gate",
]
