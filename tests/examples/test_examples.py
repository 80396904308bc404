"""The example programs, run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import decoder_layer, demo, dit_block, fp8_mlp, moe_layer

EXAMPLES = Path(demo.__file__).parent


def run(script, *options):
    command = [sys.executable, EXAMPLES / script, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_demo_sample_is_small():
    assert demo.SAMPLE.stat().st_size <= 1_000_000


def test_demo_steps_are_as_accurate_as_eager_torch(device):
    for step in demo.make_steps(130, device):
        ours, eager = (demo.relative_error(call(), step.exact) for call in (step.ours, step.eager))
        assert 0 < ours < min(0.12 if "NVFP4" in step.name else 0.03, 1.02 * eager), step.name


def test_demo_prints_a_line_for_each_step(device):
    finished = run("demo.py", "--rows", 16, "--device", device)
    assert finished.returncode == 0, finished.stderr
    assert sum(line.endswith("x") and "%" in line for line in finished.stdout.splitlines()) == 7


# 768 and 640 have 6 and 5 tile columns, so their scales need padding.
@pytest.mark.parametrize(("hidden", "intermediate"), [(512, 1024), (768, 640)])
@pytest.mark.parametrize("tokens", [1, 5, 16, 256])
def test_fp8_mlp_matches_float32(tokens, hidden, intermediate, device):
    torch.manual_seed(0)
    assert fp8_mlp.error_against_float32(tokens, hidden, intermediate, device) < fp8_mlp.ERROR_BOUND


@pytest.mark.cuda
def test_fp8_mlp_matches_float32_at_llama_size():
    torch.manual_seed(0)
    assert (
        fp8_mlp.error_against_float32(256, fp8_mlp.HIDDEN, fp8_mlp.INTERMEDIATE, "cuda") < fp8_mlp.ERROR_BOUND
    )


each_block = pytest.mark.parametrize(
    "example", [decoder_layer, dit_block], ids=lambda module: module.__name__
)


@each_block
@pytest.mark.parametrize(("batch", "tokens", "width"), [(1, 1, 256), (1, 5, 1024), (2, 33, 384)])
def test_block_matches_float32(example, batch, tokens, width, device):
    torch.manual_seed(0)
    assert example.error_against_float32(batch, tokens, width, device) < example.ERROR_BOUND


@pytest.mark.cuda
@each_block
def test_block_matches_float32_at_full_width(example):
    torch.manual_seed(0)
    assert example.error_against_float32(1, 256, example.WIDTH, "cuda") < example.ERROR_BOUND


@pytest.mark.parametrize("tokens", [1, 5])
def test_decoder_layer_with_nvfp4_weights_matches_float32(tokens, device):
    torch.manual_seed(0)
    error = decoder_layer.error_against_float32(2, tokens, 256, device, decoder_layer.Nvfp4Layer)
    assert error < decoder_layer.NVFP4_ERROR_BOUND


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 8, 2), (5, 3, 3), (70, 16, 4)])
def test_moe_layer_matches_float32(tokens, experts, top_k, device):
    torch.manual_seed(0)
    assert moe_layer.error_against_float32(tokens, experts, top_k, 512, 384, device) < fp8_mlp.ERROR_BOUND


def test_perplexity_names_a_missing_text(tmp_path):
    finished = run("perplexity.py", "--text", tmp_path / "absent.txt")
    assert finished.returncode == 1 and "absent.txt" in finished.stderr and "Traceback" not in finished.stderr


@pytest.mark.interop
def test_perplexity_and_divergence_rise_as_the_format_shrinks(tmp_path):
    formats = ("unquantized", "fp8", "nvfp4", "mxfp4-search-hadamard")
    finished = run("perplexity.py", "--tokens", 128, "--chart", tmp_path / "kl.svg", "--formats", *formats)
    assert finished.returncode == 0, finished.stderr
    rows = [line.strip("|").split("|") for line in finished.stdout.splitlines() if line.startswith("| `")]
    (plain, fp8, nvfp4, _), divergences, _, _, bits = zip(*(map(float, row[1:]) for row in rows), strict=True)
    assert fp8 == pytest.approx(plain, rel=0.1) and fp8 < nvfp4 < 3 * plain
    assert 0 == divergences[0] < divergences[1] < divergences[2] < divergences[3] < 1.5
    assert bits == pytest.approx((16, 8.27, 4.5, 4.25), abs=0.01)
    assert formats[-1] in (tmp_path / "kl.svg").read_text()


@pytest.mark.interop
def test_generate_prints_size_speed_and_text_before_and_after(device):
    finished = run("generate.py", "--tokens", 4, "--prompt", "The capital of France is", "--device", device)
    assert finished.returncode == 0, finished.stderr
    before, after = map(float, re.findall(r"([\d.]+) MB, [\d.]+ tokens a second", finished.stdout))
    assert after < 0.45 * before and finished.stdout.count("France is Paris") == 2


@pytest.mark.interop
def test_capture_reproduces_the_kept_sample(tmp_path):
    finished = run("capture_sample.py", tmp_path / "sample.pt")
    assert finished.returncode == 0, finished.stderr
    captured, kept = torch.load(tmp_path / "sample.pt"), torch.load(demo.SAMPLE)
    torch.testing.assert_close(captured, kept, rtol=1e-2, atol=1e-2)
