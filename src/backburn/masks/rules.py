"""The four kinds of rule of which every mask consists, and their evaluation in PyTorch.

`kernels/evaluate.py` evaluates the same rules in device code.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.runtime.symbolic import is_statically_true

MAX_POSITION = 2**30  # greater than every position, so as a bound it means unbounded
QUERIES_PER_WORD = 32  # a mask word is an int32 that holds one bit for each of 32 consecutive queries of one key

# `split_query_indices` puts about this many scores in a chunk.
_CPU_CHUNK_SCORE_COUNT = 2**22
_GPU_CHUNK_SCORE_COUNT = 2**26


# Pickled masks refer to this class by module and name, and hold its fields by position.
class Rules(NamedTuple):
    """The components of a mask. Query `i` attends to key `j` unless one of them masks that score.

    Each tensor starts with the batch and head dimensions, and dimensions of size 1 are broadcast. `n` is the number of
    rules of that kind.

    Attributes:
        masked_intervals: int32 `[B, H, n, Sk, 4]`. Each `(a, b, c, d)` masks its key for the queries with
            `a <= i < b` or `c <= i < d`.
        windows: int32 `[B, 1, n, 1, 4]`. Each `(q_start, kv_start, left, right)` masks the scores with `i >= q_start`
            and `j >= kv_start`, unless `-left <= j - i <= right`. Windows apply to any sequence length, and they are
            the only rules that follow `q_offset`: see `shift_windows`.
        segment_ids: int64 `[B, 1, n, S]`. A key with a nonzero ID is masked for the queries with another ID.
        bitmask: int32 `[B, H, ceil(Sq / 32), Sk]`. Bit `i % 32` of word `i // 32` is set where the score is unmasked.
    """

    masked_intervals: Tensor | None = None
    windows: Tensor | None = None
    segment_ids: Tensor | None = None
    bitmask: Tensor | None = None


def get_rule_tensors(rules: Rules) -> list[Tensor]:
    """Return the fields of `rules` that are not None."""
    return [tensor for tensor in rules if tensor is not None]


def get_batch_head_shape(rules: Rules) -> tuple[int, int]:
    """Return the batch size and the number of heads to which the tensors of `rules` broadcast."""
    batch_size = 1
    num_heads = 1
    for tensor in get_rule_tensors(rules):
        batch_size = tensor.shape[0] if batch_size == 1 else batch_size
        num_heads = tensor.shape[1] if num_heads == 1 else num_heads
    return batch_size, num_heads


def make_masked_intervals(
    first_start: Tensor | int, first_stop: Tensor | int, second_start: Tensor | int = 0, second_stop: Tensor | int = 0
) -> Tensor:
    """Return one `Rules.masked_intervals` rule. The bounds are ints or integer `[B, H, Sk]` tensors, not all ints."""
    bounds = first_start, first_stop, second_start, second_stop
    prototype = next(bound for bound in bounds if isinstance(bound, Tensor))
    tensors = [
        bound.long() if isinstance(bound, Tensor) else prototype.new_full((), bound, dtype=torch.int64)
        for bound in bounds
    ]
    return torch.stack(torch.broadcast_tensors(*tensors), 3).clamp(0, MAX_POSITION).int()[:, :, None]


def repeat_heads(x: Tensor, num_heads: int) -> Tensor:
    """Return `x` with dimension 1 broadcastable to `num_heads`. Consecutive heads share an element, as in GQA."""
    return x if x.shape[1] in (1, num_heads) else x.repeat_interleave(num_heads // x.shape[1], 1)


def intersect_masks(first: Rules, second: Rules) -> Rules:
    """Return the rules that mask what either argument masks. One head count must divide the other."""
    num_heads = max(get_batch_head_shape(first)[1], get_batch_head_shape(second)[1])

    def collect_tensors(*tensors: Tensor | None) -> list[Tensor]:
        return [repeat_heads(tensor, num_heads) for tensor in tensors if tensor is not None]

    bitmasks = collect_tensors(first.bitmask, second.bitmask)
    return Rules(
        masked_intervals=_concat_rules(collect_tensors(first.masked_intervals, second.masked_intervals)),
        windows=_concat_rules(collect_tensors(first.windows, second.windows)),
        segment_ids=_concat_rules(collect_tensors(first.segment_ids, second.segment_ids)),
        bitmask=functools.reduce(torch.bitwise_and, bitmasks) if bitmasks else None,
    )


def _concat_rules(tensors: list[Tensor]) -> Tensor | None:
    """Concatenate rules of one kind along dimension 2, and broadcast the other dimensions."""
    if len(tensors) < 2:
        return tensors[0] if tensors else None
    batch_size, num_heads, _, *inner_shape = torch.broadcast_shapes(*(tensor[:, :, :1].shape for tensor in tensors))
    return torch.cat([tensor.expand(batch_size, num_heads, -1, *inner_shape) for tensor in tensors], 2)


def shift_windows(rules: Rules, q_offset: int | Tensor) -> Rules:
    """Return the rules for a call whose query `i` is at position `i + q_offset`, an int or an int64 `[B]`.

    `rules` must not have been shifted or sliced before.
    """
    if rules.windows is None or (not isinstance(q_offset, Tensor) and is_statically_true(q_offset == 0)):
        return rules
    offset = q_offset.view(-1, 1, 1, 1) if isinstance(q_offset, Tensor) else q_offset
    q_start, kv_start, left, right = rules.windows.long().unbind(4)
    # Only `prefix_lm` has unequal sides. It has no global queries, not even at negative positions.
    q_start = torch.where(left == right, q_start - offset, 0)
    windows = torch.stack(torch.broadcast_tensors(q_start, kv_start, left - offset, right + offset), 4)
    # A bound of `MAX_POSITION` stays unbounded at any offset.
    windows = windows.clamp(-MAX_POSITION, MAX_POSITION).where(rules.windows < MAX_POSITION, MAX_POSITION)
    return rules._replace(windows=windows.int())


def select_keys(rule_tensor: Tensor, kv_idx: Tensor) -> Tensor:
    """Index the key dimension of a field of `Rules`, unless that dimension is broadcast."""
    return rule_tensor if rule_tensor.shape[3] == 1 else rule_tensor[:, :, :, kv_idx]


def evaluate_rules(rules: Rules, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """Return a bool tensor, broadcastable to `[B, H, len(q_idx), len(kv_idx)]`, that is True for unmasked scores."""

    def unbind_bounds(rule_tensor: Tensor | None) -> list[tuple[Tensor, ...]]:
        if rule_tensor is None:
            return []
        return [rule.unbind(4) for rule in select_keys(rule_tensor, kv_idx).split(1, 2)]

    q_column = q_idx[:, None]
    is_unmasked = q_idx.new_ones((1, 1, 1, 1), dtype=torch.bool)
    for first_start, first_stop, second_start, second_stop in unbind_bounds(rules.masked_intervals):
        is_unmasked = is_unmasked & ((q_column < first_start) | (q_column >= first_stop))
        is_unmasked = is_unmasked & ((q_column < second_start) | (q_column >= second_stop))
    for q_start, kv_start, left, right in unbind_bounds(rules.windows):
        is_in_window = (kv_idx >= q_column - left) & (kv_idx <= q_column + right)
        is_unmasked = is_unmasked & ((q_column < q_start) | (kv_idx < kv_start) | is_in_window)
    if rules.segment_ids is not None:
        for segment_ids in rules.segment_ids.split(1, 2):
            kv_segment_ids = select_keys(segment_ids, kv_idx)
            is_unmasked = is_unmasked & ((kv_segment_ids == 0) | (kv_segment_ids == segment_ids[..., q_idx].mT))
    if rules.bitmask is not None:
        mask_words = select_keys(rules.bitmask[:, :, q_idx // QUERIES_PER_WORD], kv_idx)
        is_unmasked = is_unmasked & (mask_words >> (q_column % QUERIES_PER_WORD).int() & 1).bool()
    return is_unmasked


def split_query_indices(
    batch_size: int, num_heads: int, seqlen_q: int, seqlen_k: int, device: torch.device
) -> list[Tensor]:
    """Split `arange(seqlen_q)` into chunks of whole mask words, each small enough to evaluate all its scores."""
    chunk_score_count = _GPU_CHUNK_SCORE_COUNT if device.type == "cuda" else _CPU_CHUNK_SCORE_COUNT
    scores_per_word_row = max(1, QUERIES_PER_WORD * batch_size * num_heads * seqlen_k)
    chunk_size = QUERIES_PER_WORD * max(1, chunk_score_count // scores_per_word_row)
    return list(torch.arange(seqlen_q, dtype=torch.int32, device=device).split(chunk_size))
