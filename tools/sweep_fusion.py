"""Fuses a tiny float32 model of each causal language model family, and compares it with the stock one.

Logits and the gradients of the embeddings have to agree to rounding. So do the tokens of greedy generation
from a padded batch, under each cache that the stock model can use.
"""

import argparse
import copy
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

from quantops import hf
from tests.support.asserts import relative_error
from tests.support.operators_run import OperatorsRun
from tests.support.tiny_models import logits, tiny_model, tokens
from tools.sweep_models import ROUNDING_ERROR, Outcome, described, sweep

FUSIONS = {
    "rms_norm": "norms",
    "act_and_mul": "gated MLPs",
    "route_topk": "routers",
    "rope": "rotary embeddings",
    "qk_norm_rope": "rotary embeddings",
    "add_rms_norm": "whole layers",
}


def with_uneven_norms(model: Any) -> Any:
    """Norms start as ones or zeros, which would hide a weight that is misread."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "norm" in name.lower():
            parameter.detach().add_(torch.randn_like(parameter) / 4)
        elif parameter.dim() == 2 and not parameter.any():  # a router, whose choices would all tie
            parameter.detach().normal_(0, 0.02)
    return model


def input_gradient(model: Any) -> Tensor:
    torch.manual_seed(0)
    output = model(input_ids=tokens(model.device), use_cache=False).logits
    weight = next(model.get_input_embeddings().parameters())
    return torch.autograd.grad(output, weight, torch.randn(output.shape).to(output))[0]


def generated(model: Any, cache: str | None) -> list[Any]:
    ids = tokens(model.device)
    mask = torch.ones_like(ids)
    mask[0, :5] = 0
    torch.manual_seed(0)
    options = {"do_sample": False, "pad_token_id": 0, "disable_compile": True, "cache_implementation": cache}
    return model.generate(ids, attention_mask=mask, max_new_tokens=4, **options).tolist()  # type: ignore[no-any-return]


def _or_none(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:  # noqa: BLE001 (the stock model cannot do it either)
        return None


def check(family: str, device: str = "cpu") -> Outcome:
    """For a model that is right, the detail names the fusions that ran."""
    try:
        plain = with_uneven_norms(tiny_model(family)).to(device)
        model, expected = copy.deepcopy(plain), logits(plain)
        if not (expected.isfinite().all() and expected.any()):
            raise ValueError("the stock model's logits are zero or not finite")
    except Exception as error:  # noqa: BLE001 (each family fails in its own way)
        return Outcome("does not build", described(error))

    hf.fuse(model)
    with OperatorsRun() as run:
        errors = {"logits": relative_error(logits(model), expected)}
    if (gradient := _or_none(input_gradient, plain)) is not None:
        errors["gradients"] = relative_error(input_gradient(model), gradient)
        if errors["gradients"] > ROUNDING_ERROR:  # as it may be if the stock model's own rounding is as large
            errors["gradients"] -= 2 * relative_error(gradient, input_gradient(copy.deepcopy(plain).double()))
    for what, size in errors.items():
        if not size <= ROUNDING_ERROR:
            return Outcome("WRONG", f"{what} are off by {size:.1e}")
    for cache in (None, "static"):
        if (text := _or_none(generated, plain, cache)) is not None and generated(model, cache) != text:
            return Outcome("WRONG", f"other tokens under the {cache or 'dynamic'} cache")
    return Outcome("right", ", ".join({fusion: None for name, fusion in FUSIONS.items() if run.counts[name]}))


def _fusions_run(outcome: Outcome) -> list[str]:
    fusions = outcome.detail.split(", ") if outcome.verdict == "right" else []
    return [f"with {each or 'no fusion'}" for each in fusions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama (default: all)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    sweep(options.families, check, _fusions_run)


if __name__ == "__main__":
    main()
