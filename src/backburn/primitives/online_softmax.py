"""The online softmax, which processes a row one tile at a time and keeps a running maximum."""

import math

import triton
import triton.language as tl

NEG_INF = tl.constexpr(-math.inf)  # the score of a masked element


@triton.jit
def get_safe_row_max(row_max: tl.tensor) -> tl.tensor:
    """Return `row_max` with 0 for fully masked rows, so that subtracting it from -inf does not give NaN."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def update_online_softmax(scores: tl.tensor, row_max: tl.tensor, scale_log2: tl.tensor) -> tl.tuple:
    """Process one tile of `scores`, given the maximum `row_max` of the earlier tiles.

    Return the unnormalized probabilities relative to the new row maximum, that maximum, and the factor that rescales
    the sums of the earlier tiles. The maximum is subtracted before the multiplication by `scale_log2`, so the largest
    probability is exactly 1.
    """
    new_row_max = tl.maximum(row_max, tl.max(scores, 1))
    safe_row_max = get_safe_row_max(new_row_max)
    probs = tl.exp2((scores - safe_row_max[:, None]) * scale_log2)
    rescale = tl.exp2((row_max - safe_row_max) * scale_log2)
    return probs, new_row_max, rescale
