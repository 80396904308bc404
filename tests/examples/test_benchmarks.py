"""The benchmark's cases, checks and reports, at sizes that take milliseconds."""

import csv
import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import calls, checks, counters, formulas, targets, views, workloads
from benchmarks.cases import Case, all_cases
from benchmarks.report import CHART, write_report
from benchmarks.results import FLOOR, OURS, Record, Results
from benchmarks.summary import MAX_CHARACTERS, summarize
from tests.support.convert import as_bits

REPOSITORY = Path(__file__).parents[2]


def small(case):
    """More than one band of 128 rows, and a width that keeps the case's alignment."""
    rows = 160 + case.rows % 2 if case.rows > 256 else case.rows
    return replace(case, rows=rows, workload=replace(case.workload, width=256 + case.workload.width % 256))


def run(case, device):
    torch.manual_seed(0)
    arguments = case.arguments(device)
    return arguments, calls.results_of(case.workload, arguments)


CHECKED = [
    small(case)
    for case in all_cases()
    if case.suite in ("cliffs", "cpu") or (case.suite, case.rows) in (("decode", 1), ("mlp", 16))
]


def test_cases_have_distinct_names():
    keys = [(case.suite, case.name, case.rows) for case in all_cases()]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("case", CHECKED, ids=lambda case: f"{case.name}, {case.rows} rows")
def test_check_passes_right_results_and_fails_wrong_ones(case, device):
    arguments, results = run(case, device)
    checks.check(case.workload, arguments, results)
    as_bits(results[0]).bitwise_not_()
    with pytest.raises(AssertionError):
        checks.check(case.workload, arguments, results)


@pytest.mark.parametrize(
    "view", [*views.VIEWS, *views.SMALL_LAST_DIMENSIONS], ids=lambda view: view.workload.name
)
def test_views_are_checked_whole(view, device):
    # One image, or a few tokens.
    case = Case("views", view.workload, {256: 3136, 3136: 256}.get(view.workload.width, 36))
    arguments = case.arguments(device)
    check, results = checks.checker(case, arguments), calls.results_of(case.workload, arguments)
    check(results)
    as_bits(results[0]).bitwise_not_()
    with pytest.raises(AssertionError):
        check(results)


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("name", workloads.TABLE)
def test_plain_formula_does_the_operators_work(name, rows):
    workload = replace(workloads.TABLE[name], width=512)
    arguments, results = run(Case("table", workload, rows), "cpu")
    plain = calls.tensors_in(getattr(formulas, workload.operator)(*arguments))
    for ours, theirs in zip(results, plain, strict=True):
        assert (theirs.shape, theirs.nbytes) == (ours.shape, ours.nbytes)
        if ours.element_size() == 1:
            assert (as_bits(ours) == as_bits(theirs)).float().mean() > 0.99
        else:
            torch.testing.assert_close(theirs, ours, rtol=1e-2, atol=1e-5)


def made_up_results(ours, floor, peer):
    results = Results("a made-up device", [])
    for case in all_cases():
        record = Record(
            case.suite, case.name, case.rows, case.workload.width, case.floor_target, case.peer_target
        )
        record.us = {OURS: ours, FLOOR: floor} | ({"torch.compile": peer} if peer else {})
        if case.suite != "host":
            results.add(record)
    return results


@pytest.mark.parametrize(
    ("ours", "floor", "peer", "outcomes"),
    [(100, 96, 400, {True}), (100, 80, 50, {False}), (100, 96, None, {True, None})],
)
def test_first_target_is_met_missed_or_not_measured(ours, floor, peer, outcomes):
    judged = targets.TARGETS[0].judge(made_up_results(ours, floor, peer))
    assert {finding.met for _, finding in judged} == outcomes


def test_summary_stays_short():
    assert len(summarize(made_up_results(100, 80, 50))) < MAX_CHARACTERS + 30


def test_merging_replaces_our_time_and_keeps_the_peers(tmp_path):
    made_up_results(100, 96, 400).save(tmp_path / "first.json")
    merged = Results.load(tmp_path / "first.json")
    merged.merge(made_up_results(90, 95, None))
    assert merged.suite("table")[0].us == {OURS: 90, FLOOR: 95, "torch.compile": 400}
    with pytest.raises(SystemExit, match="another device"):
        merged.merge(Results("another device", []))


def test_counters_are_read_from_ncus_raw_page():
    header = ["thread Domain:Push/Pop_Range:PL_Type", "Kernel Name", *counters.METRICS.values()]
    numbers = ["105,792", "83.1", "64", "70.38", "61.5", "73,990,144", "35", "36.2"]
    launch = ['7  "<default domain>:NVFP4, width 512 [16384x512]:none:none" ', "void chunk_kernel<16>(T3)"]
    page = io.StringIO("==PROF== Connected\n")
    page.seek(0, io.SEEK_END)
    rows = [header, ["unit"] * len(header), launch + numbers, ["", "fill(int)", *numbers]]
    csv.writer(page, quoting=csv.QUOTE_ALL).writerows(rows)
    (parsed,) = counters.parse(page.getvalue())
    assert (parsed["case"], parsed["kernel"]) == ("NVFP4, width 512 [16384x512]", "chunk_kernel")
    assert (parsed["ns"], parsed["issue_percent"], parsed["waves"]) == (105792, 70.38, 36.2)


def test_report_fills_every_marked_section(tmp_path):
    (tmp_path / "docs").mkdir()
    page = Path(shutil.copy(REPOSITORY / "docs" / "performance.md", tmp_path / "docs"))
    (tmp_path / "README.md").write_text("before\n<!-- headline -->\nstale\n<!-- /headline -->\nafter\n")
    for name in ("h100.json", "cpu.json"):
        made_up_results(100, 80, 50).save(tmp_path / name)
    write_report(tmp_path, tmp_path)
    assert "NVFP4 (torch.compile, 2.00x)" in page.read_text()
    assert "-->\n<!-- /" not in page.read_text()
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
