"""Importing this module lets every operator, and its `.out` form, take DTensors.

A call keeps the sharding of its first argument wherever the shards can be worked on independently, and
gathers that argument along the other mesh dimensions. The result has the unsharded call's bytes either
way. A plain tensor among the inputs counts as replicated.

`linear` instead keeps the sharding of its weights, which the two styles here give to a layer.
`expert_linear` keeps experts that are sharded along `E` on their ranks.
"""

from quantops.distributed.backward import register_backward_rules
from quantops.distributed.dispatch import register_rules
from quantops.distributed.experts import register_expert_rules
from quantops.distributed.styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel"]

register_expert_rules()  # an operator keeps its first rule
register_rules()
register_backward_rules()
