"""Plain and gated activations, in float64."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from .bounds import Bounded
from .floats import F32, clamp, ieee, widen
from .skipping import skipped_rows


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x):
    arguments = (x.reshape(-1) / -math.sqrt(2)).tolist()
    return np.fromiter(map(math.erfc, arguments), np.float64, x.size).reshape(x.shape) / 2


FUNCTIONS = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _normal_cdf(x),
    # (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u.
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "swiglu_oai": lambda x: x * _sigmoid(1.702 * x),
    "sigmoid": _sigmoid,
}


def bounded_product(activation, gate, up, dtype):
    size = np.ones_like(gate) if activation == "sigmoid" else np.abs(gate)
    slack = (2.0**-20 * size + 2.0**-126) * np.abs(up)
    specified = np.isnan(gate) | np.isnan(up) | (np.isfinite(gate) & np.isfinite(up))
    return Bounded(np.asarray(FUNCTIONS[activation](gate) * up), slack, specified, dtype)


@ieee
def relu2(input):
    return np.asarray(np.square(np.maximum(widen(input), F32(0)))).astype(input.dtype)


@ieee
def act(x, activation):
    if activation == "relu2":
        return relu2(x)
    return bounded_product(activation, widen(x).astype(np.float64), 1.0, x.dtype)


@ieee
def act_and_mul(
    x,
    activation,
    limit=None,
    expert_ids=None,
    expert_step=1,
    row_counts=None,
    *,
    up=None,
    round_activation=False,
):
    is_oai = activation == "swiglu_oai"
    if up is not None:
        halves = x, up
    else:
        halves = (x[..., 0::2], x[..., 1::2]) if is_oai else np.split(x, 2, axis=-1)
    skipped = skipped_rows(x.shape[:-1], expert_ids, expert_step, row_counts)[..., None]
    gate, up = (np.where(skipped, 0, widen(half).astype(np.float64)) for half in halves)
    if limit is not None:
        limit = float(F32(limit).astype(x.dtype) if round_activation else F32(limit))
        gate, up = clamp(gate, -math.inf, limit), clamp(up, -limit, limit)
    product = bounded_product(activation, gate, up + 1 if is_oai else up, x.dtype)
    if not round_activation:
        return product
    info = ml_dtypes.finfo(x.dtype)
    rounding = float(info.eps) * np.maximum(np.abs(FUNCTIONS[activation](gate)), float(info.smallest_normal))
    return replace(product, slack=product.slack + rounding * np.abs(up))


def _with_sglang_signature(activation):
    def gated(
        input, expert_ids=None, expert_step=1,
        *, sorted_token_ids=None, num_tokens_post_padded=None, num_valid_tokens=0,
    ):  # fmt: skip
        sorting = sorted_token_ids, num_tokens_post_padded, num_valid_tokens
        skipped = skipped_rows(input.shape[:-1], expert_ids, expert_step, None, *sorting)
        return act_and_mul(input, activation, None, np.where(skipped, -1, 0))

    return gated


silu_and_mul, gelu_and_mul, gelu_tanh_and_mul = map(_with_sglang_signature, ("silu", "gelu", "gelu_tanh"))
