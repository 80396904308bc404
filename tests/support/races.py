"""Other libraries' kernels, as the dependent-launch tests imitate them."""

import ctypes

import torch

from .nvcc import compile_native


def build(name, folder, *flags):
    return str(compile_native(f"{name}.cu", folder / f"{name}.so", "-shared", "-Xcompiler=-fPIC", *flags))


def copier(library, name):
    function = getattr(ctypes.CDLL(library), name)

    def copy(target, source):
        pointers = (target.data_ptr(), source.data_ptr(), torch.cuda.current_stream().cuda_stream)
        assert function(*map(ctypes.c_void_p, pointers), ctypes.c_size_t(source.numel())) == 0

    return copy


def count_bad_replays(is_bad, replays):
    count, graph = torch.zeros((), dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count += is_bad()
    for _ in range(replays):
        graph.replay()
    return count.item()
