"""The CUDA planner's decisions, which need no GPU."""

from quantops import _info


def plan_of(call, buffers=None):
    """What QUANTOPS_LOG would print for the call on an H100."""
    return _info.rehearse(call.run if buffers is None else lambda: call.run_out(buffers))


def kernels_in(plan):
    return [line.partition(";")[0] for line in plan if " blocks of " in line]


def outline(plan):
    """The plan without its sizes."""
    return [
        line.partition("," if line.startswith("copy") else ";")[0] for line in plan if "scratch:" not in line
    ]
