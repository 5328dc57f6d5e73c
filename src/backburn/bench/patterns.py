"""The mask patterns of the benchmark: FlashMask's twelve mask families, short documents, and key padding.

Each factory takes `batch_size` and `seqlen`, and samples any random structure from torch's default CPU generator.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backburn import masks
from backburn.masks import Mask

MEAN_DOCUMENT_LENGTH = 2048
WINDOW_SIZE = 1024
GLOBAL_TOKEN_COUNT = 16
SHORT_DOCUMENT_LENGTH_RANGE = 400, 800
VISION_WINDOW_LENGTH = 64


class MaskPattern(NamedTuple):
    """One mask in the form that each implementation takes.

    `mask_mod` defines the whole mask. backburn gets the same mask as the intersection of `build_mask()`, `causal` and
    `window`.
    """

    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # FlexAttention's `(b, h, q_idx, kv_idx)`
    build_mask: Callable[[], Mask] | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    cu_seqlens: Tensor | None = None  # replaces `build_mask` if varlen attention can express the mask
    key_padding_mask: Tensor | None = None  # True for valid keys, if the mask is only key padding


class _Documents(NamedTuple):
    """The document that contains each token. Every field has the shape `[batch_size, seqlen]`."""

    ids: Tensor
    start: Tensor  # the position of the document's first token
    stop: Tensor  # the position after its last token
    positions: Tensor  # the position of the token itself

    def compute_cu_seqlens(self) -> Tensor:
        """Return the cumulative document lengths of the flattened batch."""
        offsets = (self.positions == self.start).flatten().nonzero()[:, 0]
        return torch.cat([offsets, offsets.new_tensor([self.ids.numel()])]).int()

    def compute_split_position(self, fraction: float) -> Tensor:
        """Return the position that follows the first `fraction` of each token's document."""
        return self.start + ((self.stop - self.start) * fraction).long()


def _make_positions(batch_size: int, seqlen: int) -> Tensor:
    return torch.arange(seqlen, device="cuda").repeat(batch_size, 1)


def _split_into_documents(boundaries: Tensor, seqlen: int) -> _Documents:
    """Start a document at each of the sorted positions in `boundaries`, which has a row for each sequence."""
    positions = _make_positions(len(boundaries), seqlen)
    ids = torch.searchsorted(boundaries.cuda(), positions, right=True)
    return _Documents(
        ids, start=torch.searchsorted(ids, ids), stop=torch.searchsorted(ids, ids, right=True), positions=positions
    )


def _sample_documents(batch_size: int, seqlen: int) -> _Documents:
    """Split each sequence into documents at uniformly random positions."""
    boundary_count = seqlen // MEAN_DOCUMENT_LENGTH - 1
    return _split_into_documents(torch.randint(1, seqlen, (batch_size, boundary_count)).sort().values, seqlen)


def _make_flashmask_builder(*row_bounds: Tensor, causal: bool) -> Callable[[], Mask]:
    """Return a function that builds a mask from the columns of FlashMask's `startend_row_indices`."""
    startend_row_indices = torch.stack(row_bounds, 2)[:, None].int()
    return lambda: masks.from_flashmask(startend_row_indices, causal)


def _make_full(batch_size: int, seqlen: int) -> MaskPattern:
    return MaskPattern(lambda b, h, q_idx, kv_idx: q_idx >= 0)


def _make_causal(batch_size: int, seqlen: int) -> MaskPattern:
    return MaskPattern(lambda b, h, q_idx, kv_idx: kv_idx <= q_idx, causal=True)


def _make_sliding_window(batch_size: int, seqlen: int) -> MaskPattern:
    return MaskPattern(
        lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx - kv_idx <= WINDOW_SIZE), window=(WINDOW_SIZE, 0)
    )


