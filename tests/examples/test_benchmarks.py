"""The benchmark's cases, checks and reports, at sizes that take milliseconds."""

import functools
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import quantops
from benchmarks import beside, calls, formulas, networks, timing
from benchmarks.blocks import BLOCKS
from benchmarks.report import CHART, PAGES, write_report
from benchmarks.results import DIRECTORY, FLOOR, FP8_PRODUCTS, OURS, Record, Results
from benchmarks.suites import SUITES, large, models, whole
from benchmarks.summary import summarize
from benchmarks.workloads import Case
from tests.support.asserts import relative_error
from tests.support.convert import as_bits

REPOSITORY = Path(__file__).parents[2]
TABLE = SUITES["table"]


def small(case):
    """More than one band of 128 rows, and a width that keeps the case's alignment."""
    rows = 160 + case.rows % 2 if case.rows > 256 else case.rows
    return replace(case, rows=rows, workload=replace(case.workload, width=256 + case.workload.width % 256))


def each_case(*choices):
    """Each choice is a suite's name, then the numbers of rows to take from it, if not all."""
    return pytest.mark.parametrize(
        ("suite", "case"),
        [
            pytest.param(SUITES[name], small(case), id=f"{name}: {case.name}, {case.rows} rows")
            for name, *rows in choices
            for case in SUITES[name].cases
            if case.rows in (rows or [case.rows]) and "57344" not in case.name and "28672" not in case.name
        ],
    )


def benchmark(*options, module="benchmarks"):
    command = [sys.executable, "-m", module, *map(str, options)]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_cases_and_peers_have_distinct_names(suite):
    assert len({(case.name, case.rows) for case in suite.cases}) == len(suite.cases)
    assert len({peer.name for peer in suite.peers}) == len(suite.peers)


@each_case(
    ["cliffs"],
    ["cpu"],
    ["models"],
    ["experts"],
    ["fp4"],
    ["gates"],
    ["backward"],
    ["decode", 1],
    ["mlp", 16],
    ["linear", 8192],
    ["moe", 16],
)
def test_check_passes_right_results_and_fails_wrong_ones(suite, case, device):
    torch.manual_seed(0)
    arguments = case.arguments(device)
    check, results = suite.checker(case.workload, arguments), suite.run(case.workload, arguments)
    check(results)
    as_bits(results[0]).bitwise_not_()
    with pytest.raises(AssertionError):
        check(results)


@each_case(["backward"], ["linear", 64], ["cpu-moe"])
def test_torch_peers_do_the_same_work(suite, case, device):
    torch.manual_seed(0)
    arguments = case.arguments(device)
    ours = suite.run(case.workload, arguments)
    for peer in (peer for peer in suite.peers if peer.module == "torch"):
        # As in the peers' processes.
        with torch.no_grad():
            theirs = calls.tensors_in(peer.bind(case, arguments)())
        assert max(relative_error(*pair) for pair in zip(theirs, ours, strict=True)) < 0.02


@pytest.mark.parametrize(
    ("name", "quantities"),
    [
        ("decode", {"us", "us_after_gemm"}),
        ("backward", {"us", "peak_bytes"}),
        ("linear", {"us"}),
        ("moe", {"us"}),
    ],
)
def test_suite_measures_its_quantities(name, quantities, device, monkeypatch):
    if device == "cpu" and name == "backward":
        name, quantities = "cpu-backward", {"us"}
    suite = SUITES[name]
    monkeypatch.setattr(suite, "device", device)
    monkeypatch.setattr(timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 1e6)
    case = small(suite.cases[0])
    # The GPU's timer changes the current stream.
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        figures = suite.figures(timing.make_timer(device), case, functools.partial(suite.call, case.workload))
    assert figures.keys() == quantities and min(figures.values()) > 0


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("workload", large.WORKLOADS, ids=lambda workload: workload.name)
def test_plain_formula_does_the_operators_work(workload, rows):
    torch.manual_seed(0)
    arguments = Case(replace(workload, width=512), rows).arguments("cpu")
    plain = calls.tensors_in(workload.bind(getattr(formulas, workload.operator), arguments)())
    for ours, theirs in zip(TABLE.run(workload, arguments), plain, strict=True):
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
    arguments = Case(workload, 8).arguments("cpu")
    assert calls.read_bytes(workload, arguments) == read
    assert calls.live_bytes(workload, TABLE.run(workload, arguments)) == written


each_model = pytest.mark.parametrize("workload", [models.LAYER, models.DIT_BLOCK], ids=lambda w: w.name)


@each_model
def test_products_are_all_that_is_repeated(workload, device):
    arguments = small(Case(workload, 16)).arguments(device)
    for call in (SUITES["models"].call(workload, arguments), models.bfloat16_call(arguments)):
        # Four products and the attention.
        assert len(models.Products(call).calls) == 5


