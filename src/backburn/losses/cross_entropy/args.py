"""The arguments and outputs of the cross-entropy operators and of their row functions."""

from typing import NamedTuple

from torch import Tensor

from backburn.losses.options import LossOptions, Reduction
from backburn.runtime.backends import BackendName

# The forward saves four statistics for each row: its maximum, its target's entry, the sum of the other entries'
# exponentials, and the mean distance from the maximum under the softmax. The backend defines their units.
STAT_COUNT = 4


class RowLosses(NamedTuple):
    """Contiguous tensors in the accumulation dtype."""

    loss: Tensor  # [rows]
    entropy: Tensor | None  # [rows]
    stats: Tensor  # [rows, STAT_COUNT]


class CrossEntropyArgs(NamedTuple):
    logits: Tensor  # [..., vocabulary size]
    target: Tensor  # int64, with the leading dimensions of `logits`
    options: LossOptions
    reduction: Reduction
    returns_entropy: bool
    backend: BackendName | None


class CrossEntropyOutputs(NamedTuple):
    loss: Tensor
    entropy: Tensor | None
    divisor: Tensor | None  # of a mean
    stats: Tensor


class CrossEntropySavedState(NamedTuple):
    args: CrossEntropyArgs
    divisor: Tensor | None
    stats: Tensor


class CrossEntropyBackwardArgs(NamedTuple):
    d_loss: Tensor | None
    d_entropy: Tensor | None
    saved: CrossEntropySavedState
