"""Recognising those of transformers' stacked experts that `Experts` can stand in for.

Their classes differ in small ways, such as where they clamp. So each module's own code runs on probes, with
small weights in place of its own, which may be on the meta device.
"""

import copy
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from quantops._quantized import Quantized
from quantops.nn.experts import FLOAT_MATRICES as MATRICES
from quantops.nn.experts import Experts
from quantops.ops.activations import act_and_mul
from quantops.ops.names import GatedActivation

_BIASES = tuple(f"{name}_bias" for name in MATRICES)
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Several times float32's rounding, and a hundredth of what lies between "gelu" and "gelu_tanh".
_TOLERANCE = 2.0**-19
_PROBE_WIDTH, _PROBE_INNER, _PROBE_CHOICES = 24, 8, 3


class _Gate(NamedTuple):
    activation: GatedActivation
    limit: float | None


def holds_experts(module: Module) -> bool:
    """transformers' `use_experts_implementation` marks a module with the layout of its stacks."""
    return {"is_transposed", "is_concatenated", "has_gate"} <= vars(module).keys()


def matrices_of(module: Any) -> list[Tensor]:
    """Views of the gate and up stack and of the down stack, as `[E, N, K]`."""
    stacks = (getattr(module, name).detach() for name in MATRICES)
    return [stack.mT if module.is_transposed else stack for stack in stacks]


def _has_plain_stacks(module: Module) -> bool:
    if set(module._parameters) not in ({*MATRICES}, {*MATRICES, *_BIASES}) or module._buffers:
        return False
    if any(each is None or torch.nn.parameter.is_lazy(each) for each in module._parameters.values()):
        return False
    if any(getattr(module, name).dim() != 3 for name in MATRICES):
        return False
    gate_up, down = matrices_of(module)
    biases = zip(map(module._parameters.get, _BIASES), (gate_up, down), strict=True)
    return gate_up.shape == (len(down), 2 * down.shape[2], down.shape[1]) and all(
        bias is None or bias.shape == stack.shape[:2] for bias, stack in biases
    )


def _has_plain_activation(module: Module) -> bool:
    """The new layer drops that submodule, along with any state or hook that it has."""
    return all(
        name == "act_fn"
        and not (child._parameters or child._buffers or child._modules or isinstance(child, torch.nn.Dropout))
        and not any(getattr(child, hooks) for hooks in _HOOKS)
        for name, child in module.named_children()
    )


def _runs_transformers_code(module: Any) -> bool:
    """Its `forward` picks the class's own loop, or a registered function that computes the same."""
    registered = importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
    forward = type(module).forward
    if not hasattr(forward, "__wrapped__") or vars(module).get("_is_expert_parallel"):
        return False
    functions = forward, registered.get(module.config._experts_implementation, forward)
    return all(
        getattr(each, "__globals__", {}).get("__name__", "").startswith("transformers.") for each in functions
    )


def _joined(gate: Tensor, up: Tensor, is_concatenated: bool, dim: int) -> Tensor:
    return torch.stack([gate, up], dim if is_concatenated else dim + 1).flatten(dim, dim + 1)


def _signed_powers(step: float) -> Tensor:
    """Tiny and huge values too, or a clamp or an epsilon would hide. Their products fit float32."""
    sizes = torch.arange(-40, 61, step, dtype=torch.float32).exp2()
    return torch.cat([sizes, -sizes])


def _matching_gate(module: Any) -> _Gate | None:
    gate, up = torch.meshgrid(_signed_powers(0.5), _signed_powers(4), indexing="ij")
    expected = module._apply_gate(_joined(gate, up, module.is_concatenated, 1).double())
    limits = [
        value for name, value in vars(module).items() if "limit" in name and type(value) in (int, float)
    ]
    for limit, activation in itertools.product([None, *(each for each in limits if each >= 0)], _ACTIVATIONS):
        actual = act_and_mul(gate, activation, limit, up=up)
        # The operator's own error is relative to these, not to a result that is nearly zero.
        bound = torch.inf if limit is None else limit
        size = gate.abs().clamp(max=min(bound, 16)) * (
            up.abs().clamp(max=bound) + (activation == "swiglu_oai")
        )
        if ((actual - expected).abs() <= _TOLERANCE * (expected.abs() + size)).all():
            return _Gate(activation, limit)
    return None