@pytest.mark.hopper
@each_model
def test_twin_for_torch_compile_has_the_examples_recipe(workload):
    *inputs, plain = arguments = small(Case(workload, 16)).arguments("cuda")
    twin = calls.tensors_in(models.fp8_twin(workload.operator, plain)(*inputs))
    for ours, theirs in zip(SUITES["models"].run(workload, arguments), twin, strict=True):
        assert relative_error(theirs, ours) < models.MODELS[workload.operator].error_bound


@pytest.mark.interop
@torch.no_grad()
def test_whole_models_are_quantized_and_fused_as_load_leaves_them(device):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_key_value_heads": 8,
        "vocab_size": 64,
    }
    experts = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    flux = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 32}
    for network, model in [
        (networks.FLUX, networks.flux(flux, device)),
        (networks.MOE, networks.language_model("qwen3_moe", sizes | experts, device)),
        (networks.DENSE, networks.language_model("qwen3", sizes, device)),
    ]:
        assert whole.quantize_and_fuse(network, model) == "ok"
    attention = model.model.layers[0].self_attn
    assert attention.fusion and attention.q_proj.global_scale == attention.v_proj.global_scale


def test_whole_summary_judges_the_targets():
    decode = Record("whole", whole.DECODE.name, 1, 0, us={OURS: 3000, "bfloat16": 9000})
    step = Record("whole", whole.STEP.name, 4608, 0, us={OURS: 80e3, "torchao": 90e3})
    assert verdicts("whole", decode, step) == ["MISSED", "met", "not measured", "not measured", "met"]


def made_up_results(ours, floor, peer):
    results = Results("a made-up device", [])
    for suite in SUITES.values():
        for case in suite.cases:
            record = Record(suite.name, case.name, case.rows, case.workload.width, us={FLOOR: floor})
            for who, time in {OURS: ours, **({"torch.compile": peer} if peer else {})}.items():
                record.add(who, {"us": time, "us_after_gemm": time + 3, "peak_bytes": time * 1e6})
            record.us |= {FP8_PRODUCTS: 30} if suite.name == "models" else {}
            results.add(record)
    return results


def verdicts(suite, *records):
    """The summary's first word on each target."""
    lines = SUITES[suite].summary(list(records))
    return [found[0] for line in lines if (found := re.match("met|MISSED|not measured", line))]


@pytest.mark.parametrize(
    ("name", "ours", "after_gemm", "expected"),
    [
        ("silu_and_mul", 1.1, 4.0, ["met", "not measured", "met"]),
        ("silu_and_mul", 1.2, 4.2, ["MISSED", "not measured", "MISSED"]),
        ("rms_norm", 1.2, 3.9, ["not measured", "met", "met"]),
        ("rms_norm", 1.3, 3.9, ["not measured", "MISSED", "met"]),
    ],
)
def test_decode_summary_judges_the_targets(name, ours, after_gemm, expected):
    record = Record("decode", name, 1, 7168)
    record.add(OURS, {"us": ours, "us_after_gemm": after_gemm})
    record.add("sglang", {"us": 1.0, "us_after_gemm": 4.0})
    assert verdicts("decode", record) == [*expected, "not measured"]
    record.us["torch.compile"] = 2.0
    assert verdicts("decode", record) == [*expected, "MISSED"]


def test_linear_and_backward_summaries_judge_the_targets():
    few = Record("linear", "nvfp4, 8 x 8", 16, 8, us={OURS: 10, "humming": 10.2, "bfloat16": 20})
    many = Record("linear", "nvfp4, 8 x 8", 512, 8, us={OURS: 30, "humming": 90, "bfloat16": 20})
    assert verdicts("linear", few, many) == ["MISSED", "met", "met", "MISSED"]
    norm = Record("backward", "rms_norm", 16384, 4096, us={OURS: 160, "eager": 400}, peak_bytes={OURS: 300e6})
    gelu = Record("backward", "gelu", 16384, 8192, us={OURS: 100, FLOOR: 85, "eager": 110})
    assert verdicts("backward", norm, gelu) == ["met", "MISSED", "met"]


@each_case(["moe", 16])
def test_grouped_gemm_does_the_experts_work(suite, case, device):
    torch.manual_seed(0)
    routed = case.arguments(device)
    (ours,) = suite.run(case.workload, routed)
    if ours.dim() == 3:
        ours = ours.flatten(0, 1)[routed.indices.flatten().argsort(stable=True)]
    assert relative_error(suite.peers[1].bind(case, routed)(), ours) < 0.02


def test_each_turn_of_one_token_reads_other_experts():
    routed = small(SUITES["moe"].cases[0]).arguments("cpu")
    assert sorted(torch.cat([turn.indices for turn in routed.turns()]).flatten().tolist()) == list(range(128))
    assert (routed.used_bytes, routed.operations) == (8 * (192 * (128 + 16) + 4), 2 * 8 * 192 * 256)


def test_moe_summaries_judge_the_targets():
    few = Record("moe", "experts", 16, 8, us={OURS: 10, "humming": 10.2, "bfloat16": 14})
    many = Record("moe", "experts", 4096, 8, us={OURS: 30, "humming": 20, "bfloat16": 46})
    assert verdicts("moe", few, many) == ["MISSED", "met", "MISSED"]
    assert verdicts("cpu-moe", few) + verdicts("cpu-moe", many) == ["MISSED", "met"]


