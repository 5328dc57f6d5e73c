"""The global-memory loads of the portable main loops, written so that Triton vectorizes and pipelines them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.common.backward_preprocess import ROW_MAX, BackwardRowStats, get_row_stat_pointers
from backburn.attn.common.bias import BIAS_VECTOR_SIZE
from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.memory import get_padded_head_dim, get_tile_pointers
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import get_bias_column
from backburn.attn.common.seqlen_info import RowIndices
from backburn.runtime.launch import Int64, StridedTensor, has_ptx

_VECTOR_SIZE = tl.constexpr(BIAS_VECTOR_SIZE)


class BiasParams(NamedTuple):
    """An aligned bias. Its sizes are in vectors, which proves to the compiler that it can vectorize the loads."""

    base: StridedTensor  # has no strides, and only specializes the pointer on its alignment
    strides_in_vectors: tuple[Int64, ...]  # for the batch, the head and the query; 0 if the bias is broadcast
    row_count: int
    vectors_per_row: int


def make_bias_params(bias: Tensor) -> BiasParams:
    """Return the kernel argument for a `bias` that `align_bias` returned."""
    strides = tuple(Int64(bias.stride(dim) // BIAS_VECTOR_SIZE if bias.shape[dim] > 1 else 0) for dim in range(3))
    return BiasParams(StridedTensor(bias, ()), strides, bias.shape[2], bias.shape[3] // BIAS_VECTOR_SIZE)


@triton.jit
def load_streamed_tile(
    tensor: StridedTensor, first_row: RowIndices, block_size: tl.constexpr, head_dim: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Load `block_size` rows from the scalar `first_row`, like `load_tile` but with less address arithmetic.

    The rows that one thread loads are a constant `rows_per_load` apart, so only its first row needs a 64-bit
    multiplication.
    """
    head_dim_padded: tl.constexpr = get_padded_head_dim(head_dim)
    bits_per_row: tl.constexpr = head_dim_padded * tensor.pointer.dtype.element_ty.primitive_bitwidth
    # One load instruction moves 128 bits for each of the 32 threads of each warp.
    rows_per_load: tl.constexpr = max(1, config.num_warps * 32 * 128 // bits_per_row)
    thread_offsets = tl.arange(0, block_size) & (rows_per_load - 1)
    constant_offsets = tl.arange(0, block_size) & -rows_per_load
    pointers, _ = get_tile_pointers(
        tensor, RowIndices(first_row.sequence, first_row.head, first_row.indices + thread_offsets), head_dim
    )
    # The second term is zero. The compiler cannot prove that, so it hoists no multiples of the stride into registers.
    row_stride = tensor.strides[1] + (first_row.indices >> 31 << 4)
    row_in_bounds = constant_offsets < first_row.sequence.seqlen - first_row.indices - thread_offsets
    column_in_bounds = tl.arange(0, head_dim_padded) < head_dim
    pointers += constant_offsets.to(tl.int64)[:, None] * row_stride
    return tl.load(pointers, mask=row_in_bounds[:, None] & column_in_bounds[None, :], other=0.0)


@triton.jit
def load_streamed_stat(
    row_stats: BackwardRowStats,
    stat_index: tl.constexpr,
    first_row: RowIndices,
    params: KernelParams,
    block_m: tl.constexpr,
) -> tl.tensor:
    """Load one statistic of the queries from the scalar `first_row`, in the shape [1, block_m] of a transposed tile."""
    pointers = get_row_stat_pointers(row_stats.table, stat_index, first_row, params) + tl.arange(0, block_m)
    if has_ptx() and block_m >= 64 and stat_index != ROW_MAX:  # `ROW_MAX` is loaded in a branch, so it is not pipelined
        # With fewer elements than threads, Triton would prefetch with eight asynchronous copies. Loading each element
        # four times makes that one copy.
        repeated = tl.load(pointers[None, :].broadcast_to(4, block_m))
        return repeated.T.reshape(block_m, 2, 2).split()[0].split()[0][None, :]
    else:
        return tl.load(pointers)[None, :]


@triton.jit
def load_bias(
    bias: BiasParams, coord: TileCoord, block_m: tl.constexpr, block_n: tl.constexpr, is_transposed: tl.constexpr
) -> tl.tensor:
    """Return the bias of the tile at `coord`, or 0 if `bias` is None."""
    if bias is None:
        return 0.0
    else:
        batch_stride, head_stride, row_stride = bias.strides_in_vectors
        column_count = bias.vectors_per_row * _VECTOR_SIZE
        column_start = get_bias_column(coord.kv_start, column_count)
        q_idx = tl.minimum(coord.q_start + tl.arange(0, block_m), bias.row_count - 1)
        kv_idx = column_start + tl.arange(0, block_n)
        if is_transposed:
            q_idx, kv_idx = q_idx[None, :], kv_idx[:, None]
        else:
            q_idx, kv_idx = q_idx[:, None], kv_idx[None, :]
        row_offsets = coord.batch * batch_stride + coord.head * head_stride + q_idx * row_stride
        in_bounds = kv_idx < column_count
        return tl.load(bias.base.pointer + row_offsets * _VECTOR_SIZE + kv_idx, mask=in_bounds, other=0.0)
