"""The block of diffusers' Wan."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from quantops.hf.fusion import probes
from quantops.hf.fusion.diffusion import (
    PROBE_HEADS,
    PROBE_WIDTH,
    DiffusionBlock,
    feed_forward_paths,
    modulated,
    with_feed_forward,
)
from quantops.hf.fusion.fused import Probe, stock_class
from quantops.hf.fusion.projections import heads_of

_OPS = torch.ops.quantops


class WanBlock(DiffusionBlock):
    names = re.compile("^WanTransformerBlock$")
    bypassed = ("attn1", "norm1", "norm2", "norm3", *feed_forward_paths("ffn"))

    @classmethod
    def small(cls, module: Any) -> Any:
        norms_context = not isinstance(module.norm2, torch.nn.Identity)
        return stock_class(module)(PROBE_WIDTH, 2 * PROBE_WIDTH, PROBE_HEADS, cross_attn_norm=norms_context)

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        x, text = probes.rows(dtype, PROBE_WIDTH), torch.randn(2, 5, PROBE_WIDTH, dtype=dtype)
        angles = torch.randn(1, x.shape[1], 1, PROBE_WIDTH // PROBE_HEADS)
        condition = torch.randn(2, 6, PROBE_WIDTH, dtype=dtype) / 4
        return self.probe_block(module, dtype), (x, text, condition, (angles.cos(), angles.sin())), {}

    def projections(self, module: Any) -> list[Sequence[Module]]:
        return [(module.attn1.to_q, module.attn1.to_k, module.attn1.to_v)]

    def __call__(
        self,
        module: Any,
        /,
        hidden_states: Any = None,
        encoder_hidden_states: Any = None,
        temb: Any = None,
        rotary_emb: Any = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        x, attention = hidden_states, module.attn1
        if others or options or rotary_emb is None or not self.takes(module, x, encoder_hidden_states, temb):
            return None
        cos, sin = rotary_emb
        if cos.shape[:-1] != (1, x.shape[1], 1) or not {cos.dtype, sin.dtype} <= {x.dtype, torch.float32}:
            return None
        # Wan 2.2 has a modulation for each token.
        table = module.scale_shift_table + temb.float()
        shift, scale, gate, *of_mlp = table.unbind(2) if temb.dim() == 4 else table.chunk(6, 1)

        (layers,) = self.projections(module)
        hidden = modulated(module.norm1, x, scale, shift, layers)
        q, k, v = heads_of(layers, hidden, attention.inner_dim // attention.heads)
        # These norms span all heads.
        q, k = attention.norm_q(q.flatten(2)).view(q.shape), attention.norm_k(k.flatten(2)).view(k.shape)
        q, k = _OPS.rope(q, k, cos[:, :, 0, 0::2], sin[:, :, 0, 1::2], None, True)
        update = attention.to_out[1](attention.to_out[0](self.attend(attention, q, k, v)))

        norm = module.norm2
        if isinstance(norm, torch.nn.Identity):
            hidden = x = _OPS.residual_gate_add(x, update, gate)
        else:
            hidden, x = _OPS.add_layer_norm(update, x, norm.weight, norm.eps, bias=norm.bias, gate=gate)
        update = module.attn2(hidden, encoder_hidden_states, None, None)
        return with_feed_forward(x, update, None, module.norm3, module.ffn, of_mlp)
