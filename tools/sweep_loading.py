"""Takes a tiny model of each causal language model family through `hf.load` and `save_pretrained`.

The loaded model has to match the float one with decoded weights. What it saves has to give the same logits in
`hf.load`, in another process, and the same weights in stock transformers. A refusal has to leave no files.
"""

import argparse
import copy
import multiprocessing
import tempfile
import warnings
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from quantops import hf
from tests.support.asserts import relative_error
from tests.support.tiny_models import decoded_state, logits, tiny_model
from tools.sweep_models import ROUNDING_ERROR, Outcome, described, sweep

# Stock transformers rounds the scales to bfloat16, and then the weights.
STOCK_ERROR = 2**-7
QUANTIZATION_ERROR = 0.15


def _quiet() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _reloaded_logits(folder: Path) -> list[Any]:
    return logits(hf.load(folder)).tolist()  # type: ignore[no-any-return]


def _worst_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    return float(max(relative_error(actual[name], each) for name, each in expected.items() if each.any()))


def check(family: str, format: Any, folder: Path, other_process: Executor) -> Outcome:
    try:
        tiny_model(family).bfloat16().save_pretrained(folder / "float")
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "float")
        if not logits(copy.deepcopy(plain)).isfinite().all():
            raise ValueError("the float model's logits are not finite")
    except Exception as error:  # noqa: BLE001 (each family fails in its own way)
        return Outcome("does not build", described(error))

    model = hf.load(folder / "float", format)
    decoded = decoded_state(model, plain)
    if _worst_error(decoded, plain.state_dict()) > QUANTIZATION_ERROR:
        return Outcome("WRONG", "a weight is far from the checkpoint's")
    wide = hf.load(folder / "float", format, dtype=torch.float32)
    plain_wide = transformers.AutoModelForCausalLM.from_pretrained(folder / "float", dtype=torch.float32)
    plain_wide.load_state_dict(decoded_state(wide, plain_wide))
    if not (excess := relative_error(logits(wide), logits(plain_wide))) <= ROUNDING_ERROR:
        return Outcome("WRONG", f"beyond quantization {excess:.1e}")
    if not any(name.endswith(".q") for name in model.state_dict()):
        return Outcome("has nothing to quantize", "")

    try:
        model.save_pretrained(folder / "saved")
    except ValueError as error:
        return Outcome(
            "WRONG" if (folder / "saved").exists() else "loads, but refuses to save", described(error)
        )
    if other_process.submit(_reloaded_logits, folder / "saved").result() != logits(model).tolist():
        return Outcome("WRONG", "the saved model has other logits")
    if format == "nvfp4" and any(
        each.dim() == 3 for name, each in model.named_parameters() if name.endswith(".q")
    ):
        return Outcome("right, with experts in nvfp4", "")
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved")
    logits(stock)  # decodes its weights
    if (difference := _worst_error(stock.state_dict(), decoded)) > STOCK_ERROR:
        return Outcome("WRONG", f"a weight in stock transformers is off by {difference:.1e}")
    return Outcome("right", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument("--format", default="mxfp4")
    options = parser.parse_args()
    _quiet()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quiet) as other_process:

        def check_in_new_folder(family: str) -> Outcome:
            with tempfile.TemporaryDirectory() as folder:
                return check(family, options.format, Path(folder), other_process)

        sweep(options.families, check_in_new_folder)


if __name__ == "__main__":
    main()
