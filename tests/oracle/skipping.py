"""Which rows a mixture-of-experts call skips."""

import math

import numpy as np


def skipped_rows(leading, expert_ids=None, expert_step=1, row_counts=None):
    """A mask with the shape of the input's leading dimensions."""
    skipped = np.zeros(leading, bool)
    if expert_ids is not None:
        skipped |= (expert_ids.reshape(-1)[np.arange(math.prod(leading)) // expert_step] == -1).reshape(
            leading
        )
    if row_counts is not None:
        skipped |= np.arange(leading[1]) >= row_counts[:, None]
    return skipped
