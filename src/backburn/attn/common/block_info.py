"""The blocks that a main loop iterates over: those that intersect the window and are non-empty in the block mask.

A kernel keeps one block of rows resident and streams blocks of the other dimension. The resident rows are queries,
or keys if `is_transposed`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from backburn.attn.common.params import KernelParams
from backburn.attn.common.window import WindowBounds, get_column_range, transpose_window
from backburn.masks.kernels.evaluate import (
    BlockIndexList,
    count_nonempty_before,
    get_block_index_list,
    get_nonempty_block,
)


class TileCoord(NamedTuple):
    """The position of the first score of a tile."""

    batch: tl.tensor
    head: tl.tensor
    q_start: tl.tensor
    kv_start: tl.tensor


class BlockRange(NamedTuple):
    """`iteration_count` consecutive non-empty blocks. Without a block mask, every block counts as non-empty."""

    start: tl.tensor  # the number of non-empty blocks before the range
    iteration_count: tl.tensor
    index_list: BlockIndexList  # unused without a block mask


@triton.jit
def count_blocks_before(index_list: BlockIndexList, block_index: tl.tensor, params: KernelParams) -> tl.tensor:
    """Return the number of non-empty blocks before `block_index`."""
    if params.mask.block_metadata is None:
        return block_index
    else:
        return count_nonempty_before(params.mask, index_list, block_index)


@triton.jit
def get_block_range(
    window: WindowBounds,
    head: tl.tensor,
    row_start: tl.tensor,
    params: KernelParams,
    resident_block_size: tl.constexpr,
    streamed_block_size: tl.constexpr,
    is_transposed: tl.constexpr,
) -> BlockRange:
    """Return the streamed blocks for the resident block at `row_start`. `window` always has queries as rows.

    The result is symmetric: a query block's range contains a key block exactly if that key block's range contains the
    query block. The ordered dQ reduction of the Hopper backward relies on this.
    """
    column_start, column_stop = get_column_range(
        transpose_window(window) if is_transposed else window, row_start, row_start + resident_block_size - 1
    )
    block_start = column_start // streamed_block_size
    block_stop = tl.where(column_start < column_stop, (column_stop - 1) // streamed_block_size + 1, block_start)
    index_list = BlockIndexList(0, 0)
    if params.mask.block_metadata is not None:
        # A resident block with an empty range may lie outside the block metadata.
        row = tl.where(column_start < column_stop, row_start, 0)
        index_list = get_block_index_list(params.mask, window.batch, head, row, streamed_block_size, is_transposed)
    start = count_blocks_before(index_list, block_start, params)
    stop = count_blocks_before(index_list, block_stop, params)
    return BlockRange(start, stop - start, index_list)


@triton.jit
def get_split_range(block_range: BlockRange, split_index: tl.tensor, num_splits: tl.tensor) -> BlockRange:
    """Return one of the `num_splits` split-KV ranges of `block_range`. The last ones may be shorter or empty."""
    blocks_per_split = tl.cdiv(block_range.iteration_count, num_splits)
    skipped_count = tl.minimum(split_index * blocks_per_split, block_range.iteration_count)
    start = block_range.start + skipped_count
    iteration_count = tl.minimum(blocks_per_split, block_range.iteration_count - skipped_count)
    return BlockRange(start, iteration_count, block_range.index_list)


@triton.jit
def get_block_index(block_range: BlockRange, iteration: tl.tensor, params: KernelParams) -> tl.tuple:
    """Return the block index of a main-loop iteration, and the flags of that block in the block mask.

    The indices descend, so that a causal query block starts on its diagonal.
    """
    ordinal = block_range.start + block_range.iteration_count - 1 - iteration
    if params.mask.block_metadata is None:
        return ordinal, 0
    else:
        return get_nonempty_block(params.mask, block_range.index_list, ordinal)
