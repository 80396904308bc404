"""The methods `fp8` and `mxfp8`, of DeepSeek, Qwen and transformers."""

from quantops.checkpoints.elements import E8M0, FP4, eight_bit, mxfp4
from quantops.checkpoints.stored import Config, Reading, StoredWeight
from quantops.checkpoints.tiles import infer_tile

# All of them multiply, despite the first one's name.
_SCALE_KEYS = (".weight_scale_inv", ".scale", ".weight_scale", ".qscale_weight")


def read(stored: StoredWeight, config: Config) -> Reading:
    q, scale = stored.codes(), stored[stored.first_key(*_SCALE_KEYS)]
    # The blocks are those of the FP8 layers. DeepSeek-V4's experts are MXFP4, typed as int8.
    if q.dtype in FP4 and scale.dtype in E8M0:
        return mxfp4(q, scale)
    default = (1, 32) if config.get("quant_method") == "mxfp8" else None
    rows, cols = config.get("weight_block_size") or default or infer_tile(q, scale)
    return eight_bit(q, scale, (rows, cols))
