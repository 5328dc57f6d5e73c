"""Slice a mask to a range of queries and a range of keys, for sharded attention and context parallelism."""

import torch
from torch import Tensor

from backburn.masks.block_layout import BlockMask
from backburn.masks.build import build_block_mask, make_dense_rules, pack_bits
from backburn.masks.mask import Mask
from backburn.masks.rules import (
    MAX_POSITION,
    QUERIES_PER_WORD,
    Rules,
    evaluate_rules,
    get_batch_head_shape,
    get_rule_tensors,
    intersect_masks,
    select_keys,
    split_query_indices,
)
from backburn.runtime.backends import BackendName
from backburn.runtime.tensor_utils import cdiv


class MaskSlicer:
    """Slices one mask, and caches each slice with its block metadata."""

    def __init__(self, mask: Mask | None, device: torch.device, q_offset: int | Tensor = 0) -> None:
        """`q_offset` is the offset of the unsliced call. `slice_mask` accounts for where each slice starts."""
        self.rules = Rules() if mask is None else mask._get_rules(device, q_offset)
        self.device = device
        self._is_key_only = mask is None or mask._is_key_only
        self._block_masks: dict[tuple[object, ...], BlockMask] = {}

    def slice_mask(
        self, q_range: range, kv_range: range, padding: tuple[int, int], *, forced_backend: BackendName | None
    ) -> BlockMask | None:
        """Return the block mask for a call on `q_range` and `kv_range`, or None if that call needs no mask.

        `padding` is the number of padding rows before the call's queries and before its keys. Padding keys are masked.
        """
        q_padding, kv_padding = padding
        if not (get_rule_tensors(self.rules) or kv_padding) or not (q_range and kv_range):
            return None
        cache_key = q_range.start, q_range.stop, kv_range.start, kv_range.stop, q_padding, kv_padding, forced_backend
        if cache_key not in self._block_masks:
            q_range = range(q_range.start - q_padding, q_range.stop)
            kv_range = range(kv_range.start - kv_padding, kv_range.stop)
            rules = self._slice_rules(q_range, kv_range, forced_backend)
            if kv_padding:
                is_valid_key = torch.arange(len(kv_range), device=self.device) >= kv_padding
                rules = intersect_masks(rules, make_dense_rules(is_valid_key.view(1, 1, 1, -1), forced_backend))
            seqlen_q = None if self._is_key_only else len(q_range)
            self._block_masks[cache_key] = build_block_mask(rules, seqlen_q, len(kv_range), forced_backend)
        return self._block_masks[cache_key]

    def _slice_rules(self, q_range: range, kv_range: range, forced_backend: BackendName | None) -> Rules:
        """Return rules whose indices count from the starts of the ranges.

        Negative positions are padding, for which the result is unspecified.
        """
        masked_intervals, windows, segment_ids, bitmask = self.rules
        kv_idx = torch.arange(kv_range.start, kv_range.stop, device=self.device).clamp_(min=0)
        if masked_intervals is not None:
            masked_intervals = select_keys(masked_intervals, kv_idx)
            if not self._is_key_only:
                masked_intervals = (masked_intervals - q_range.start).clamp_(0, MAX_POSITION)
        if windows is not None:
            q_start, kv_start, left, right = windows.unbind(4)
            diagonal = kv_range.start - q_range.start
            bounds = [q_start - q_range.start, kv_start - kv_range.start, left + diagonal, right - diagonal]
            windows = torch.stack(bounds, 4).clamp_(-MAX_POSITION, MAX_POSITION)

        # Queries and keys index the same segment IDs, so those can be sliced only if both ranges have the same start.
        # A bitmask can be sliced only at a word boundary. Other rules of these kinds are evaluated into a new bitmask.
        unaligned_rules = Rules()
        if segment_ids is not None and q_range.start == kv_range.start >= 0:
            segment_ids = segment_ids[..., kv_range.start : max(q_range.stop, kv_range.stop)].contiguous()
        else:
            unaligned_rules = unaligned_rules._replace(segment_ids=segment_ids)
            segment_ids = None
        if bitmask is not None and q_range.start % QUERIES_PER_WORD == 0 and q_range.start >= 0:
            bitmask = select_keys(_select_word_rows(bitmask, q_range), kv_idx).contiguous()
        else:
            unaligned_rules = unaligned_rules._replace(bitmask=bitmask)
            bitmask = None
        return intersect_masks(
            Rules(masked_intervals, windows, segment_ids, bitmask),
            _convert_to_bitmask(unaligned_rules, q_range, kv_idx, forced_backend),
        )

    def find_unmasked_keys(self, q_range: range, seqlen_k: int) -> Tensor:
        """Return a bool `[seqlen_k]` that is True for each key to which a query in `q_range` may attend.

        The result is conservative: False means that the key is masked for all those queries, batch elements and heads.
        """
        rules = self.rules
        kv_idx = torch.arange(seqlen_k, device=self.device)
        is_unmasked = torch.ones(1, 1, seqlen_k, dtype=torch.bool, device=self.device)
        if rules.masked_intervals is not None:
            starts = rules.masked_intervals[..., 0::2]
            stops = rules.masked_intervals[..., 1::2]
            is_unmasked = is_unmasked & ~((starts <= q_range.start) & (stops >= q_range.stop)).any((2, 4))
        if rules.windows is not None:
            q_start, kv_start, left, right = rules.windows.unbind(4)
            is_in_window = (kv_idx >= q_range.start - left) & (kv_idx < q_range.stop + right)
            is_unmasked = is_unmasked & ((q_start > q_range.start) | (kv_idx < kv_start) | is_in_window).all(2)
        if rules.bitmask is not None:
            is_unmasked = is_unmasked & (_select_word_rows(rules.bitmask, q_range) != 0).any(2)
        return is_unmasked.any((0, 1))


def _select_word_rows(bitmask: Tensor, q_range: range) -> Tensor:
    """Return the rows of `bitmask` that contain a query in `q_range`."""
    return bitmask[:, :, q_range.start // QUERIES_PER_WORD : cdiv(q_range.stop, QUERIES_PER_WORD)]


def _convert_to_bitmask(rules: Rules, q_range: range, kv_idx: Tensor, forced_backend: BackendName | None) -> Rules:
    """Evaluate `rules` on `q_range` and `kv_idx` in chunks, and return the result as a bitmask rule."""
    if not get_rule_tensors(rules):
        return rules
    chunks = []
    for local_q_idx in split_query_indices(*get_batch_head_shape(rules), len(q_range), len(kv_idx), kv_idx.device):
        q_idx = (local_q_idx + q_range.start).clamp_(min=0)
        chunks.append(pack_bits(evaluate_rules(rules, q_idx, kv_idx), forced_backend))
    return Rules(bitmask=torch.cat(chunks, 2))
