"""How a module carries a fusion, and when a call may take it."""

import functools
import itertools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as module_code
from typing_extensions import Self

from quantops.hf.fusion.joining import join, with_own_storage
from quantops.nn.selection import forward_name

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NO_SETTINGS = ("training", "forward", "gradient_checkpointing")
# A module with small weights in place of its own, and the arguments and keywords of a call to it.
Probe = tuple[Module, tuple[Any, ...], dict[str, Any]]


class Fusion:
    """Our code for one kind of module. Modules that are alike share one, so it holds no tensor."""

    # Only classes with such a name are probed.
    names: ClassVar[re.Pattern[str]]

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        """Those that might compute what the module does."""
        raise NotImplementedError

    def probe(self, module: Any, dtype: torch.dtype) -> Probe:
        raise NotImplementedError

    @classmethod
    def matching(cls, module: Module) -> Self | None:
        from quantops.hf.fusion.probes import agrees

        return next((each for each in cls.candidates(module) if agrees(each, module)), None)

    def __call__(self, module: Any, /, *args: Any, **options: Any) -> Any:
        """The module's result, or None before anything has run, for a call that its own code has to take."""
        raise NotImplementedError

    def projections(self, module: Any) -> list[Sequence[Module]]:
        """Each group of linear layers that read one input."""
        return []


def _stock_state(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name not in ("fusion", "probed")}


class Fused(Module):
    """A fused module's class derives from this and from its `stock` class, whose name it keeps."""

    stock: ClassVar[type[Module]]
    fusion: Fusion | None = None
    # The stock `forward` that the probes ran. Some libraries replace that for the whole process.
    probed: Callable[..., Any] | None = None

    def join_projections(self) -> None:
        for layers in self.fusion.projections(self) if self.fusion else ():
            if all(map(can_bypass, layers)):
                join(layers)

    def __setattr__(self, name: str, value: Any) -> None:
        # The probes ran with the old value of a setting, such as an epsilon.
        is_setting = not name.startswith("_") and name not in _NO_SETTINGS
        if is_setting and vars(self).get(name, getattr(type(self), name, value)) is not value:
            vars(self)["fusion"] = None
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        # On the CPU, joining gains less than it would cost a pipeline that parks its models there.
        if any(parameter.is_cuda for parameter in self.parameters()):
            self.join_projections()
        return self

    def state_dict(self, *args: Any, **options: Any) -> Any:
        state = super().state_dict(*args, **options)
        prefix = options.get("prefix", "")
        for key in [*itertools.takewhile(lambda key: key.startswith(prefix), reversed(state))]:
            state[key] = with_own_storage(state[key])
        return state

    def __prepare_scriptable__(self) -> Module:
        """TorchScript gets the stock module, with the same parameters and children."""
        module = object.__new__(self.stock)
        vars(module).update(_stock_state(vars(self)))
        return module

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, (self.stock,), _stock_state(self.__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is probed afresh, because a pickle may open under another version of the stock code."""
        from quantops.hf.fusion import fusion_for

        super().__setstate__(state)
        install(self, fusion_for(self))


@functools.cache
def fused_class(stock: Any) -> type[Fused]:
    """A subclass, because a `forward` set on the module would be a cycle, and DataParallel would share it."""

    @functools.wraps(stock.forward)
    def forward(self: Fused, *args: Any, **options: Any) -> Any:
        fusion = self.fusion if stock.forward is self.probed else None
        result = None if fusion is None else fusion(self, *args, **options)
        return stock.forward(self, *args, **options) if result is None else result

    members = {"stock": stock, "forward": forward, "__module__": stock.__module__, "__doc__": stock.__doc__}
    return type(stock.__name__, (Fused, stock), members)


def blank(stock: Any) -> Fused:
    """Pickles name this function."""
    return object.__new__(fused_class(stock))


def stock_class(module: Module) -> Any:
    return module.stock if isinstance(module, Fused) else type(module)


def install(module: Any, fusion: Fusion | None) -> None:
    if not isinstance(module, Fused):
        if fusion is None:
            return
        module.__class__ = fused_class(stock_class(module))
        if (name := forward_name(module)) in vars(module):
            vars(module)[name] = types.MethodType(type(module).forward, module)
    vars(module).update(fusion=fusion, probed=module.stock.forward)
    module.join_projections()


def is_plain(x: Any) -> bool:
    """Whether our operators can take `x` now, with the meaning that torch's would have."""
    return (
        type(x) is Tensor
        and x.dtype in DTYPES
        and (x.is_cuda or x.is_cpu)
        and not (x.is_nested or torch._C._is_any_autocast_enabled())
        and not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
        and not (module_code._global_forward_hooks or module_code._global_forward_pre_hooks)
        and not (module_code._global_backward_hooks or module_code._global_backward_pre_hooks)
    )


def are_alike(x: Any, other: Any) -> bool:
    """A hook or an adapter may return anything."""
    is_pair = type(x) is Tensor and type(other) is Tensor
    return is_pair and x.dtype == other.dtype and x.dtype in DTYPES and x.shape == other.shape


def can_bypass(module: Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else."""
    own = module.__dict__  # a module's attributes are slow to look up
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
    )


Kind = TypeVar("Kind", bound=Fusion)


def fusion_of(module: Any, kind: type[Kind]) -> Kind | None:
    """The module's fusion, if it is of this kind and a parent may run it without calling the module."""
    own = module.__dict__
    fusion = own.get("fusion")
    is_current = type(fusion) is kind and own["probed"] is module.stock.forward
    return fusion if is_current and can_bypass(module) else None
