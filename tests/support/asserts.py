"""Comparisons that say where the first difference is."""

import numpy as np
import torch

from tests.oracle import Bounded

from .convert import to_numpy


def _array(value):
    return to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)


def _bits(array):
    return array.view(f"u{array.itemsize}")


def _assert_same_type(actual, expected, name):
    assert actual.dtype == expected.dtype, f"{name}: expected dtype {expected.dtype}, got {actual.dtype}"
    assert actual.shape == expected.shape, f"{name}: expected shape {expected.shape}, got {actual.shape}"


def _first(wrong, name):
    index = tuple(int(i) for i in np.unravel_index(np.argmax(wrong), wrong.shape))
    return index, f"{name}: {wrong.sum()} of {wrong.size} elements are wrong, first at {list(index)}"


def assert_same_bytes(actual, expected, name="result", where=True):
    """Same dtype, shape and bits, except that any NaN equals any NaN. Takes tensors or arrays."""
    __tracebackhide__ = True
    actual, expected = _array(actual), _array(expected)
    _assert_same_type(actual, expected, name)
    wrong = (_bits(actual) != _bits(expected)) & where
    if wrong.any():
        with np.errstate(all="ignore"):
            wrong = wrong & ~(np.isnan(actual) & np.isnan(expected))
    if wrong.any():
        index, summary = _first(wrong, name)
        byte = int(np.argmax(wrong)) * actual.itemsize
        got, wanted = (f"{array[index]} ({int(_bits(array)[index]):#x})" for array in (actual, expected))
        raise AssertionError(f"{summary} (byte {byte}): expected {wanted}, got {got}")


def assert_within_bound(actual, expected, name="result", where=True):
    __tracebackhide__ = True
    actual = _array(actual)
    _assert_same_type(actual, expected, name)
    wrong = expected.misses(actual) & where
    if wrong.any():
        index, summary = _first(wrong, name)
        true, slack = expected.true[index], expected.slack[index]
        raise AssertionError(
            f"{summary}: expected {true!r} within an ulp and {slack:.3g}, got {float(actual[index])!r}"
        )


def assert_matches(actual, expected, name="result", where=True):
    """Compares with whichever kind of result the oracle gave."""
    __tracebackhide__ = True
    compare = assert_within_bound if isinstance(expected, Bounded) else assert_same_bytes
    compare(actual, expected, name, where)


def assert_same_results(actual, expected, name="results"):
    __tracebackhide__ = True
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_same_bytes(got, wanted, f"{name}[{index}]")


def relative_error(actual, true):
    error = (actual.double() - true.double()).norm()
    return 0.0 if error == 0 else (error / true.double().norm()).item()
