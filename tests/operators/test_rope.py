"""Rotary embeddings, with and without the norm of each head."""

import itertools

import pytest
import torch

import quantops
from tests.support import data
from tests.support.asserts import assert_same_bytes, assert_same_results
from tests.support.calls import call, check
from tests.support.catalog import ROTARY
from tests.support.misuse import raises_naming

SIZES = (64, 80, 96, 128, 256, 512, 1024, 2, 6, 37, 129, 4100)
LENGTH = 11

each_dtype = pytest.mark.parametrize("dtype", data.FLOAT_DTYPES, ids=str)
each_operator = pytest.mark.parametrize("operator", ROTARY)
each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def rotation(operator, qkv, half=None, table_dtype=None, heads=(4, 2), **options):
    """A call on slices of `qkv`, with the halves of one cache for tables and a position for each token."""
    size, device = qkv.shape[-1], qkv.device
    half = size // 2 if half is None else half
    cache = data.noise((LENGTH, 2 * half), table_dtype or qkv.dtype, device, 1)
    positions = torch.arange(qkv.shape[:-2].numel(), device=device).view(qkv.shape[:-2]) * 7 % LENGTH
    given = {"cos": cache[:, :half], "sin": cache[:, half:], "positions": positions}
    if operator == "qk_norm_rope":
        q_weight, k_weight = (data.noise((size,), qkv.dtype, device, seed) for seed in (2, 3))
        given |= {"q_weight": q_weight, "k_weight": k_weight, "eps": 1e-6}
    return call(operator, qkv[..., : heads[0], :], qkv[..., heads[0] : sum(heads), :], **given | options)


def test_a_quarter_turn_worked_out_on_paper(device):
    x = torch.tensor([[1.0, 2, 3, 4, 5]], device=device)
    cos, sin = torch.tensor([[0.0, 1], [1, 0]], device=device)
    assert check("rope", x, x, cos, sin)[0].tolist() == [[-3, 2, 1, 4, 5]]
    assert check("rope", x, x, cos, sin, None, True)[1].tolist() == [[-2, 1, 3, 4, 5]]


