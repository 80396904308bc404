"""The attention of Llama and its close relatives, with one GEMM for q, k and v, and `qk_norm_rope`."""

import copy
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from typing_extensions import Self

from quantops.hf.fusion import probes
from quantops.hf.fusion.fused import Fusion, Probe, is_plain, stock_class
from quantops.hf.fusion.norms import head_norm_operands
from quantops.hf.fusion.projections import Input, heads_of, product
from quantops.hf.fusion.rotary import Rotation, globals_of, is_current, rope, rotation_of

# Probes cannot try every length and position, so only classes whose code has been read are taken.
FAMILIES = "Llama|Mistral|Mixtral|Qwen2|Qwen2Moe|Qwen3|Qwen3Moe|Gemma3|GptOss"
CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_QK_NORM_ROPE = torch.ops.quantops.qk_norm_rope.default
_REQUIRED = ("hidden_states", "position_embeddings", "attention_mask")
_PROBE_WIDTH, _PROBE_IMPLEMENTATION = 24, "quantops_probe"


def is_transformers_code(module: Module) -> bool:
    return str(globals_of(module).get("__name__")).startswith("transformers.models.")


def parameter_names(module: Module) -> list[str]:
    return [*inspect.signature(stock_class(module).forward).parameters][1:]


class _ProbeCache:
    def update(self, k: Tensor, v: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        self.call = args, copy.deepcopy(options)
        return 2 * k, -v


def _probe_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    """In place of the attention weights, it returns all that it and the cache were given."""
    return q.transpose(1, 2).flip(1), (q, k, v, args, options, module.probe_cache.call)


@dataclass(frozen=True)
class Attention(Fusion):
    names = re.compile(f"^({FAMILIES})Attention$")

    rotation: Rotation
    stock_names: dict[str, Any]
    norms: tuple[str, ...]
    # Whether the norms see `[batch, heads, tokens, width]`, which matters only to their hooks.
    norms_by_head: bool
    has_sinks: bool
    cache_name: str
    passes_options_to_cache: bool
    passes_window: bool

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        rotation, names = rotation_of(module), parameter_names(module)
        norms = tuple(name for name in ("q_norm", "k_norm") if name in module._modules)
        known = ([*_REQUIRED, name, "kwargs"] for name in CACHE_NAMES)
        if rotation and is_transformers_code(module) and names in known and len(norms) != 1:
            by_head = stock_class(module).__name__.startswith("Gemma3")
            for passes in itertools.product((True, False), repeat=2):
                yield cls(
                    rotation, globals_of(module), norms, by_head, hasattr(module, "sinks"), names[3], *passes
                )

    @classmethod
    def matching(cls, module: Module) -> Self | None:
        ALL_ATTENTION_FUNCTIONS[_PROBE_IMPLEMENTATION] = _probe_attention
        try:
            return super().matching(module)
        finally:
            del ALL_ATTENTION_FUNCTIONS[_PROBE_IMPLEMENTATION]

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        head = module.head_dim
        layers = {
            f"{name}_proj": probes.linear(_PROBE_WIDTH, heads * head, dtype)
            for name, heads in zip("qkv", (2, 1, 1), strict=True)
        }
        attention = probes.stand_in(
            module, dtype, **layers, o_proj=probes.linear(2 * head, _PROBE_WIDTH, dtype)
        )
        config = copy.copy(module.config)
        vars(config)["_attn_implementation_internal"] = _PROBE_IMPLEMENTATION
        vars(attention).update(config=config, probe_cache=_ProbeCache())
        x = probes.rows(dtype, _PROBE_WIDTH)
        is_full_width = (None, True, dtype, dtype) not in self.rotation.is_interleaved
        tables = torch.randn(2, *x.shape[:2], head if is_full_width else head // 2, dtype=dtype).unbind()
        options = {"hidden_states": x, "position_embeddings": tables, "attention_mask": torch.randn(2, 3)}
        return (
            attention,
            (),
            options
            | {self.cache_name: attention.probe_cache, "position_ids": torch.randint(2**30, x.shape[:2])},
        )

    def projections(self, module: Any) -> list[Sequence[Module]]:
        children = module._modules
        return [(children["q_proj"], children["k_proj"], children["v_proj"])]

    def takes(self, options: dict[str, Any]) -> bool:
        other_name = CACHE_NAMES[1] if self.cache_name == CACHE_NAMES[0] else CACHE_NAMES[0]
        is_known = (
            "attention_mask" in options and "position_embeddings" in options and other_name not in options
        )
        return is_known and is_current(self.rotation, self.stock_names)

    def __call__(self, module: Any, /, *others: Any, **options: Any) -> Any:
        x = options.get("hidden_states")
        return self.run(module, **options) if not others and is_plain(x) and self.takes(options) else None

    def run(
        self, module: Any, hidden_states: Input, position_embeddings: Any, attention_mask: Any, **options: Any
    ) -> Any:
        q, k, v = heads_of(self.projections(module)[0], hidden_states, module.head_dim)
        q, k = self._rotated([module._modules[name] for name in self.norms], q, k, *position_embeddings)
        v = v.transpose(1, 2)
        if (cache := options.pop(self.cache_name, None)) is not None:
            k, v = cache.update(
                k, v, module.layer_idx, **({"kwargs": options} if self.passes_options_to_cache else {})
            )

        settings = {
            "dropout": module.attention_dropout if module.training else 0.0,
            "scaling": module.scaling,
        }
        if self.passes_window:
            owner = module if "sliding_window" in module.__dict__ else module.config
            settings["sliding_window"] = getattr(owner, "sliding_window", None)
        if self.has_sinks:
            settings["s_aux"] = module.sinks
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            module.config._attn_implementation, self.stock_names["eager_attention_forward"]
        )
        output, weights = attend(module, q, k, v, attention_mask, **settings, **options)
        return product(module._modules["o_proj"], output.flatten(2).contiguous()), weights

    def _rotated(self, norms: list[Module], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """As `[batch, heads, tokens, width]`."""
        tables = self.rotation.operands(q, k, cos, sin)
        if tables and not norms:
            q, k = rope(q, k, *tables)
            return q.transpose(1, 2), k.transpose(1, 2)
        if tables and (of_norms := head_norm_operands(norms, q, k)):
            q, k = _QK_NORM_ROPE(q, k, *of_norms[:3], tables[0], tables[1], None, tables[2], of_norms[3])
            return q.transpose(1, 2), k.transpose(1, 2)
        if norms and not self.norms_by_head:
            q, k = norms[0](q), norms[1](k)
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        if norms and self.norms_by_head:
            q, k = norms[0](q), norms[1](k)
        return self.rotation(q, k, cos, sin)
