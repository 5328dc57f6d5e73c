"""The Triton kernels for softmax and its gradient.

Each CTA processes one block of rows. If a row fits in registers, it is read once. A longer row is read twice: once for
its reduction, which is an online softmax in the forward pass, and once to write the result.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.softmax.args import SoftmaxArgs, SoftmaxBackwardArgs
from backburn.primitives.online_softmax import NEG_INF, get_safe_row_max, update_online_softmax
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    Matrix,
    MatrixShape,
    RowTileConfig,
    Tile,
    TileHeuristic,
    get_vector_size,
    load_tile,
    make_matrix_args,
    make_matrix_shape,
    make_tile,
    reshape_to_matrix,
    select_tile_config,
    store_tile,
    sum_rows,
)
from backburn.runtime.launch import Int64, StridedTensor, launch_kernel
from backburn.runtime.score_scale import get_score_scale
from backburn.runtime.tensor_utils import cdiv, remove_broadcast_dims

_FORWARD_HEURISTIC = TileHeuristic(
    min_tile_elements=1024, elements_per_thread=32, max_covered_columns=32768, split_block_columns=16384
)
_BACKWARD_HEURISTIC = TileHeuristic(
    min_tile_elements=1024, elements_per_thread=32, max_covered_columns=16384, split_block_columns=32768
)
# Both passes give each thread fewer elements if the rows are short, because every row adds work for its threads.
_SHORT_ROW_HEURISTIC = TileHeuristic(
    min_tile_elements=1024, elements_per_thread=16, max_covered_columns=64, split_block_columns=64
)


class SoftmaxScale(NamedTuple):
    """The scale as two factors, as in attention.

    The row maximum is subtracted between the two multiplications, so that the subtraction has unrounded inputs.
    """

    prescale: float  # normally the sign of the scale
    scale_log2: float  # the remaining factor, times log2(e)


class BroadcastMask(NamedTuple):
    """A mask, with the sizes and strides of the input's leading dimensions from the innermost to the outermost."""

    base: StridedTensor
    sizes: tuple[Int64, ...]
    strides_in_vectors: tuple[Int64, ...]


