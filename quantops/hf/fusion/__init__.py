"""Puts our operators into a model that the user did not write."""

from torch.nn import Module

from quantops.hf.fusion.attention import Attention
from quantops.hf.fusion.decoder_layers import DecoderLayer
from quantops.hf.fusion.flux import FluxBlock, FluxSingleBlock, FluxTables
from quantops.hf.fusion.fused import Fused, Fusion, install, stock_class
from quantops.hf.fusion.mlps import GatedMlp
from quantops.hf.fusion.norms import RmsNorm
from quantops.hf.fusion.probes import can_be_probed, likeness, quietly
from quantops.hf.fusion.rotary import RotaryAttention, RotaryTables
from quantops.hf.fusion.routers import Router
from quantops.hf.fusion.wan import WanBlock
from quantops.nn.selection import has_own_forward

# A module gets the first that fits.
_KINDS = RmsNorm, GatedMlp, Router, RotaryTables, Attention, RotaryAttention, DecoderLayer
_DIFFUSION_KINDS = FluxTables, FluxBlock, FluxSingleBlock, WanBlock


def fusion_for(module: Module) -> Fusion | None:
    """One that computes what the module's own code does."""
    for kind in (*_KINDS, *_DIFFUSION_KINDS):
        if kind.names.search(stock_class(module).__name__) and can_be_probed(module):
            with quietly():
                if fusion := kind.matching(module):
                    return fusion
    return None


def fuse(model: Module) -> list[str]:
    """Fuse the model's norms, gated MLPs, routers, attention and blocks in place, and return their names.

    A module is fused only if its own code and ours agree on probes. It still runs its own code for any call
    that ours does not cover, and never passes over a hook or an adapter.
    """
    if not isinstance(model, Module):
        raise TypeError(f"quantops.hf.fuse: expected a torch.nn.Module, got {type(model).__name__}")
    found: dict[object, Fusion | None] = {}
    # Children come first, because a block's fusion builds on those of its norms.
    for module in reversed([*model.modules()]):
        if not has_own_forward(module):
            if (key := likeness(module)) not in found:
                found[key] = fusion_for(module)
            install(module, found[key])
    return [name for name, module in model.named_modules() if isinstance(module, Fused) and module.fusion]
