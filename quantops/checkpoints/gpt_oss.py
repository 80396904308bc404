"""gpt-oss's MXFP4, where each group's 16 bytes are a dimension of their own."""

from quantops.checkpoints.elements import mxfp4
from quantops.checkpoints.stored import Config, Reading, StoredWeight, Unreadable


def read(stored: StoredWeight, config: Config) -> Reading:
    blocks = stored.codes("_blocks")
    if blocks.dim() < 3 or blocks.shape[-1] != 16:
        raise Unreadable("needs _blocks of [..., rows, groups, 16]")
    return mxfp4(blocks.flatten(-2), stored["_scales"])
