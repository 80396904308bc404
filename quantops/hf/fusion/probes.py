"""Running a module's own code beside a fusion, on small tensors from tiny to huge."""

import contextlib
import dis
import inspect
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from quantops.hf.fusion.fused import DTYPES, Fusion, stock_class

# In float32, a tenth of what lies between "gelu" and "gelu_tanh".
_TOLERANCES = {torch.float32: 2.0**-16, torch.bfloat16: 2.0**-4, torch.float16: 2.0**-6}
_LIBRARIES = ("transformers.", "diffusers.", "torch.", "builtins")
_NEVER_CALLED = ("__init__", "extra_repr", "reset_parameters")
_MODULE_STATE = vars(Module()).keys()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Probes draw the same numbers every time, and leave the caller's generator alone."""
    with (
        torch.random.fork_rng([]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        with torch.autocast("cuda", enabled=False):
            yield


def magnitudes(dtype: torch.dtype) -> Tensor:
    """An epsilon shows only in tiny values, and a clamp only in huge ones."""
    exponents = range(-5, 13) if dtype == torch.float16 else (*range(-30, 16), *range(16, 41, 4))
    return torch.tensor(exponents, dtype=torch.float32).exp2()


def rows(dtype: torch.dtype, width: int) -> Tensor:
    """`[2, tokens, width]`, with a token of each magnitude."""
    sizes = magnitudes(dtype)[:, None]
    return (torch.randn(2, len(sizes), width, dtype=torch.float32) * sizes).to(dtype)


def linear(inputs: int, outputs: int, dtype: torch.dtype) -> Module:
    return torch.nn.Linear(inputs, outputs, dtype=dtype)


def stand_in(module: Module, dtype: torch.dtype, **children: Module) -> Any:
    """A copy with no hooks, random parameters and these children. The module's own tensors may be on meta."""
    copy = object.__new__(type(module))
    Module.__init__(copy)
    foreign = {*_MODULE_STATE, "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}
    vars(copy).update({name: value for name, value in vars(module).items() if name not in foreign})
    for name, each in module._parameters.items():
        copy._parameters[name] = None if each is None else Parameter(torch.randn(each.shape, dtype=dtype))
    for name, buffer in module._buffers.items():
        copy._buffers[name] = None if buffer is None else torch.rand(buffer.shape).to(buffer.dtype)
    for name, child in module.named_children():
        copy._modules[name] = children[name] if name in children else stand_in(child, dtype)
    return copy


def likeness(module: Module) -> object:
    """The same for modules on which probes would give the same results."""
    settings = tuple(
        (name, value if isinstance(value, int | float | str) else id(value))
        for name, value in vars(module).items()
        if name not in _MODULE_STATE and name not in ("layer_idx", "fusion", "probed")
    )
    tensors = module._parameters | module._buffers
    shapes = tuple(
        (name, type(each), None if each is None or torch.nn.parameter.is_lazy(each) else each.shape)
        for name, each in tensors.items()
    )
    children = tuple((name, likeness(child)) for name, child in module.named_children())
    return stock_class(module), settings, shapes, children


def is_close(actual: Any, expected: Any, dtype: torch.dtype) -> bool:
    """Compares tensors a row at a time, apart from the rows in which the stock code overflows."""
    if isinstance(expected, Mapping):
        return actual.keys() == expected.keys() and all(
            is_close(actual[key], expected[key], dtype) for key in actual
        )
    if isinstance(expected, tuple | list):
        is_as_long = isinstance(actual, tuple | list) and len(actual) == len(expected)
        return is_as_long and all(is_close(*pair, dtype) for pair in zip(actual, expected, strict=True))
    if not isinstance(expected, Tensor):
        return bool(actual == expected)
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    error, size = ((actual.double() - expected.double()).norm(dim=-1), expected.double().norm(dim=-1))
    is_right = error <= _TOLERANCES[dtype] * size + torch.finfo(dtype).tiny
    return bool((is_right | ~size.isfinite()).all() and size.isfinite().any())


def _branches(code: types.CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    names = (instruction.opname for instruction in dis.get_instructions(code))
    return any("_IF_" in name or name == "FOR_ITER" for name in names) or any(map(_branches, inner))


def can_be_probed(module: Module) -> bool:
    """A user's own class must have no branch that probes might miss, nor a tensor that they cannot vary."""
    own = [each for each in stock_class(module).__mro__ if not each.__module__.startswith(_LIBRARIES)]
    methods = [method for each in own for name, method in vars(each).items() if name not in _NEVER_CALLED]
    codes = [inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each)]
    has_tensors = any(isinstance(value, Tensor) for value in vars(module).values())
    return not (own and has_tensors) and not any(map(_branches, codes))


def agrees(fusion: Fusion, module: Module) -> bool:
    """In each dtype, and in training as in inference."""
    try:
        for dtype in DTYPES:
            probe, args, options = fusion.probe(module, dtype)
            for is_training in (False, True):
                actual = fusion(probe.train(is_training), *args, **options)
                if not is_close(actual, stock_class(probe).forward(probe, *args, **options), dtype):
                    return False
    except Exception:  # noqa: BLE001 (code that cannot run on the probes is not known to be the same)
        return False
    return True
