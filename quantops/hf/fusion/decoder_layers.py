"""The decoder layers of those families, with the residual added inside the norm that follows attention."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import Self

from quantops.hf.fusion import probes
from quantops.hf.fusion.attention import (
    CACHE_NAMES,
    FAMILIES,
    Attention,
    is_transformers_code,
    parameter_names,
)
from quantops.hf.fusion.fused import Fusion, Probe, fusion_of, is_plain
from quantops.hf.fusion.mlps import GatedMlp
from quantops.hf.fusion.norms import added_and_normed, normed

# Those that the stock layer only hands on to its attention.
_PASSED_ON = {"attention_mask", "position_ids", "use_cache", "position_embeddings", "kwargs", *CACHE_NAMES}


class _ProbeAttention(Module):
    def forward(self, hidden_states: Tensor, **options: Any) -> tuple[Tensor, None]:
        code = sum((number + 1) * options[name] for number, name in enumerate(sorted(options)))
        return hidden_states.roll(code, -1), None


class _ProbeMlp(Module):
    def __init__(self, returns_scores: bool) -> None:
        super().__init__()
        self.returns_scores = returns_scores

    def forward(self, x: Tensor) -> Any:
        return (x.flip(-1), None) if self.returns_scores else x.flip(-1)


@dataclass(frozen=True)
class DecoderLayer(Fusion):
    names = re.compile(f"^({FAMILIES})DecoderLayer$")

    # Gemma norms each update too.
    norms_updates: bool
    mlp_returns_scores: bool

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        if is_transformers_code(module) and {*parameter_names(module)[1:]} <= _PASSED_ON:
            for returns_scores in (False, True):
                yield cls("pre_feedforward_layernorm" in module._modules, returns_scores)

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        layer = probes.stand_in(
            module, dtype, self_attn=_ProbeAttention(), mlp=_ProbeMlp(self.mlp_returns_scores)
        )
        options = {name: number for number, name in enumerate(parameter_names(module)[1:], 1)}
        return layer, (probes.rows(dtype, len(layer.input_layernorm.weight)),), options

    def __call__(self, module: Any, x: Any = None, /, *others: Any, **options: Any) -> Any:
        if (
            others
            or not is_plain(x)
            or "attention_mask" not in options
            or "position_embeddings" not in options
        ):
            return None
        children = module._modules
        attention, mlp, norm = children["self_attn"], children["mlp"], children["input_layernorm"]
        if (fused_attention := fusion_of(attention, Attention)) and fused_attention.takes(options):
            hidden = normed(norm, x, fused_attention.projections(attention)[0])
            update, _ = fused_attention.run(attention, hidden, **options)
        else:
            update, _ = attention(hidden_states=norm(x), **options)

        norm = children["post_attention_layernorm"]
        if self.norms_updates:
            update, norm = norm(update), children["pre_feedforward_layernorm"]
        if (fused_mlp := fusion_of(mlp, GatedMlp)) and fused_mlp.is_intact(mlp):
            hidden, x = added_and_normed(norm, update, x, fused_mlp.projections(mlp)[0])
            update = fused_mlp.run(mlp, hidden)
        else:
            hidden, x = added_and_normed(norm, update, x, ())
            update = mlp(hidden)[0] if self.mlp_returns_scores else mlp(hidden)
        return x + (children["post_feedforward_layernorm"](update) if self.norms_updates else update)
