"""The parameters in which a layer keeps its codes and scales."""

import torch
from torch import Tensor
from typing_extensions import Self

STORED = ("q", "scale", "global_scale", "zero_point")


class StoredParameter(torch.nn.Parameter):
    """Bytes that are moved like any parameter, but are neither trained nor cast.

    Buffers would not do: accelerate does not offload them, torch's parallel styles replicate them, and
    transformers' weight conversions do not see them.
    """

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        return Tensor._make_subclass(cls, data.detach(), False)

    def is_floating_point(self) -> bool:
        """Casts ask this, and so do transformers and diffusers when they look for a model's dtype."""
        return False

    def requires_grad_(self, mode: bool = True) -> "StoredParameter":
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name != "requires_grad":
            super().__setattr__(name, value)
