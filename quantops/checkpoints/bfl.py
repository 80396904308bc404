"""Black Forest Labs' files as diffusers reads them: ModelOpt's NVFP4, or FP8 with a scale for each row."""

from quantops.checkpoints import modelopt
from quantops.checkpoints.elements import PER_ROW, eight_bit
from quantops.checkpoints.stored import Config, Reading, StoredWeight


def read(stored: StoredWeight, config: Config) -> Reading:
    if ".weight_scale_2" in stored:
        return modelopt.read_nvfp4(stored, is_swizzled=False)
    return eight_bit(stored.codes(), stored[".weight_scale"], PER_ROW)
