"""Tests of quantops, and the NumPy oracle that they and the benchmarks check results against."""
