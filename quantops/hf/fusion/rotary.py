"""Rotary embeddings.

Most stock tables hold each angle twice, and `rope` reads it once. That is right only for tables that really
repeat, so the module that makes them marks them, and any tensor that is computed from one has no mark.
"""

import functools
import inspect
import itertools
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from quantops.hf.fusion import probes
from quantops.hf.fusion.fused import DTYPES, Fusion, is_plain, stock_class

_STOCK_NAME = "apply_rotary_pos_emb"
_PROBE_HEAD = 16


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Any:
    return torch.ops.quantops.rope.default(q, k, cos, sin, None, is_interleaved)


class Mark(NamedTuple):
    repeats: str  # "halves" or "pairs"
    angles: Tensor


def _once(table: Tensor, repeats: str) -> Tensor:
    return table[..., : table.shape[-1] // 2] if repeats == "halves" else table[..., ::2]


def _twice(angles: Tensor, repeats: str) -> Tensor:
    return torch.cat([angles, angles], -1) if repeats == "halves" else angles.repeat_interleave(2, -1)


def _repetition(tables: Any) -> str | None:
    if not isinstance(tables, tuple) or len(tables) != 2:
        return None
    fitting = (
        each
        for each in ("halves", "pairs")
        if all(torch.equal(_twice(_once(t, each), each), t) for t in tables)
    )
    return next(fitting, None)


def marked(table: Tensor, repeats: str, is_copied: bool = False) -> Tensor:
    # A view's mark holds other views of the table. The table's own would be a cycle that is never freed.
    view: Any = table.view_as(table)
    angles = _once(table, repeats)
    view.mark = Mark(repeats, angles.contiguous() if is_copied else angles)
    return view  # type: ignore[no-any-return]


def mark_of(table: Tensor) -> Mark | None:
    return getattr(table, "mark", None)


def probed_repetition(module: Any, *args: Any) -> str | None:
    probe = probes.stand_in(module, torch.float32)
    try:
        return _repetition(stock_class(module).forward(probe, *args))
    except Exception:  # noqa: BLE001 (it takes other arguments)
        return None


@dataclass(frozen=True)
class RotaryTables(Fusion):
    names = re.compile("RotaryEmbedding$")

    # By the number of axes that positions have, if several, and by the type of layer, if it takes one.
    repeats: dict[tuple[int, Any], str]

    @classmethod
    def matching(cls, module: Any) -> Self | None:
        parameters = [*inspect.signature(stock_class(module).forward).parameters][2:]
        if parameters not in (["position_ids"], ["position_ids", "layer_type"]) or module._modules:
            return None
        layer_types = getattr(module, "layer_types", ()) if len(parameters) == 2 else ()
        repeats = {}
        for axes, layer_type in itertools.product((0, 3, 4), {None, *layer_types}):
            positions = torch.randint(1, 30, (axes, 2, 5) if axes else (2, 5))
            if found := probed_repetition(
                module, torch.zeros(2, 5, 8), positions, *[layer_type] * bool(layer_type)
            ):
                repeats[axes, layer_type] = found
        return cls(repeats) if repeats else None

    def __call__(
        self,
        module: Any,
        x: Any = None,
        /,
        position_ids: Any = None,
        layer_type: Any = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        if (
            others
            or options
            or not is_plain(x)
            or type(position_ids) is not Tensor
            or position_ids.dim() not in (2, 3)
        ):
            return None
        repeats = self.repeats.get((0 if position_ids.dim() == 2 else position_ids.shape[0], layer_type))
        if repeats is None or module._forward_hooks:  # a hook might write to one half of a table
            return None
        cos, sin = module.stock.forward(module, x, position_ids, *[layer_type] * bool(layer_type))
        return marked(cos, repeats), marked(sin, repeats)


@dataclass(frozen=True)
class Rotation:
    """A family's `apply_rotary_pos_emb`, and the calls to it that `rope` can take."""

    stock: Callable[..., Any]
    # Whether pairs are interleaved: by how tables repeat, whether they cover whole heads, and both dtypes.
    is_interleaved: dict[tuple[str | None, bool, torch.dtype, torch.dtype], bool]

    def operands(self, q: Tensor, k: Tensor, cos: Any, sin: Any) -> tuple[Tensor, Tensor, bool] | None:
        """The tables and `interleaved`, for `q` and `k` of `[batch, tokens, heads, width]`."""
        if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and q.dim() == 4 and cos.dim() == 3):
            return None
        repeats, cos_mark, sin_mark = None, mark_of(cos), mark_of(sin)
        if cos_mark is not None and sin_mark is not None and cos_mark.repeats == sin_mark.repeats:
            repeats, cos, sin = cos_mark.repeats, cos_mark.angles, sin_mark.angles
        (batch, tokens, _, width), (tables, positions, pairs) = q.shape, cos.shape
        if k.dim() != 4 or k.shape[:2] != (batch, tokens) or k.shape[3] != width or k.dtype != q.dtype:
            return None
        if sin.shape != cos.shape or sin.dtype != cos.dtype or positions != tokens or 2 * pairs > width:
            return None
        is_interleaved = self.is_interleaved.get((repeats, 2 * pairs == width, q.dtype, cos.dtype))
        return (
            None
            if is_interleaved is None or not (tables == 1 or tables == batch)
            else (cos, sin, is_interleaved)
        )

    def __call__(self, *args: Any, **options: Any) -> Any:
        if (
            len(args) == 4
            and not options
            and all(type(each) is Tensor and each.dim() == 4 for each in args[:2])
        ):
            q, k = args[0].transpose(1, 2), args[1].transpose(1, 2)
            if operands := self.operands(q, k, *args[2:]):
                q, k = rope(q, k, *operands)
                return q.transpose(1, 2), k.transpose(1, 2)
        return self.stock(*args, **options)


def _rotates_as_rope(stock: Callable[..., Any], call: tuple[Any, ...], is_interleaved: bool) -> bool:
    repeats, is_whole, dtype, table_dtype = call
    q, k = (probes.rows(dtype, heads * _PROBE_HEAD).unflatten(2, (heads, -1)) for heads in (3, 2))
    once = torch.randn(2, *q.shape[:2], _PROBE_HEAD // (2 if is_whole else 4), dtype=table_dtype).unbind()
    try:
        expected = stock(
            q.transpose(1, 2),
            k.transpose(1, 2),
            *(_twice(each, repeats) if repeats else each for each in once),
        )
    except Exception:  # noqa: BLE001 (it takes other shapes)
        return False
    actual = rope(q, k, once[0], once[1], is_interleaved)
    return probes.is_close([each.transpose(1, 2) for each in actual], expected, dtype)


@functools.cache
def _rotation(stock: Callable[..., Any]) -> Rotation:
    dtypes = {(dtype, table_dtype) for dtype in DTYPES for table_dtype in (dtype, torch.float32)}
    calls = [
        (*form, *pair)
        for form in itertools.product((None, "halves", "pairs"), (True, False))
        for pair in dtypes
    ]
    return Rotation(
        stock, {call: each for call in calls for each in (False, True) if _rotates_as_rope(stock, call, each)}
    )


def globals_of(module: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(stock_class(module).forward), "__globals__", {})


def rotation_of(module: Any) -> Rotation | None:
    """That of an attention module's own code."""
    code = getattr(inspect.unwrap(stock_class(module).forward), "__code__", None)
    stock = globals_of(module).get(_STOCK_NAME) if code and _STOCK_NAME in code.co_names else None
    return _rotation(stock) if callable(stock) and _rotation(stock).is_interleaved else None


def is_current(rotation: Rotation, names: dict[str, Any]) -> bool:
    """Other libraries replace that function for the whole process."""
    return names[_STOCK_NAME] is rotation.stock


class _Overlay(dict[str, Any]):
    """A function's globals, with one name replaced and the others still live."""

    def __init__(self, names: dict[str, Any], rotation: Rotation) -> None:
        super().__init__({name: value for name, value in names.items() if name.startswith("__")})
        self.names, self[_STOCK_NAME] = names, rotation

    def __missing__(self, name: str) -> Any:
        return self.names[name]


def _with_rotation(function: Any, rotation: Rotation) -> Any:
    """A copy of the function, and of its decorators, that calls `rotation`. No other model sees it."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        copy = _with_rotation(inner, rotation)
        cells = tuple(types.CellType(copy) if cell.cell_contents is inner else cell for cell in cells or ())
    else:
        names = _Overlay(names, rotation)
    rebound = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


@dataclass(frozen=True)
class RotaryAttention(Fusion):
    """Any family's own attention, with `rope` in it."""

    names = re.compile("Attention$")

    rotation: Rotation
    stock_names: dict[str, Any]
    forward: Callable[..., Any]

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        forward = stock_class(module).forward
        if isinstance(forward, types.FunctionType) and (rotation := rotation_of(module)):
            yield cls(rotation, globals_of(module), _with_rotation(forward, rotation))

    @classmethod
    def matching(cls, module: Any) -> Self | None:
        return next(cls.candidates(module), None)

    def __call__(self, module: Any, /, *args: Any, **options: Any) -> Any:
        x = args[0] if args else options.get("hidden_states")
        if (
            torch.compiler.is_compiling()
            or not is_plain(x)
            or not is_current(self.rotation, self.stock_names)
        ):
            return None
        return self.forward(module, *args, **options)
