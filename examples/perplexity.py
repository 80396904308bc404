"""Perplexity, KL divergence and size of a Hugging Face causal model with its linear layers in each format.

Weights and activations are quantized, decoded again and multiplied in float32, so the figures show what
a format costs in accuracy, on any device. The embedding and the output head stay as they are.
Needs `transformers`.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import quantops
from quantops.nn.calibration import measure_importance

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEXT = Path(__file__).parent / "data" / "opticks.txt"
REFERENCE = "\n".join(topics.values())

# Returns a tensor as it decodes after quantization, and the bytes that it takes while quantized.
RoundTrip = Callable[..., tuple[Tensor, int]]


def unquantized(x: Tensor) -> tuple[Tensor, int]:
    return x, 2 * x.numel()


def groups(
    format: str,
    x: Tensor,
    group_size: int | None = None,
    rule: str | None = None,
    hadamard: int | None = None,
    importance: Tensor | None = None,
) -> tuple[Tensor, int]:
    def rotated(values: Tensor) -> Tensor:
        return quantops.hadamard_transform(values, hadamard) if hadamard else values

    # The rotation is its own inverse. A real model skips the second, since it cancels in the product.
    stored = quantops.Quantized.from_float(
        rotated(x), format, group_size, scale_rule=rule, importance=importance
    )
    return rotated(stored.dequantize()), stored.q.nbytes + stored.scale.nbytes


def int4(group_size: int, rule: str, x: Tensor, importance: Tensor | None = None) -> tuple[Tensor, int]:
    """From bfloat16, because the scales take the dtype of the weights."""
    stored = quantops.Quantized.from_float(
        x.bfloat16(), "int4", group_size, scale_rule=rule, importance=importance
    )
    return stored.dequantize(x.dtype), stored.q.nbytes + stored.scale.nbytes


def tiles(x: Tensor) -> tuple[Tensor, int]:
    q, scale = quantops.quantize_tiles(x)
    return quantops.dequantize_tiles(q, scale, out_dtype=x.dtype), q.nbytes + scale.nbytes


class Recipe(NamedTuple):
    weights: RoundTrip
    activations: RoundTrip
    is_calibrated: bool = False


def both(format: str, **options: Any) -> Recipe:
    return Recipe(partial(groups, format, **options), partial(groups, format, **options))


RECIPES = {
    "unquantized": Recipe(unquantized, unquantized),
    "fp8-tiles": Recipe(tiles, both("fp8").activations),
    "fp8": both("fp8"),
    "fp8-row": both("fp8", group_size=-1),
    "int8": both("int8"),
    "int8-row": both("int8", group_size=-1),
    "mxfp8": both("mxfp8"),
    "nvfp4": both("nvfp4"),
    "nvfp4-four-over-six": both("nvfp4", rule="four_over_six"),
    "nvfp4-search": both("nvfp4", rule="search"),
    "nvfp4-hadamard": both("nvfp4", hadamard=16),
    "mxfp4": both("mxfp4"),
    "mxfp4-search": both("mxfp4", rule="search"),
    "mxfp4-search-hadamard": both("mxfp4", rule="search", hadamard=32),
}
RECIPES |= {
    f"{name}-weights": Recipe(RECIPES[name].weights, unquantized)
    for name in ("nvfp4", "nvfp4-search", "mxfp4", "mxfp4-search")
}
RECIPES |= {
    f"int4-{size}{'-search' * (rule == 'search')}-weights": Recipe(partial(int4, size, rule), unquantized)
    for size in (128, 64, 32)
    for rule in ("exact", "search")
}
RECIPES |= {
    name.replace("search", "calibrated"): recipe._replace(is_calibrated=True)
    for name, recipe in RECIPES.items()
    if name.endswith("search-weights")
}


class Linears:
    """A model's linear layers, switched from one recipe to the next."""

    def __init__(self, model: Any) -> None:
        self.recipe = RECIPES["unquantized"]
        self.weights: dict[str, tuple[Tensor, Tensor]] = {}
        self.importance: dict[str, Tensor] = {}
        for name, layer in model.named_modules():
            # GPT-2's Conv1D is a linear layer that stores its weight transposed.
            transposed = type(layer).__name__ == "Conv1D"
            if (transposed or isinstance(layer, nn.Linear)) and layer is not model.get_output_embeddings():
                weight = layer.weight.detach().t() if transposed else layer.weight.detach()
                self.weights[name] = weight, weight.clone()
                layer.register_forward_pre_hook(lambda _, inputs: self.recipe.activations(inputs[0])[0])

    def use(self, recipe: Recipe) -> tuple[int, float]:
        """Returns the bytes that the weights take, and their squared error relative to their squares."""
        self.recipe = recipe
        total, error, squares = 0, 0.0, 0.0
        for name, (weight, original) in self.weights.items():
            options = {"importance": self.importance.get(f"{name}.weight")} if recipe.is_calibrated else {}
            decoded, size = recipe.weights(original, **options)
            weight.copy_(decoded)
            total += size
            error += (decoded - original).square().sum().item()
            squares += original.square().sum().item()
        return total, error / squares


