"""The parameters in which a layer keeps its codes and scales."""

import weakref
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

STORED = ("q", "scale", "global_scale", "zero_point")
# Views of stored bytes that a layer's callers keep. All are dropped when any such bytes are made or moved.
VIEWS: weakref.WeakKeyDictionary[torch.nn.Module, Any] = weakref.WeakKeyDictionary()


class StoredParameter(torch.nn.Parameter):
    """Bytes that are moved like any parameter, but are neither trained nor cast.

    Buffers would not do: accelerate does not offload them, torch's parallel styles replicate them, and
    transformers' weight conversions do not see them.
    """

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        VIEWS.clear()
        return Tensor._make_subclass(cls, data.detach(), False)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """Unlike torch's, it counts writes in the parameter's `_version`, which joined projections watch."""
        return self.detach()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        VIEWS.clear()
        Tensor.data.__set__(self, tensor)  # type: ignore[attr-defined]

    def set_(self, *args: Any, **options: Any) -> Tensor:
        VIEWS.clear()
        return super().set_(*args, **options)  # type: ignore[no-any-return]

    def is_floating_point(self) -> bool:
        """Casts ask this, and so do transformers and diffusers when they look for a model's dtype."""
        return False

    def requires_grad_(self, mode: bool = True) -> "StoredParameter":
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name != "requires_grad":
            super().__setattr__(name, value)
