"""`expert_linear` and the `Experts` layer on the experts of real models. The rows are tokens."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import quantops
from benchmarks import checks
from benchmarks.calls import Tensors
from benchmarks.mixtures import LAYER, PRODUCT, Routed, layer, once_for_each_stack, product
from benchmarks.peers import Peer
from benchmarks.peers.humming import HUMMING_EXPERTS
from benchmarks.results import FLOOR, OURS, Record, by_name, peers_of
from benchmarks.suite import Bind, Suite
from benchmarks.suites import linear
from benchmarks.tables import beside_peers, cell, grid, row_counts, table, verdict
from benchmarks.timing import Call, Timer
from benchmarks.workloads import LARGE_ROWS, Arguments, Case, Workload
from quantops import Quantized
from tests.support.asserts import relative_error

TOKENS = (1, 16, 256, 4096)
PRODUCTS = (
    product("Qwen3-30B gate and up", "nvfp4", (128, 1536, 2048), 8),
    product("Qwen3-30B down", "nvfp4", (128, 2048, 768), 8, is_down=True),
    product("gpt-oss-120b", "mxfp4", (128, 5760, 2880), 4),
    product("an eighth of Kimi-K2", "int4", (48, 4096, 7168), 8),
)
EVEN, SKEWED = (layer("Qwen3-30B", "nvfp4", (128, 2048, 768), 8, is_skewed) for is_skewed in (False, True))
# What an H100 80GB HBM3 sustains in a microsecond.
BYTES_PER_US, OPERATIONS_PER_US = 3.05e6, 790e6
MEAN_LEAD, CPU_LEAD = 1.1, 1.5
# The layer rounds to bfloat16 four times.
LAYER_ERROR = 0.02

# The name is looked up late, because `--beside` imports this with builds that lack it.
_experts = once_for_each_stack(lambda *stacks: quantops.nn.Experts(*stacks))
_decoded = once_for_each_stack(Quantized.dequantize)


def _silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _sorted_rows(x: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows by expert, where each expert's end, and where each came from. Nothing waits for the GPU."""
    chosen, order = indices.flatten().sort(stable=True)
    every = torch.arange(experts, dtype=chosen.dtype, device=chosen.device)
    rows = x.flatten(0, 1)[order] if x.dim() == 3 else x[order // indices.shape[1]]
    return rows, torch.searchsorted(chosen, every, right=True, out_int32=True), order


def _grouped(case: Case, arguments: Arguments) -> Call:
    """The product gets rows that are sorted already, and leaves them so. The layer does it all."""
    x, indices, weights, stacks = arguments
    matrices = [_decoded(stack).mT for stack in stacks]
    if case.workload.operator == PRODUCT:
        rows, ends, _ = _sorted_rows(x, indices, len(matrices[0]))
        return functools.partial(torch._grouped_mm, rows, matrices[0], ends)

    def call() -> Tensor:
        rows, ends, order = _sorted_rows(x, indices, len(matrices[0]))
        rows = torch._grouped_mm(_silu_and_mul(torch._grouped_mm(rows, matrices[0], ends)), matrices[1], ends)
        outputs = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, indices.shape)
        return torch.bmm(weights.to(x.dtype)[:, None], outputs).squeeze(1)

    return call


def _mlps(row: Tensor, matrices: Sequence[Sequence[Tensor]], weights: Sequence[float]) -> Tensor:
    total = torch.zeros_like(row)
    for (gate_up, down), weight in zip(matrices, weights, strict=True):
        total.add_(F.linear(_silu_and_mul(F.linear(row, gate_up)), down), alpha=weight)
    return total


def _loop(case: Case, arguments: Arguments) -> Call:
    """Over the experts of the only token."""
    x, indices, weights, stacks = arguments
    matrices = [[_decoded(stack)[expert] for stack in stacks] for expert in indices[0].tolist()]
    if case.workload.operator == LAYER:
        return functools.partial(_mlps, x, matrices, weights[0].tolist())
    rows = x.unbind(1) if x.dim() == 3 else [x] * len(matrices)
    return lambda: torch.stack([F.linear(row, *each) for row, each in zip(rows, matrices, strict=True)], 1)


def _check_product(routed: Routed, results: Tensors) -> None:
    """A few outputs of a few tokens are within the bound of `linear`."""
    (stack,), k = routed.stacks, routed.indices.shape[1]
    dense = linear.workload(stack.format, *stack.shape[1:])
    for token, choice in itertools.product(checks.some_rows(len(routed.x)), (0, k - 1)):
        row = routed.x[token, choice] if routed.x.dim() == 3 else routed.x[token]
        weight = stack[int(routed.indices[token, choice])]
        check = checks.checker(
            dense, (row[None], weight.q, weight.scale, stack.format, None, weight.global_scale)
        )
        check((results[0][token, choice][None],))


