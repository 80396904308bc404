"""Rearranging the rows of quantized matrices without decoding them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantops._quantized import Quantized

_INT4_ZERO = 8


def _kind(weight: Quantized) -> tuple[object, ...]:
    width = weight.shape[-1]
    size = width if weight.group_size == -1 else min(weight.group_size, width)
    return weight.format, weight.q.dtype, weight.scale.dtype, width, size, weight.tile_rows


def are_alike(weights: Sequence[Quantized]) -> bool:
    return len({_kind(weight) for weight in weights}) == 1


def _taken(table: Tensor, rows: Tensor) -> Tensor:
    """Not every device can index tensors of 8-bit floats."""
    raw = table.view(torch.uint8) if table.itemsize == 1 else table
    return raw[rows.to(table.device)].view(table.dtype)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = [each.flatten(0, -2) for each in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


class RowTable:
    """The rows of some matrices or stacks that `are_alike`, numbered in turn."""

    def __init__(self, weights: Sequence[Quantized]) -> None:
        self._like = first = weights[0]
        self._q, self._scale = (
            _joined([each.q for each in weights]),
            _joined([each.scale for each in weights]),
        )
        self._zero_point = self._global_scale = None
        if any(each.zero_point is not None for each in weights):
            self._zero_point = _joined(
                [
                    torch.full_like(each.scale, _INT4_ZERO, dtype=torch.uint8)
                    if each.zero_point is None
                    else each.zero_point
                    for each in weights
                ]
            )
        if first.format == "nvfp4":
            one = torch.ones((), dtype=torch.float32, device=first.device)
            scales = (one if each.global_scale is None else each.global_scale for each in weights)
            self._global_scale = _joined(
                [scale.expand(*each.q.shape[:-1], 1) for scale, each in zip(scales, weights, strict=True)]
            )
        # For each row, the row of scales that it has. A tile's rows share one.
        bands, start = [], 0
        for weight in weights:
            matrices, band = weight.q.shape[:-2].numel(), torch.arange(weight.q.shape[-2]) // weight.tile_rows
            bands.append((start + torch.arange(matrices)[:, None] * weight.scale.shape[-2] + band).flatten())
            start += matrices * weight.scale.shape[-2]
        self._bands = torch.cat(bands)

    def take(self, rows: Tensor) -> Quantized:
        """A matrix for `rows` of `[N]`, and a stack for `[E, N]`. Tiles that are cut become groups."""
        bands, tile_rows = self._bands[rows], self._like.tile_rows
        firsts = bands[..., ::tile_rows]
        if not torch.equal(firsts.repeat_interleave(tile_rows, -1)[..., : rows.shape[-1]], bands):
            firsts, tile_rows = bands, 1
        return replace(
            self._like,
            q=_taken(self._q, rows),
            scale=_taken(self._scale, firsts),
            tile_rows=tile_rows,
            global_scale=None if self._global_scale is None else _taken(self._global_scale, rows),
            zero_point=None if self._zero_point is None else _taken(self._zero_point, rows),
        )
