"""Block scales that a checkpoint stores in cuBLAS's swizzled order, under the key of ordinary ones."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_max_pool1d

from quantops.checkpoints.elements import FP8, tile_count
from quantops.checkpoints.stored import Unreadable

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SAMPLED_ROWS = 256
# A group's mean magnitude over its largest is above 0.5 for uniform noise, and 0.4 or less for normal noise.
_FULLEST_WITH_A_TAIL = 0.46


def _padded(rows: int, groups: int) -> tuple[int, int]:
    return 128 * tile_count(rows, 128), 4 * tile_count(groups, 4)


def unswizzle(scale: Tensor, rows: int, groups: int) -> Tensor:
    padded = _padded(rows, groups)
    if scale.shape != padded or scale.element_size() != 1:
        raise Unreadable(f"needs swizzled one-byte scales of {list(padded)}")
    blocks = scale.view(torch.uint8).reshape(padded[0] // 128, padded[1] // 4, 32, 4, 4)
    return blocks.permute(0, 3, 2, 1, 4).reshape(padded)[:rows, :groups].contiguous().view(scale.dtype)


def has_swizzled_shape(scale: Tensor, rows: int, groups: int) -> bool:
    return scale.element_size() == 1 and scale.shape == _padded(rows, groups)


def _magnitudes(q: Tensor) -> Tensor:
    if q.dtype in FP8:
        return q.float().abs()
    # A byte's two codes are in one group, so their order does not matter.
    pairs = q.view(torch.uint8).int()
    return torch.tensor(_E2M1, device=q.device)[torch.stack([pairs & 7, pairs >> 4 & 7], 2).flatten(1)]


def _correlation(magnitudes: Tensor, scale: Tensor) -> Tensor:
    """Between the logarithms of the groups' codes and scales, less their rows' and columns' means."""
    octaves = scale.float().log2() if scale.dtype == torch.float8_e4m3fn else scale.view(torch.uint8).float()
    logs = torch.stack([magnitudes.log2(), octaves])
    logs = logs.masked_fill(~logs.isfinite().all(0), torch.nan)
    logs = logs - logs.nanmean(2, keepdim=True)
    logs = (logs - logs.nanmean(1, keepdim=True)).nan_to_num()
    return torch.cosine_similarity(logs[0].flatten(), logs[1].flatten(), dim=0)


def may_be_swizzled(q: Tensor, scale: Tensor, groups: int) -> bool:
    """Whether the padding or the values speak for the swizzled order, or the values cannot speak at all.

    A group that got a larger scale than its neighbours got smaller codes in return, so the two correlate
    negatively in the right order, and not at all in the other. That takes a distribution with a tail, which
    the uniform noise of an untrained layer lacks. This is evidence for refusing only.
    """
    rows = q.shape[-2]
    if not has_swizzled_shape(scale, rows, groups):
        return False
    if scale.shape != (rows, groups):
        return True
    if q.dim() != 2 or q.is_meta or q.numel() == 0:
        return False
    sample, magnitudes = scale[:_SAMPLED_ROWS], _magnitudes(q[:_SAMPLED_ROWS])
    means, largest = adaptive_avg_pool1d(magnitudes, groups), adaptive_max_pool1d(magnitudes, groups)
    lead = _correlation(means, sample) - _correlation(means, unswizzle(sample, *sample.shape))
    # Trained weights give a lead of 0.45 or more, and chance gives about 1.4 / sqrt(n).
    if lead.abs() > max(0.15, 7 / sample.numel() ** 0.5):
        return bool(lead > 0)
    scale_bytes = scale.view(torch.uint8)
    order_matters = not torch.equal(scale_bytes, unswizzle(scale_bytes, rows, groups))
    return order_matters and bool(means.sum() > _FULLEST_WITH_A_TAIL * largest.sum())