def _check_layer(routed: Routed, results: Tensors) -> None:
    for token in checks.some_rows(len(routed.x)):
        chosen = routed.indices[token].tolist()
        matrices = [[stack[expert].dequantize(torch.float32) for stack in routed.stacks] for expert in chosen]
        expected = _mlps(routed.x[token].float(), matrices, routed.weights[token].tolist())
        error = relative_error(results[0][token], expected)
        assert error < LAYER_ERROR, f"token {token} has a relative error of {error:.2g}"


class Moe(Suite):
    name = "moe"
    cases: Sequence[Case] = tuple(Case(each, rows) for rows in TOKENS for each in (*PRODUCTS, EVEN, SKEWED))
    peers: Sequence[Peer] = (HUMMING_EXPERTS, Peer("bfloat16", _grouped))

    def call(self, workload: Workload, arguments: Arguments) -> Call:
        x, indices, weights, stacks = arguments
        if workload.operator == LAYER:
            return functools.partial(_experts(*stacks), x, indices, weights)
        (stack,) = stacks
        stored = stack.q, stack.scale, stack.format, stack.group_size, stack.global_scale
        return functools.partial(torch.ops.quantops.expert_linear.default, x, indices, *stored)

    def checker(self, workload: Workload, arguments: Arguments) -> checks.Check:
        return functools.partial(
            _check_layer if workload.operator == LAYER else _check_product, Routed(*arguments)
        )

    def time(self, timer: Timer, case: Case, bind: Bind) -> float:
        turns = list(Routed(*case.arguments(self.device)).turns())
        for _ in range(timer.sets(LARGE_ROWS, len(turns) * turns[0].used_bytes) - 1):
            turns += Routed(*case.arguments(self.device)).turns()
        calls = [bind(arguments) for arguments in turns]
        if self.device == "cpu":  # whose clock repeats one call
            waiting = itertools.cycle(calls)
            return timer.time([lambda: next(waiting)()], LARGE_ROWS)
        return timer.time(calls, LARGE_ROWS)

    def measure(self, timer: Timer, case: Case, record: Record) -> None:
        super().measure(timer, case, record)
        if self.device == "cuda":
            routed = Routed(*case.arguments(self.device))
            record.us[FLOOR] = max(routed.used_bytes / BYTES_PER_US, routed.operations / OPERATIONS_PER_US)

    def tables(self, records: list[Record]) -> dict[str, str]:
        sizes = row_counts(records)
        rows = [
            (name, who, *(cell(by_rows.get(n), who) for n in sizes))
            for name, by_rows in by_name(records).items()
            for who in (OURS, FLOOR, *peers_of(list(by_rows.values())))
        ]
        return {self.name: table(("Experts", "Tokens:", *map(str, sizes)), rows)}

    def summary(self, records: list[Record]) -> Iterator[str]:
        yield from grid(self.name, records, (OURS, FLOOR, *(peer.name for peer in self.peers)))
        few, many = [r for r in records if r.rows <= 256], [r for r in records if r.rows > 256]
        leads = [lead for record in few if (lead := record.ratio(HUMMING_EXPERTS.name))]
        means = {"the mean": statistics.geometric_mean(leads)} if leads else {}
        found = "".join(f", and is {mean:.2f}" for mean in means.values())
        yield verdict(
            f"up to 256 tokens, Humming / time should be {MEAN_LEAD} in the geometric mean{found}",
            {label: MEAN_LEAD / mean for label, mean in means.items()},
        )
        yield verdict(
            "up to 256 tokens, at most 5% behind Humming", linear.behind(few, HUMMING_EXPERTS, 1.05)
        )
        yield verdict("at 4096 tokens, at most 10% behind Humming", linear.behind(many, HUMMING_EXPERTS, 1.1))


class CpuMoe(Moe):
    name = "cpu-moe"
    device = "cpu"
    cases = tuple(Case(each, 1) for each in (*PRODUCTS[:2], EVEN))
    peers = (Peer("bfloat16", _loop),)

    def tables(self, records: list[Record]) -> dict[str, str]:
        return {self.name: beside_peers(records, 1000)}

    def summary(self, records: list[Record]) -> Iterator[str]:
        yield from grid(self.name, records, (OURS, self.peers[0].name))
        target = f"one token is {CPU_LEAD} times as fast as a bfloat16 loop over its experts"
        yield verdict(target, linear.behind(records, self.peers[0], 1 / CPU_LEAD))
