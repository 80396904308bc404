"""Putting quantized layers in the place of a model's float ones."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module, TransformerEncoder

from quantops._quantized import Quantized
from quantops.nn import fp8, stacked
from quantops.nn.calibration import Inputs, calibrated_rule, measure_importance
from quantops.nn.linear import Linear
from quantops.nn.saving import guard_save_pretrained
from quantops.nn.selection import Selection, is_conv1d
from quantops.ops.names import Format, ScaleRule


def matrices_of(layer: Any) -> list[Tensor]:
    """Views of its weights as `[..., N, K]`."""
    if stacked.holds_experts(layer):
        return stacked.matrices_of(layer)
    weight: Tensor = layer.weight.detach()
    return [weight.T if is_conv1d(layer) else weight]


def _path_to(model: Module, name: str) -> list[Module]:
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[:length])) for length in range(len(parts) + 1)]


def _is_offloaded(model: Module, name: str) -> bool:
    """Whether a hook on the layer, or on a module above it, holds the layer's true weight."""
    path = _path_to(model, name)
    is_absent = any(matrix.is_meta for matrix in matrices_of(path[-1]))
    if is_absent and any(hasattr(module, "_hf_hook") for module in path):
        return True
    registries = (vars(module).get("_diffusers_hook") for module in path)
    return any(registry and registry.get_hook("group_offloading") for registry in registries)


def replacement_of(
    layer: Any, quantized: Callable[[str, Tensor], Quantized], activations: str | None
) -> Module:
    """`quantized` is called with the name and the values of each of the layer's matrices."""
    replacement: Module
    if stacked.holds_experts(layer):
        replacement = stacked.quantized_experts(layer, quantized).train(layer.training)
    else:
        replacement = Linear(quantized("weight", *matrices_of(layer)), layer.bias, activations)
    # It takes over the very dictionaries of hooks, so that their handles still remove them.
    own = {
        "_parameters",
        "_buffers",
        "_modules",
        "forward",
        "_old_forward",
        "_hf_hook",
        "_compiled_call_impl",
    }
    own |= vars(replacement).keys() - vars(Module()).keys()
    vars(replacement).update({key: value for key, value in vars(layer).items() if key not in own})
    if hasattr(layer, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(replacement, layer._hf_hook)
    return replacement


def _inform_owners(model: Module, name: str) -> None:
    """Updates what the modules above a new layer assumed of the old one."""
    owners = _path_to(model, name)[:-1]
    if name.endswith("base_layer"):  # peft's adapter on a `Conv1D` takes its weight to be `[K, N]`
        for module in owners[-1].modules():
            if vars(module).get("fan_in_fan_out"):
                vars(module)["fan_in_fan_out"] = False
    for owner in owners:
        if isinstance(
            owner, TransformerEncoder
        ):  # which asks only its first layer if it takes nested tensors
            owner.use_nested_tensor = False


def quantize_linears(
    model: Module,
    format: Format,
    group_size: int | None = None,
    scale_rule: ScaleRule | None = None,
    tile_rows: int = 1,
    skip: Iterable[str] = (),
    activations: str | None = None,
    calibration: Inputs | None = None,
) -> list[str]:
    """Replace the model's linear layers and stacked experts in place, and return their names.

    It takes `torch.nn.Linear`, GPT-2's `Conv1D`, and those of transformers' experts that `Experts` computes.
    Adapters, tied weights and layers that do more than multiply are not quantized, and neither is anything
    under a name in `skip`. Such a name may be the last parts of a full one, and may be a glob.
    With `activations="fp8"`, the linear layers also quantize their inputs. With `calibration`, the model
    first runs on those inputs, and the scale search favours the columns whose inputs are large.
    If some layer is offloaded, or the format cannot hold it, this raises before any is changed.
    """

    rule = scale_rule if calibration is None else calibrated_rule(format, scale_rule)

    def quantized(weight: Tensor, importance: Tensor | None = None) -> Quantized:
        stored = Quantized.from_float(weight, format, group_size, "row", rule, None, tile_rows, importance)
        # accelerate converts what it loads to the skeleton's dtypes, and only float32 holds any INT4 scale.
        return replace(stored, scale=stored.scale.float()) if weight.is_meta and format == "int4" else stored

    selection = Selection(model, [skip] if isinstance(skip, str) else list(skip))
    names = selection.names
    if "" in names:
        raise RuntimeError(
            "quantops.nn.quantize_linears: expected a module that holds layers, "
            f"got a bare {type(model).__name__}"
        )
    problems: dict[str, list[str]] = {}
    for name in names:
        if _is_offloaded(model, name):
            problems.setdefault("the weight is offloaded: quantize first, and then offload", []).append(name)
        try:
            for matrix in [each.to("meta") for each in matrices_of(model.get_submodule(name))]:
                fp8.check_weight(quantized(matrix), activations)
        except RuntimeError as error:
            problems.setdefault(str(error), []).append(name)
    if problems:
        listed = "; ".join(f"{', '.join(layers)} ({problem})" for problem, layers in problems.items())
        raise RuntimeError(
            f"quantops.nn.quantize_linears: changed nothing, because it cannot quantize {listed}"
        )
    importance = {} if calibration is None else measure_importance(model, names, calibration)
    selection.warn_if_much_is_left()

    if names:
        guard_save_pretrained(model)
    # Layers are looked up one by one, so that each float weight is freed before the next is quantized.
    identities = [id(model.get_submodule(name)) for name in names]
    replacements: dict[int, Module] = {}
    for name, identity in zip(names, identities, strict=True):
        if identity not in replacements:
            replacements[identity] = replacement_of(
                model.get_submodule(name),
                lambda matrix, values: quantized(values, importance.get(f"{name}.{matrix}")),  # noqa: B023
                activations,
            )
        model.set_submodule(name, replacements[identity])
        _inform_owners(model, name)
    return names
