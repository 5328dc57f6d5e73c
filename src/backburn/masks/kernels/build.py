"""The kernels that pack a bool tensor into a bitmask, and that compute exact block metadata.

The metadata takes two launches. `classify_blocks_kernel` evaluates the rules on every score and writes the flags of
each mask block. `build_block_indices_kernel` then compacts each row and each column of flags into a block index list.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.masks import block_layout
from backburn.masks.block_layout import BlockMask
from backburn.masks.kernels.evaluate import (
    BLOCK_PARTIAL,
    BLOCK_SEGMENTED,
    MaskParams,
    apply_positional_rules,
    apply_segment_ids,
    get_index_list_offset,
    make_interval_bits,
    make_mask_params,
)
from backburn.masks.rules import QUERIES_PER_WORD
from backburn.runtime.backends import make_device_guard
from backburn.runtime.launch import KernelConfig, StridedTensor, launch_kernel, make_strided_tensor
from backburn.runtime.tensor_utils import cdiv

_MASK_BLOCK_SIZE = tl.constexpr(block_layout.MASK_BLOCK_SIZE)
_BLOCK_NONEMPTY = tl.constexpr(4)  # a third flag, which exists only between the two launches
_PACKED_KEYS_PER_PROGRAM = tl.constexpr(512)
_CLASSIFIED_BLOCKS_PER_PROGRAM = tl.constexpr(8)
_LISTED_BLOCKS_PER_ITERATION = tl.constexpr(128)


@triton.jit
def pack_bits_kernel(
    visible: StridedTensor, bitmask: StridedTensor, num_heads: tl.tensor, seqlen_q: tl.tensor, config: tl.constexpr
) -> None:
    """Write the mask words of 32 queries and `_PACKED_KEYS_PER_PROGRAM` keys."""
    # The kernel is specialized on the alignment of strides, so reading the length as a stride allows vectorized loads.
    seqlen_k = bitmask.strides[2]
    key_tile_count = tl.cdiv(seqlen_k, _PACKED_KEYS_PER_PROGRAM)
    word_row_count = tl.cdiv(seqlen_q, 32)
    program_index = tl.program_id(0).to(tl.int64)
    batch_head_index = program_index // key_tile_count // word_row_count
    word_row = program_index // key_tile_count % word_row_count
    kv_idx = program_index % key_tile_count * _PACKED_KEYS_PER_PROGRAM + tl.arange(0, _PACKED_KEYS_PER_PROGRAM)
    pointers = (
        visible.pointer
        + batch_head_index // num_heads * visible.strides[0]
        + batch_head_index % num_heads * visible.strides[1]
        + kv_idx * visible.strides[3]
    )
    mask_words = tl.zeros([_PACKED_KEYS_PER_PROGRAM], tl.int32)
    for bit in tl.static_range(32):
        q_idx = 32 * word_row + bit
        is_unmasked = tl.load(pointers + q_idx * visible.strides[2], mask=(kv_idx < seqlen_k) & (q_idx < seqlen_q)) != 0
        mask_words |= is_unmasked.to(tl.int32) << bit
    tl.store(bitmask.pointer + program_index // key_tile_count * seqlen_k + kv_idx, mask_words, mask=kv_idx < seqlen_k)


def launch_pack_bits(visible: Tensor) -> Tensor:
    """Convert a non-empty bool `[B, H, Sq, Sk]` with any strides to a `Rules.bitmask`."""
    batch_size, num_heads, seqlen_q, seqlen_k = visible.shape
    word_row_count = cdiv(seqlen_q, QUERIES_PER_WORD)
    bitmask = visible.new_empty(batch_size, num_heads, word_row_count, seqlen_k, dtype=torch.int32)
    grid_size = batch_size * num_heads * word_row_count * cdiv(seqlen_k, _PACKED_KEYS_PER_PROGRAM.value)
    with make_device_guard(visible):
        launch_kernel(
            pack_bits_kernel,
            grid_size,
            KernelConfig(),
            make_strided_tensor(visible.view(torch.uint8)),
            make_strided_tensor(bitmask),
            num_heads,
            seqlen_q,
        )
    return bitmask


@triton.jit
def _reduce_to_flag(mask_words: tl.tensor, flag: tl.constexpr) -> tl.tensor:
    """Return `flag` for each row of `mask_words` in which any bit is set, and 0 for the other rows."""
    return tl.max(tl.where(mask_words != 0, flag, 0), 1)


@triton.jit
def classify_blocks_kernel(
    mask: MaskParams,
    block_flags: tl.tensor,
    num_heads: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Write the flags of consecutive blocks in one column. `block_flags` is `[B * H, column_count, row_count]`."""
    row_count = mask.block_metadata.row_count
    column_count = mask.block_metadata.column_count
    log2_q_block_size, log2_kv_block_size = mask.log2_block_sizes
    programs_per_column = tl.cdiv(row_count, _CLASSIFIED_BLOCKS_PER_PROGRAM)
    flat_column = tl.program_id(0) // programs_per_column
    row_chunk = tl.program_id(0) % programs_per_column
    batch_head_index = flat_column // column_count
    kv_block = flat_column % column_count
    q_blocks = row_chunk * _CLASSIFIED_BLOCKS_PER_PROGRAM + tl.arange(0, _CLASSIFIED_BLOCKS_PER_PROGRAM)

    # Each accumulator is a bitwise OR of mask words, with one row for each block.
    unmasked_bits = tl.zeros([_CLASSIFIED_BLOCKS_PER_PROGRAM, _MASK_BLOCK_SIZE], tl.int32)
    masked_bits = unmasked_bits
    segment_masked_bits = unmasked_bits
    kv_block_start = kv_block << log2_kv_block_size
    kv_block_stop = tl.minimum((kv_block + 1) << log2_kv_block_size, seqlen_k)
    for kv_start in range(kv_block_start, kv_block_stop, _MASK_BLOCK_SIZE):
        kv_idx = kv_start + tl.arange(0, _MASK_BLOCK_SIZE)[None, :]
        for row_in_block in tl.range(0, tl.minimum(1 << log2_q_block_size, seqlen_q), 32, num_stages=1):
            q_start = (tl.minimum(q_blocks, row_count - 1)[:, None] << log2_q_block_size) + row_in_block
            in_bounds_bits = tl.where(kv_idx < seqlen_k, make_interval_bits(0, seqlen_q, q_start), 0)
            mask_words = apply_positional_rules(
                in_bounds_bits, mask, batch_head_index // num_heads, batch_head_index % num_heads, q_start, kv_idx
            )
            if mask.segment_ids is not None:  # noqa: SIM102 (this condition is evaluated at compile time)
                if tl.max(_reduce_to_flag(mask_words, 1)) != 0:
                    positional_words = mask_words
                    mask_words = apply_segment_ids(
                        mask_words, mask.segment_ids, batch_head_index // num_heads, q_start, kv_idx, 32
                    )
                    segment_masked_bits |= mask_words ^ positional_words
            unmasked_bits |= mask_words
            masked_bits |= mask_words ^ in_bounds_bits
    flags = (
        _reduce_to_flag(unmasked_bits, _BLOCK_NONEMPTY)
        | _reduce_to_flag(masked_bits, BLOCK_PARTIAL)
        | _reduce_to_flag(segment_masked_bits, BLOCK_SEGMENTED)
    )
    tl.store(block_flags + flat_column.to(tl.int64) * row_count + q_blocks, flags, mask=q_blocks < row_count)