def _is_weighted_sum_of_mlps(probe: Any) -> bool:
    """Gives `probe` small weights, and compares its class's loop with the formula around its own gate."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        """Eighths, whose products add up exactly even where the class computes in float32."""
        return torch.randint(-8, 9, shape, generator=generator).double() / 8

    count, has_biases = len(probe.down_proj), _BIASES[0] in probe._parameters
    stacks = draw(count, 2 * _PROBE_INNER, _PROBE_WIDTH), draw(count, _PROBE_WIDTH, _PROBE_INNER)
    biases = [draw(*stack.shape[:2]) * has_biases for stack in stacks]
    tensors = [*(stack.mT if probe.is_transposed else stack for stack in stacks), *biases]
    probe._parameters = dict(zip(MATRICES + _BIASES * has_biases, tensors, strict=False))

    sizes = torch.arange(-40, 41, 2).double().exp2()
    hidden, weights = draw(len(sizes), _PROBE_WIDTH) * sizes[:, None], draw(len(sizes), _PROBE_CHOICES) * 2
    # Four experts make the loop short. Some models treat their first or last ones apart.
    some = torch.tensor([0, count // 3, count // 2, count - 1])
    indices = some[torch.randint(len(some), weights.shape, generator=generator)]
    actual = type(probe).forward.__wrapped__(probe, hidden, indices, weights)

    joined = torch.einsum("tjnk,tk->tjn", stacks[0][indices], hidden) + biases[0][indices]
    inner = probe._apply_gate(joined.flatten(0, 1)).unflatten(0, indices.shape)
    outputs = torch.einsum("tjnk,tjk->tjn", stacks[1][indices], inner) + biases[1][indices]
    terms = outputs * weights[..., None]
    errors = (actual - terms.sum(1)).norm(dim=1)
    return actual.shape == hidden.shape and bool((errors <= _TOLERANCE * terms.norm(dim=(1, 2))).all())


def _probed_gate(module: Module) -> _Gate | None:
    """None unless the module computes what `Experts` does with that gate, in training and in inference."""
    probe, gates = copy.copy(module), set()
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            for probe.training in (False, True):
                gates.add(_matching_gate(probe) if _is_weighted_sum_of_mlps(probe) else None)
    except Exception:  # noqa: BLE001 (code that cannot run on the probes is not known to be the same)
        return None
    return gates.pop() if len(gates) == 1 else None


def obstacle(module: Module) -> str | None:
    """Why `Experts` might not compute what this module, which `holds_experts`, does."""
    name = type(module).__name__
    if not _has_plain_stacks(module):
        return f"{name} holds something other than a gate and up stack, a down stack and their biases"
    if not _has_plain_activation(module):
        return f"{name} has a submodule that is not a plain activation"
    if not _runs_transformers_code(module):
        return f"{name} has a forward of its own, or is split among devices"
    return None if _probed_gate(module) else f"{name} computes another function than quantops.nn.Experts"


def _reordering(module: Any, gate: _Gate) -> Callable[[Tensor], Tensor] | None:
    def reordered(rows: Tensor) -> Tensor:
        halves = rows.chunk(2, 1) if module.is_concatenated else (rows[:, ::2], rows[:, 1::2])
        return _joined(halves[0], halves[1], not module.is_concatenated, 1)

    # `act_and_mul` takes alternating rows for "swiglu_oai", and halves otherwise.
    return reordered if module.is_concatenated == (gate.activation == "swiglu_oai") else None


def reordering(module: Module) -> Callable[[Tensor], Tensor] | None:
    """What puts the gate and up rows of a module without an `obstacle` in the order of `Experts`, if any."""
    gate = _probed_gate(module)
    assert gate is not None
    return _reordering(module, gate)


def quantized_experts(module: Any, quantized: Callable[[str, Tensor], Quantized]) -> Experts:
    """The replacement of a module that has no `obstacle`."""
    gate = _probed_gate(module)
    assert gate is not None
    (gate_up, down), (gate_up_bias, down_bias) = matrices_of(module), map(module._parameters.get, _BIASES)
    if reordered := _reordering(module, gate):
        gate_up = reordered(gate_up)
        gate_up_bias = None if gate_up_bias is None else reordered(gate_up_bias)
    return Experts(
        quantized(MATRICES[0], gate_up), quantized(MATRICES[1], down), *gate, gate_up_bias, down_bias
    )
