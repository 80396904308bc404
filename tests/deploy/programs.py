"""Many sample calls as one module, so that one trace or compilation covers them all."""

import importlib.util
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.asserts import assert_same_bytes
from tests.support.calls import MUTATING
from tests.support.catalog import SAMPLES, WIDTH
from tests.support.convert import as_bits

OPERATORS, ALIASES = "torch.ops.quantops", "quantops"

# Torch specialises any size of 1, and the scales of up to 128 rows make one row of tiles.
TILED = tuple(sample for sample in SAMPLES if "tiles" in sample.operator)
UNTILED = tuple(sample for sample in SAMPLES if sample not in TILED)

_SOURCE = """
import torch
import quantops

class Model(torch.nn.Module):
    def forward(self, t: list[torch.Tensor]):
        {body}
        return ({results},)
"""
# TorchScript reads a module's source from its file.
_SOURCES = tempfile.TemporaryDirectory()
_SERIAL = count()


def _import_source(source):
    path = Path(_SOURCES.name, f"program_{next(_SERIAL)}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _buffer_like(tensor):
    buffer = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    as_bits(buffer).fill_(0x35)
    return buffer


@dataclass(frozen=True)
class Program:
    """Its model takes one list of every call's tensors, with `out` including a buffer for each result."""

    samples: tuple = SAMPLES
    out: bool = False
    namespace: str = OPERATORS

    def __str__(self):
        return "out" if self.out else "aliases" if self.namespace == ALIASES else "allocating"

    @property
    def _samples(self):
        return [sample for sample in self.samples if self.out or sample.operator not in MUTATING]

    def _arguments(self, sample, *how, **options):
        call = sample.call(*how, **options)
        if not self.out:
            return call.arguments
        return call.arguments | dict(zip(call.result_names, map(_buffer_like, call.run()), strict=True))

    @cached_property
    def _listing(self):
        """The model's statements, and for each result its label and its variable or index."""
        statements, results, index = [], {}, count()
        for number, sample in enumerate(self._samples):
            arguments = self._arguments(sample)
            indices = {name: next(index) for name, value in arguments.items() if torch.is_tensor(value)}
            texts = [
                f"{name}=t[{indices[name]}]" if name in indices else f"{name}={value!r}"
                for name, value in arguments.items()
            ]
            statement = f"{self.namespace}.{sample.operator}({', '.join(texts)})"
            own = {name: indices[name] if self.out else f"{name}_{number}" for name in sample.result_names}
            statements.append(statement if self.out else f"{', '.join(own.values())} = {statement}")
            results |= {f"{name} of {sample}": place for name, place in own.items()}
        return statements, results

    def model(self):
        """A new class each time, so that no compiler has seen it."""
        statements, results = self._listing
        returned = "t[0]" if self.out else ", ".join(results.values())
        return _import_source(_SOURCE.format(body="\n        ".join(statements), results=returned)).Model()

    def inputs(self, device, rows, seed=0, dtype=torch.bfloat16, width=WIDTH):
        calls = (self._arguments(sample, device, dtype, rows, width, seed) for sample in self._samples)
        return [value for arguments in calls for value in arguments.values() if torch.is_tensor(value)]

    def leaves(self, inputs):
        """Those of the inputs that get a gradient, which are made to require one."""
        calls = (sample.call() for sample in self._samples)
        has_gradient = [name in call.float_inputs for call in calls for name in call.inputs]
        return [tensor.requires_grad_() for tensor, has in zip(inputs, has_gradient, strict=True) if has]

    def varying_dims(self):
        """For each input, the dimensions that depend on the rows: each with its multiple of them, if any."""

        def per_row(few, many):
            return few // 37 if few * 150 == many * 37 else None

        return [
            {dim: per_row(few, b.shape[dim]) for dim, few in enumerate(a.shape) if few != b.shape[dim]}
            for a, b in zip(self.inputs("cpu", 37), self.inputs("cpu", 150), strict=True)
        ]

    def results(self, inputs, returned):
        """By label, what a call with `inputs` returned or wrote."""
        places = self._listing[1]
        return dict(zip(places, [inputs[i] for i in places.values()] if self.out else returned, strict=True))

    def assert_matches_eager(self, results, device, rows, seed=0, width=WIDTH):
        __tracebackhide__ = True
        inputs = self.inputs(device, rows, seed, width=width)
        for label, expected in self.results(inputs, self.model()(inputs)).items():
            assert_same_bytes(results[label], expected, f"{label} at {rows} rows of {width}")

    def check(self, function, device, rows, seed=0, width=WIDTH):
        """Runs a transformed copy of the model, and compares its bytes with eager's."""
        __tracebackhide__ = True
        inputs = self.inputs(device, rows, seed, width=width)
        self.assert_matches_eager(self.results(inputs, function(inputs)), device, rows, seed, width)


class CountingCompiler:
    """A program's model, compiled with its rows marked as dynamic."""

    def __init__(self, program, backend):
        self._counter = CompileCounterWithBackend(backend)
        self._compiled = torch.compile(program.model(), backend=self._counter, fullgraph=True)
        self._varying_dims = program.varying_dims()

    def __call__(self, inputs):
        for tensor, dims in zip(inputs, self._varying_dims, strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
        return self._compiled(inputs)

    @property
    def compilations(self):
        return self._counter.frame_count


def without_e8m0(samples):
    return tuple(sample for sample in samples if "e8m0" not in sample.label)


def each_form(samples=SAMPLES):
    return [Program(samples), Program(samples, out=True), Program(samples, namespace=ALIASES)]
