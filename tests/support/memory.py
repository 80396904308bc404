"""Tensors placed in chosen ways, and memory that shows stray or missing writes."""

import math

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .convert import as_bits, to_numpy

GUARD_BYTE = 0xA5
GUARD_SIZE = 256


def _dense(shape, order, pitch=None, step=1):
    """Strides for dimensions that run from fastest to slowest in `order`; `pitch` pads the fastest one."""
    strides = [0] * len(shape)
    for position, dim in enumerate(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
        if pitch and position == 0:
            step = pitch(step)
    return tuple(strides)


def placement(name, shape, itemsize):
    """The strides and storage offset of one of `PLACEMENTS`."""
    row_major, vector = range(len(shape))[::-1], 16 // itemsize
    if name == "batch_gaps":
        strides = _dense(shape, row_major)
        return tuple(s * 2 ** max(len(shape) - 2 - dim, 0) for dim, s in enumerate(strides)), 0
    return {
        "contiguous": (_dense(shape, row_major), 0),
        "misaligned": (_dense(shape, row_major), 1),
        "aligned_rows": (_dense(shape, row_major, lambda n: (n // vector + 3) * vector), vector),
        "odd_rows": (_dense(shape, row_major, lambda n: n + 3), 0),
        "every_other": (_dense(shape, row_major, step=2), 0),
        "transposed": (_dense(shape, range(len(shape))), 0),
    }[name]


PLACEMENTS = (
    "contiguous",
    "misaligned",
    "aligned_rows",
    "odd_rows",
    "every_other",
    "transposed",
    "batch_gaps",
)


class Guarded:
    """A tensor with `GUARD_BYTE` in it, before it, after it and in the gaps between its elements."""

    def __init__(self, shape, dtype, device, strides=None, offset=0):
        shape = tuple(shape)
        strides = placement("contiguous", shape, dtype.itemsize)[0] if strides is None else strides
        span = 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) if math.prod(shape) else 0
        size = 2 * GUARD_SIZE + (offset + span) * dtype.itemsize
        self.memory = torch.full((size,), GUARD_BYTE, dtype=torch.uint8, device=device)
        self.tensor = self.memory.view(dtype).as_strided(
            shape, strides, GUARD_SIZE // dtype.itemsize + offset
        )

    @classmethod
    def placed(cls, shape, dtype, device, name):
        return cls(shape, dtype, device, *placement(name, shape, dtype.itemsize))

    def _assert_all_guard(self, memory, message):
        changed = np.flatnonzero(memory != GUARD_BYTE)
        start = self.tensor.storage_offset() * self.tensor.element_size()
        assert changed.size == 0, (
            f"{message}: {changed.size} bytes, the first {changed[0] - start} from its start"
        )

    def assert_guards_intact(self, name="buffer"):
        memory, size = to_numpy(self.memory), self.tensor.element_size()
        np.lib.stride_tricks.as_strided(
            memory[self.tensor.storage_offset() * size :],
            (*self.tensor.shape, size),
            (*(stride * size for stride in self.tensor.stride()), 1),
        )[...] = GUARD_BYTE
        self._assert_all_guard(memory, f"{name} was written outside its elements")

    def assert_untouched(self, name="buffer"):
        self._assert_all_guard(to_numpy(self.memory), f"{name} was written")


def place(tensor, name):
    """A copy of `tensor` with the strides and offset of one of `PLACEMENTS`."""
    copy = Guarded.placed(tensor.shape, tensor.dtype, tensor.device, name).tensor
    as_bits(copy).copy_(as_bits(tensor))
    return copy


def poison_allocator(device, sizes):
    """Frees blocks of these byte sizes full of 0xFF, for the next allocations to find."""
    blocks = [
        torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes for _ in range(16)
    ]
    blocks.clear()


def refill(call, source):
    """Gives the inputs of `call` the values of those of `source`."""
    for name, tensor in call.inputs.items():
        as_bits(tensor).copy_(as_bits(source.arguments[name]))


class NewTensors(TorchDispatchMode):
    """Records the sizes of the tensors that operators allocate for their results."""

    def __init__(self):
        super().__init__()
        self.sizes = [0]

    @property
    def total_bytes(self):
        return sum(self.sizes)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        if not any(result.alias_info for result in operator._schema.returns):
            self.sizes += [each.nbytes for each in tree_leaves(results) if torch.is_tensor(each)]
        return results
