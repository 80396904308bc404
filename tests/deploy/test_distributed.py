"""DTensors give the unsharded bytes, with two gloo processes on loopback and with one NCCL process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from quantops._registry import overloads
from quantops.distributed import experts
from quantops.distributed.sharding import SHARDINGS
from tests.support.catalog import SAMPLES


def rows_are_independent(sample):
    if sample.operator in experts.OPERATORS and sample.call().args[0].ndim == 3:
        return False  # the rows are a token's choices
    moves_rows = sample.operator in ("gather_quantize", "convert_layout") or sample.label == "sorted_int8"
    return (not sample.shares_scales or "tiles" in sample.operator) and not moves_rows


def column_groups_are_independent(sample):
    arguments = sample.call().arguments
    whole_rows = (
        any(word in sample.operator for word in ("norm", "rope", "global_scale", "linear", "convert", "topk"))
        or arguments.get("group_size") == -1
    )
    reduced = "dims" in arguments and arguments["dims"] != [0]
    halves = arguments.get("fuse_silu_and_mul") or (
        "_and_mul" in sample.operator
        and arguments.get("activation") != "swiglu_oai"
        and arguments.get("up") is None
    )
    flat_scale = "swizzled" in (arguments.get("layout") or "") or "sfVecSize" in arguments
    return not (whole_rows or reduced or halves or flat_scale)


def test_every_operator_declares_its_sharding():
    assert {*SHARDINGS, *experts.OPERATORS} == {overload.overloadpacket.__name__ for overload in overloads()}


def run_ranks(checks, folder, device, count):
    """Fails if a check did, and returns each rank's outcomes."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "tests.deploy.distributed_worker", checks, folder, device, str(count)]
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2], env=environment)
        for rank in range(count)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    for outcomes in found:
        errors = {name: outcome["error"] for name, outcome in outcomes.items() if "error" in outcome}
        assert not errors, f"{list(errors)} failed, the first with\n{next(iter(errors.values()))}"
    return found


each_backend = pytest.mark.parametrize(
    ("device_type", "ranks"),
    [pytest.param("cpu", 2, id="gloo"), pytest.param("cuda", 1, id="nccl", marks=pytest.mark.cuda)],
)


@each_backend
def test_every_operator_under_every_placement(tmp_path, device_type, ranks):
    local = [f"rows {sample}" for sample in SAMPLES if rows_are_independent(sample)]
    local += [f"columns {sample}" for sample in SAMPLES if column_groups_are_independent(sample)]
    local += [f"outermost {sample}" for sample in SAMPLES if sample.operator in experts.OPERATORS]
    for outcomes in run_ranks("placements", tmp_path, device_type, ranks):
        assert [name for name in local if outcomes[name]["collectives"]] == []
        # The counter does see collectives: a scale for the whole tensor needs one.
        assert ranks == 1 or outcomes["rows dynamic_quantize_symmetric-tensor"]["collectives"] > 0


@each_backend
def test_tensor_parallel_layers(tmp_path, device_type, ranks):
    assert all(run_ranks("tensor_parallel", tmp_path, device_type, ranks))


@pytest.mark.slow
@each_backend
def test_one_compilation_serves_every_size_of_shard(tmp_path, device_type, ranks):
    assert all(run_ranks("dynamic_sizes", tmp_path, device_type, ranks))


@each_backend
def test_experts_stay_on_their_ranks(tmp_path, device_type, ranks):
    assert all(run_ranks("expert_parallel", tmp_path, device_type, ranks))
