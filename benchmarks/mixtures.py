"""The experts of real models, with tokens routed to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from benchmarks.workloads import Arguments, New, Workload
from quantops import Quantized

PRODUCT, LAYER = "expert_linear", "Experts"
EXPERTS_AT_ONCE = 8

Built = TypeVar("Built")


class Routed(NamedTuple):
    """The arguments of a workload. A product has one stack and ignores `weights`, and a layer has two."""

    x: Tensor
    indices: Tensor
    weights: Tensor
    stacks: tuple[Quantized, ...]

    @property
    def used_bytes(self) -> int:
        """The stored size of the experts that have a token."""
        total: int = sum(tensor.nbytes for tensor in pytree.tree_leaves(self.stacks))
        return total * len(self.indices.unique()) // self.stacks[0].shape[0]

    @property
    def operations(self) -> int:
        return 2 * self.indices.numel() * sum(stack.shape[1:].numel() for stack in self.stacks)

    def turns(self) -> Iterator[Routed]:
        """The same routing on other experts each time, so that no call finds its weights in a cache."""
        count = self.stacks[0].shape[0]
        used, ranks = self.indices.unique(return_inverse=True)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(self.indices)
        for turn in range(count // len(used)):
            yield self._replace(indices=order[ranks + turn * len(used)])


def once_for_each_stack(build: Callable[..., Built]) -> Callable[..., Built]:
    """The turns share what is made from their stacks, which is freed with the first of those."""
    built = WeakIdKeyDictionary()

    @functools.wraps(build)
    def cached(*stacks: Quantized) -> Any:
        if stacks[0].q not in built:
            built[stacks[0].q] = build(*stacks)
        return built[stacks[0].q]

    return cached


def _stack(shape: tuple[int, int, int], format: str, like: Tensor) -> Quantized:
    """A few experts at a time, because many processes share the GPU while the peers compile."""
    stack = Quantized.empty(shape, format, dtype=like.dtype, device=like.device)
    for first in range(0, shape[0], EXPERTS_AT_ONCE):
        part = stack[first : first + EXPERTS_AT_ONCE]
        values = torch.randn(part.shape, dtype=like.dtype, device=like.device).mul_(0.02)
        pytree.tree_map(Tensor.copy_, part, Quantized.from_float(values, format))
    return stack


def _route(x: Tensor, experts: int, k: int, is_skewed: bool) -> tuple[Tensor, Tensor]:
    """Seeded, so that the peers' processes use as many experts. Skewed popularity follows Zipf's law."""
    generator = torch.Generator().manual_seed(0)
    popularity = 1 / torch.arange(1.0, experts + 1) if is_skewed else torch.ones(experts)
    indices = torch.multinomial(popularity.expand(len(x), -1), k, generator=generator)
    weights = torch.randn(len(x), k, generator=generator).softmax(-1)
    return indices.to(x.device, torch.int32), weights.to(x.device)


def product(model: str, format: str, shape: tuple[int, int, int], k: int, is_down: bool = False) -> Workload:
    """`shape` is E by N by K. A down projection has a row of `x` for each of a token's experts."""
    experts, outputs, width = shape

    def arguments(new: New) -> Arguments:
        x = torch.stack([new() for _ in range(k)], 1) if is_down else new()
        stack = _stack((experts, outputs * x.shape[-1] // width // 8 * 8, x.shape[-1]), format, x)
        return Routed(x, *_route(x, experts, k, False), (stack,))

    return Workload(f"{model}, {format}, {experts} x {outputs} x {width}, top {k}", PRODUCT, arguments, width)


def layer(model: str, format: str, shape: tuple[int, int, int], k: int, is_skewed: bool) -> Workload:
    """`shape` is that of the down projections."""
    experts, width, inner = shape

    def arguments(new: New) -> Arguments:
        x = new()
        columns, rows = x.shape[1], inner * x.shape[1] // width
        stacks = tuple(_stack((experts, *each), format, x) for each in ((2 * rows, columns), (columns, rows)))
        return Routed(x, *_route(x, experts, k, is_skewed), stacks)

    routing = "skewed" if is_skewed else "even"
    return Workload(f"{model} layer, {format}, {routing} routing", LAYER, arguments, width)
