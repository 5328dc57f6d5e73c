"""TMA descriptors and coordinates for attention's [B, S, H, D] tensors and for the bias."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from backburn.attn.common.bias import BROADCAST_BIAS_WIDTH
from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.score_mod import get_bias_column
from backburn.attn.common.seqlen_info import RowIndices, SeqlenInfo
from backburn.masks.block_layout import MASK_BLOCK_SIZE
from backburn.primitives.hopper.epilogue import GlobalOutput, store_from_registers
from backburn.primitives.hopper.tma import (
    UNBOUNDED_DIM_SIZE,
    TmaBlock,
    TmaDescriptor,
    get_ragged_coords,
    is_tma_aligned,
    make_ragged_descriptor,
)

# Every kernel with a bias has block_n == MASK_BLOCK_SIZE, and a bias that is broadcast over keys must fill a tile.
assert BROADCAST_BIAS_WIDTH >= MASK_BLOCK_SIZE


def make_tile_descriptor(tensor: torch.Tensor, row_count: int, column_count: int, is_varlen: bool) -> TmaDescriptor:
    """Return a descriptor for [row_count, column_count] tiles of one head of a [B, S, H, D] tensor.

    `get_tile_coords` addresses the tiles. If the strides of `tensor` do not suit TMA, the descriptor refers to a copy.
    """
    batch_size, seqlen, num_heads, head_dim = tensor.shape
    batch_stride, row_stride, head_stride, column_stride = tensor.stride()
    # A dimension of size 1 can have any stride, but TMA checks its alignment too.
    batch_stride = batch_stride if batch_size > 1 else 0
    head_stride = head_stride if num_heads > 1 else 0
    row_stride = row_stride if seqlen > 1 else 0
    descriptor = TmaDescriptor(
        tensor,
        shape=(batch_size, num_heads, seqlen, head_dim),
        strides=(batch_stride, head_stride, row_stride, column_stride),
        block=TmaBlock((1, 1, row_count, column_count)),
    )
    if not is_tma_aligned(descriptor):
        aligned_copy = tensor.clone(memory_format=torch.contiguous_format)
        return make_tile_descriptor(aligned_copy, row_count, column_count, is_varlen)
    if not is_varlen:
        return descriptor
    # Varlen sequences share one batch entry, and each tile must be clipped at the end of its own sequence.
    block = TmaBlock((1, row_count, column_count))
    return make_ragged_descriptor(TmaDescriptor(tensor, descriptor.shape[1:], descriptor.strides[1:], block))


@gluon.jit
def get_tile_coords(
    descriptor: tma.tensor_descriptor, sequence: SeqlenInfo, head: gl.tensor, row: gl.tensor, column: gl.tensor = 0
) -> gl.tuple:
    """Return the TMA coordinates of the tile that starts at `row` of `sequence`."""
    is_ragged: gl.constexpr = len(descriptor.block_shape) > 4
    if is_ragged:
        return get_ragged_coords(sequence.offset, sequence.seqlen, (head,), row, column)
    else:
        return sequence.batch, head, row, column


@gluon.jit
def store_output_rows(output: GlobalOutput, rows: RowIndices, tile: gl.tensor, column_start: gl.constexpr = 0) -> None:
    """Store `tile` from registers to `rows` of a [B, S, H, D] tensor, without TMA."""
    store_from_registers(
        output,
        tile,
        origin=(rows.sequence.batch, rows.sequence.offset, rows.head),
        row_dim=1,
        row_indices=rows.indices,
        row_count=rows.sequence.seqlen,
        column_start=column_start,
    )


def make_bias_descriptor(bias: torch.Tensor, block_m: int) -> TmaDescriptor:
    """Return a descriptor for tiles of the result of `align_bias`, which `get_bias_coords` addresses.

    A dimension of size 1 is broadcast: it gets stride 0 and no bound.
    """
    shape = tuple(size if size > 1 else UNBOUNDED_DIM_SIZE.value for size in bias.shape)
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(bias.shape, bias.stride(), strict=True))
    return TmaDescriptor(bias, shape, strides, TmaBlock((1, 1, block_m, MASK_BLOCK_SIZE)))


@gluon.jit
def get_bias_coords(bias: tma.tensor_descriptor, coord: TileCoord) -> gl.tuple:
    return coord.batch, coord.head, coord.q_start, get_bias_column(coord.kv_start, bias.shape[3])
