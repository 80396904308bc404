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
        skipped |= _padding(rows, sorted_token_ids, num_tokens_post_padded, num_valid_tokens)
    if row_counts is not None:
        skipped |= np.arange(leading[1]) >= row_counts[:, None]
    return skipped


def unquantized_rows(leading, masked_m, sorted_token_ids, num_tokens_post_padded, num_valid_tokens):
    """The same for `per_token_group_quant`, whose sorted rows need no expert ids."""
    if sorted_token_ids is None:
        return skipped_rows(leading, row_counts=masked_m)
    rows = np.arange(math.prod(leading)).reshape(leading)
    return np.asarray(_padding(rows, sorted_token_ids, num_tokens_post_padded, num_valid_tokens))


def _padding(rows, token_ids, used_rows, tokens):
    return outside(token_ids.reshape(-1)[rows], tokens) | (rows >= used_rows.item())


def outside(indices, count):
    return np.asarray((indices < 0) | (indices.astype(np.int64) >= count))