@triton.jit
def _write_index_list(
    index_list: tl.tensor, block_flags: tl.tensor, flags_stride: tl.tensor, block_count: tl.tensor
) -> None:
    """Write the `block_count + 1` pairs of one block index list, by a prefix sum over `block_flags`."""
    nonempty_count = 0
    for first_block in range(0, block_count + 1, _LISTED_BLOCKS_PER_ITERATION):
        blocks = first_block + tl.arange(0, _LISTED_BLOCKS_PER_ITERATION)
        flags = tl.load(block_flags + blocks * flags_stride, mask=blocks < block_count, other=0).to(tl.int32)
        is_nonempty = flags // _BLOCK_NONEMPTY
        nonempty_before = nonempty_count + tl.cumsum(is_nonempty) - is_nonempty
        tl.store(index_list + 2 * blocks, 2 * nonempty_before + is_nonempty, mask=blocks <= block_count)
        # Empty blocks fill the list from its end, so that no element stays uninitialized.
        pair_index = tl.where(is_nonempty != 0, nonempty_before, block_count - (blocks - nonempty_before))
        tl.store(index_list + 2 * pair_index + 1, 4 * blocks + flags % _BLOCK_NONEMPTY, mask=blocks <= block_count)
        nonempty_count += tl.sum(is_nonempty)


@triton.jit
def build_block_indices_kernel(
    mask: MaskParams, block_flags: tl.tensor, num_heads: tl.tensor, config: tl.constexpr
) -> None:
    """Write one block index list. For each batch element and head, the row lists precede the column lists."""
    row_count = mask.block_metadata.row_count
    column_count = mask.block_metadata.column_count
    batch_head_index = tl.program_id(0) // (row_count + column_count)
    list_index = tl.program_id(0) % (row_count + column_count)
    block_flags += batch_head_index.to(tl.int64) * row_count * column_count
    if list_index < row_count:
        index_list = mask.block_metadata.pointer + get_index_list_offset(
            mask, batch_head_index // num_heads, batch_head_index % num_heads, list_index, is_transposed=False
        )
        _write_index_list(index_list, block_flags + list_index, row_count, column_count)
    else:
        index_list = mask.block_metadata.pointer + get_index_list_offset(
            mask,
            batch_head_index // num_heads,
            batch_head_index % num_heads,
            list_index - row_count,
            is_transposed=True,
        )
        _write_index_list(index_list, block_flags + (list_index - row_count) * row_count, 1, row_count)


def fill_block_metadata(block_mask: BlockMask) -> None:
    """Compute `block_mask.block_metadata` in place. The rules must be contiguous, and no dimension may be empty."""
    batch_size, num_heads, _ = block_mask.block_metadata.shape
    mask = make_mask_params(block_mask, num_heads)
    batch_head_count = batch_size * num_heads
    row_count = mask.block_metadata.row_count
    column_count = mask.block_metadata.column_count
    seqlen_q = block_mask.seqlen_q or 1  # one query represents all of them in a key-only mask
    block_flags = block_mask.block_metadata.new_empty(batch_head_count, column_count, row_count, dtype=torch.int8)
    config = KernelConfig()
    with make_device_guard(block_flags):
        grid_size = batch_head_count * column_count * cdiv(row_count, _CLASSIFIED_BLOCKS_PER_PROGRAM.value)
        launch_kernel(
            classify_blocks_kernel, grid_size, config, mask, block_flags, num_heads, seqlen_q, block_mask.seqlen_k
        )
        grid_size = batch_head_count * (row_count + column_count)
        launch_kernel(build_block_indices_kernel, grid_size, config, mask, block_flags, num_heads)
