"""FBGEMM's FP8, which has a scale for each row."""

from quantops.checkpoints.elements import PER_ROW, eight_bit
from quantops.checkpoints.stored import Config, Reading, StoredWeight


def read(stored: StoredWeight, config: Config) -> Reading:
    return eight_bit(stored.codes(), stored[".weight_scale"], PER_ROW)
