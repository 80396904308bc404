"""Turning calibration texts into a model's inputs."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

WINDOW = 512


def tokenized(
    calibration: Iterable[Any], config: Any, source: str | os.PathLike[str], **options: Any
) -> Iterator[Any]:
    """Each text becomes windows of token ids, and any other input stays as it is."""
    tokenizer = functools.cache(lambda: AutoTokenizer.from_pretrained(source, **options))
    window = min(WINDOW, getattr(config, "max_position_embeddings", None) or WINDOW)
    if isinstance(calibration, os.PathLike):
        raise TypeError(
            "quantops.hf.load: expected calibration to hold texts, got a path. Pass [path.read_text()]"
        )
    for each in [calibration] if isinstance(calibration, str | Tensor | Mapping) else calibration:
        if not isinstance(each, str):
            yield each
        elif each.strip():
            for ids in tokenizer()(each, return_tensors="pt", verbose=False)["input_ids"].split(window, 1):
                is_translator = getattr(config, "is_encoder_decoder", False)
                yield {"input_ids": ids} | ({"labels": ids} if is_translator else {})
