"""Count a mask's unmasked scores from its intervals, without evaluating each score."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.masks.rules import MAX_POSITION, Rules, evaluate_rules, get_batch_head_shape, split_query_indices


def compute_density(rules: Rules, seqlen_q: int, seqlen_k: int, causal: bool, device: torch.device) -> float:
    """Return the fraction of scores that are unmasked. `causal` aligns the last query with the last key."""
    if 0 in (seqlen_q, seqlen_k):
        return torch.nan
    kv_idx = torch.arange(seqlen_k, device=device)
    min_q_idx = kv_idx + (seqlen_q - seqlen_k) if causal else torch.zeros_like(kv_idx)
    has_full_bitmask = rules.bitmask is not None and rules.bitmask.shape[3] > 1
    has_several_segmentations = rules.segment_ids is not None and rules.segment_ids.shape[2] > 1
    if has_full_bitmask or has_several_segmentations:
        counts = sum(
            (evaluate_rules(rules, q_idx, kv_idx) & (q_idx[:, None] >= min_q_idx)).sum((2, 3))
            for q_idx in split_query_indices(*get_batch_head_shape(rules), seqlen_q, seqlen_k, device)
        )
    else:
        starts, stops = _find_unmasked_intervals(rules, min_q_idx, seqlen_q)
        counts = _count_queries_in_intervals(rules, starts, stops, seqlen_q)
    return (torch.as_tensor(counts).cpu().double().mean() / (seqlen_q * seqlen_k)).item()


def _find_unmasked_intervals(rules: Rules, min_q_idx: Tensor, seqlen_q: int) -> tuple[Tensor, Tensor]:
    """Return the starts and stops, `[B, H, Sk, n]`, of disjoint intervals of queries for each key.

    The intervals of key `j` hold the queries from `min_q_idx[j]` on that neither `rules.masked_intervals` nor
    `rules.windows` masks.
    """
    kv_idx = torch.arange(len(min_q_idx), device=min_q_idx.device)
    bounds = [torch.zeros_like(kv_idx), min_q_idx]  # alternately the start and the stop of a masked interval
    if rules.masked_intervals is not None:
        for rule in rules.masked_intervals.long().unbind(2):
            bounds += rule.unbind(3)
    if rules.windows is not None:
        for rule in rules.windows.long().unbind(2):
            q_start, kv_start, left, right = rule.unbind(3)
            q_start = torch.where(kv_idx < kv_start, MAX_POSITION, q_start)
            bounds += q_start, kv_idx - right  # the queries before the window
            bounds += q_start.maximum(kv_idx + left + 1), torch.full_like(kv_idx, MAX_POSITION)  # and after it
    shape = *get_batch_head_shape(rules), len(kv_idx)
    stacked_bounds = torch.stack([bound.expand(shape) for bound in bounds], 3).clamp(0, seqlen_q)
    # An unmasked interval runs from the largest stop so far to the start of the next masked interval.
    masked_starts, sort_indices = stacked_bounds[..., 0::2].sort(3)
    masked_stops = stacked_bounds[..., 1::2].gather(3, sort_indices).maximum(masked_starts)
    starts = masked_stops.cummax(3).values
    stops = F.pad(masked_starts[..., 1:], (0, 1), value=seqlen_q).maximum(starts)
    return starts, stops


def _count_queries_in_intervals(rules: Rules, starts: Tensor, stops: Tensor, seqlen_q: int) -> Tensor:
    """Return the number of unmasked scores in the intervals from `starts` to `stops`, as `[B, H]`.

    If they are set, `rules.bitmask` must have one column and `rules.segment_ids` one row.
    """
    q_idx = torch.arange(seqlen_q, device=starts.device)
    is_valid_query = evaluate_rules(Rules(bitmask=rules.bitmask), q_idx, q_idx.new_zeros(1))[..., 0]
    is_valid_query = is_valid_query.expand(*starts.shape[:2], seqlen_q)

    def count_matches(q_segments: Tensor | int, kv_segments: Tensor | int) -> Tensor:
        """Count the valid queries of each key's segment in its intervals, by binary search on (segment, index)."""
        sort_keys = torch.where(is_valid_query, q_segments * seqlen_q + q_idx, -1).sort(2).values
        start_indices = torch.searchsorted(sort_keys, (kv_segments * seqlen_q + starts).flatten(2))
        stop_indices = torch.searchsorted(sort_keys, (kv_segments * seqlen_q + stops).flatten(2))
        return (stop_indices - start_indices).view_as(starts).sum(3)

    counts = count_matches(0, 0)
    if rules.segment_ids is not None:
        segment_ids = rules.segment_ids[:, :, 0]
        segments = torch.searchsorted(segment_ids.sort(2).values, segment_ids)  # renumbered to be below the length
        counts = counts.where(segment_ids == 0, count_matches(segments, segments[..., None]))
    return counts.sum(2)
