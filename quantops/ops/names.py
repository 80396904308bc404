"""The names that string arguments take, for editors to complete. TorchScript sees plain `str`."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    # With `str`, so that a name from a configuration file passes a type checker.
    Format = Literal["fp8", "int8", "mxfp8", "mxfp4", "nvfp4", "int4"] | str
    Layout = Literal["row", "column", "column_tma", "packed_tma", "swizzled", "swizzled_batched"] | str
    ScaleRule = Literal["exact", "ceil", "floor", "even", "nvfp4", "four_over_six", "search"] | str
    Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"] | str
    GatedActivation = Literal["silu", "gelu", "gelu_tanh", "swiglu_oai", "sigmoid"] | str
    OutputActivation = Literal["silu", "sigmoid"] | str
    Score = Literal["softmax", "sigmoid"] | str
else:
    Score = Format = Layout = ScaleRule = Activation = GatedActivation = OutputActivation = str