def _make_document_pattern(documents: _Documents, causal: bool) -> MaskPattern:
    ids = documents.ids.int()

    def is_unmasked(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        is_same_document = ids[b, q_idx] == ids[b, kv_idx]
        return (kv_idx <= q_idx) & is_same_document if causal else is_same_document

    return MaskPattern(is_unmasked, lambda: masks.documents(ids), causal, cu_seqlens=documents.compute_cu_seqlens())


def _make_causal_documents(batch_size: int, seqlen: int) -> MaskPattern:
    return _make_document_pattern(_sample_documents(batch_size, seqlen), causal=True)


def _make_documents(batch_size: int, seqlen: int) -> MaskPattern:
    return _make_document_pattern(_sample_documents(batch_size, seqlen), causal=False)


def _make_short_causal_documents(batch_size: int, seqlen: int) -> MaskPattern:
    """Documents of uniformly random lengths. The end of the sequence truncates the last one."""
    min_length, max_length = SHORT_DOCUMENT_LENGTH_RANGE
    lengths = torch.randint(min_length, max_length + 1, (batch_size, seqlen // min_length))
    return _make_document_pattern(_split_into_documents(lengths.cumsum(1), seqlen), causal=True)


def _make_vision_windows(batch_size: int, seqlen: int) -> MaskPattern:
    """The non-overlapping windows of a vision encoder, whose patches are ordered by window."""
    boundaries = torch.arange(VISION_WINDOW_LENGTH, seqlen, VISION_WINDOW_LENGTH).repeat(batch_size, 1)
    return _make_document_pattern(_split_into_documents(boundaries, seqlen), causal=False)


def _make_shared_prompt(batch_size: int, seqlen: int) -> MaskPattern:
    """The first half of each document is the prompt (branch 0), and two answers (1 and 2) take a quarter each."""
    documents = _sample_documents(batch_size, seqlen)
    ids = documents.ids.int()
    is_answer = documents.positions >= documents.compute_split_position(0.5)
    is_second_answer = documents.positions >= documents.compute_split_position(0.75)
    branches = is_answer.int() + is_second_answer.int()

    def is_unmasked(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        is_causal_in_document = (kv_idx <= q_idx) & (ids[b, q_idx] == ids[b, kv_idx])
        return is_causal_in_document & ((branches[b, kv_idx] == 0) | (branches[b, kv_idx] == branches[b, q_idx]))

    return MaskPattern(is_unmasked, lambda: masks.shared_prompt(ids, branches))


def _make_global_window(batch_size: int, seqlen: int) -> MaskPattern:
    def is_unmasked(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        is_global = (q_idx < GLOBAL_TOKEN_COUNT) | (kv_idx < GLOBAL_TOKEN_COUNT)
        return is_global | ((q_idx - kv_idx).abs() <= WINDOW_SIZE)

    return MaskPattern(
        is_unmasked, lambda: masks.global_window(GLOBAL_TOKEN_COUNT, WINDOW_SIZE, length=seqlen).to("cuda")
    )


def _make_causal_blockwise(batch_size: int, seqlen: int) -> MaskPattern:
    """Causal documents, of which the last one also attends to all the others."""
    documents = _sample_documents(batch_size, seqlen)
    ids = documents.ids.int()
    last_start = documents.start[:, -1].int()

    def is_unmasked(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx <= q_idx) & ((ids[b, q_idx] == ids[b, kv_idx]) | (q_idx >= last_start[b]))

    return MaskPattern(
        is_unmasked, _make_flashmask_builder(documents.stop, last_start[:, None].expand_as(ids), causal=True)
    )


def _make_prefix_documents(batch_size: int, seqlen: int) -> MaskPattern:
    """Causal documents, in which every token also attends to the first quarter of its document."""
    documents = _sample_documents(batch_size, seqlen)
    ids = documents.ids.int()
    is_prefix = documents.positions < documents.compute_split_position(0.25)
    first_unmasked_row = torch.where(is_prefix, documents.start, documents.positions)
    return MaskPattern(
        lambda b, h, q_idx, kv_idx: (ids[b, q_idx] == ids[b, kv_idx]) & ((kv_idx <= q_idx) | is_prefix[b, kv_idx]),
        _make_flashmask_builder(documents.stop, first_unmasked_row, causal=False),
    )


def _make_prefix_lm(batch_size: int, seqlen: int) -> MaskPattern:
    prefix_lengths = torch.randint(seqlen // 8, seqlen // 2, (batch_size,), dtype=torch.int32).cuda()
    return MaskPattern(
        lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) | (kv_idx < prefix_lengths[b]),
        lambda: masks.prefix_lm(prefix_lengths, length=seqlen),
    )


def _make_qk_sparse(batch_size: int, seqlen: int) -> MaskPattern:
    """Causal, with the seventh tenth of the queries and the fourth and eighth tenths of the keys masked."""
    masked_q_start = seqlen * 6 // 10
    masked_q_stop = seqlen * 7 // 10
    is_masked_key = _make_positions(batch_size, seqlen) * 10 // seqlen % 4 == 3

    def is_unmasked(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx <= q_idx) & ~is_masked_key[b, kv_idx] & ((q_idx < masked_q_start) | (q_idx >= masked_q_stop))

    masked_row_start = torch.where(is_masked_key, 0, masked_q_start)
    masked_row_stop = torch.where(is_masked_key, seqlen, masked_q_stop)
    return MaskPattern(is_unmasked, _make_flashmask_builder(masked_row_start, masked_row_stop, causal=True))


def _make_random_eviction(batch_size: int, seqlen: int) -> MaskPattern:
    """Each key is evicted from the KV cache at a random later position, so nearly every block is partially masked."""
    positions = _make_positions(batch_size, seqlen)
    eviction_positions = (positions + 1 + (seqlen - positions) * torch.rand(batch_size, seqlen).cuda()).int()
    return MaskPattern(
        lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx < eviction_positions[b, kv_idx]),
        _make_flashmask_builder(eviction_positions, causal=True),
    )


def _make_padding(batch_size: int, seqlen: int) -> MaskPattern:
    """Right padding that leaves between a quarter and all of the keys valid."""
    valid_lengths = torch.randint(seqlen // 4, seqlen + 1, (batch_size, 1)).cuda()
    is_valid = _make_positions(batch_size, seqlen) < valid_lengths
    return MaskPattern(
        lambda b, h, q_idx, kv_idx: is_valid[b, kv_idx], lambda: masks.key_padding(is_valid), key_padding_mask=is_valid
    )


# The keys are part of the case names. `causal` and `window` express the first three families without a `Mask`.
_FAMILIES_WITHOUT_MASK = {"full": _make_full, "causal": _make_causal, "sliding_window": _make_sliding_window}
FAMILIES_WITH_MASK = {
    "causal_documents": _make_causal_documents,
    "documents": _make_documents,
    "shared_prompt": _make_shared_prompt,
    "global_window": _make_global_window,
    "causal_blockwise": _make_causal_blockwise,
    "prefix_documents": _make_prefix_documents,
    "prefix_lm": _make_prefix_lm,
    "qk_sparse": _make_qk_sparse,
    "random_eviction": _make_random_eviction,
}
FAMILIES = _FAMILIES_WITHOUT_MASK | FAMILIES_WITH_MASK
PATTERN_FACTORIES = FAMILIES | {
    "short_causal_documents": _make_short_causal_documents,
    "vision_windows": _make_vision_windows,
    "padding": _make_padding,
}
