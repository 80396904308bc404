"""`save_pretrained` for a model that `load` made. It writes compressed-tensors."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import Tensor
from transformers import PreTrainedModel

from quantops._quantized import Quantized
from quantops.checkpoints.stored import Unwritable
from quantops.checkpoints.writing import Scheme, scheme_of, tensors_of
from quantops.hf import stock
from quantops.hf.routes import file_matrices, in_file_layout
from quantops.hf.rows import RowTable, are_alike
from quantops.nn import Experts, stacked
from quantops.nn.module import QuantizedModule
from quantops.nn.saving import GuardedSave, guard_save_pretrained, writes_all_weights
from quantops.nn.selection import shortened
from quantops.nn.stored import STORED


class _State:
    """A model's state on the CPU, under the names that it has in `skeleton`, its float counterpart."""

    def __init__(self, model: Any, skeleton: Any) -> None:
        is_offloaded = any(each.is_meta for each in model.parameters())
        self.floats: dict[str, Tensor] = (
            get_state_dict_offloaded_model(model) if is_offloaded else model.state_dict()
        )
        self.packed: dict[str, Quantized] = {}
        for name, module in model.named_modules():
            if isinstance(module, QuantizedModule):
                fields = {
                    each: self.floats.pop(f"{name}.{each}").cpu()
                    for each in STORED
                    if f"{name}.{each}" in self.floats
                }
                is_expert = isinstance(model.get_submodule(name.rpartition(".")[0]), Experts)
                matrix = f"{name}_proj" if is_expert else f"{name}.weight"
                self.packed[matrix] = replace(module.weight.quantized, **fields)  # type: ignore[attr-defined]
                if is_expert and f"{name}.bias" in self.floats:
                    self.floats[f"{matrix}_bias"] = self.floats.pop(f"{name}.bias")
        if differing := (self.floats.keys() | self.packed.keys()) ^ skeleton.state_dict().keys():
            raise ValueError(f"its config does not describe {shortened(sorted(differing))}")
        for copy_name, name in getattr(model, "all_tied_weights_keys", {}).items():
            if (
                copy_name in self.floats
                and name in self.floats
                and torch.equal(self.floats[copy_name].cpu(), self.floats[name].cpu())
            ):
                del self.floats[copy_name]


def _file_layers(skeleton: Any, packed: dict[str, Quantized]) -> Iterator[tuple[str, Quantized, list[str]]]:
    """Each linear layer of the files, its weight, and the model's linear layers that it fills."""
    groups = defaultdict(list)
    for matrix in packed:
        layer = skeleton.get_submodule(matrix.rpartition(".")[0])
        if stacked.holds_experts(layer):
            is_plain = not layer.is_transposed and stacked.reordering(layer) is None
        else:
            is_plain = isinstance(layer, torch.nn.Linear)
        if not is_plain:
            raise ValueError(f"compressed-tensors has no layout for {matrix}. Name it in skip")
        # Only a module's own layers are ever joined in a file.
        groups[matrix.rsplit(".", 2)[0] if matrix.endswith(".weight") else matrix].append(matrix)
    for matrices in groups.values():
        layers = file_matrices(skeleton, {each: packed[each].shape for each in matrices})
        if layers is None:
            raise ValueError(f"compressed-tensors has no layout for {matrices[0]}. Name it in skip")
        sizes = torch.tensor([packed[each].shape[:-1].numel() for each in matrices])
        ends, tables = sizes.cumsum(0), {}
        for name, rows in layers.items():
            owners = torch.bucketize(rows, ends, right=True)
            used = tuple(owners.unique().tolist())
            parts = [packed[matrices[index]] for index in used]
            if not are_alike(parts):
                raise ValueError(f"{name} would hold layers of different formats")
            if used not in tables:
                tables[used] = RowTable(parts)
            unused_rows = sizes.index_fill(0, torch.tensor(used), 0).cumsum(0)
            linears = [
                matrices[index].removesuffix(".weight")
                for index in used
                if matrices[index].endswith(".weight")
            ]
            yield name, tables[used].take(rows - unused_rows[owners]), linears


