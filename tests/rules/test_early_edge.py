"""In a CUDA graph, a kernel starts early only where that is safe, and then waits for all that came before."""

import types

import pytest
import torch
import torch.distributed as dist

import quantops
from tests.support import data
from tests.support.nvcc import TESTS
from tests.support.process import run_in_new_process
from tests.support.races import build, copier, count_bad_replays

pytestmark = [pytest.mark.cuda, pytest.mark.nvcc, pytest.mark.hopper]

REPLAYS = 100
RUNTIME = ("cuda/runtime/stream.cu", "info/gpus.cu", "info/info.cpp", "info/gpu_limits.cpp")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder, csrc = tmp_path_factory.mktemp("kernels"), TESTS.parent / "csrc"
    late = build("late_copy", folder)
    flags = (f"-I{csrc}", '-DQUANTOPS_ARCHITECTURES=""', "-Xlinker=-Bsymbolic")
    probe = build("probe_copy", folder, *flags, *(csrc / name for name in RUNTIME))
    return types.SimpleNamespace(
        **{name: copier(late, name) for name in ("slow_copy", "crowded_copy", "set_bytes")},
        **{name: copier(probe, name) for name in ("waiting_copy", "careless_copy")},
    )


def on_a_branch(work, priority=0):
    main, branch = torch.cuda.current_stream(), torch.cuda.Stream(priority=priority)
    branch.wait_stream(main)
    with torch.cuda.stream(branch):
        work()
    return branch


def after_a_kernel(kernels, shared, source, consume):
    kernels.slow_copy(shared, source)
    consume()


def after_a_kernel_that_fills_the_gpu(kernels, shared, source, consume):
    kernels.crowded_copy(shared, source)
    consume()


def after_a_fork(kernels, shared, source, consume):
    kernels.slow_copy(shared, source)
    torch.cuda.current_stream().wait_stream(on_a_branch(consume))


def after_a_fork_of_higher_priority(kernels, shared, source, consume):
    kernels.slow_copy(shared, source)
    torch.cuda.current_stream().wait_stream(on_a_branch(consume, priority=-1))


def after_a_join(kernels, shared, source, consume):
    branch = on_a_branch(lambda: kernels.slow_copy(shared, source))
    source.neg()
    torch.cuda.current_stream().wait_stream(branch)
    consume()


def after_a_memset(kernels, shared, source, consume):
    kernels.slow_copy(shared, torch.zeros_like(source))
    kernels.set_bytes(shared, source)
    consume()


def after_a_copy(kernels, shared, source, consume):
    staged = torch.zeros_like(source)
    kernels.slow_copy(staged, source)
    shared.copy_(staged)
    consume()


def after_an_event(kernels, shared, source, consume, events=[]):  # noqa: B006 (they outlive the graph)
    kernels.slow_copy(shared, source)
    events.append(torch.cuda.Event(external=True))
    events[-1].record()
    consume()


EARLY = [after_a_kernel, after_a_kernel_that_fills_the_gpu]
ORDINARY = [after_a_fork_of_higher_priority, after_a_join, after_a_memset, after_a_copy, after_an_event]


def count_stale_replays(kernels, capture, copy):
    source = torch.full((1 << 16,), 0x5A, dtype=torch.uint8, device="cuda")
    shared, seen = torch.empty_like(source), torch.empty_like(source)

    def is_stale():
        shared.fill_(1)
        capture(kernels, shared, source, lambda: copy(seen, shared))
        return (seen != source).any()

    return count_bad_replays(is_stale, REPLAYS)


@pytest.mark.parametrize("capture", [*EARLY, after_a_fork, *ORDINARY])
def test_a_kernel_that_waits_reads_nothing_stale(kernels, capture):
    zeros = torch.zeros(1 << 15, dtype=torch.bfloat16, device="cuda")

    def add_zeros(target, source):
        torch.ops.quantops.residual_gate_add(
            source.view(zeros.dtype), zeros, zeros, output=target.view(zeros.dtype)
        )

    assert count_stale_replays(kernels, capture, kernels.waiting_copy) == 0
    assert count_stale_replays(kernels, capture, add_zeros) == 0


@pytest.mark.parametrize("capture", EARLY)
def test_a_kernel_with_its_wait_removed_is_caught(kernels, capture):
    assert count_stale_replays(kernels, capture, kernels.careless_copy) > REPLAYS // 2


@pytest.mark.parametrize("capture", ORDINARY)
def test_the_edge_stays_ordinary_where_an_early_one_is_not_plainly_safe(kernels, capture):
    assert count_stale_replays(kernels, capture, kernels.careless_copy) == 0


def test_reduce_overhead_follows_its_inputs():
    weight = data.noise((4096, 4096), torch.bfloat16, "cuda")

    def layer(x):
        return quantops.silu_and_mul(quantops.rms_norm(x @ weight, weight[0], 1e-6) @ weight)

    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for seed in range(20):
        x = data.noise((16, 4096), torch.bfloat16, "cuda", seed)
        assert torch.equal(compiled(x), layer(x))


def check_after_nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    x = data.noise((4096, 4096), torch.float32, "cuda")
    expected, reduced = quantops.relu2(2 * x), x.clone()
    # With one rank, only a scaled sum takes a kernel.
    doubled = dist._make_nccl_premul_sum(2.0)
    dist.all_reduce(reduced, doubled)

    for is_async in (False, True):

        def is_stale(is_async=is_async):
            reduced.copy_(x)
            if work := dist.all_reduce(reduced, doubled, async_op=is_async):
                work.wait()
            return (quantops.relu2(reduced) != expected).any()

        assert count_bad_replays(is_stale, REPLAYS) == 0
    dist.destroy_process_group()


def test_after_nccl():
    run_in_new_process(check_after_nccl)
