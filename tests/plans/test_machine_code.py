"""The compiled kernels keep to their budget, and the specialised sm_90 ones to their registers."""

import importlib.metadata
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import quantops
from quantops import _info

BUDGETS = {"row-wise": 1000, "GEMM": 200, "backward": 60, "routing": 12}
# The bytes of stack that some kernels are allowed. Their threads hold 32 values in 64 registers.
FULL_ROWS = r"row_kernel<16, 2, "
KNOWN_SPILLS = {
    r"mma_kernel<\(Tile\)3, Dequantizer<F16": 8,
    r"mma_kernel<\(Tile\)[03], .*Int4Format": 16,
    r"chunk_kernel<16, true, .*Gated<.*Mxfp4Format": 8,
    FULL_ROWS + r".*Gated<": 16,
    FULL_ROWS + r".*RmsNorm<.*Static": 16,
    FULL_ROWS + r".*RmsNorm<.*Nvfp4Format": 40,
    FULL_ROWS + r"false, true, Dense, RmsNorm<BF16, DenseRows, false": 8,
    FULL_ROWS + r"false, false, Dense, RmsNorm<\w+, DenseRows, true": 16,
    FULL_ROWS + r"false, false, Dense, RmsNorm<\w+, DenseRows, true.*Static": 32,
    FULL_ROWS + r"false, true, Dense, RmsNorm<\w+, DenseRows, true": 32,
}


def cuobjdump():
    """From the toolkit, or from the test requirements."""
    return shutil.which("cuobjdump") or next(
        file.locate()
        for file in importlib.metadata.files("nvidia-cuda-cuobjdump")
        if file.name == "cuobjdump"
    )


@pytest.fixture(scope="module")
def resources():
    """The registers and the bytes of stack of each sm_90 kernel, by its name."""
    library = Path(quantops.library_path()).with_name("libquantops_kernels.so")
    usage = subprocess.check_output(
        [cuobjdump(), "--dump-resource-usage", "--gpu-architecture", "sm_90", library], text=True
    )
    kernels = re.findall(r"Function (\S*_kernel\S*):\s*REG:(\d+) STACK:(\d+)", usage)
    names = subprocess.check_output(
        ["c++filt", "--no-params"], input="\n".join(each[0] for each in kernels), text=True
    )
    pairs = zip(names.splitlines(), kernels, strict=True)
    return {re.sub(r"\w+::", "", name): (int(registers), int(stack)) for name, (_, registers, stack) in pairs}


def group_fp8(resources):
    return next(
        name for name in resources if re.match(r"chunk_kernel<.* Dense, Load<BF16.*<Fp8Format.* 128>", name)
    )


def new_spills(resources):
    def allowed(name):
        return max(
            (limit for pattern, limit in KNOWN_SPILLS.items() if re.match(pattern, name)),
            default=0,
        )

    is_general = re.compile(r"\b(Unaligned|AnyRows|GeneralNorm)\b|List<\w+,").search
    return {
        name: size for name, (_, size) in resources.items() if not is_general(name) and size > allowed(name)
    }


@pytest.mark.parametrize("family", _info.kernel_names())
def test_each_family_keeps_to_its_budget(family):
    assert 0 < len(_info.kernel_names()[family]) <= BUDGETS[family]


@pytest.mark.sm_90_code
def test_the_library_holds_the_catalog_and_no_more(resources):
    assert len(resources) == sum(map(len, _info.kernel_names().values()))


@pytest.mark.sm_90_code
def test_no_specialised_kernel_starts_to_spill(resources):
    assert new_spills(resources) == {}


@pytest.mark.sm_90_code
def test_a_new_spill_would_be_seen(resources):
    assert new_spills(resources | {group_fp8(resources): (64, 8)}).get(group_fp8(resources)) == 8


@pytest.mark.sm_90_code
def test_group_fp8_has_the_occupancy_that_its_block_size_was_chosen_for(resources):
    assert 32 < resources[group_fp8(resources)][0] <= 48


@pytest.mark.sm_90_code
def test_gated_activations_keep_to_six_blocks_on_a_multiprocessor(resources):
    is_stored = re.compile(
        r"chunk_kernel<.*<Dense>, Gated<BF16, DenseRows, List<(Silu|GeluTanh)> >, Store"
    ).match
    assert [32 < registers <= 40 for name, (registers, _) in resources.items() if is_stored(name)] == [
        True
    ] * 2
