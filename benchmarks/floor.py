"""Builds, loads and times `floor.cu`."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

from benchmarks.timing import Timer

SOURCE = Path(__file__).with_name("floor.cu")
VECTOR_BYTES = 16


def build(architecture: str) -> Path:
    """The shared library for an architecture such as `sm_90`, compiled on first use."""
    cache = Path(os.environ.get("QUANTOPS_BENCHMARK_CACHE", Path.home() / ".cache" / "quantops-benchmarks"))
    library = cache / f"floor-{architecture}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        nvcc = shutil.which("nvcc") or str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc"))
        unfinished = library.with_suffix(f".{os.getpid()}.so")
        flags = ["-O3", "-std=c++17", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run([nvcc, *flags, str(SOURCE), "-o", str(unfinished)], check=True)
        unfinished.replace(library)
    return library


class Floor:
    def __init__(self) -> None:
        major, minor = torch.cuda.get_device_capability()
        self._dependent_launch = major >= 9
        library = ctypes.CDLL(str(build(f"sm_{major}{minor}")))
        self._variants = range(library.floor_variants())
        self._launch = library.launch_floor
        pointer, integer = ctypes.c_void_p, ctypes.c_int
        self._launch.argtypes = (pointer, integer, pointer, integer, integer, ctypes.c_bool, pointer)
        self._launch.restype = ctypes.c_char_p

    def time(self, timer: Timer, rows: int, read_bytes: int, written_bytes: int, reads: int) -> float:
        """Microseconds to read `read_bytes` `reads` times, and to write `written_bytes` during the last."""
        shape = (_vectors(read_bytes), VECTOR_BYTES // 2)
        sources = [
            torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            for _ in range(timer.sets(rows, read_bytes))
        ]
        passes = [1] * (reads - 1) + [_vectors(written_bytes)]
        return min(
            timer.time([functools.partial(self._run, source, passes, variant) for source in sources], rows)
            for variant in self._variants
        )

    def _run(self, source: torch.Tensor, passes: list[int], variant: int) -> torch.Tensor:
        target = source.new_empty((max(passes), source.shape[1]))
        stream = torch.cuda.current_stream().cuda_stream
        for written in passes:
            buffers = (source.data_ptr(), len(source), target.data_ptr(), written)
            if error := self._launch(*buffers, variant, self._dependent_launch, stream):
                raise RuntimeError(f"the floor kernel did not launch: {error.decode()}")
        return target


@functools.cache
def load() -> Floor:
    return Floor()


def _vectors(size: int) -> int:
    return max(1, -(-size // VECTOR_BYTES))
