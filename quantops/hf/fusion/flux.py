"""The blocks of diffusers' Flux."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import Self

from quantops._quantized import Quantized
from quantops.hf.fusion import probes
from quantops.hf.fusion.diffusion import (
    PROBE_HEADS,
    PROBE_WIDTH,
    DiffusionBlock,
    activated,
    feed_forward_paths,
    modulated,
    with_feed_forward,
)
from quantops.hf.fusion.fused import Fusion, Probe, stock_class
from quantops.hf.fusion.joining import adjacent
from quantops.hf.fusion.norms import head_norm_operands
from quantops.hf.fusion.projections import fp8_group_size, heads_of, quantized_for
from quantops.hf.fusion.rotary import mark_of, marked, probed_repetition
from quantops.nn import fp8
from quantops.ops.linear import is_dtensor

_FLOAT16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class FluxTables(Fusion):
    names = re.compile("^FluxPosEmbed$")

    @classmethod
    def matching(cls, module: Any) -> Self | None:
        positions = torch.randint(1, 30, (5, len(getattr(module, "axes_dim", ()))))
        return cls() if probed_repetition(module, positions) == "pairs" else None

    def __call__(self, module: Any, /, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        # Every block would copy angles that are not adjacent. Outside inference mode, writes are counted.
        with torch.inference_mode(False):
            tables = module.stock.forward(module, *args, **options)
            return tuple(marked(table, "pairs", is_copied=True) for table in tables)


def _modulation(norm: Any, condition: Tensor, count: int) -> Sequence[Tensor]:
    return norm.linear(norm.silu(condition))[:, None].chunk(count, -1)  # type: ignore[no-any-return]


def _rotate_into(
    outputs: Sequence[Tensor], norms: Sequence[Module], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> None:
    buffers = {"q_out": outputs[0], "k_out": outputs[1]}
    if operands := head_norm_operands(norms, q, k):
        torch.ops.quantops.qk_norm_rope.out(q, k, *operands[:3], cos, sin, None, True, operands[3], **buffers)
    else:
        torch.ops.quantops.rope.out(norms[0](q), norms[1](k), cos, sin, None, True, **buffers)


def _new_heads(attention: Any, x: Tensor, count: int, tokens: int) -> Sequence[Tensor]:
    return x.new_empty(count, len(x), tokens, attention.heads, attention.head_dim).unbind()


def _clipped(x: Tensor) -> Tensor:
    return x.clip(-_FLOAT16_MAX, _FLOAT16_MAX) if x.dtype == torch.float16 else x


class _Block(DiffusionBlock):
    @classmethod
    def small(cls, module: Any) -> Any:
        return stock_class(module)(PROBE_WIDTH, PROBE_HEADS, PROBE_WIDTH // PROBE_HEADS)

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        image, text = probes.rows(dtype, PROBE_WIDTH), probes.rows(dtype, PROBE_WIDTH)[:, ::2]
        angles = torch.randn(
            image.shape[1] + text.shape[1], PROBE_WIDTH // PROBE_HEADS // 2
        ).repeat_interleave(2, 1)
        tables = marked(angles.cos(), "pairs"), marked(angles.sin(), "pairs")
        return (
            self.probe_block(module, dtype),
            (image, text, torch.randn(2, PROBE_WIDTH, dtype=dtype), tables),
            {},
        )

    def __call__(
        self,
        module: Any,
        /,
        hidden_states: Any = None,
        encoder_hidden_states: Any = None,
        temb: Any = None,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: Any = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        image, text, marks = hidden_states, encoder_hidden_states, [*map(mark_of, image_rotary_emb or ())]
        if others or options or joint_attention_kwargs or not self.takes(module, image, text, temb):
            return None
        if not (len(marks) == 2 and marks[0] and marks[1] and image.dtype == text.dtype == temb.dtype):
            return None
        if any(table._version for table in image_rotary_emb):
            return None
        cos, sin = marks[0].angles, marks[1].angles
        # Tensor parallelism leaves each rank fewer heads than the attention says that it has.
        if any(map(is_dtensor, module.attn.to_q.parameters())):
            return None
        fits = cos.device == image.device and cos.shape == (
            text.shape[1] + image.shape[1],
            module.attn.head_dim // 2,
        )
        return self.run(module, image, text, temb, cos, sin) if fits else None

    def run(
        self, module: Any, image: Tensor, text: Tensor, condition: Tensor, cos: Tensor, sin: Tensor
    ) -> Any:
        raise NotImplementedError


class FluxBlock(_Block):
    names = re.compile("^FluxTransformerBlock$")
    bypassed = (
        *("attn", "norm1", "norm1.norm", "norm2", *feed_forward_paths("ff")),
        *("norm1_context", "norm1_context.norm", "norm2_context", *feed_forward_paths("ff_context")),
    )

    def projections(self, module: Any) -> list[Sequence[Module]]:
        attention = module.attn
        return [
            (attention.add_q_proj, attention.add_k_proj, attention.add_v_proj),
            (attention.to_q, attention.to_k, attention.to_v),
        ]

    def run(
        self, module: Any, image: Tensor, text: Tensor, condition: Tensor, cos: Tensor, sin: Tensor
    ) -> Any:
        attention, (text_layers, image_layers) = module.attn, self.projections(module)

        first, rest = slice(text.shape[1]), slice(text.shape[1], None)
        heads = _new_heads(attention, image, 3, len(cos))

        def stream(
            x: Tensor, norm: Any, layers: Sequence[Module], head_norms: Sequence[Module], tokens: slice
        ) -> Any:
            shift, scale, gate, *of_mlp = _modulation(norm, condition, 6)
            q, k, v = heads_of(layers, modulated(norm.norm, x, scale, shift, layers), attention.head_dim)
            _rotate_into([each[:, tokens] for each in heads[:2]], head_norms, q, k, cos[tokens], sin[tokens])
            heads[2][:, tokens] = v
            return gate, of_mlp

        image_norms, text_norms = (
            (attention.norm_q, attention.norm_k),
            (attention.norm_added_q, attention.norm_added_k),
        )
        image_gate, image_mlp = stream(image, module.norm1, image_layers, image_norms, rest)
        text_gate, text_mlp = stream(text, module.norm1_context, text_layers, text_norms, first)
        output = self.attend(attention, *heads)

        update = attention.to_out[1](attention.to_out[0](output[:, rest].contiguous()))
        image = with_feed_forward(image, update, image_gate, module.norm2, module.ff, image_mlp)
        update = attention.to_add_out(output[:, first].contiguous())
        text = with_feed_forward(text, update, text_gate, module.norm2_context, module.ff_context, text_mlp)
        return _clipped(text), image


class FluxSingleBlock(_Block):
    names = re.compile("^FluxSingleTransformerBlock$")
    bypassed = ("attn", "norm", "norm.norm", "act_mlp")

    def projections(self, module: Any) -> list[Sequence[Module]]:
        return [(module.attn.to_q, module.attn.to_k, module.attn.to_v)]

    def run(
        self, module: Any, image: Tensor, text: Tensor, condition: Tensor, cos: Tensor, sin: Tensor
    ) -> Any:
        # The block before this one returned two halves of one tensor.
        whole = adjacent([text[0], image[0]]) if len(image) == 1 else None
        x = torch.cat([text, image], 1) if whole is None else whole[None]
        attention, (layers,) = module.attn, self.projections(module)
        shift, scale, gate = _modulation(module.norm, condition, 3)
        hidden = modulated(module.norm.norm, x, scale, shift, (*layers, module.proj_mlp))
        inner = module.proj_mlp(hidden)
        q, k, v = heads_of(layers, hidden, attention.head_dim)
        rotated = _new_heads(attention, x, 2, x.shape[1])
        _rotate_into(rotated, (attention.norm_q, attention.norm_k), q, k, cos, sin)
        output = self.attend(attention, rotated[0], rotated[1], v)
        for update in self._updates(module.proj_out, output, inner):
            x = torch.ops.quantops.residual_gate_add(x, update, gate)
        x = _clipped(x)
        return x[:, : text.shape[1]], x[:, text.shape[1] :]

    @staticmethod
    def _updates(layer: Any, attended: Tensor, inner: Tensor) -> list[Tensor]:
        """In FP8, each part of the layer's input is quantized where it lies, and nothing is concatenated."""
        width = attended.shape[-1]
        if fp8_group_size([layer], attended) != -1 or width % fp8.ALIGNMENT:
            return [layer(torch.cat([attended, torch.ops.quantops.act(inner, "gelu_tanh")], -1))]
        first, second = quantized_for([layer], attended), activated(inner, layer)
        assert isinstance(first, Quantized) and isinstance(second, Quantized)
        return [
            fp8.scaled_mm(first, layer.q[:, :width], layer.scale, layer.bias, 1),
            fp8.scaled_mm(second, layer.q[:, width:], layer.scale, None, 1),
        ]
