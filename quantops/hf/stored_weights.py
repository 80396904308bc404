"""A checkpoint's tensors, with those of each packed weight taken as one."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantops._quantized import Quantized
from quantops.checkpoints import describes_activations, is_key_of_weight
from quantops.hf.files import Checkpoint

_MOST_VALUES_READ_TO_PLAN = 2  # a shape, or a global scale


@dataclass
class _PackedFile:
    """The part of a checkpoint that has one weight, as `Quantized.from_checkpoint` takes it."""

    checkpoint: Checkpoint
    prefix: str
    names: list[str]
    is_meta: bool = False

    def keys(self) -> list[str]:
        return self.names

    def metadata(self) -> dict[str, str]:
        return self.checkpoint.headers[self.checkpoint.paths[self.names[0]]]

    def get_tensor(self, name: str) -> Tensor:
        meta = self.checkpoint.meta_tensors[name]
        is_needed = name.endswith(".weight_shape") and meta.numel() <= _MOST_VALUES_READ_TO_PLAN
        return meta if self.is_meta and not is_needed else self.checkpoint.read(name)


def _packed_prefixes(tensors: dict[str, Tensor]) -> Iterator[str]:
    for key, tensor in tensors.items():
        is_bytes = tensor.itemsize == 1 and tensor.dtype != torch.bool and tensor.dim() >= 2
        if key.endswith((".weight_packed", ".qweight")) or (is_bytes and key.endswith(".weight")):
            yield key.rpartition(".")[0]
        elif is_bytes and key.endswith("_blocks"):
            yield key.removesuffix("_blocks")
        elif is_bytes and tensor.dim() == 3 and key.endswith("_proj"):
            yield key


class StoredWeights:
    """Every weight under the key that it would have in a float checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._config = checkpoint, checkpoint.quantization
        # ModelOpt swizzles scales only for diffusers.
        if self._config is not None and not checkpoint.is_diffusers:
            self._config = {"enable_swizzle_layout": False, **self._config}
        files = {
            each: _PackedFile(checkpoint, each, []) for each in _packed_prefixes(checkpoint.meta_tensors)
        }
        self.meta_tensors: dict[str, Tensor] = {}
        for key, tensor in checkpoint.meta_tensors.items():
            prefixes = (key[:end] for end in range(len(key), 0, -1) if key[end : end + 1] in ("", ".", "_"))
            owner = next((files[prefix] for prefix in prefixes if prefix in files), None)
            is_stack = owner is not None and not any(
                f"{owner.prefix}.{name}" in checkpoint.paths
                for name in ("weight", "weight_packed", "qweight")
            )
            if owner and is_key_of_weight(key.removeprefix(owner.prefix), is_stack):
                owner.names.append(key)
                if not key.endswith(("_bias", ".bias")):
                    continue
            self.meta_tensors[key] = tensor

        self._files: dict[str, _PackedFile] = {}
        self.packed: dict[str, Quantized] = {}  # on the meta device
        for prefix, file in files.items():
            file.is_meta = True
            weight = Quantized.from_checkpoint(file, prefix, self._config)
            file.is_meta = False
            key = prefix if weight.q.dim() == 3 else f"{prefix}.weight"
            self._files[key], self.packed[key] = file, weight
            self.meta_tensors[key] = self._as_in_float_files(key, torch.empty(weight.shape, device="meta"))

    def _as_in_float_files(self, key: str, values: Tensor) -> Tensor:
        """gpt-oss and ModelOpt pack stacks that are `[E, K, N]` in float, and key them as parameters."""
        is_parameter = not any(name.startswith(f"{key}.") for name in self._files[key].names)
        return values.mT if values.dim() == 3 and is_parameter else values

    def read_packed(self, key: str) -> Quantized:
        return Quantized.from_checkpoint(self._files[key], self._files[key].prefix, self._config)

    def read_float(self, key: str) -> Tensor:
        if key not in self.packed:
            return self.checkpoint.read(key)
        return self._as_in_float_files(key, self.read_packed(key).dequantize(torch.float32))

    def may_go_unused(self, key: str) -> bool:
        """Activations stay unquantized, and AutoGPTQ gives every layer a bias."""
        if key.endswith(".bias") and f"{key.removesuffix('bias')}weight" in self.packed:
            return not self.checkpoint.read(key).any()
        return self._config is not None and describes_activations(key)
