"""The causal and sliding-window masks, represented as one range of diagonals of the score matrix."""

from typing import NamedTuple

import triton
import triton.language as tl

from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import get_kv_seqlen_info, get_q_seqlen_info


class WindowBounds(NamedTuple):
    """The unmasked scores of the sequence `batch`: those with `min_diagonal <= column - row <= max_diagonal`."""

    batch: tl.tensor
    row_count: tl.tensor
    column_count: tl.tensor
    min_diagonal: tl.tensor
    max_diagonal: tl.tensor


@triton.jit
def get_q_offset(params: KernelParams, batch: tl.tensor) -> tl.tensor:
    """Return the int64 position of query 0 among the keys. By default, the last query aligns with the last key."""
    if params.q_offset is None:
        offset = tl.cast(get_kv_seqlen_info(params, batch).seqlen - get_q_seqlen_info(params, batch).seqlen, tl.int64)
    else:
        offset = tl.cast(params.q_offset, tl.int64)
    if params.q_offsets is not None:
        offset += tl.load(params.q_offsets + batch)
    return offset


@triton.jit
def get_window_bounds(params: KernelParams, batch: tl.tensor) -> WindowBounds:
    return make_window_bounds(params, batch, get_q_offset(params, batch), get_kv_seqlen_info(params, batch).seqlen)


@triton.jit
def make_window_bounds(
    params: KernelParams, batch: tl.tensor, q_offset: tl.tensor, seqlen_k: tl.tensor
) -> WindowBounds:
    """Return the bounds with queries as rows. The diagonals are clamped to the matrix, so that they fit in int32."""
    seqlen_q = get_q_seqlen_info(params, batch).seqlen
    min_diagonal = tl.minimum(tl.maximum(q_offset - params.window_left, -seqlen_q), seqlen_k)
    max_diagonal = tl.minimum(tl.maximum(q_offset + params.window_right, -seqlen_q), seqlen_k)
    return WindowBounds(batch, seqlen_q, seqlen_k, min_diagonal.to(tl.int32), max_diagonal.to(tl.int32))


@triton.jit
def transpose_window(window: WindowBounds) -> WindowBounds:
    return WindowBounds(window.batch, window.column_count, window.row_count, -window.max_diagonal, -window.min_diagonal)


@triton.jit
def get_column_range(window: WindowBounds, first_row: tl.tensor, last_row: tl.tensor) -> tl.tuple:
    """Return the columns `[start, stop)` that are unmasked in any row from `first_row` to `last_row`, inclusive.

    An empty range has `start == stop`.
    """
    start = tl.minimum(tl.maximum(first_row + window.min_diagonal, 0), window.column_count)
    stop = tl.minimum(last_row, window.row_count - 1) + window.max_diagonal + 1
    stop = tl.minimum(tl.maximum(stop, start), window.column_count)
    return start, tl.where(first_row < window.row_count, stop, start)


@triton.jit
def needs_window_mask(
    window: WindowBounds,
    q_start: tl.tensor,
    kv_start: tl.tensor,
    params: KernelParams,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> tl.tensor:
    """Return whether the window or the end of the sequence masks any score of a tile."""
    q_last = q_start + block_m - 1
    kv_last = kv_start + block_n - 1
    needs_mask = (kv_start - q_last < window.min_diagonal) | (kv_last - q_start > window.max_diagonal)
    needs_mask |= kv_last >= window.column_count
    # Out-of-bounds queries are loaded as zeros, so they need a mask only if a bias is added to their scores.
    if params.pre_bias_scale is not None:
        needs_mask |= q_last >= window.row_count
    return needs_mask
