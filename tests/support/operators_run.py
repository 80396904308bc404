"""Which operators a piece of code runs."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorsRun(TorchDispatchMode):
    """Counts ours by their names, and torch's as `aten::name`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator._schema.name.removeprefix("quantops::")] += 1
        return operator(*args, **(kwargs or {}))
