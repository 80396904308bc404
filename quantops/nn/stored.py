"""The parameters in which a layer keeps its codes and scales."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

STORED = ("q", "scale", "global_scale", "zero_point")


class StoredParameter(torch.nn.Parameter):
    """Bytes that are moved like any parameter, but are neither trained nor cast.

    Buffers would not do: accelerate does not offload them, torch's parallel styles replicate them, and
    transformers' weight conversions do not see them.
    """

    # How often any of them was made or given other memory. Joined projections look again when it changes.
    placements: ClassVar[int] = 0

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        StoredParameter.placements += 1
        return Tensor._make_subclass(cls, data.detach(), False)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """Unlike torch's, it counts writes in the parameter's `_version`, which joined projections watch."""
        return self.detach()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        StoredParameter.placements += 1
        Tensor.data.__set__(self, tensor)  # type: ignore[attr-defined]

    def set_(self, *args: Any, **options: Any) -> Tensor:
        StoredParameter.placements += 1
        return super().set_(*args, **options)  # type: ignore[no-any-return]

    def is_floating_point(self) -> bool:
        """Casts ask this, and so do transformers and diffusers when they look for a model's dtype."""
        return False

    def requires_grad_(self, mode: bool = True) -> "StoredParameter":
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name != "requires_grad":
            super().__setattr__(name, value)
