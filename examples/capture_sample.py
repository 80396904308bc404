"""Capture the activations that demo.py uses from one MLP of SmolLM2-135M-Instruct. Needs `transformers`."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parent / "data"
LAYER, TOKENS = 15, 112


@torch.no_grad()
def capture() -> dict[str, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = (DATA / "opticks.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=TOKENS)["input_ids"]
    layer = model.model.layers[LAYER]
    seen: dict[str, torch.Tensor] = {}
    layer.post_attention_layernorm.register_forward_hook(
        lambda _, inputs, output: seen.update(residual=inputs[0][0], normed=output[0])
    )
    model(torch.tensor([ids]))
    gate_up = torch.cat([layer.mlp.gate_proj(seen["normed"]), layer.mlp.up_proj(seen["normed"])], -1)
    sample = {"gate_up": gate_up, "update": layer.mlp(seen["normed"]), "residual": seen["residual"]}
    return {name: tensor.bfloat16() for name, tensor in sample.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="demo.py reads data/smollm2_mlp.pt")
    output = parser.parse_args().output
    if output.exists():
        parser.error(f"{output} exists")
    torch.save(capture(), output)
