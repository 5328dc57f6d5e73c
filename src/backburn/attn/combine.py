"""Combine the results of shards: attention outputs by their softmax denominators, and gradients by addition.

`combine_outputs` is the PyTorch reference of the kernels in `common/combine.py`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.runtime.backends import BackendName, make_device_guard, should_use_triton

_LN2 = math.log(2)


class CombineStats(NamedTuple):
    """The [B, H, 2, Sq] softmax statistics of two outputs. Unlike the LSE, they stay accurate for very large scores."""

    accumulator: Tensor
    partial: Tensor
    scale_log2: float


def combine_outputs(partials: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the `(out, lse)` over all keys, given the `(out, lse)` over each of several disjoint subsets of the keys.

    A row that is fully masked in every subset has an output of 0, an LSE of -inf and no gradient.
    """
    partial_lses = torch.stack([lse for _, lse in partials])
    is_empty = (partial_lses == -torch.inf).all(0)
    partial_lses = partial_lses.masked_fill(is_empty, 0)  # avoids NaN in the softmax and in its gradient
    first_fraction, *other_fractions = partial_lses.softmax(0).masked_fill(is_empty, 0).mT[..., None].unbind()
    first_out, *other_outs = [out for out, _ in partials]
    out = first_out * first_fraction
    for other_out, fraction in zip(other_outs, other_fractions, strict=True):
        out = out.addcmul(other_out, fraction)
    return out, partial_lses.logsumexp(0).masked_fill(is_empty, -torch.inf)


def _convert_to_relative_lses(stats: CombineStats) -> tuple[Tensor, Tensor]:
    """Return the maximum of each row over both outputs, and their two LSEs relative to that maximum, stacked.

    Subtracting a common value does not change how the outputs combine, and keeps the row sums from being rounded away.
    """
    row_maxima, log2_sums = torch.stack([stats.accumulator, stats.partial]).unbind(3)
    is_empty = log2_sums == torch.inf
    row_max = row_maxima.masked_fill(is_empty, -torch.inf).amax(0).masked_fill(is_empty.all(0), 0)
    relative_lses = ((row_maxima - row_max) * stats.scale_log2 + log2_sums) * _LN2
    return row_max, relative_lses.masked_fill(is_empty, -torch.inf)


def _convert_to_stats(row_max: Tensor, relative_lse: Tensor) -> Tensor:
    log2_sum = (relative_lse / _LN2).masked_fill(relative_lse == -torch.inf, torch.inf)
    return torch.stack([row_max, log2_sum], 2)


def accumulate_partial(
    accumulator: Tensor, partial: Tensor, backend: BackendName | None, stats: CombineStats | None = None
) -> None:
    """Add `partial` to the [B, S, H, D] `accumulator` in place.

    With `stats`, both tensors are attention outputs, and they are combined into `accumulator` and `stats.accumulator`.
    """
    if accumulator.numel() and should_use_triton(backend, accumulator.device, accumulator.dtype):
        from backburn.attn.common.combine import launch_accumulate  # imports Triton

        with make_device_guard(accumulator):
            if stats is None:
                launch_accumulate(accumulator, partial)
            else:
                launch_accumulate(accumulator, partial, stats.accumulator, stats.partial, stats.scale_log2)
    elif stats is None:
        accumulator += partial
    else:
        row_max, (accumulator_lse, partial_lse) = _convert_to_relative_lses(stats)
        out, relative_lse = combine_outputs([(accumulator, accumulator_lse), (partial, partial_lse)])
        accumulator.copy_(out)
        stats.accumulator.copy_(_convert_to_stats(row_max, relative_lse))
