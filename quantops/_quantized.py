"""A quantized tensor: codes, and all that a decoder needs beside them."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantops import _info
from quantops.checkpoints import Config, ConfigObject, Tensors, read_weight
from quantops.ops.checks import check_dtype
from quantops.ops.formats import (
    convert_layout,
    dequantize_tiles,
    quantize_groups,
    quantize_tiles,
)
from quantops.ops.names import Format, Layout, ScaleRule

_FORMATS = _info.formats()
_TENSORS = ("q", "scale", "global_scale", "zero_point")


def global_scale_of(x: Tensor) -> Tensor:
    """That of the finite groups, so that a NaN or Inf marks only its own. A stack gets `[E, 1, 1]`."""
    shape = (x.shape[0], 1, 1) if x.dim() == 3 else ()
    if x.numel() == 0:
        return x.new_ones(shape, dtype=torch.float32)
    rows, size = x.reshape(-1, x.shape[-1]), _FORMATS["nvfp4"].group_size
    whole = rows.shape[1] // size
    parts = rows[:, : whole * size].unflatten(1, (whole, size)), rows[:, whole * size :]
    scales = (torch.ops.quantops.calculate_nvfp4_global_scale(part) for part in parts if part.numel())
    finite = (each.nan_to_num_(torch.finfo(torch.float32).max) for each in scales)
    return torch.stack([each.reshape(*shape[:1], -1).amin(-1) for each in finite]).amin(0).view(shape)


def _tile_cols(group_size: int, width: int) -> int:
    return max(width, 1) if group_size == -1 else group_size


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes `q` and their `scale`, in a `format` of `quantize_groups`, or in FP8 tiles of `tile_rows` rows.

    `dtype` is what it decodes to unless told otherwise. It is a pytree, whose leaves are its tensors.
    """

    q: Tensor
    scale: Tensor
    format: Format
    group_size: int
    tile_rows: int = 1
    layout: Layout = "row"
    global_scale: Tensor | None = None
    dtype: torch.dtype = torch.bfloat16
    zero_point: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """That of the decoded values."""
        return torch.Size((*self.q.shape[:-1], self.q.shape[-1] * 8 // _FORMATS[self.format].bits))

    @property
    def device(self) -> torch.device:
        return self.q.device

    def __getitem__(self, index: SupportsIndex | slice) -> "Quantized":
        """One matrix of a stack, or a range of them. In layout "row", its tensors are views."""
        if self.q.dim() < 3:
            raise RuntimeError(
                f"quantops.Quantized: expected a stack of [E, N, K] to index, got {list(self.shape)}"
            )
        if not isinstance(index, slice | SupportsIndex):
            raise TypeError(f"quantops.Quantized: expected an integer or a slice, got {type(index).__name__}")
        if self.layout != "row":
            return self.to_layout("row")[index].to_layout(self.layout)
        chosen = index if isinstance(index, slice) else operator.index(index)
        rows = self.q.shape[:-1]
        groups = -(-self.shape[-1] // _tile_cols(self.group_size, self.shape[-1]))

        def part(tensor: Tensor, columns: int) -> Tensor:
            """Decoders also take tensors that are flat, or that the matrices share."""
            if self.tile_rows == 1 and tensor.numel() == math.prod(rows) * columns:
                return tensor.reshape(*rows, columns)[chosen]
            if tensor.dim() < self.q.dim():
                return tensor
            return tensor.expand(rows[0], *tensor.shape[1:])[chosen]

        return replace(
            self,
            q=self.q[chosen],
            scale=part(self.scale, groups),
            global_scale=None if self.global_scale is None else part(self.global_scale, 1),
            zero_point=None if self.zero_point is None else part(self.zero_point, groups),
        )

    @classmethod
    def from_float(
        cls,
        x: Tensor,
        format: Format,
        group_size: int | None = None,
        layout: Layout = "row",
        scale_rule: ScaleRule | None = None,
        global_scale: Tensor | None = None,
        tile_rows: int = 1,
        importance: Tensor | None = None,
    ) -> "Quantized":
        """Quantize `x`. For "nvfp4", the global scale is that of the whole tensor unless one is given.

        A stack of `[E, N, K]` gets one for each of its `E` matrices.
        `importance` is that of `quantize_groups`.
        """
        if tile_rows != 1 and importance is not None:
            raise RuntimeError("quantops.Quantized: expected no importance with tile_rows, got a tensor")
        if tile_rows == 1:
            if format == "nvfp4" and global_scale is None:
                global_scale = global_scale_of(x)
            q, scale = quantize_groups(
                x, format, group_size, layout, scale_rule, global_scale, importance=importance
            )
        elif format == "fp8" and layout == "row" and global_scale is None:
            size = _FORMATS[format].group_size if group_size is None else group_size
            q, scale = quantize_tiles(x, tile_rows, _tile_cols(size, x.shape[-1]), scale_rule or "exact")
        else:
            raise RuntimeError(
                "quantops.Quantized: expected format 'fp8', layout 'row' and no global_scale with tile_rows, "
                f"got '{format}', '{layout}' and {'none' if global_scale is None else 'one'}"
            )
        size = group_size or _FORMATS[format].group_size
        return cls(q, scale, format, size, tile_rows, layout, global_scale, x.dtype)

    @classmethod
    def empty(
        cls,
        shape: tuple[int, ...],
        format: Format,
        group_size: int | None = None,
        layout: Layout = "row",
        tile_rows: int = 1,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> "Quantized":
        """Buffers for a quantizer's `.out` form, with its results' strides. A global scale is 1."""
        values = torch.empty(shape, dtype=dtype, device="meta")
        rule = "ceil" if layout == "packed_tma" else None
        like = cls.from_float(values, format, group_size, layout, rule, None, tile_rows)
        size = like.scale.untyped_storage().nbytes() // like.scale.element_size()
        return replace(
            like,
            q=torch.empty(like.q.shape, dtype=like.q.dtype, device=device),
            scale=torch.zeros(size, dtype=like.scale.dtype, device=device).as_strided(
                like.scale.shape, like.scale.stride()
            ),
            global_scale=None
            if like.global_scale is None
            else torch.ones(like.global_scale.shape, dtype=torch.float32, device=device),
        )

    @classmethod
    def from_checkpoint(
        cls, tensors: Tensors, prefix: str, config: Config | ConfigObject | None = None
    ) -> "Quantized":
        """The weight named `prefix` among a checkpoint's `tensors`, which may be an open safetensors file.

        `config` is the checkpoint's `quantization_config`, as a dict or as the library's object. Without it,
        this reads only what keys, dtypes and shapes settle.
        """
        return cls(**read_weight(tensors, prefix, config))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        check_dtype("dequantize_groups", "out_dtype", dtype)
        if self.tile_rows != 1:
            tile_cols = _tile_cols(self.group_size, self.q.shape[-1])
            return dequantize_tiles(self.q, self.scale, self.tile_rows, tile_cols, dtype)
        # The operator, because a stored global scale of None means 1.
        return torch.ops.quantops.dequantize_groups(
            self.q,
            self.scale,
            self.format,
            self.group_size,
            self.layout,
            self.global_scale,
            dtype,
            zero_point=self.zero_point,
        )

    def to(self, device: torch.device | str) -> "Quantized":
        """The same on another device, with the padding of its layout."""
        moved: Quantized = pytree.tree_map(lambda tensor: tensor.to(device=device), self)
        # `Tensor.to` closes the gaps between columns.
        is_padded = self.layout in ("column_tma", "packed_tma")
        return moved.to_layout(self.layout) if is_padded and moved.scale is not self.scale else moved

    def to_layout(self, layout: Layout) -> "Quantized":
        """The same values, with the scale in another layout."""
        if self.tile_rows != 1 or self.format == "int4":
            if layout != "row":
                kind = "tiles" if self.tile_rows != 1 else "format 'int4'"
                raise RuntimeError(f"quantops.Quantized: expected layout 'row' for {kind}, got '{layout}'")
            return self
        scale = convert_layout(self.q, self.scale, self.format, self.layout, layout, self.group_size)
        return replace(self, scale=scale, layout=layout)


def _flatten_with_keys(value: Quantized) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    """The context holds only what JSON can, for torch.export to save."""
    names = [*_TENSORS[:2], *(name for name in _TENSORS[2:] if getattr(value, name) is not None)]
    context = [value.format, value.group_size, value.tile_rows, value.layout, str(value.dtype)]
    # Only then, because a saved program compares contexts.
    if value.zero_point is not None:
        context.append("zero_point")
    return [(pytree.GetAttrKey(name), getattr(value, name)) for name in names], context


def _flatten(value: Quantized) -> tuple[list[Tensor], list[Any]]:
    tensors, context = _flatten_with_keys(value)
    return [tensor for _, tensor in tensors], context


def _unflatten(tensors: Any, context: list[Any]) -> Quantized:
    q, scale, *others = tensors
    format, group_size, tile_rows, layout, dtype, *has_zero_point = context
    zero_point = others.pop() if has_zero_point else None
    global_scale = others[0] if others else None
    dtype = getattr(torch, dtype.removeprefix("torch."))
    return Quantized(q, scale, format, group_size, tile_rows, layout, global_scale, dtype, zero_point)


pytree.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="quantops.Quantized",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Quantized])
