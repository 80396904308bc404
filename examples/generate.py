"""Generate text with a Hugging Face causal model, in bfloat16 and then with quantized weights.

Needs the extra `[hf]`.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoTokenizer

from quantops import hf


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    add("--prompt", default="A prism splits white light into colours because")
    add("--tokens", type=int, default=48, help="how many to generate")
    add("--format", choices=("nvfp4", "mxfp4", "int4", "mxfp8", "fp8", "int8"), default="nvfp4")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")
    return options


def report(title: str, model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    prompt = tokenizer(options.prompt, return_tensors="pt").to(options.device)

    def generate(tokens: int) -> str:
        ids = model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return tokenizer.decode(ids[0], skip_special_tokens=True)

    generate(2)  # the first calls load kernels
    start = time.perf_counter()
    text = generate(options.tokens)
    speed = options.tokens / (time.perf_counter() - start)
    print(f"{title}: {model.get_memory_footprint() / 1e6:.1f} MB, {speed:.1f} tokens a second\n{text}\n")


def main() -> None:
    options = parse_options()
    for format in (None, options.format):
        try:
            model = hf.load(options.model, format, dtype=torch.bfloat16, device_map=options.device)
            tokenizer = AutoTokenizer.from_pretrained(options.model)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot load {options.model}: {error}")
        report(format or "bfloat16", model, tokenizer, options)
        del model


if __name__ == "__main__":
    main()
