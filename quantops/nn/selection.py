"""Which of a model's layers are quantized, and why the other matrices are not."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.nn import Module

from quantops.nn import stacked
from quantops.nn.module import QuantizedModule

_WEIGHTS = ("weight", *stacked.MATRICES)
_WRAPPED_BY_PEFT = ("base_layer", "base_model", "model", "original_module")
_HOOKS_THAT_MAY_TOUCH_THE_WEIGHT = (
    "_forward_pre_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_MAX_SHARE_LEFT_IN_SILENCE = 1 / 5


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _covers(pattern: str, name: str) -> bool:
    return f".{pattern}." in f".{name}." or fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _memory_of(tensor: Tensor) -> Hashable:
    if torch.nn.parameter.is_lazy(tensor) or type(tensor.data) is not Tensor or tensor.is_sparse:
        return id(tensor)
    # Under `init_empty_weights`, tied weights are two parameters on one meta storage.
    if tensor.is_meta:
        return tensor.untyped_storage()._cdata, tensor.storage_offset()
    return tensor.data_ptr() or id(tensor)


def _adapters(model: Module) -> Iterator[Module]:
    """All that peft has put beside the layers and models that it wraps."""
    for module in model.modules():
        if any(base.__module__.startswith("peft.") for base in type(module).__mro__):
            for name, child in module.named_children():
                if name not in _WRAPPED_BY_PEFT:
                    yield from child.modules()


def _tied(model: Module) -> Iterator[Module]:
    """The modules that share a parameter with another."""
    owners = Counter(_memory_of(each) for module in model.modules() for each in module.parameters(False))
    for module in model.modules():
        weights = (each for name, each in module.named_parameters(recurse=False) if name in _WEIGHTS)
        if any(owners[_memory_of(weight)] > 1 for weight in weights):
            yield module
        # A skeleton may have lost its ties, but transformers' models list them.
        for pair in vars(module).get("all_tied_weights_keys", {}).items():
            names = [name.rpartition(".")[0] for name in pair if name.rpartition(".")[2] in _WEIGHTS]
            for name, child in module.named_modules(remove_duplicate=False):
                if name in names and any(each.is_meta for each in child.parameters()):
                    yield child


def _heads_and_embeddings(model: Module) -> Iterator[Module]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) or _covers("lm_head", name):
            yield module
        elif hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            yield from head.modules() if isinstance(head, Module) else ()


def forward_name(module: Module) -> str:
    """accelerate's wrapper calls the method that the module had when it was wrapped."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def has_own_forward(layer: Module) -> bool:
    """accelerate's wrapper does not count, since it stays around whatever replaces the layer's code."""
    forward = vars(layer).get(forward_name(layer))
    return forward is not None and getattr(forward, "__func__", None) is not type(layer).forward


def _linear_obstacle(module: Module) -> str | None:
    if not (isinstance(module, torch.nn.Linear) or is_conv1d(module)):
        return f"{type(module).__name__} is not a linear layer"
    if set(module._parameters) - {"bias"} != {"weight"} or module._buffers or module._modules:
        return "the layer has more than a weight and a bias, as under weight_norm or pruning"
    if type(module) is not torch.nn.Linear and not is_conv1d(module):
        return f"{type(module).__name__} is a subclass of Linear"
    return None


def _obstacle(module: Module, tied: set[Module]) -> str | None:
    """Why a quantized layer might not compute what this module does."""
    if obstacle := stacked.obstacle(module) if stacked.holds_experts(module) else _linear_obstacle(module):
        return obstacle
    if has_own_forward(module) or any(getattr(module, name) for name in _HOOKS_THAT_MAY_TOUCH_THE_WEIGHT):
        return "the layer has a pre-hook, a state hook or a forward of its own"
    for name, weight in module.named_parameters(recurse=False):
        if name in _WEIGHTS and type(weight.data) is not Tensor:
            return f"the weight is a {type(weight.data).__name__}"
    return "the weight is shared with another module" if module in tied else None


class Selection:
    """The `names` of the layers to quantize. It keeps no module alive.

    The modules that are `kept` stay in float as those in `skip` do. Warnings name the `caller`.
    """

    def __init__(
        self,
        model: Module,
        skip: list[str],
        kept: Iterable[Module] = (),
        caller: str = "quantops.nn.quantize_linears",
    ) -> None:
        self._caller = caller
        modules = dict(model.named_modules(remove_duplicate=False))
        known = [*modules, *(name for name, _ in model.named_parameters(remove_duplicate=False))]
        for pattern in skip:
            if not any(_covers(pattern, name) for name in known):
                message = f"{caller}: '{pattern}' in skip names nothing in the model"
                warnings.warn(message, stacklevel=3)

        def is_skipped(name: str) -> bool:
            return any(_covers(pattern, name) for pattern in skip)

        tied = set(_tied(model))
        excluded = {
            *kept,
            *_adapters(model),
            *(module for name, module in modules.items() if is_skipped(name)),
        }
        obstacles = {module: _obstacle(module, tied) for module in modules.values() if module not in excluded}
        for name, module in modules.items():
            if module in obstacles and stacked.holds_experts(module):
                if any(is_skipped(f"{name}.{matrix}") for matrix in stacked.MATRICES):
                    obstacles[module] = "skip names the experts' other matrix"
                elif name.endswith("base_layer"):
                    obstacles[module] = "peft adds an adapter to the experts' float weights"
        self.names = [name for name, module in modules.items() if obstacles.get(module, "") is None]

        # Counts of matrix elements, by the reason that they stay float, which is None for the quantized ones.
        self._elements: Counter[str | None] = Counter()
        self._left: dict[str | None, list[str]] = {}
        uncounted = excluded | set(_heads_and_embeddings(model))
        seen = {_memory_of(each) for module in uncounted for each in module.parameters(False)}
        for prefix, module in model.named_modules():
            if isinstance(module, QuantizedModule) and module not in uncounted:
                self._elements[None] += module.weight.numel()
                continue
            for name, parameter in module.named_parameters(prefix, recurse=False):
                is_matrix = not torch.nn.parameter.is_lazy(parameter) and parameter.dim() >= 2
                if is_matrix and not is_skipped(name) and _memory_of(parameter) not in seen:
                    seen.add(_memory_of(parameter))
                    self._elements[obstacles[module]] += parameter.numel()
                    self._left.setdefault(obstacles[module], []).append(name)

    def warn_if_much_is_left(self) -> None:
        total = self._elements.total()
        left = total - self._elements[None]
        if left > _MAX_SHARE_LEFT_IN_SILENCE * total:
            reasons = [reason for reason, _ in self._elements.most_common() if reason]
            listed = "; ".join(f"{shortened(self._left[reason])} ({reason})" for reason in reasons)
            warnings.warn(
                f"{self._caller}: left {left / total:.0%} of the matrix weights unquantized: "
                f"{listed}. Name them in skip if that is intended.",
                stacklevel=3,
            )


def shortened(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
