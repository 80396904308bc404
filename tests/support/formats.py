"""The valid combinations of format, layout and scale rule, and sizes that pick different kernels."""

import torch

from tests.oracle.groups import FORMATS

LAYOUTS = ("row", "column", "column_tma", "packed_tma", "swizzled", "swizzled_batched")
FP4_FORMATS = ("mxfp4", "nvfp4")
ANY_GROUP_FORMATS = ("fp8", "int8")

HADAMARD_SIZES = (16, 32, 64, 128)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "sigmoid")
GATED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai", "sigmoid")
ROUNDED_ACTIVATIONS = tuple(name for name in GATED_ACTIVATIONS if name in ACTIVATIONS)
OUTPUT_ACTIVATIONS = ("silu", "sigmoid")

NARROW_WIDTHS = (1, 2, 3, 6, 12, 15, 24, 30, 48, 96, 127, 128, 130, 160, 256, 384, 520, 1024, 1536)
WIDE_WIDTHS = (2880, 3420, 4096, 7168, 18432, 40000, 70001, 300000)
WIDTHS = NARROW_WIDTHS + WIDE_WIDTHS
GROUP_SIZES = (1, 3, 7, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096, -1)
# A few million elements each: enough for the GPU's bandwidth-tuned kernels and for the CPU's threads.
LARGE_SHAPES = ((4097, 768), (601, 7168))


def rows_for(width):
    return 5 if width < 20000 else 2


def width_for(format, width):
    return width + width % 2 if format in FP4_FORMATS else width


def unit_global_scale(format, device):
    """What the operators take None for, and the Python functions have to be given."""
    return torch.ones((), device=device) if format == "nvfp4" else None


def fits(format, layout, rule):
    if layout == "packed_tma":
        return rule != "exact" and format != "nvfp4"
    return not layout.startswith("swizzled") or format not in ANY_GROUP_FORMATS


def options_of(format):
    """Every valid choice of layout and rule, as keyword arguments."""
    pairs = ((layout, rule) for layout in LAYOUTS for rule in FORMATS[format].rules)
    return [{"layout": layout, "scale_rule": rule} for layout, rule in pairs if fits(format, layout, rule)]


def layouts_of(format):
    """One of `options_of` for each layout."""
    return list({options["layout"]: options for options in reversed(options_of(format))}.values())
