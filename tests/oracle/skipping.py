"""Which rows a mixture-of-experts call skips."""

import math

import numpy as np


def skipped_rows(
    leading, expert_ids=None, expert_step=1, row_counts=None,
    sorted_token_ids=None, num_tokens_post_padded=None, num_valid_tokens=0,
):  # fmt: skip
    """A mask with the shape of the input's leading dimensions."""
    rows, skipped = np.arange(math.prod(leading)).reshape(leading), np.zeros(leading, bool)
    if expert_ids is not None:
        skipped |= expert_ids.reshape(-1)[rows // expert_step] == -1
    if expert_ids is not None and sorted_token_ids is not None:
        skipped |= outside(sorted_token_ids.reshape(-1)[rows], num_valid_tokens)
        skipped |= rows >= num_tokens_post_padded.item()
    if row_counts is not None:
        skipped |= np.arange(leading[1]) >= row_counts[:, None]
    return skipped


def outside(indices, count):
    return np.asarray((indices < 0) | (indices.astype(np.int64) >= count))
