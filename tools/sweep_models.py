"""Quantizes a tiny model of each causal language model family in transformers to INT8, and checks its logits.

They have to match those of the float model with each quantized weight replaced by its decoded values,
so that quantization is the only error. A refusal has to leave the model unchanged.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch

import quantops
from tests.support.asserts import relative_error
from tests.support.tiny_models import causal_families, logits, tiny_model, with_decoded_weights

ROUNDING_ERROR = 1e-4  # float32 sums in another order; INT8 itself costs about 1e-2


class Outcome(NamedTuple):
    verdict: str
    detail: str


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def check(family: str, device: str = "cpu") -> Outcome:
    try:
        model = tiny_model(family).to(device)
        plain, expected = copy.deepcopy(model), logits(model)
        if not (expected.isfinite().all() and expected.any()):
            raise ValueError("the float model's logits are zero or not finite")
    except Exception as error:  # noqa: BLE001 (each family fails in its own way)
        return Outcome("does not build", described(error))

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            names = quantops.nn.quantize_linears(model, "int8")
    except RuntimeError as error:
        is_unchanged = repr(model) == repr(plain) and torch.equal(logits(model), expected)
        return Outcome("refused" if is_unchanged else "WRONG", described(error))

    actual = logits(model)
    excess = relative_error(actual, logits(with_decoded_weights(plain, names, "int8")))
    detail = (
        f"{len(names)} layers, error {relative_error(actual, expected):.1e}, beyond quantization {excess:.1e}"
    )
    has_warned = any("unquantized" in str(warning.message) for warning in caught)
    if not (excess <= ROUNDING_ERROR and (names or has_warned)):
        return Outcome("WRONG", detail)
    return Outcome("right, with a warning" if has_warned else "right", detail)


def sweep(
    families: list[str],
    check_family: Callable[[str], Outcome],
    labels: Callable[[Outcome], list[str]] = lambda outcome: [],
) -> NoReturn:
    """Prints each outcome, and then a count of verdicts and `labels`. No families means all of them."""
    import transformers

    counts: Counter[str] = Counter()
    for family in families or causal_families():
        try:
            outcome = check_family(family)
        except Exception as error:  # noqa: BLE001 (the other families still run)
            outcome = Outcome("WRONG", described(error))
        counts.update([outcome.verdict, *labels(outcome)])
        print(f"{family:28} {outcome.verdict:28} {outcome.detail}", flush=True)
    print(f"transformers {transformers.__version__}:", "; ".join(f"{n} {v}" for v, n in counts.most_common()))
    sys.exit(counts["WRONG"] > 0)


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.families) - set(causal_families()):
        parser.error(f"transformers has no causal model of type {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()

    sweep(options.families, lambda family: check(family, options.device))


if __name__ == "__main__":
    main()
