"""AWQ's GEMM layout, whose int32 words hold the codes of eight adjacent outputs."""

from torch import Tensor

from quantops.checkpoints.integers import bytes_of, int4, nibbles_of
from quantops.checkpoints.stored import Config, Reading, StoredWeight, unsupported

# Which nibble of a word has each of its outputs.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def check(config: Config) -> None:
    # The other layouts use the same keys.
    layout = config.get("version") or config.get("format") or "gemm"
    layout = str(getattr(layout, "value", layout)).lower()
    if layout != "gemm" or config.get("backend") == "llm-awq":
        raise unsupported(f"AWQ's layout '{layout if layout != 'gemm' else 'llm-awq'}'")
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        raise unsupported(f"AWQ with {bits} bits")


def _unpacked(stored: StoredWeight, key: str) -> Tensor:
    nibbles = nibbles_of(bytes_of(stored[key], key[1:]))
    return nibbles.unflatten(1, (-1, 8))[..., _NIBBLES].flatten(1)


def read(stored: StoredWeight, config: Config) -> Reading:
    check(config)
    codes = _unpacked(stored, ".qweight")
    q = (codes[0::2] | codes[1::2] << 4).T.contiguous()
    scale, zero_point = stored[".scales"].T.contiguous(), _unpacked(stored, ".qzeros").T.contiguous()
    return int4(q, scale, config.get("group_size", config.get("q_group_size", 128)), zero_point)
