"""The tensors that a checkpoint holds for one weight."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from torch import Tensor


class OpenFile(Protocol):
    """What `safetensors.safe_open` returns."""

    def keys(self) -> Iterable[str]: ...
    def get_tensor(self, name: str) -> Tensor: ...
    def metadata(self) -> Mapping[str, str] | None: ...


class ConfigObject(Protocol):
    """A config class of transformers, diffusers or compressed-tensors."""

    def to_dict(self) -> Mapping[str, Any]: ...


Tensors = Mapping[str, Tensor] | OpenFile
Config = Mapping[str, Any]
# Arguments of Quantized.
Reading = dict[str, Any]

_STACK_KEYS = ("_blocks", "_scales", "_bias")
_MOST_LISTED = 12


class Unreadable(Exception):
    """Its text continues a sentence whose subject is the weight."""


class Unwritable(Exception):
    """Its text continues a sentence whose subject is the weight."""


def ambiguous(cause: str, remedy: str = "Passing the checkpoint's `config` settles it") -> Unreadable:
    return Unreadable(f"is ambiguous: {cause}. {remedy}")


def unsupported(feature: str) -> Unreadable:
    return Unreadable(f"uses {feature}, which is not supported")


def is_key_of_weight(key: str, is_stack: bool) -> bool:
    """Stacked experts are parameters and not modules, so their keys go on with an underscore."""
    if key.startswith("_") and key not in _STACK_KEYS:
        return is_stack and "." not in key and not key.endswith(_STACK_KEYS)
    return key[:1] in ("", ".", "_")


class StoredWeight:
    """Loads a tensor only when it is asked for. A key is what follows the prefix, such as ".weight"."""

    def __init__(self, tensors: Tensors, prefix: str) -> None:
        self.prefix = prefix
        self._load = tensors.__getitem__ if isinstance(tensors, Mapping) else tensors.get_tensor
        self.header = {} if isinstance(tensors, Mapping) else tensors.metadata() or {}
        self.all_names = dict.fromkeys(tensors.keys())
        keys = [name.removeprefix(prefix) for name in self.all_names if name.startswith(prefix)]
        is_stack = "" in keys or "_blocks" in keys
        self.keys = [key for key in keys if is_key_of_weight(key, is_stack)]
        self.loaded: dict[str, Tensor] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.keys

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise Unreadable(f"has no {key}")
        if key not in self.loaded:
            tensor = self._load(self.prefix + key)
            if not isinstance(tensor, Tensor):
                raise Unreadable(
                    f"has a {key} of type {type(tensor).__name__}, where a torch.Tensor is expected"
                )
            self.loaded[key] = tensor
        return self.loaded[key]

    def first_key(self, *keys: str) -> str:
        for key in keys:
            if key in self:
                return key
        raise Unreadable(f"has no {' or '.join(keys)}")

    def codes(self, key: str = ".weight") -> Tensor:
        codes = self[key]
        if codes.element_size() != 1 or codes.dim() < 2:
            raise Unreadable(f"is not quantized in a known way: its {key} is no matrix of one-byte codes")
        return codes

    def describe(self) -> str:
        def one(key: str) -> str:
            # A prefix that is too short covers whole layers, which are not worth loading.
            if "." in key[1:]:
                return key
            tensor = self.loaded[key] if key in self.loaded else self._load(self.prefix + key)
            return f"{key} ({tensor.dtype}, {list(tensor.shape)})" if isinstance(tensor, Tensor) else key

        listed = [one(key) for key in self.keys[:_MOST_LISTED]]
        if len(self.keys) > _MOST_LISTED:
            listed.append(f"and {len(self.keys) - _MOST_LISTED} more")
        return ", ".join(listed) or f"no key such as '{self.prefix}.weight'"