def _compressed_tensors(skeleton: Any, state: _State) -> tuple[dict[str, Tensor], dict[str, Any]]:
    stored = in_file_layout(skeleton, state.floats)
    ignored = [
        name
        for name, module in skeleton.named_modules()
        if isinstance(module, torch.nn.Linear) and f"{name}.weight" not in state.packed
    ]
    ignored += [
        key.removesuffix(".weight")
        for key, each in stored.items()
        if key.endswith(".weight") and each.dim() == 2
    ]
    schemes: dict[str, Scheme] = {}
    for name, weight, linears in _file_layers(skeleton, state.packed):
        if f"{name}.weight" in stored:
            raise ValueError(f"{name} would hold both quantized and float layers")
        try:
            schemes |= dict.fromkeys([name, *linears], scheme_of(weight))
            stored |= {name + key: tensor for key, tensor in tensors_of(weight).items()}
        except Unwritable as problem:
            raise ValueError(f"{name} {problem}. Name it in skip") from None
    has_experts = any(map(stacked.holds_experts, skeleton.modules()))
    config = stock.quantization_config(
        schemes, ignored, has_experts and not any(map(stock.EXPERT.match, schemes))
    )
    if isinstance(skeleton, PreTrainedModel):
        stock.check_experts(schemes)
        # transformers decodes FP4 to bfloat16, whatever the dtype of the rest of the model.
        if any(map(stock.is_fp4, schemes.values())) and skeleton.dtype != torch.bfloat16:
            raise ValueError("transformers runs FP4 only in bfloat16. Call model.to(torch.bfloat16) first")
    return stored, config


def _is_gpt_oss(skeleton: Any, state: _State) -> bool:
    """Its own convention has MXFP4 experts and nothing else."""
    kinds = {
        (weight.format, weight.group_size, weight.q.dim(), weight.shape[-1] % 32)
        for weight in state.packed.values()
    }
    experts = [name for name, module in skeleton.named_modules() if stacked.holds_experts(module)]
    is_family = getattr(skeleton.config, "model_type", None) == "gpt_oss"
    return is_family and kinds == {("mxfp4", 32, 3, 0)} and len(state.packed) == 2 * len(experts)


def _gpt_oss(state: _State) -> tuple[dict[str, Tensor], dict[str, Any]]:
    stored = dict(state.floats)
    for name, weight in state.packed.items():
        stored[f"{name}_blocks"] = weight.q.unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = weight.scale.view(torch.uint8)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return stored, {"quant_method": "mxfp4", "modules_to_not_convert": kept}


def _save_transformers(model: Any, *args: Any, **options: Any) -> None:
    from quantops.hf.transformers_models import skeleton_of

    skeleton = skeleton_of(type(model), model.config, model.dtype)
    state = _State(model, skeleton)
    stored, quantization = (
        _gpt_oss(state) if _is_gpt_oss(skeleton, state) else _compressed_tensors(skeleton, state)
    )
    skeleton.config.quantization_config = quantization
    if quantization["quant_method"] == "compressed-tensors":
        stock.rehearse_loading(type(model), skeleton.config, stored)
    if model.can_generate():
        skeleton.generation_config = model.generation_config
    options.update(state_dict=stored, save_original_format=False)
    skeleton.save_pretrained(*args, **options)


def _save_diffusers(model: Any, *args: Any, **options: Any) -> None:
    from quantops.hf.diffusers_models import skeleton_of

    if options.get("use_flashpack") or not options.get("safe_serialization", True):
        raise ValueError("quantized layers are saved only as safetensors")
    skeleton = skeleton_of(type(model), model.config, model.dtype)
    stored, quantization = _compressed_tensors(skeleton, _State(model, skeleton))
    skeleton.register_to_config(quantization_config=quantization)
    skeleton.state_dict = lambda: stored
    skeleton.save_pretrained(*args, **options)


class _Save(GuardedSave):
    """A float skeleton's own `save_pretrained` writes the files, once nothing is left to refuse."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # For `load(...).save_pretrained(...)`, where the model is gone by the time of the call.
        self.twin = copy.copy(model)
        vars(self.twin).pop("save_pretrained", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Save, (self.model(),), {"twin": self.twin}

    def __call__(self, *args: Any, **options: Any) -> Any:
        model = self.twin if self.model() is None else self.model()
        if not writes_all_weights(model):
            return type(model).save_pretrained(model, *args, **options)
        try:
            save = _save_transformers if isinstance(model, PreTrainedModel) else _save_diffusers
            return save(model, *args, **options)
        except ValueError as error:
            raise ValueError(f"cannot save this {type(model).__name__}: {error}") from error


def install_save_pretrained(model: Any) -> None:
    if any(isinstance(module, QuantizedModule) for module in model.modules()):
        guard_save_pretrained(model)
        vars(model)["save_pretrained"] = _Save(model)