@triton.jit
def _apply_causal_bounds(tile: Tile, causal_seqlen_q: tl.tensor, shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    """Return the part of `tile` to load, rounded up to full vectors, and which of its elements are unmasked.

    `causal_seqlen_q` is the size of the input's second-to-last dimension, or None if there is no causal mask.
    """
    if causal_seqlen_q is None:
        return tile, tile.in_bounds
    else:
        q_idx = tile.rows % causal_seqlen_q
        column_stop = q_idx + 1 + shape.vectors_per_row * config.vector_size - causal_seqlen_q
        column_stop = tl.maximum(column_stop, 0).to(tl.int32)
        is_loaded = tile.in_bounds & (tile.columns < tl.cdiv(column_stop, config.vector_size) * config.vector_size)
        is_unmasked = tile.in_bounds & (tile.columns < column_stop)
        return Tile(tile.rows, tile.columns, is_loaded, tile.column_start), is_unmasked


@triton.jit
def _load_scores(
    x: Matrix,
    mask: BroadcastMask,
    causal_seqlen_q: tl.tensor,
    scale: SoftmaxScale,
    tile: Tile,
    shape: MatrixShape,
    config: tl.constexpr,
) -> tl.tensor:
    """Return `x * scale.prescale` for `tile`, with `-inf` at masked and out-of-bounds elements."""
    loaded_tile, is_unmasked = _apply_causal_bounds(tile, causal_seqlen_q, shape, config)
    if mask is not None:
        # Unravel each row index into the leading dimensions, and apply the mask's strides.
        outer_index = tile.rows
        offset_in_vectors = tl.zeros_like(tile.rows)
        for dim in tl.static_range(len(mask.sizes)):
            quotient = outer_index // mask.sizes[dim]
            offset_in_vectors += outer_index % mask.sizes[dim] * mask.strides_in_vectors[dim]
            outer_index = quotient
        mask_pointers = mask.base.pointer + offset_in_vectors * config.vector_size + tile.columns
        is_unmasked &= tl.load(mask_pointers, mask=loaded_tile.in_bounds, other=0) != 0
    return tl.where(is_unmasked, load_tile(x, loaded_tile, config) * scale.prescale, NEG_INF)


@triton.jit
def softmax_kernel(
    x: Matrix,
    y: Matrix,
    mask: BroadcastMask,
    causal_seqlen_q: tl.tensor,
    scale: SoftmaxScale,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    first_tile = make_tile(tl.program_id(0), 0, shape, config)
    column_block_count = tl.cdiv(shape.vectors_per_row * config.vector_size, config.block_columns)
    scores = _load_scores(x, mask, causal_seqlen_q, scale, first_tile, shape, config)
    initial_row_max = tl.full([scores.shape[0]], NEG_INF, tl.float32)
    probs, row_max, _ = update_online_softmax(scores, initial_row_max, scale.scale_log2)
    row_sum = tl.sum(probs, 1)
    if config.covers_row:
        store_tile(y, first_tile, probs * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None], config)
    else:
        for column_block in range(1, column_block_count):
            tile = make_tile(tl.program_id(0), column_block * config.block_columns, shape, config)
            tile_scores = _load_scores(x, mask, causal_seqlen_q, scale, tile, shape, config)
            probs, row_max, rescale = update_online_softmax(tile_scores, row_max, scale.scale_log2)
            row_sum = row_sum * rescale + tl.sum(probs, 1)
        safe_row_max = get_safe_row_max(row_max)[:, None]
        inv_row_sum = tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
        # The loop runs from the last tile, which is the most likely to be in cache.
        for reverse_index in range(column_block_count):
            tile = make_tile(
                tl.program_id(0), (column_block_count - 1 - reverse_index) * config.block_columns, shape, config
            )
            scores = _load_scores(x, mask, causal_seqlen_q, scale, tile, shape, config)
            store_tile(y, tile, tl.exp2((scores - safe_row_max) * scale.scale_log2) * inv_row_sum, config)


@triton.jit
def _load_backward_tiles(
    dy: Matrix, y: Matrix, causal_seqlen_q: tl.tensor, tile: Tile, shape: MatrixShape, config: tl.constexpr
) -> tl.tuple:
    """Return `y` and `y * dy` for `tile`. The product is 0 wherever `y` is 0, even if `dy` is not finite."""
    loaded_tile, _ = _apply_causal_bounds(tile, causal_seqlen_q, shape, config)
    probs = load_tile(y, loaded_tile, config)
    return probs, tl.where(probs == 0, 0.0, probs * load_tile(dy, loaded_tile, config))


@triton.jit
def softmax_backward_kernel(
    dy: Matrix,
    y: Matrix,
    dx: Matrix,
    causal_seqlen_q: tl.tensor,
    scale: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """Compute `dx = scale * (y * dy - y * delta)`, where `delta` is the row sum of `y * dy`."""
    wait_for_grid_dependency()
    first_tile = make_tile(tl.program_id(0), 0, shape, config)
    column_block_count = tl.cdiv(shape.vectors_per_row * config.vector_size, config.block_columns)
    probs, probs_dy = _load_backward_tiles(dy, y, causal_seqlen_q, first_tile, shape, config)
    if config.covers_row:
        store_tile(dx, first_tile, (probs_dy - probs * sum_rows(probs_dy)) * scale, config)
    else:
        for column_block in range(1, column_block_count):
            tile = make_tile(tl.program_id(0), column_block * config.block_columns, shape, config)
            _, tile_probs_dy = _load_backward_tiles(dy, y, causal_seqlen_q, tile, shape, config)
            probs_dy += tile_probs_dy
        delta = sum_rows(probs_dy)
        for reverse_index in range(column_block_count):
            tile = make_tile(
                tl.program_id(0), (column_block_count - 1 - reverse_index) * config.block_columns, shape, config
            )
            probs, probs_dy = _load_backward_tiles(dy, y, causal_seqlen_q, tile, shape, config)
            store_tile(dx, tile, (probs_dy - probs * delta) * scale, config)


def _make_broadcast_mask(mask: Tensor, x: Tensor, vector_size: int) -> BroadcastMask:
    """Return `mask` as a kernel argument. If it must be copied, only its last dimension is expanded in memory."""
    mask = remove_broadcast_dims(mask)
    mask = mask.expand(*mask.shape[:-1], x.shape[-1]).contiguous()
    mask = mask.expand(x.shape).view(torch.uint8)
    leading_dims = range(x.dim() - 2, -1, -1)
    sizes = tuple(Int64(x.shape[dim]) for dim in leading_dims)
    strides_in_vectors = tuple(Int64(mask.stride(dim) // vector_size) for dim in leading_dims)
    return BroadcastMask(StridedTensor(mask, ()), sizes, strides_in_vectors)


def _select_config(column_count: int, vector_size: int, heuristic: TileHeuristic) -> RowTileConfig:
    is_short_row = column_count <= _SHORT_ROW_HEURISTIC.max_covered_columns
    return select_tile_config(column_count, vector_size, _SHORT_ROW_HEURISTIC if is_short_row else heuristic)


def run_softmax(y: Tensor, args: SoftmaxArgs) -> None:
    matrices = [reshape_to_matrix(args.x), reshape_to_matrix(y)]
    row_count, column_count = matrices[0].shape
    vector_size = get_vector_size(column_count, *matrices)
    config = _select_config(column_count, vector_size, _FORWARD_HEURISTIC)
    score_scale = get_score_scale(args.scale)
    launch_kernel(
        softmax_kernel,
        cdiv(row_count, config.block_rows),
        config,
        *make_matrix_args(vector_size, *matrices),
        None if args.mask is None else _make_broadcast_mask(args.mask, args.x, vector_size),
        Int64(args.x.shape[-2]) if args.causal else None,
        SoftmaxScale(prescale=args.scale / score_scale, scale_log2=score_scale * math.log2(math.e)),
        make_matrix_shape(row_count, column_count, vector_size),
    )


def run_softmax_backward(dx: Tensor, args: SoftmaxBackwardArgs) -> None:
    matrices = [reshape_to_matrix(x) for x in (args.dy, args.y, dx)]
    row_count, column_count = matrices[0].shape
    vector_size = get_vector_size(column_count, *matrices)
    config = _select_config(column_count, vector_size, _BACKWARD_HEURISTIC)
    launch_kernel(
        softmax_backward_kernel,
        cdiv(row_count, config.block_rows),
        config,
        *make_matrix_args(vector_size, *matrices),
        Int64(args.y.shape[-2]) if args.causal else None,
        args.scale,
        make_matrix_shape(row_count, column_count, vector_size),
    )
