"""Mixtures of experts: the router in float64, `linear` for each expert, and the exact weighted sum."""

import numpy as np

from .bounds import Bounded
from .floats import F32, ieee, widen
from .linear import linear

# Of a score, for up to a few thousand experts.
RELATIVE_ERROR = 2.0**-16
SMALLEST_NORMAL = 2.0**-126


def _scores(logits, score):
    if score == "sigmoid":
        return 1 / (1 + np.exp(-logits))
    terms = np.exp(logits - logits.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def _settle_near_ties(best, produced, keys, errors):
    """`produced` in the rows where its experts are distinct, and within rounding of the best."""
    produced = produced.clip(0, keys.shape[-1] - 1)
    (ours, our_errors), (theirs, their_errors) = (
        [np.take_along_axis(each, chosen, -1) for each in (keys, errors)] for chosen in (best, produced)
    )
    is_near = (best == produced) | (np.abs(ours - theirs) <= our_errors + their_errors)
    are_distinct = (np.diff(np.sort(produced)) != 0).all(-1)
    return np.where((is_near.all(-1) & are_distinct)[..., None], produced, best)


@ieee
def route_topk(logits, k, score="softmax", renormalize=True, bias=None, *, produced=None):
    values = widen(logits).astype(np.float64)
    scores = _scores(values, score)
    keys = values if bias is None else scores + widen(bias)
    indices = np.argsort(-keys, axis=-1, kind="stable")[..., :k]
    if bias is not None and produced is not None:
        errors = RELATIVE_ERROR * scores + 2.0**-24 * np.nan_to_num(np.abs(keys), posinf=0) + SMALLEST_NORMAL
        indices = _settle_near_ties(indices, produced, keys, errors)
    weights = np.take_along_axis(scores, indices, -1)
    total = weights.sum(-1, keepdims=True) if renormalize else np.ones((*weights.shape[:-1], 1))
    total = np.where(total == 0, 1, total)
    slack = (RELATIVE_ERROR * weights + k * SMALLEST_NORMAL) / total
    return Bounded(weights / total, slack, np.ones(weights.shape, bool), F32), indices.astype(np.int32)


def _scale_of(stack, expert):
    return None if stack is None else stack[expert][..., None] if stack.ndim == 2 else stack[expert, ...]


def expert_linear(
    x,
    expert_indices,
    q,
    scale,
    format,
    group_size=None,
    global_scale=None,
    bias=None,
    tile_rows=1,
    *,
    zero_point=None,
):
    shape = (*expert_indices.shape, q.shape[1])
    true, slack, specified = np.zeros(shape), np.zeros(shape), np.ones(shape, bool)
    rows = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*expert_indices.shape, x.shape[-1]))
    for expert in set(expert_indices.flat) & set(range(len(q))):
        slots = expert_indices == expert
        found = linear(
            rows[slots],
            q[expert],
            _scale_of(scale, expert),
            format,
            group_size,
            None if global_scale is None else np.broadcast_to(global_scale, (*q.shape[:2], 1))[expert],
            None if bias is None else bias[expert],
            tile_rows,
            zero_point=_scale_of(zero_point, expert),
        )
        true[slots], slack[slots], specified[slots] = found.true, found.slack, found.specified
    return Bounded(true, slack, specified, x.dtype)


@ieee
def combine_experts(x, weights):
    total = np.zeros((x.shape[0], x.shape[2]), F32)
    for j in range(x.shape[1]):
        total = total + widen(x[:, j]) * widen(weights[:, j, None])
    return total.astype(x.dtype)
