"""The constants and thresholds that define the dropout masks. `docs/dropout.md` has the full definition.

Attention dropout decides 32 scores at a time, as the bits of one *dropout word*: two queries that are 8 apart, by 16
keys. A word lies within one 16 x 16 block, which one warp holds whether or not the tile is transposed. Elementwise
dropout uses 16 bits of a Philox output for each element.
"""

import functools
import math
from typing import NamedTuple

PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)

# Each score compares a 44-bit random number with the threshold. The high 12 bits are independent for each score: it
# takes one bit from each of 12 random words, the bit planes. The low 32 bits decide only one comparison in 4,096, so
# the scores of a dropout word share them.
BIT_PLANE_COUNT = 12
LOW_BIT_COUNT = 32

ELEMENTS_PER_PHILOX_CALL = 8


class DropoutThreshold(NamedTuple):
    """A score is dropped if its random number is at most this threshold. All values are signed 32-bit integers."""

    low_bits: int
    bit_planes: tuple[int, ...]  # the high bits, least significant first, each broadcast over a word as 0 or -1


@functools.lru_cache(maxsize=64)
def get_attention_threshold(dropout_p: float) -> DropoutThreshold:
    """Return the threshold for `dropout_p` in (0, 1]. The drop probability exceeds `dropout_p` by less than 2**-44."""
    threshold = math.ceil(dropout_p * 2 ** (BIT_PLANE_COUNT + LOW_BIT_COUNT)) - 1
    signed_low_bits = (threshold + 2**31) % 2**32 - 2**31
    bit_planes = tuple(-(threshold >> (LOW_BIT_COUNT + plane) & 1) for plane in range(BIT_PLANE_COUNT))
    return DropoutThreshold(signed_low_bits, bit_planes)


def get_element_threshold(dropout_p: float) -> int:
    """Return the threshold of elementwise dropout, which drops an element whose 16 random bits are below it."""
    return round(dropout_p * 2**16)


def get_dropout_scale(dropout_p: float) -> float:
    """Return the factor for the elements that dropout keeps. `dropout_p == 1` keeps none, but needs a finite factor."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 1.0
