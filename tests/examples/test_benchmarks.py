"""The benchmark's cases, checks and reports, at sizes that take milliseconds."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import calls, checks, formulas, models, views, workloads
from benchmarks.blocks import BLOCKS
from benchmarks.cases import Case, all_cases
from benchmarks.peers import inductor
from benchmarks.report import CHART, PAGES, write_report
from benchmarks.results import FLOOR, FP8_PRODUCTS, OURS, Record, Results
from benchmarks.summary import MAX_CHARACTERS, summarize
from tests.support.asserts import relative_error
from tests.support.convert import as_bits

REPOSITORY = Path(__file__).parents[2]


def small(case):
    """More than one band of 128 rows, and a width that keeps the case's alignment."""
    rows = 160 + case.rows % 2 if case.rows > 256 else case.rows
    return replace(case, rows=rows, workload=replace(case.workload, width=256 + case.workload.width % 256))


def run(case, device):
    torch.manual_seed(0)
    arguments = case.arguments(device)
    return checks.checker(case, arguments), calls.results_of(case.workload, arguments)


CHECKED = [
    small(case)
    for case in all_cases()
    if case.suite in ("cliffs", "cpu", "models") or (case.suite, case.rows) in (("decode", 1), ("mlp", 16))
]


def test_cases_have_distinct_names():
    keys = [(case.suite, case.name, case.rows) for case in all_cases()]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("case", CHECKED, ids=lambda case: f"{case.name}, {case.rows} rows")
def test_check_passes_right_results_and_fails_wrong_ones(case, device):
    check, results = run(case, device)
    check(results)
    as_bits(results[0]).bitwise_not_()
    with pytest.raises(AssertionError):
        check(results)


@pytest.mark.parametrize(
    "view", [*views.VIEWS, *views.SMALL_LAST_DIMENSIONS], ids=lambda view: view.workload.name
)
def test_views_are_checked_whole(view, device):
    # One image, or a few tokens.
    case = Case("views", view.workload, {256: 3136, 3136: 256}.get(view.workload.width, 36))
    check, results = run(case, device)
    check(results)
    as_bits(results[0]).bitwise_not_()
    with pytest.raises(AssertionError):
        check(results)


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("workload", [*workloads.TABLE.values(), *BLOCKS], ids=lambda workload: workload.name)
def test_plain_formula_does_the_operators_work(workload, rows):
    torch.manual_seed(0)
    arguments = Case("table", replace(workload, width=512), rows).arguments("cpu")
    plain = calls.tensors_in(workload.bind(getattr(formulas, workload.operator), arguments)())
    for ours, theirs in zip(calls.results_of(workload, arguments), plain, strict=True):
        assert (theirs.shape, theirs.nbytes) == (ours.shape, ours.nbytes)
        if ours.element_size() == 1:
            assert (as_bits(ours) == as_bits(theirs)).float().mean() > 0.99
        else:
            # A rotation's terms can cancel, which magnifies a last-bit difference in the norm.
            atol = 2e-2 if workload.operator == "qk_norm_rope" else 1e-5
            torch.testing.assert_close(theirs, ours, rtol=1e-2, atol=atol)


@pytest.mark.parametrize(
    ("name", "read", "written"),
    [
        ("norm + static FP8", 2 * (8 * 7168 + 7168) + 4, 8 * 7168 + 4),
        ("gate + add + layer norm + modulate", 2 * (2 * 8 + 3 * 2) * 3072, 2 * 2 * 8 * 3072),
        # Neither the values nor a second copy of the table count.
        ("QK norm + RoPE", 2 * (8 * 48 + 8 + 2) * 128 + 8 * 8, 2 * 8 * 48 * 128),
    ],
)
def test_floor_moves_each_byte_once(name, read, written):
    (workload,) = (workload for workload in BLOCKS if workload.name == name)
    arguments = Case("table", workload, 8).arguments("cpu")
    assert calls.read_bytes(workload, arguments) == read
    assert calls.live_bytes(workload, calls.results_of(workload, arguments)) == written


each_model = pytest.mark.parametrize("workload", [models.LAYER, models.DIT_BLOCK], ids=lambda w: w.name)


@each_model
def test_products_are_all_that_is_repeated(workload, device):
    arguments = small(Case("models", workload, 16)).arguments(device)
    for call in (calls.plain_call(workload, arguments), models.bfloat16_call(arguments)):
        # Four products and the attention.
        assert len(models.Products(call).calls) == 5


@pytest.mark.hopper
@each_model
def test_twin_for_torch_compile_has_the_examples_recipe(workload):
    *inputs, plain = arguments = small(Case("models", workload, 16)).arguments("cuda")
    twin = calls.tensors_in(inductor.fp8_twin(workload.operator, plain)(*inputs))
    for ours, theirs in zip(calls.results_of(workload, arguments), twin, strict=True):
        assert relative_error(theirs, ours) < models.MODELS[workload.operator].error_bound


def made_up_results(ours, floor, peer):
    results = Results("a made-up device", [])
    for case in all_cases():
        record = Record(case.suite, case.name, case.rows, case.workload.width)
        record.us = {OURS: ours, FLOOR: floor} | ({"torch.compile": peer} if peer else {})
        record.us |= {FP8_PRODUCTS: 30} if case.suite == "models" else {}
        if case.suite != "host":
            results.add(record)
    return results


def test_summary_stays_short():
    assert len(summarize(made_up_results(100, 80, 50))) < MAX_CHARACTERS + 30


def test_merging_replaces_our_time_and_keeps_the_peers(tmp_path):
    made_up_results(100, 96, 400).save(tmp_path / "first.json")
    merged = Results.load(tmp_path / "first.json")
    merged.merge(made_up_results(90, 95, None))
    assert merged.suite("table")[0].us == {OURS: 90, FLOOR: 95, "torch.compile": 400}
    with pytest.raises(SystemExit, match="another device"):
        merged.merge(Results("another device", []))


def test_report_fills_every_marked_section(tmp_path):
    for page in PAGES[1:]:
        (tmp_path / page).parent.mkdir()
        emptied = re.sub(r"(?s)(<!-- [\w-]+ -->\n).*?(<!-- /)", r"\1\2", (REPOSITORY / page).read_text())
        (tmp_path / page).write_text(emptied)
    (tmp_path / "README.md").write_text("before\n<!-- headline -->\nstale\n<!-- /headline -->\nafter\n")
    for name in ("h100.json", "cpu.json"):
        made_up_results(100, 80, 50).save(tmp_path / name)
    write_report(tmp_path, tmp_path)
    text = "".join((tmp_path / page).read_text() for page in PAGES[1:])
    assert "NVFP4 (torch.compile, 2.00x)" in text
    assert "| DiT block | 4608 | 70.0 | 20.0 | - |" in text
    assert "-->\n<!-- /" not in text
    assert (tmp_path / "docs" / CHART).exists()
    readme = (tmp_path / "README.md").read_text()
    assert "| NVFP4 | 7168 | 100 | 0.80 | 0.50 (torch.compile) |" in readme
    assert readme.startswith("before\n") and readme.endswith("after\n") and "stale" not in readme


def test_command_writes_results_and_does_not_overwrite_them(tmp_path):
    output = tmp_path / "cpu.json"
    command = [sys.executable, "-m", "benchmarks", "--suites", "cpu", "--match", "^tiles$", "--peers", "none"]
    command += ["--output", output]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    written = output.read_text()
    (record,) = json.loads(written)["records"]
    assert record["check"] == "ok" and record["us"][OURS] > 0
    again = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert again.returncode == 2 and "exists" in again.stderr and output.read_text() == written
