"""Perplexity and size of a Hugging Face causal model with its linear layers in each format.

Weights and activations are quantized, decoded again and multiplied in float32, so the figures show what
a format costs in accuracy, on any device. The embedding and the output head stay as they are.
Needs `transformers`.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quantops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEXT = Path(__file__).parent / "data" / "opticks.txt"

# Returns a tensor as it decodes after quantization, and the bytes that it takes while quantized.
RoundTrip = Callable[[Tensor], tuple[Tensor, int]]


def unquantized(x: Tensor) -> tuple[Tensor, int]:
    return x, 2 * x.numel()


def groups(format: str, group_size: int | None, x: Tensor) -> tuple[Tensor, int]:
    global_scale = quantops.calculate_nvfp4_global_scale(x).amin() if format == "nvfp4" else None
    q, scale = quantops.quantize_groups(x, format, group_size, global_scale=global_scale)
    decoded = quantops.dequantize_groups(
        q, scale, format, group_size, global_scale=global_scale, out_dtype=x.dtype
    )
    return decoded, q.nbytes + scale.nbytes


def tiles(x: Tensor) -> tuple[Tensor, int]:
    q, scale = quantops.quantize_tiles(x)
    return quantops.dequantize_tiles(q, scale, out_dtype=x.dtype), q.nbytes + scale.nbytes


class Recipe(NamedTuple):
    weights: RoundTrip
    activations: RoundTrip


def both(format: str, group_size: int | None = None) -> Recipe:
    return Recipe(partial(groups, format, group_size), partial(groups, format, group_size))


RECIPES = {
    "unquantized": Recipe(unquantized, unquantized),
    "fp8-tiles": Recipe(tiles, both("fp8").activations),
    "fp8": both("fp8"),
    "fp8-row": both("fp8", -1),
    "int8": both("int8"),
    "int8-row": both("int8", -1),
    "mxfp8": both("mxfp8"),
    "nvfp4": both("nvfp4"),
    "mxfp4": both("mxfp4"),
    "nvfp4-weights": Recipe(both("nvfp4").weights, unquantized),
    "mxfp4-weights": Recipe(both("mxfp4").weights, unquantized),
}


class Linears:
    """A model's linear layers, switched from one recipe to the next."""

    def __init__(self, model: Any) -> None:
        self.recipe = RECIPES["unquantized"]
        self.weights: list[tuple[Tensor, Tensor]] = []
        for layer in model.modules():
            # GPT-2's Conv1D is a linear layer that stores its weight transposed.
            transposed = type(layer).__name__ == "Conv1D"
            if (transposed or isinstance(layer, nn.Linear)) and layer is not model.get_output_embeddings():
                weight = layer.weight.detach().t() if transposed else layer.weight.detach()
                self.weights.append((weight, weight.clone()))
                layer.register_forward_pre_hook(lambda _, inputs: self.recipe.activations(inputs[0])[0])

    def use(self, recipe: Recipe) -> int:
        """Returns the bytes that the weights take."""
        self.recipe = recipe
        total = 0
        for weight, original in self.weights:
            decoded, size = recipe.weights(original)
            weight.copy_(decoded)
            total += size
        return total


@torch.no_grad()
def perplexity(model: Any, windows: list[Tensor], name: str) -> float:
    loss = 0.0
    for done, window in enumerate(windows):
        print(f"\r{name}: window {done + 1} of {len(windows)}", end="", file=sys.stderr, flush=True)
        logits = model(window[None], use_cache=False).logits[0]
        loss += F.cross_entropy(logits[:-1], window[1:], reduction="sum").item()
    print("\r\033[K" if sys.stderr.isatty() else "\n", end="", file=sys.stderr)
    return math.exp(loss / sum(len(window) - 1 for window in windows))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face hub, or a folder")
    add("--text", type=Path, default=DEFAULT_TEXT, help="a UTF-8 text file")
    add("--tokens", type=int, default=4096, help="how much of the text to use")
    add("--window", type=int, default=512, help="tokens in one forward pass")
    add("--formats", nargs="+", choices=RECIPES, default=list(RECIPES))
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.tokens, options.window) < 2:
        parser.error("--tokens and --window must be at least 2")
    return options


def load(options: argparse.Namespace) -> tuple[Any, list[Tensor]]:
    """The model, and the text as windows of token ids."""
    try:
        text = options.text.read_text(encoding="utf-8")
        from transformers import AutoModelForCausalLM, AutoTokenizer

        ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"][: options.tokens]
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"cannot load {options.model} and {options.text}: {error}")
    if len(ids) < 2:
        sys.exit(f"{options.text} has fewer than two tokens")
    window = min(options.window, getattr(model.config, "max_position_embeddings", options.window))
    windows = torch.tensor(ids, device=options.device).split(window)
    return model.to(options.device), [window for window in windows if len(window) > 1]


def main() -> None:
    options = parse_options()
    model, windows = load(options)
    linears = Linears(model)
    count = sum(weight.numel() for weight, _ in linears.weights)
    print(f"{options.model}: {count / 1e6:.1f} M linear weights, {sum(map(len, windows))} tokens\n")
    print(
        "| Format | Perplexity | Linear weights (MB) | Bits a weight |\n| --- | --- | --- | --- |", flush=True
    )
    for name in options.formats:
        size = linears.use(RECIPES[name])
        value = perplexity(model, windows, name)
        print(f"| `{name}` | {value:.2f} | {size / 1e6:.1f} | {8 * size / count:.2f} |", flush=True)


if __name__ == "__main__":
    main()
