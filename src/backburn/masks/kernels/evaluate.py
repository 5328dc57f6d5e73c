"""Device functions that evaluate a mask's rules and read its block metadata. Triton and Gluon kernels both call them.

Rules are evaluated on *mask words*. A mask word is an int32 for one key, in which bit `n` is set if the score of query
`q_start + n` is unmasked. So one integer operation applies a rule to 32 scores. `rules.py` defines the rules, and
`block_layout.py` defines the block index lists.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.masks import block_layout, rules
from backburn.masks.block_layout import BlockMask, get_block_count, get_log2_block_size
from backburn.runtime.launch import Int64, has_ptx

MAX_POSITION = tl.constexpr(rules.MAX_POSITION)
BLOCK_PARTIAL = tl.constexpr(block_layout.BLOCK_PARTIAL)
BLOCK_SEGMENTED = tl.constexpr(block_layout.BLOCK_SEGMENTED)


class MaskTensor(NamedTuple):
    """A contiguous `[B, H, row_count, column_count]` tensor. Intervals and windows have a last dimension of 4 too.

    Dimensions of size 1 are broadcast.
    """

    pointer: Tensor | tl.tensor
    batch_stride: Int64
    head_stride: Int64
    row_count: int
    column_count: int


class MaskParams(NamedTuple):
    """A `BlockMask` as a kernel argument. The first four fields are the fields of `Rules`."""

    masked_intervals: MaskTensor | None
    windows: MaskTensor | None
    segment_ids: MaskTensor | None
    bitmask: MaskTensor | None
    block_metadata: MaskTensor  # its `row_count` and `column_count` are numbers of mask blocks
    log2_block_sizes: tuple[int, int]  # along the queries and along the keys
    heads_per_mask_head: int


# Kernels test `mask.block_metadata is None`, since Triton 3.6 cannot compare a tuple that contains None with None.
NO_MASK = MaskParams._make([None] * len(MaskParams._fields))


class BlockIndexList(NamedTuple):
    """One block index list, for a kernel whose tiles may be smaller than the mask blocks."""

    offset: tl.tensor | int  # in elements, from `MaskParams.block_metadata.pointer`
    log2_tiles_per_block: tl.tensor | int


def _make_mask_tensor(tensor: Tensor, row_count: int, column_count: int) -> MaskTensor:
    batch_stride = tensor.stride(0) if tensor.shape[0] > 1 else 0
    head_stride = tensor.stride(1) if tensor.shape[1] > 1 else 0
    return MaskTensor(tensor, Int64(batch_stride), Int64(head_stride), row_count, column_count)


def make_mask_params(block_mask: BlockMask, num_heads: int) -> MaskParams:
    """Return the kernel argument for `block_mask`, in a call with `num_heads` query heads."""
    mask_rules, block_metadata, seqlen_q, seqlen_k = block_mask
    masked_intervals, windows, segment_ids, bitmask = (
        None if tensor is None else _make_mask_tensor(tensor, tensor.shape[2], tensor.shape[3]) for tensor in mask_rules
    )
    return MaskParams(
        masked_intervals=masked_intervals,
        windows=windows,
        segment_ids=segment_ids,
        bitmask=bitmask,
        block_metadata=_make_mask_tensor(block_metadata, get_block_count(seqlen_q), get_block_count(seqlen_k)),
        log2_block_sizes=(get_log2_block_size(seqlen_q), get_log2_block_size(seqlen_k)),
        heads_per_mask_head=num_heads // block_metadata.shape[1],
    )


@triton.jit
def _get_batch_head_offset(tensor: MaskTensor, mask: MaskParams, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = batch * tensor.batch_stride
    if tensor.head_stride != 0:  # most masks are broadcast over the heads, and so skip the slow division
        offset += head // mask.heads_per_mask_head * tensor.head_stride
    return offset


@triton.jit
def _get_pointers(
    tensor: MaskTensor,
    batch_head_offset: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    elements_per_column: tl.constexpr = 1,
) -> tl.tensor:
    """Return pointers into `tensor`. `column` is clamped to the last column, which also broadcasts a single one."""
    row_start = tensor.pointer + (
        batch_head_offset + tl.cast(row, tl.int64) * tensor.column_count * elements_per_column
    )
    return row_start + tl.minimum(column, tensor.column_count - 1) * elements_per_column


@triton.jit
def _make_suffix_bits(first_bit: tl.tensor) -> tl.tensor:
    """Return the word whose bits from `first_bit` upward are set. `first_bit` may be negative, or 32 or more."""
    first_bit = tl.maximum(first_bit, 0)
    if has_ptx():  # PTX defines shifts by 32 or more
        return tl.inline_asm_elementwise("shl.b32 $0, -1, $1;", "=r,r", [first_bit], tl.int32, is_pure=True, pack=1)
    else:
        return tl.where(first_bit < 32, -1 << (first_bit & 31), 0)


@triton.jit
def make_interval_bits(start: tl.tensor, stop: tl.tensor, q_start: tl.tensor) -> tl.tensor:
    """Return the mask word in which bit `n` is set if `start <= q_start + n < stop`."""
    return _make_suffix_bits(start - q_start) & ~_make_suffix_bits(stop - q_start)


@triton.jit
def apply_positional_rules(
    mask_words: tl.tensor, mask: MaskParams, batch: tl.tensor, head: tl.tensor, q_start: tl.tensor, kv_idx: tl.tensor
) -> tl.tensor:
    """Clear the bits of `mask_words` that the intervals, the windows or the bitmask mask.

    `q_start` must be a multiple of 16. If it is an odd multiple, only the low 16 bits of the result are valid.
    """
    if mask.masked_intervals is not None:
        batch_head_offset = _get_batch_head_offset(mask.masked_intervals, mask, batch, head)
        for rule_index in tl.range(mask.masked_intervals.row_count, num_stages=1):
            bounds = _get_pointers(mask.masked_intervals, batch_head_offset, rule_index, kv_idx, 4)
            mask_words &= ~make_interval_bits(tl.load(bounds), tl.load(bounds + 1), q_start)
            mask_words &= ~make_interval_bits(tl.load(bounds + 2), tl.load(bounds + 3), q_start)
    if mask.windows is not None:
        for rule_index in tl.range(mask.windows.row_count, num_stages=1):
            # The four bounds are the window's `q_start`, `kv_start`, `left` and `right`.
            bounds = _get_pointers(mask.windows, batch * mask.windows.batch_stride, rule_index, 0, 4)
            window_bits = make_interval_bits(kv_idx - tl.load(bounds + 3), kv_idx + tl.load(bounds + 2) + 1, q_start)
            is_global_key = kv_idx < tl.load(bounds + 1)
            global_query_bits = ~_make_suffix_bits(tl.load(bounds) - q_start)
            mask_words &= tl.where(is_global_key, -1, window_bits | global_query_bits)
    if mask.bitmask is not None:
        word_row = tl.minimum(q_start >> 5, mask.bitmask.row_count - 1)
        bitmask_offset = _get_batch_head_offset(mask.bitmask, mask, batch, head)
        mask_words &= tl.load(_get_pointers(mask.bitmask, bitmask_offset, word_row, kv_idx)) >> (q_start & 16)
    return mask_words


@triton.jit
def apply_segment_ids(
    mask_words: tl.tensor,
    segment_ids: MaskTensor,
    batch: tl.tensor,
    q_start: tl.tensor,
    kv_idx: tl.tensor,
    query_count: tl.constexpr,
) -> tl.tensor:
    """Clear the bits that `segment_ids` mask, among the low `query_count` bits of `mask_words`.

    This takes one comparison for each score, so attention calls it only for blocks with `BLOCK_SEGMENTED`.
    """
    batch_offset = batch * segment_ids.batch_stride
    for rule_index in range(segment_ids.row_count):
        kv_segment_id = tl.load(_get_pointers(segment_ids, batch_offset, rule_index, kv_idx))
        # The trip count is a run-time value, since the compiler would unroll a constant one.
        for bit in tl.range(tl.minimum(query_count, segment_ids.column_count), num_stages=1):
            q_segment_id = tl.load(_get_pointers(segment_ids, batch_offset, rule_index, q_start + bit))
            mask_words &= tl.where((kv_segment_id == 0) | (kv_segment_id == q_segment_id), -1, ~(1 << bit))
    return mask_words


@triton.jit
def apply_block_mask(
    mask_words: tl.tensor,
    mask: MaskParams,
    block_flags: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    q_start: tl.tensor,
    kv_idx: tl.tensor,
    query_count: tl.constexpr,
) -> tl.tensor:
    """Clear the masked bits among the low `query_count` bits of `mask_words`, in a block with `block_flags`."""
    mask_words = apply_positional_rules(mask_words, mask, batch, head, q_start, kv_idx)
    if mask.segment_ids is not None:  # noqa: SIM102 (this condition is evaluated at compile time)
        if block_flags & BLOCK_SEGMENTED != 0:
            mask_words = apply_segment_ids(mask_words, mask.segment_ids, batch, q_start, kv_idx, query_count)
    return mask_words


@triton.jit
def get_index_list_offset(
    mask: MaskParams, batch: tl.tensor, head: tl.tensor, block_index: tl.tensor, is_transposed: tl.constexpr
) -> tl.tensor:
    """Return the offset of the list for the row of blocks `block_index`, or for that column if `is_transposed`."""
    row_count = mask.block_metadata.row_count
    column_count = mask.block_metadata.column_count
    if is_transposed:
        pair_offset = row_count * (column_count + 1) + block_index * (row_count + 1)
    else:
        pair_offset = block_index * (column_count + 1)
    return _get_batch_head_offset(mask.block_metadata, mask, batch, head) + 2 * pair_offset


@triton.constexpr_function
def _get_log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def get_block_index_list(
    mask: MaskParams,
    batch: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    tile_size: tl.constexpr,
    is_transposed: tl.constexpr,
) -> BlockIndexList:
    """Return the list for the query at `position`, or for the key at `position` if `is_transposed`.

    The caller iterates over the other dimension in tiles of `tile_size`, which must divide `MASK_BLOCK_SIZE`.
    """
    if is_transposed:
        log2_streamed_size, log2_resident_size = mask.log2_block_sizes
    else:
        log2_resident_size, log2_streamed_size = mask.log2_block_sizes
    offset = get_index_list_offset(mask, batch, head, position >> log2_resident_size, is_transposed)
    return BlockIndexList(offset, log2_streamed_size - _get_log2(tile_size))


@triton.jit
def count_nonempty_before(mask: MaskParams, index_list: BlockIndexList, tile_index: tl.tensor) -> tl.tensor:
    """Return the number of tiles before `tile_index` that lie in non-empty blocks."""
    shift = index_list.log2_tiles_per_block
    prefix_count = tl.load(mask.block_metadata.pointer + index_list.offset + 2 * (tile_index >> shift)).to(tl.int32)
    # The second term counts the earlier tiles of the same block, if that block is non-empty.
    return (prefix_count >> 1 << shift) + (prefix_count & 1) * (tile_index & ((1 << shift) - 1))


@triton.jit
def get_nonempty_block(mask: MaskParams, index_list: BlockIndexList, ordinal: tl.tensor) -> tl.tuple:
    """Return the index of the tile that `ordinal` tiles of non-empty blocks precede, and the flags of its block."""
    shift = index_list.log2_tiles_per_block
    flagged_index = tl.load(mask.block_metadata.pointer + index_list.offset + 2 * (ordinal >> shift) + 1).to(tl.int32)
    tile_index = (flagged_index >> 2 << shift) | (ordinal & ((1 << shift) - 1))
    return tile_index, flagged_index & 3
