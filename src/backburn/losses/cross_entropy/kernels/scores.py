"""The options of a loss as a kernel argument, and the transformation of logits into scores.

A score is `z / score_scale`, where `z` is the logit after `logit_scale` and the softcap. The kernels subtract the row's
maximum from the scores before they apply `score_scale`, so that the subtraction is exact for large logits too.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from backburn.losses.options import LossOptions
from backburn.primitives.activation import compute_tanh
from backburn.runtime.launch import Int64

_MIN_SCORE_SCALE = 2.0**-100  # a `score_scale` of 0 in float32 would turn a masked score into NaN
# The exponential of this is 0. As a lower bound, it keeps `exponential * exponent` at 0 for a logit of -inf.
MIN_EXPONENT = tl.constexpr(-1024.0)
LN_2 = tl.constexpr(math.log(2))


class LossParams(NamedTuple):
    vocabulary_size: int
    ignore_index: Int64
    prescale: float  # applies to the logits, before any softcap
    score_scale: float  # positive
    score_scale_log2: float
    logit_scale: float
    label_smoothing: float
    z_loss: float
    class_count: int  # of the whole vocabulary, if the logits are a shard


def make_loss_params(vocabulary_size: int, options: LossOptions) -> LossParams:
    logit_scale = options.logit_scale
    if options.softcap is not None:
        score_scale = options.softcap
    else:
        score_scale = abs(logit_scale) if abs(logit_scale) >= _MIN_SCORE_SCALE else 1.0
    return LossParams(
        vocabulary_size,
        Int64(options.ignore_index),
        prescale=logit_scale / score_scale,
        score_scale=score_scale,
        score_scale_log2=score_scale / LN_2.value,
        logit_scale=logit_scale,
        label_smoothing=options.label_smoothing,
        z_loss=options.z_loss,
        class_count=options.class_count or vocabulary_size,
    )


@triton.jit
def compute_scores(logits: tl.tensor, parameters: LossParams, config: tl.constexpr) -> tl.tensor:
    scores = logits.to(tl.float32) * parameters.prescale
    if config.has_softcap:
        scores = compute_tanh(scores, logits.dtype)
    return scores