@each_operator
@each_dtype
@each_pairing
def test_every_head_size_in_full_and_in_part(device, dtype, operator, interleaved):
    for size in SIZES:
        qkv = data.spiked((5, 8, size), dtype, device, size, share=1e-4)
        for half in {size // 2, size // 4, size // 8, min(size // 2, 3), 0}:
            for table_dtype in {dtype, torch.float32}:
                rotation(operator, qkv, half, table_dtype, interleaved=interleaved).check_out()


@each_operator
@each_pairing
@pytest.mark.parametrize("heads", [(8, 3), (32, 27)], ids=str)
def test_many_tokens(device, operator, interleaved, heads):
    """With the larger counts, a GPU thread takes four of a token's queries, or three of its keys."""
    qkv = data.noise((1031, sum(heads) + 3, 128), torch.bfloat16, device)
    rotation(operator, qkv, heads=heads, interleaved=interleaved).check()


@pytest.mark.parametrize("dtype", data.HALF_DTYPES, ids=str)
@each_pairing
def test_every_16_bit_value(device, dtype, interleaved):
    qkv = data.every_value(dtype, device).view(-1, 8, 128)
    for table_dtype in (dtype, torch.float32):
        rotation("rope", qkv, None, table_dtype, (6, 2), interleaved=interleaved).check()


@each_operator
@pytest.mark.parametrize("size", [128, 37])
def test_cos_and_sin_may_differ_in_dtype(device, operator, size):
    valid = rotation(operator, data.noise((5, 8, size), torch.bfloat16, device))
    for name in ("cos", "sin"):
        valid.replace(**{name: data.noise((LENGTH, size // 2), torch.float32, device)}).check()


@each_operator
@pytest.mark.parametrize("size", [128, 37])
def test_angles_and_positions_broadcast(device, operator, size):
    valid = rotation(operator, data.noise((2, 5, 8, size), torch.bfloat16, device))
    for tokens in ((), (1,), (5,), (1, 5), (2, 1), (2, 5)):
        cos, sin = (data.noise((*tokens, size // 2), torch.float32, device, seed) for seed in (1, 2))
        valid.replace(cos=cos, sin=sin, positions=None).check()
        positions = torch.arange(1, cos[..., 0].numel() + 1, device=device).view(tokens)
        valid.replace(positions=positions).check()
        valid.replace(positions=positions.int()).check()


@each_operator
@each_pairing
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_position_outside_the_table_spoils_exactly_its_rotated_columns(
    device, operator, interleaved, dtype
):
    limits = torch.iinfo(dtype)
    outside = [-1, LENGTH, limits.min, limits.max, 2**32 + 1 if dtype == torch.int64 else -LENGTH]
    positions = torch.tensor([0, LENGTH - 1, *outside], dtype=dtype, device=device)
    for size, half in ((128, 64), (128, 32), (37, 9)):
        qkv = data.noise((7, 8, size), torch.bfloat16, device)
        valid = rotation(operator, qkv, half, positions=positions, interleaved=interleaved)
        for result in valid.check():
            expected = torch.zeros_like(result, dtype=torch.bool)
            expected[2:, :, : 2 * half] = True
            assert torch.equal(result.isnan(), expected)
        valid.replace(cos=valid.arguments["cos"][:0], sin=valid.arguments["sin"][:0]).check()


@each_operator
@each_dtype
@each_pairing
def test_slices_of_a_qkv_buffer_in_place(device, dtype, operator, interleaved):
    for size, share in itertools.product(SIZES, (2, 4)):
        qkv = data.noise((2, 3, 8, size), dtype, device)
        valid = rotation(operator, qkv, size // share, interleaved=interleaved)
        expected = torch.cat([*valid.run(), qkv[..., 6:, :]], -2)
        valid.run_out(valid.args[:2])
        assert_same_bytes(qkv, expected, repr(valid))


@each_operator
def test_heads_before_tokens_in_memory(device, operator):
    qkv = data.noise((2, 8, 5, 128), torch.bfloat16, device).transpose(1, 2)
    valid = rotation(operator, qkv)
    expected = valid.check()
    valid.run_out(valid.args[:2])
    assert_same_results(valid.args[:2], expected)


@each_operator
def test_q_and_k_may_not_overwrite_each_other(device, operator):
    qkv = data.noise((5, 8, 128), torch.bfloat16, device)
    before, valid = qkv.clone(), rotation(operator, qkv, heads=(3, 3))
    q, k = valid.args[:2]
    for buffers in ((k, q), (k, torch.empty_like(k)), (torch.empty_like(q), q)):
        with raises_naming(operator, "q_out|k_out"):
            valid.run_out(buffers)
    assert_same_bytes(qkv, before)


@each_operator
@pytest.mark.parametrize("heads", [(0, 2), (4, 0), (0, 0), (1, 7)], ids=str)
def test_any_counts_of_heads(device, operator, heads):
    for size in (128, 37):
        valid = rotation(operator, data.noise((5, 8, size), torch.bfloat16, device), heads=heads)
        valid.check()
        valid.check_out()


@each_dtype
def test_the_norm_is_rms_norm_with_any_weights_and_offset(device, dtype):
    for size, offset, wide in itertools.product((64, 80, 128, 256, 37), (0.0, 1.0), ("", "q", "k", "qk")):
        weights = {f"{x}_weight": data.noise((size,), torch.float32, device, ord(x)) for x in wide}
        fused = rotation(
            "qk_norm_rope", data.noise((5, 8, size), dtype, device), weight_offset=offset, **weights
        )
        q, k = (norm.check()[0] for norm in fused.head_norms())
        assert_same_results(fused.run(), quantops.rope(q, k, *fused.args[5:9]), repr(fused))
