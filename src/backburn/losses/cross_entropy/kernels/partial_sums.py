"""The online softmax of a loss: sums over part of a row, relative to the maximum of that part."""

from typing import NamedTuple

import triton
import triton.language as tl

from backburn.losses.cross_entropy.kernels.scores import MIN_EXPONENT, LossParams
from backburn.primitives.online_softmax import NEG_INF, get_safe_row_max


class PartialSums(NamedTuple):
    """An exponent is `(score - max_score) * score_scale_log2`. The terms of each sum have one sign, so none cancels."""

    max_score: tl.tensor
    exponential_sum: tl.tensor
    weighted_exponent_sum: tl.tensor  # of `exponential * exponent`, for the entropy
    exponent_sum: tl.tensor  # for label smoothing
    count: tl.tensor  # the number of finite terms in `exponent_sum`


@triton.jit
def make_empty_sums(size: tl.constexpr) -> PartialSums:
    zeros = tl.zeros([size], tl.float32)
    return PartialSums(tl.full([size], NEG_INF, tl.float32), zeros, zeros, zeros, zeros)


@triton.jit
def rescale_sums(sums: PartialSums, max_score: tl.tensor, parameters: LossParams, config: tl.constexpr) -> PartialSums:
    """Return `sums` relative to `max_score`, which is at least `sums.max_score`."""
    shift = (sums.max_score - get_safe_row_max(max_score)) * parameters.score_scale_log2
    factor = tl.exp2(shift)
    weighted_exponent_sum = sums.weighted_exponent_sum
    exponent_sum = sums.exponent_sum
    if config.has_entropy:
        weighted_exponent_sum += sums.exponential_sum * tl.maximum(shift, MIN_EXPONENT)
        weighted_exponent_sum *= factor
    if config.has_label_smoothing:
        exponent_sum += tl.where(sums.count > 0, sums.count * shift, 0.0)
    return PartialSums(max_score, sums.exponential_sum * factor, weighted_exponent_sum, exponent_sum, sums.count)


@triton.jit
def accumulate_scores(
    sums: PartialSums, scores: tl.tensor, is_included: tl.tensor, parameters: LossParams, config: tl.constexpr
) -> PartialSums:
    """Add the included elements of each row of the 2-D `scores` to the corresponding element of `sums`."""
    scores = tl.where(is_included, scores, NEG_INF)
    max_score = tl.maximum(sums.max_score, tl.max(scores, 1))
    _, exponential_sum, weighted_exponent_sum, exponent_sum, count = rescale_sums(sums, max_score, parameters, config)
    exponents = (scores - get_safe_row_max(max_score)[:, None]) * parameters.score_scale_log2
    exponentials = tl.exp2(exponents)
    exponential_sum += tl.sum(exponentials, 1)
    if config.has_entropy:
        weighted_exponent_sum += tl.sum(exponentials * tl.maximum(exponents, MIN_EXPONENT), 1)
    if config.has_label_smoothing:
        exponent_sum += tl.sum(tl.where(is_included, exponents, 0.0), 1)
        # A sum of `is_included` alone would get another layout than the scores, and need shuffles.
        count += tl.sum(tl.where(scores > NEG_INF, 1.0, 0.0), 1)
    return PartialSums(max_score, exponential_sum, weighted_exponent_sum, exponent_sum, count)


@triton.jit
def combine_sums(sums: PartialSums, parameters: LossParams, config: tl.constexpr) -> PartialSums:
    """Reduce `sums` over their last dimension."""
    max_score = tl.max(sums.max_score, -1)
    _, exponential_sum, weighted_exponent_sum, exponent_sum, count = rescale_sums(
        sums, tl.expand_dims(max_score, -1), parameters, config
    )
    return PartialSums(
        max_score,
        tl.sum(exponential_sum, -1),
        tl.sum(weighted_exponent_sum, -1),
        tl.sum(exponent_sum, -1),
        tl.sum(count, -1),
    )


@triton.jit
def store_sums(pointer: tl.tensor, sums: PartialSums, config: tl.constexpr) -> None:
    """Store the fields that `config` requires at consecutive addresses. The compiler eliminates the others."""
    tl.store(pointer, sums.max_score)
    tl.store(pointer + 1, sums.exponential_sum)
    if config.has_entropy:
        tl.store(pointer + 2, sums.weighted_exponent_sum)
    if config.has_label_smoothing:
        tl.store(pointer + 3, sums.exponent_sum)
        tl.store(pointer + 4, sums.count)


@triton.jit
def load_sums(pointers: tl.tensor, mask: tl.tensor, config: tl.constexpr) -> PartialSums:
    """Invert `store_sums`. The sums are empty where `mask` is False."""
    return PartialSums(
        tl.load(pointers, mask, other=NEG_INF),
        tl.load(pointers + 1, mask, other=0.0),
        tl.load(pointers + 2, mask & config.has_entropy, other=0.0),
        tl.load(pointers + 3, mask & config.has_label_smoothing, other=0.0),
        tl.load(pointers + 4, mask & config.has_label_smoothing, other=0.0),
    )
