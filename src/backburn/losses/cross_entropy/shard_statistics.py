"""Merge the row statistics of logits that are sharded by vocabulary.

Each rank runs the usual forward on its shard. If another rank holds a token's target, class 0 of the shard is the
token's surrogate target. Two all-reduces of a few values per token then give the losses and the statistics of whole
rows, from which the usual backward computes each shard's gradient. The arithmetic here is in float64 and in nats.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from backburn.losses.cross_entropy.args import RowLosses
from backburn.losses.options import LossOptions

_SHARD_IGNORE_INDEX = -100  # the caller's could equal a class index within a shard
_MIN_TARGET_ENTRY = -1e30  # an entry of -inf marks a surrogate target


class VocabularyShard(NamedTuple):
    """This rank's range of the classes. The ranks of `groups`, one for each mesh dimension, hold the others."""

    start: int
    size: int
    class_count: int
    groups: "list[dist.ProcessGroup]"

    def contains_target(self, target: Tensor) -> Tensor:
        return (target >= self.start) & (target < self.start + self.size)

    def get_local_target(self, target: Tensor, options: LossOptions) -> Tensor:
        local_target = torch.where(self.contains_target(target), target - self.start, 0)
        return local_target.masked_fill_(target == options.ignore_index, _SHARD_IGNORE_INDEX)

    def get_backward_options(self, options: LossOptions) -> LossOptions:
        return options._replace(ignore_index=_SHARD_IGNORE_INDEX, class_count=self.class_count)

    def get_forward_options(self, options: LossOptions) -> LossOptions:
        """The local loss serves only label smoothing, for which a weight of 1 makes it `lse - mean(z)`."""
        label_smoothing = float(options.label_smoothing != 0)
        return self.get_backward_options(options)._replace(label_smoothing=label_smoothing, z_loss=0.0)

    def reduce_values(self, values: list[Tensor], op: "dist.ReduceOp.RedOpType") -> tuple[Tensor, ...]:
        stacked = torch.stack(values)
        for group in self.groups:
            dist.all_reduce(stacked, op, group)
        return stacked.unbind()


class _Statistics(NamedTuple):
    """The columns of `RowLosses.stats`. An offset is relative to `row_max`."""

    row_max: Tensor
    target_offset: Tensor
    other_sum: Tensor
    mean_offset: Tensor


def _get_score_scale(options: LossOptions) -> float:
    from backburn.losses.cross_entropy.kernels.scores import make_loss_params  # deferred, since it imports Triton

    return make_loss_params(1, options).score_scale


def _decode_statistics(stats: Tensor, options: LossOptions, uses_kernels: bool) -> _Statistics:
    row_max, target_entry, other_sum, mean_offset = stats.double().unbind(1)
    if not uses_kernels:
        return _Statistics(row_max, target_entry, other_sum, mean_offset)
    scale = _get_score_scale(options)
    return _Statistics(row_max * scale, (target_entry - row_max) * scale, other_sum, mean_offset * math.log(2))


def _encode_statistics(statistics: _Statistics, has_target: Tensor, options: LossOptions, uses_kernels: bool) -> Tensor:
    row_max, target_entry, other_sum, mean_offset = statistics
    other_sum = other_sum.where(has_target, other_sum + target_entry.exp())
    if uses_kernels:
        scale = _get_score_scale(options)
        target_entry = (row_max + target_entry) / scale
        row_max = row_max / scale
        mean_offset = mean_offset / math.log(2)
    target_entry = target_entry.clamp(min=_MIN_TARGET_ENTRY).where(has_target, -math.inf)
    return torch.stack([row_max, target_entry, other_sum, mean_offset], 1)


def _reduce_row_max(row_max: Tensor, target: Tensor, shard: VocabularyShard) -> Tensor:
    """The same all-reduce compares the targets, which differ if the ranks have split a batch among themselves."""
    targets = target.double()
    row_max, max_target, negated_min_target = shard.reduce_values([row_max, targets, -targets], dist.ReduceOp.MAX)
    is_replicated = (max_target == -negated_min_target).all()
    message = "target must be equal on all ranks that hold a shard of the vocabulary"
    if not target.is_cpu:
        torch._assert_async(is_replicated, message)
    elif not is_replicated:
        raise ValueError(f"{message}; split the batch only over the other mesh dimensions")
    return row_max


def merge_row_losses(
    local: RowLosses, target: Tensor, shard: VocabularyShard, options: LossOptions, uses_kernels: bool
) -> RowLosses:
    """Return the results of whole rows. `local` was computed with the local target and the forward options."""
    is_ignored = target == options.ignore_index
    has_target = shard.contains_target(target)
    local_max, local_target_offset, local_other_sum, local_mean_offset = _decode_statistics(
        local.stats, options, uses_kernels
    )
    row_max = _reduce_row_max(local_max, target, shard)
    shift = local_max - row_max
    is_masked = shift == -math.inf  # all logits of the shard are -inf, and its other statistics are NaN
    local_sum = local_other_sum + local_target_offset.exp()
    terms = [
        (local_other_sum.where(has_target, local_sum) * shift.exp()).masked_fill_(is_masked, 0),
        (local_target_offset + shift).masked_fill_(is_masked, -math.inf).where(has_target, 0),
    ]
    if local.entropy is not None:
        terms.append((local_sum * shift.exp() * (local_mean_offset + shift)).masked_fill_(is_masked, 0))
    if options.label_smoothing:
        terms.append((local_sum.log() - local.loss + shift).masked_fill_(is_masked, -math.inf) * shard.size)
    other_sum, target_offset, *optional_sums = shard.reduce_values(terms, dist.ReduceOp.SUM)

    log_sum = torch.log1p(other_sum + target_offset.expm1())
    loss = log_sum - target_offset
    if options.label_smoothing:
        uniform_loss = log_sum - optional_sums[-1] / shard.class_count
        loss = (1 - options.label_smoothing) * loss + options.label_smoothing * uniform_loss
    if options.z_loss:
        loss += options.z_loss * (row_max + log_sum).square()
    mean_offset = torch.zeros_like(loss) if local.entropy is None else optional_sums[0] / log_sum.exp()
    statistics = _Statistics(row_max, target_offset, other_sum, mean_offset)
    stats = _encode_statistics(statistics, has_target, options, uses_kernels)
    dtype = local.stats.dtype
    return RowLosses(
        loss.masked_fill_(is_ignored, 0).to(dtype),
        None if local.entropy is None else (log_sum - mean_offset).masked_fill_(is_ignored, 0).to(dtype),
        stats.masked_fill_(is_ignored[:, None], 0).to(dtype),
    )
