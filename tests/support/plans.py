"""The CUDA planner's decisions, which need no GPU."""

import contextlib

from quantops import _info

# What the command line limits every GPU to.
LIMITS = {}


@contextlib.contextmanager
def launched_as_for(**gpu):
    _info.limit_gpus(**LIMITS | gpu)
    try:
        yield
    finally:
        _info.limit_gpus(**LIMITS)


def plan_of(call, buffers=None, **gpu):
    """What QUANTOPS_LOG would print for the call on an H100, or on a GPU that differs from it in `gpu`."""
    return _info.rehearse(call.run if buffers is None else lambda: call.run_out(buffers), **gpu)


def kernels_in(plan):
    return [line.partition(";")[0] for line in plan if " blocks of " in line]


def outline(plan):
    """The plan without its sizes."""
    return [
        line.partition("," if line.startswith("copy") else ";")[0] for line in plan if "scratch:" not in line
    ]
