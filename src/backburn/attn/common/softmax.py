"""Compute the probabilities P from the scores S, and the score gradient dS from dP."""

import triton
import triton.language as tl

from backburn.attn.common.params import KernelParams


@triton.jit
def compute_probs(scores: tl.tensor, lse_log2: tl.tensor, params: KernelParams) -> tl.tensor:
    """Return `exp2(scores * scale_log2 - lse_log2)`, which takes one FMA and one exponential per score.

    `lse_log2` may include the scaled row maximum only if `can_fold_row_max`. Otherwise the caller must subtract the
    maximum from `scores` first.
    """
    return tl.exp2(scores * params.scale_log2 - lse_log2)


@triton.jit
def can_fold_row_max(row_max: tl.tensor, params: KernelParams) -> tl.tensor:
    """Return whether rounding `row_max * scale_log2` changes a probability by a relative error of 2**-15 at most."""
    return tl.abs(row_max * params.scale_log2) < 1024


@triton.jit
def compute_d_scores(
    probs: tl.tensor, probs_dropped: tl.tensor, d_probs: tl.tensor, delta: tl.tensor, params: KernelParams
) -> tl.tensor:
    """Return dS without the factor `scale * dropout_scale`, which the epilogue applies once to the accumulators."""
    if params.seed is None:
        return probs * (d_probs - delta)
    else:
        return probs_dropped * d_probs - probs * delta
