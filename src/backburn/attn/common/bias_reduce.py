"""Scheduling for the bias-gradient kernels, which sum dS over the batch indices and heads that share the bias.

A work tile keeps one tile of the gradient in registers and iterates over those (batch, head) pairs, which are numbered
by a *broadcast index*. Each iteration recomputes dS with two matmuls, so no buffer has the size of the score tensor.
Pairs for which the tile is fully masked are skipped.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from backburn.attn.common.block_info import TileCoord, count_blocks_before, get_block_range
from backburn.attn.common.params import KernelParams
from backburn.attn.common.window import get_window_bounds
from backburn.masks.kernels.evaluate import BLOCK_PARTIAL, BLOCK_SEGMENTED, get_nonempty_block
from backburn.runtime.launch import StridedTensor

HEADS_PER_BITMASK = tl.constexpr(32)


class BiasReduceParams(NamedTuple):
    """The sizes are those of the bias, so `batch_size` and `num_heads` are 1 if it is broadcast along them."""

    d_bias: StridedTensor  # [num_splits * batch_size * num_heads, seqlen_q, seqlen_k], with its first two strides
    batch_size: int
    num_heads: int
    seqlen_q: int
    broadcast_head_count: int  # the number of query heads per bias head
    broadcast_count: int  # the number of (batch, head) pairs per bias matrix
    broadcast_count_per_split: int
    work_tile_count: int


class BiasWorkTile(NamedTuple):
    """One tile of the gradient, and the range of broadcast indices to sum into it."""

    coord: TileCoord  # the position for broadcast index 0
    matrix_index: tl.tensor  # the index along the first dimension of `BiasReduceParams.d_bias`
    broadcast_start: tl.tensor
    broadcast_stop: tl.tensor


class HeadBitmasks(NamedTuple):
    """The state of one tile for `HEADS_PER_BITMASK` consecutive broadcast indices, with one bit for each index."""

    unmasked: tl.tensor  # the tile has an unmasked score
    partial: tl.tensor  # its mask block has the flag `BLOCK_PARTIAL`
    segmented: tl.tensor  # its mask block has the flag `BLOCK_SEGMENTED`


@triton.jit
def _get_seqlen_k(reduce_params: BiasReduceParams) -> tl.tensor:
    # The length is passed as the row stride, whose specialization on alignment allows vectorized stores.
    return reduce_params.d_bias.strides[1]


@triton.jit
def get_bias_work_tile(
    tile_index: tl.tensor, reduce_params: BiasReduceParams, block_m: tl.constexpr, block_n: tl.constexpr
) -> BiasWorkTile:
    m_block_count = tl.cdiv(reduce_params.seqlen_q, block_m)
    n_block_count = tl.cdiv(tl.cast(_get_seqlen_k(reduce_params), tl.int32), block_n)
    tiles_per_matrix = m_block_count * n_block_count
    matrix_index = tile_index // tiles_per_matrix
    index_in_matrix = tile_index % tiles_per_matrix
    batch_head_count = reduce_params.batch_size * reduce_params.num_heads
    split_index = matrix_index // batch_head_count
    batch_head_index = matrix_index % batch_head_count
    coord = TileCoord(
        batch_head_index // reduce_params.num_heads,
        batch_head_index % reduce_params.num_heads,
        index_in_matrix // n_block_count * block_m,
        index_in_matrix % n_block_count * block_n,
    )
    start = split_index * reduce_params.broadcast_count_per_split
    stop = tl.minimum(start + reduce_params.broadcast_count_per_split, reduce_params.broadcast_count)
    return BiasWorkTile(coord, matrix_index, start, stop)


@triton.jit
def _get_broadcast_coord(
    work_tile: BiasWorkTile, broadcast_index: tl.tensor, reduce_params: BiasReduceParams
) -> TileCoord:
    batch = work_tile.coord.batch + broadcast_index // reduce_params.broadcast_head_count
    head = work_tile.coord.head + broadcast_index % reduce_params.broadcast_head_count
    return TileCoord(batch, head, work_tile.coord.q_start, work_tile.coord.kv_start)


@triton.jit
def find_unmasked_heads(
    work_tile: BiasWorkTile,
    broadcast_start: tl.tensor,
    bit_indices: tl.tensor,
    reduce_params: BiasReduceParams,
    params: KernelParams,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> tl.tuple:
    """Return the `HeadBitmasks` of the broadcast indices from `broadcast_start`, and the number of unmasked ones.

    `bit_indices` is `arange(0, HEADS_PER_BITMASK)`. The caller passes it because Gluon needs an explicit layout.
    """
    clamped_indices = tl.minimum(broadcast_start + bit_indices, work_tile.broadcast_stop - 1)
    coord = _get_broadcast_coord(work_tile, clamped_indices, reduce_params)
    window = get_window_bounds(params, coord.batch)
    block_range = get_block_range(window, coord.head, coord.q_start, params, block_m, block_n, is_transposed=False)
    kv_block_index = tl.where(coord.kv_start < window.column_count, coord.kv_start // block_n, 0)
    ordinal = count_blocks_before(block_range.index_list, kv_block_index, params)
    is_unmasked = (broadcast_start + bit_indices < work_tile.broadcast_stop) & (coord.kv_start < window.column_count)
    is_unmasked &= ordinal >= block_range.start
    is_unmasked &= ordinal < block_range.start + block_range.iteration_count
    # Each sum below packs a vector of predicates into one word, like a warp ballot.
    bits = 1 << bit_indices
    partial = 0
    segmented = 0
    if params.mask.block_metadata is not None:
        nonempty_block_index, mask_flags = get_nonempty_block(params.mask, block_range.index_list, ordinal)
        is_unmasked &= nonempty_block_index == kv_block_index
        partial = tl.sum(bits * (mask_flags & BLOCK_PARTIAL != 0))
        segmented = tl.sum(bits * (mask_flags & BLOCK_SEGMENTED != 0))
    return HeadBitmasks(tl.sum(bits * is_unmasked), partial, segmented), tl.sum(is_unmasked.to(tl.int32))


@triton.jit
def pop_unmasked_head(
    bitmasks: HeadBitmasks, work_tile: BiasWorkTile, broadcast_start: tl.tensor, reduce_params: BiasReduceParams
) -> tl.tuple:
    """Return the `TileCoord` and the mask flags of the first unmasked broadcast index, and `bitmasks` without it."""
    lowest_bit = bitmasks.unmasked & -bitmasks.unmasked
    # The exponent of a power of two, converted to float32, is the index of its bit.
    bit_index = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
    mask_flags = tl.where(bitmasks.partial & lowest_bit != 0, BLOCK_PARTIAL, 0)
    mask_flags |= tl.where(bitmasks.segmented & lowest_bit != 0, BLOCK_SEGMENTED, 0)
    coord = _get_broadcast_coord(work_tile, broadcast_start + bit_index, reduce_params)
    return coord, mask_flags, HeadBitmasks(bitmasks.unmasked ^ lowest_bit, bitmasks.partial, bitmasks.segmented)


@triton.jit
def store_dbias_tile(
    work_tile: BiasWorkTile,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    tile: tl.tensor,
    reduce_params: BiasReduceParams,
) -> None:
    """Store `tile` in the gradient. `q_offsets` and `kv_offsets` are relative to `work_tile.coord`."""
    q_idx = work_tile.coord.q_start + q_offsets[:, None]
    kv_idx = work_tile.coord.kv_start + kv_offsets[None, :]
    matrix_stride, seqlen_k = reduce_params.d_bias.strides
    matrix_pointer = reduce_params.d_bias.pointer + work_tile.matrix_index.to(tl.int64) * matrix_stride
    row_pointers = matrix_pointer + q_idx.to(tl.int64) * seqlen_k
    tl.store(row_pointers + kv_idx, tile, mask=(q_idx < reduce_params.seqlen_q) & (kv_idx < seqlen_k))
