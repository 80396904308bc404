"""Routers that pick the experts with the largest logits, and weigh them by a softmax."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Parameter
from typing_extensions import Self

from quantops.hf.fusion import probes
from quantops.hf.fusion.fused import Fusion, Probe, is_plain, stock_class


@dataclass(frozen=True)
class Router(Fusion):
    names = re.compile("Router$")

    renormalizes: bool
    has_float32_weights: bool

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        if module._parameters.keys() in ({"weight"}, {"weight", "bias"}) and not (
            module._modules or module._buffers
        ):
            yield from itertools.starmap(cls, itertools.product((True, False), repeat=2))

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        """Its logits are exact and differ in every dtype, because torch breaks ties as it likes."""
        router = probes.stand_in(module, dtype)
        experts, width = router.weight.shape
        router.weight.copy_(2 * torch.eye(experts, width).flip(0))
        if router._parameters.get("bias") is not None:
            router.bias.fill_(1)
        order = torch.rand(64, width)[:, :experts].argsort() - experts // 2
        x = torch.zeros(len(order), width)
        x[:, :experts] = order * torch.tensor([2**-6, 2**-3, 2**-1, 2]).repeat(16)[:, None]
        return router, (x.to(dtype),), {}

    @classmethod
    def matching(cls, module: Any) -> Self | None:
        fusion = super().matching(module)
        return fusion if fusion and fusion._agrees_on_extremes(module) else None

    def _agrees_on_extremes(self, module: Any) -> bool:
        """Scores tie there, so the indices are left out."""
        router = probes.stand_in(module, torch.float32)
        x = probes.rows(torch.float32, router.weight.shape[1])[0]
        return probes.is_close(self(router, x)[:2], stock_class(router).forward(router, x)[:2], torch.float32)

    def __call__(self, module: Any, x: Any = None, /, *others: Any, **options: Any) -> Any:
        weight = module._parameters.get("weight")
        if others or options or not is_plain(x) or x.dim() != 2 or type(weight) is not Parameter:
            return None
        if weight.dtype != x.dtype:
            return None
        logits = torch.nn.functional.linear(x, weight, getattr(module, "bias", None))
        weights, indices = torch.ops.quantops.route_topk.default(
            logits, module.top_k, "softmax", self.renormalizes
        )
        return logits, weights if self.has_float32_weights else weights.to(x.dtype), indices.long()