def predictions(model: Any, windows: list[Tensor], name: str) -> Iterator[Tensor]:
    """Each window's log-probabilities of the next token."""
    for window in tqdm(windows, name, leave=False):
        yield model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def scores(
    predicted: Iterable[Tensor], reference: list[Tensor], windows: list[Tensor]
) -> tuple[float, float]:
    """Perplexity, and the mean KL divergence from the reference."""
    loss = divergence = 0.0
    for ours, true, window in zip(predicted, reference, windows, strict=True):
        loss += F.nll_loss(ours, window[1:], reduction="sum").item()
        divergence += F.kl_div(ours, true.to(ours.device), reduction="sum", log_target=True).item()
    tokens = sum(len(window) - 1 for window in windows)
    return math.exp(loss / tokens), divergence / tokens


def draw(divergences: dict[str, float], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.27 * len(divergences)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(divergences), list(divergences.values()), color="#1f6fb4"), fmt=" %.3f")
    axes.set(
        xlabel="KL divergence from the unquantized model (lower is better)",
        ylim=(len(divergences) - 0.4, -0.6),
    )
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.hashsalt": "quantops", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face hub, or a folder")
    add("--text", type=Path, default=DEFAULT_TEXT, help="a UTF-8 text file")
    add("--tokens", type=int, default=4096, help="how much of the text to use")
    add("--calibration", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    add("--calibration-tokens", type=int, default=8192, help="how much of that to use")
    add("--window", type=int, default=512, help="tokens in one forward pass")
    add("--formats", nargs="+", choices=RECIPES, default=list(RECIPES))
    add("--chart", type=Path, help="an image to draw the divergences in; needs matplotlib")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.tokens, options.calibration_tokens, options.window) < 2:
        parser.error("--tokens, --calibration-tokens and --window must be at least 2")
    return options


def load(options: argparse.Namespace) -> tuple[Any, list[Tensor], list[Tensor]]:
    """The model, and both texts as windows of token ids."""
    try:
        text = options.text.read_text(encoding="utf-8-sig")
        calibration = (
            options.calibration.read_text(encoding="utf-8-sig") if options.calibration else REFERENCE
        )
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"cannot load {options.model} and the texts: {error}")
    window = min(options.window, getattr(model.config, "max_position_embeddings", options.window))

    def windows(text: str, tokens: int, path: Path) -> list[Tensor]:
        ids = tokenizer(text, verbose=False)["input_ids"][:tokens]
        if len(ids) < 2:
            sys.exit(f"{path} has fewer than two tokens")
        return [each for each in torch.tensor(ids, device=options.device).split(window) if len(each) > 1]

    evaluated = windows(text, options.tokens, options.text)
    return (
        model.to(options.device),
        evaluated,
        windows(calibration, options.calibration_tokens, options.calibration),
    )


@torch.no_grad()
def main() -> None:
    options = parse_options()
    model, windows, calibration = load(options)
    linears = Linears(model)
    if any(RECIPES[name].is_calibrated for name in options.formats):
        inputs = (window[None] for window in tqdm(calibration, "calibration", leave=False))
        linears.importance = measure_importance(model, linears.weights, inputs)
    count = sum(weight.numel() for weight, _ in linears.weights.values())
    print(f"{options.model}: {count / 1e6:.1f} M linear weights, {sum(map(len, windows))} tokens\n")
    print("| Format | Perplexity | KL divergence | Relative MSE | Linear weights (MB) | Bits a weight |")
    print("| --- " * 6 + "|", flush=True)
    reference = [each.cpu() for each in predictions(model, windows, "reference")]
    divergences = {}
    for name in options.formats:
        size, error = linears.use(RECIPES[name])
        perplexity, divergences[name] = scores(predictions(model, windows, name), reference, windows)
        figures = f"{perplexity:.2f} | {divergences[name]:.3f} | {error:.5f}"
        print(f"| `{name}` | {figures} | {size / 1e6:.1f} | {8 * size / count:.2f} |", flush=True)
    if options.chart:
        draw(divergences, options.chart)


if __name__ == "__main__":
    main()
