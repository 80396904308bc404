"""How much each input column of a layer matters: its mean square while the model runs on some inputs."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from quantops import _info
from quantops.nn import stacked
from quantops.ops.names import Format, ScaleRule

Inputs = Iterable[Tensor | Mapping[str, Any]]
# An expert's columns count as if it had also seen this many of its layer's average tokens.
PRIOR_TOKENS = 16


def calibrated_rule(format: Format, scale_rule: ScaleRule | None) -> ScaleRule:
    searched = [name for name, spec in _info.formats().items() if "search" in spec.rules]
    if format not in searched:
        raise RuntimeError(
            f"quantops: calibration needs one of the formats {', '.join(searched)}, got '{format}'"
        )
    if scale_rule not in (None, "search"):
        raise RuntimeError(f"quantops: calibration needs the scale_rule 'search', got '{scale_rule}'")
    return "search"


class _Padding:
    """Which rows of a layer's input are tokens of the running batch."""

    def __init__(self) -> None:
        self.batch: Mapping[str, Any] = {}
        self.encoded: Tensor | None = None  # an encoder's output, once it has one

    def note_encoder_output(self, encoder: Module, args: Any, output: Any) -> None:
        self.encoded = output[0]

    def is_token(self, x: Tensor) -> Tensor:
        reads_decoder = self.encoded is not None and x.data_ptr() != self.encoded.data_ptr()
        mask = self.batch.get("decoder_attention_mask" if reads_decoder else "attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2 and x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return mask.flatten().to(x.device) != 0
        return torch.ones(x.shape[:-1].numel(), dtype=torch.bool, device=x.device)


def _squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32).square()


class _LinearSums:
    def __init__(self, padding: _Padding) -> None:
        self.padding = padding
        self.squares: Any = 0
        self.tokens: Any = 0

    def add(self, layer: Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        x = (*args, *options.values())[0]
        is_token = self.padding.is_token(x)
        self.squares += _squares(x.flatten(0, -2).where(is_token[:, None], 0) if x.dim() > 1 else x[None])
        self.tokens += is_token.sum()

    def means(self, name: str) -> dict[str, Tensor]:
        return {f"{name}.weight": self.squares / self.tokens} if self.tokens else {}


class _ExpertSums:
    def __init__(self, padding: _Padding) -> None:
        self.padding = padding
        self.squares: list[Tensor] = []
        self.tokens: Any = 0

    def add(self, layer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        hidden, *others = (*args, *options.values())
        indices = next(each for each in others if not each.is_floating_point())
        is_token = self.padding.is_token(hidden)
        hidden, indices = hidden[is_token], indices.to(hidden.device)[is_token]
        # An offloaded layer has not fetched its weights yet.
        held = {
            name: layer._hf_hook.weights_map[name] if each.is_meta else each
            for name, each in layer.named_parameters()
        }
        gate_up, bias = held["gate_up_proj"], held.get("gate_up_proj_bias")
        if not self.squares:
            widths = (each.shape[-1] for each in stacked.matrices_of(layer))
            self.squares = [hidden.new_zeros(len(gate_up), width, dtype=torch.float32) for width in widths]
            self.tokens = hidden.new_zeros(len(gate_up), 1, dtype=torch.float32)
        for expert in indices[(indices >= 0) & (indices < len(gate_up))].unique().tolist():
            rows, weight = hidden[(indices == expert).any(-1)], gate_up[expert].to(hidden)
            joined = rows @ (weight if layer.is_transposed else weight.T)
            inner = layer._apply_gate(joined if bias is None else joined + bias[expert].to(joined))
            self.squares[0][expert] += _squares(rows)
            self.squares[1][expert] += _squares(inner)
            self.tokens[expert] += len(rows)

    def means(self, name: str) -> dict[str, Tensor]:
        if not self.squares or not self.tokens.any():
            return {}
        of_input, of_inner = (each.sum(0) / self.tokens.sum() for each in self.squares)
        # Experts share their input's columns, but each has inner ones of its own.
        priors = of_input, of_inner.mean()
        return {
            f"{name}.{matrix}": ((squares + PRIOR_TOKENS * prior) / (self.tokens + PRIOR_TOKENS))[:, None]
            for matrix, squares, prior in zip(stacked.MATRICES, self.squares, priors, strict=True)
        }


@contextlib.contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _run(model: Module, batch: Any, padding: _Padding) -> None:
    device = next((each.device for each in model.parameters() if not each.is_meta), None)
    if isinstance(batch, Tensor):
        padding.batch, padding.encoded = {}, None
        model(batch.to(device))
    elif isinstance(batch, Mapping):
        padding.batch, padding.encoded = batch, None
        model(**{name: each.to(device) if isinstance(each, Tensor) else each for name, each in batch.items()})
    else:
        raise TypeError(
            f"quantops: expected calibration to hold tensors or mappings of keywords, "
            f"got {type(batch).__name__}. Only quantops.hf.load takes texts"
        )


def measure_importance(model: Module, names: Iterable[str], calibration: Inputs) -> dict[str, Tensor]:
    """That of these float layers, by the names of their matrices. One that saw no token is left out."""
    padding, layers = _Padding(), {name: model.get_submodule(name) for name in names}
    sums = {
        each: (_ExpertSums if stacked.holds_experts(each) else _LinearSums)(padding)
        for each in layers.values()
    }
    with contextlib.ExitStack() as hooks, _evaluating(model):
        for layer, each in sums.items():
            hooks.enter_context(layer.register_forward_pre_hook(each.add, with_kwargs=True))
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            hooks.enter_context(model.get_encoder().register_forward_hook(padding.note_encoder_output))  # type: ignore[operator]
        for batch in [calibration] if isinstance(calibration, Tensor | Mapping | str) else calibration:
            _run(model, batch, padding)

    importance = {
        matrix: mean for name, layer in layers.items() for matrix, mean in sums[layer].means(name).items()
    }
    if layers and not importance:
        raise ValueError("quantops: the calibration data is empty, or no token of it reached a layer")
    for matrix, mean in importance.items():
        if not mean.isfinite().all():
            raise ValueError(f"quantops: the calibration data gives {matrix} an input that is not finite")
    return importance