def test_summary_covers_every_suite_and_names_failures():
    results = made_up_results(100, 80, 50)
    results.suite("linear")[0].errors["humming"] = "out of memory"
    summary = summarize(results)
    assert all(f"\n{name}" in summary for name in SUITES)
    assert summary.endswith("humming: out of memory")


def test_merging_replaces_our_time_and_keeps_the_peers(tmp_path):
    made_up_results(100, 96, 400).save(tmp_path / "first.json")
    merged = Results.load(tmp_path / "first.json")
    merged.merge(made_up_results(90, 95, None))
    merged.merge(Results(merged.device, [], {key: Record(*key, 0) for key in merged.records}))
    assert merged.suite("table")[0].us == {OURS: 90, FLOOR: 95, "torch.compile": 400}
    assert merged.suite("decode")[0].us_after_gemm == {OURS: 93, "torch.compile": 403}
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


def test_pages_show_the_stored_results(tmp_path):
    for page in PAGES:
        (tmp_path / page).parent.mkdir(exist_ok=True)
        shutil.copy(REPOSITORY / page, tmp_path / page)
    write_report(DIRECTORY, tmp_path)
    for page in PAGES:
        assert (tmp_path / page).read_text() == (REPOSITORY / page).read_text(), (
            "run python -m benchmarks.report"
        )


def test_command_times_a_peer_and_its_results_merge(tmp_path):
    output, merged = tmp_path / "run.json", tmp_path / "merged.json"
    options = ("--suites", "cpu-backward", "--match", "norm", "^RMS", "--output", output)
    assert benchmark(*options).returncode == 0
    written = output.read_text()
    (record,) = json.loads(written)["records"]
    assert record["check"] == "ok" and record["us"][OURS] > 0 and record["us"]["eager"] > 0
    again = benchmark(*options)
    assert again.returncode == 2 and "exists" in again.stderr and output.read_text() == written

    earlier = Results(json.loads(written)["device"], [])
    earlier.add(Record("cpu", "tiles", 2048, 7168, us={OURS: 1}))
    earlier.save(merged)
    assert benchmark(merged, output, module="benchmarks.results").returncode == 0
    assert [record.name for record in Results.load(merged).records.values()] == ["tiles", "rms_norm"]


def test_absent_peer_is_skipped_with_a_line(monkeypatch, capsys):
    from benchmarks.__main__ import _jobs

    monkeypatch.setitem(sys.modules, "humming", None)
    suite = SUITES["linear"]
    case = suite.find("nvfp4, 6144 x 4096", 1)
    jobs = _jobs({("linear", case.name, 1): (suite, case)}, ["humming", "bfloat16"])
    assert [job.peer for job in jobs] == ["bfloat16"]
    assert capsys.readouterr().out == "humming is not installed, so it is skipped\n"


def test_beside_reports_only_losses_that_repeat():
    ours = {
        "noisy": iter([12, 11, 10]),
        "slower": iter([11] * 5),
        "under 0.1 us": iter([1.09]),
        "under 3%": iter([102]),
        "new": iter([5]),
    }
    theirs = {"noisy": 10, "slower": 10, "under 0.1 us": 1, "under 3%": 100, "new": "no such format"}
    keys = [("table", name, 1) for name in ours]
    pairs = beside.compare(keys, lambda key: next(ours[key[1]]), lambda key: theirs[key[1]])
    assert [next(times, None) for times in ours.values()] == [None] * 5
    assert list(beside.summarize(pairs)) == [
        "4 workloads; this build's time / the other's is 1.052 in the geometric mean",
        " table: 4 workloads, 1.052",
        "1 are more than 3% and 0.1 us slower",
        " table: slower [1 rows]: 11.00 us against 10.00, +10.0%",
        "1 failed in the other build, first table: new [1 rows]: no such format",
    ]


def test_beside_times_the_build_in_the_folder(tmp_path):
    options = ("--suites", "cpu", "--match", "^tiles$", "--beside", tmp_path)
    refused = benchmark(*options)
    assert refused.returncode == 2 and "no built quantops" in refused.stderr

    # The same libraries, in a package whose process has a clock that runs fast.
    (tmp_path / "quantops").mkdir()
    for entry in Path(quantops.__file__).parent.iterdir():
        if entry.name not in ("__init__.py", "__pycache__"):
            (tmp_path / "quantops" / entry.name).symlink_to(entry)
    fast_clock = "import time\n_clock = time.perf_counter\ntime.perf_counter = lambda: 100 * _clock()\n"
    (tmp_path / "quantops" / "__init__.py").write_text(Path(quantops.__file__).read_text() + fast_clock)
    done = benchmark(*options)
    assert done.returncode == 0, done.stderr
    assert f"the other build is {tmp_path / 'quantops'}" in done.stdout
    assert float(re.search(r"1 workloads; .* is (\S+)", done.stdout)[1]) < 0.2
