"""Compute the softmax in the epilogue of the FP8 logits GEMM, and store it in FP8.

The epilogue shifts each row of its tile so that the largest exponential is 256, which needs no other tile and cannot
overflow. It stores the exponentials in E4M3, with their float32 sum and the shift. A second kernel computes each row's
loss from those, and replaces each shift by the scale that turns its block into a `BlockScaledGradient`.

The target's logit comes from the same GEMM as the others, so the quantization error that they share cancels.
The shifts are rounded to float32, which limits the logits to about 1e6 in magnitude. All values are in base-2 units.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.losses.linear.args import Chunk
from backburn.losses.linear.hopper.compaction import ChunkRows
from backburn.losses.linear.hopper.exponentials import LN_2, ROW_BLOCK, TILE_BLOCK, ReduceConfig, store_exponentials
from backburn.losses.linear.hopper.fp8.gradient import BLOCK_AMAX
from backburn.losses.options import LossOptions
from backburn.matmul.hopper.config import A_SCALE_BLOCK_SIZE, SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import EpilogueContext, get_row_start
from backburn.matmul.hopper.host import Epilogue, GemmProblem, launch_gemm
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.wgmma import get_column_indices, get_row_indices
from backburn.runtime.launch import launch_kernel
from backburn.runtime.tensor_utils import cdiv

_MAX_EXPONENT = tl.constexpr(math.log2(BLOCK_AMAX.value))
# These keep a masked product, which is -inf, from becoming NaN.
_MIN_SCALE = tl.constexpr(1e-30)
_MIN_SHIFT = tl.constexpr(-1e30)
_FP8_SUBTILE_WIDTH = gl.constexpr(2 * SUBTILE_WIDTH.value)  # as many bytes as a 16-bit subtile


class SoftmaxState(NamedTuple):
    """The exponent of an entry is its logit minus the shift of its row and tile."""

    targets: Tensor  # [rows]
    target_logits: Tensor  # [rows]
    shifts: Tensor  # [column tiles, padded rows]
    partial_sums: Tensor  # [column tiles, padded rows], without the target's entry
    row_count: int
    padded_row_count: int
    tile_count: int
    scale_inv: Tensor  # of the product of the operands
    scale_log2: float  # positive


@gluon.jit
def _extract_targets(products: gl.tensor, columns: gl.tensor, target_columns: gl.tensor) -> gl.tuple:
    """Return `products` with -inf at the targets, and with 0 elsewhere. With `gl.where`, the predicates would spill."""
    asm: gl.constexpr = (
        "{ .reg .pred p; setp.eq.s32 p, $3, $4; selp.f32 $1, $2, 0.0, p; selp.f32 $0, 0fFF800000, $2, p; }"
    )
    operands = products, columns, target_columns
    return gl.inline_asm_elementwise(asm, "=f,=&f,f,r,r", operands, (gl.float32, gl.float32), is_pure=False, pack=1)


@gluon.jit
def fp8_exponential_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, state: SoftmaxState, constant: gl.constexpr
) -> None:
    """Record the tile's shift and sum for each row, and store the exponentials if there is an output."""
    column_start = context.work_tile.column_start
    rows = get_row_start(context) + get_row_indices(accumulator)
    scale = gl.maximum(gl.load(state.scale_inv) * state.scale_log2, _MIN_SCALE)
    target_columns = gl.load(state.targets + rows, mask=rows < state.row_count, other=-1).to(gl.int32) - column_start
    has_target = target_columns.to(gl.uint32) < accumulator.shape[1]
    # Few tiles have a target in a warp's rows, so each warp branches on its own.
    if ptx.vote_any(has_target):
        columns = ptx.prevent_hoisting(get_column_indices(accumulator))[None, :]
        accumulator, target_products = _extract_targets(accumulator, columns, target_columns[:, None])
        gl.store(state.target_logits + rows, gl.sum(target_products, 1) * scale, mask=has_target)
    column_count = context.shape.n - column_start
    if column_count < accumulator.shape[1]:
        columns = ptx.prevent_hoisting(get_column_indices(accumulator))[None, :]
        accumulator = gl.where(columns < column_count, accumulator, float("-inf"))
    shifts = gl.maximum(gl.max(accumulator, 1) * scale - _MAX_EXPONENT, _MIN_SHIFT)
    sums = store_exponentials(accumulator * scale - shifts[:, None], context, _FP8_SUBTILE_WIDTH)
    offsets = (column_start // accumulator.shape[1]).to(gl.int64) * state.padded_row_count + rows
    gl.store(state.shifts + offsets, shifts)
    gl.store(state.partial_sums + offsets, gl.convert_layout(sums, rows.type.layout, assert_trivial=True))


@triton.jit
def _locate_tiles(state: SoftmaxState, first_tile: tl.tensor, rows: tl.tensor, is_valid: tl.tensor) -> tl.tuple:
    """Return the offsets and the mask of a [tiles, rows] block of the shifts or the partial sums."""
    tiles = first_tile + tl.arange(0, TILE_BLOCK)[:, None]
    return tiles.to(tl.int64) * state.padded_row_count + rows[None, :], (tiles < state.tile_count) & is_valid[None, :]


@triton.jit
def finish_fp8_rows_kernel(
    token_losses: tl.tensor,
    target_gradients: tl.tensor,
    state: SoftmaxState,
    chunk_rows: ChunkRows,
    z_loss: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Store each row's loss and its target's gradient, and overwrite its shifts with the block scales."""
    rows = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    in_bounds = rows < state.row_count
    is_valid = rows < tl.load(chunk_rows.valid_row_count)
    target_logits = tl.load(state.target_logits + rows, mask=is_valid, other=0.0)
    maxima = target_logits
    other_sums = tl.zeros([ROW_BLOCK], tl.float32)
    for first_tile in range(0, state.tile_count, TILE_BLOCK):
        offsets, mask = _locate_tiles(state, first_tile, rows, is_valid)
        shifts = tl.load(state.shifts + offsets, mask=mask, other=_MIN_SHIFT)
        partial_sums = tl.load(state.partial_sums + offsets, mask=mask, other=0.0)
        new_maxima = tl.maximum(maxima, tl.max(shifts, 0) + _MAX_EXPONENT)
        other_sums *= tl.exp2(maxima - new_maxima)
        other_sums += tl.sum(partial_sums * tl.exp2(shifts - new_maxima[None, :]), 0)
        maxima = new_maxima
    target_exponents = target_logits - maxima
    target_exponentials = tl.exp2(target_exponents)
    sums = other_sums + target_exponentials
    log2_sums = tl.log2(sums)
    lse = (log2_sums + maxima) * LN_2
    losses = (log2_sums - target_exponents) * LN_2 + z_loss * lse * lse
    tokens = tl.load(chunk_rows.token_indices + rows, mask=in_bounds)
    tl.store(token_losses + tokens, tl.where(is_valid, losses, 0.0), mask=in_bounds)

    z_loss_term = 2 * z_loss * lse
    row_factors = state.scale_log2 * LN_2 / sums
    # This forms `p - 1` from the sum of the other entries, so it does not cancel when `p` is near 1.
    tl.store(target_gradients + rows, (z_loss_term * target_exponentials - other_sums) * row_factors, mask=in_bounds)
    row_factors *= 1 + z_loss_term
    for first_tile in range(0, state.tile_count, TILE_BLOCK):
        offsets, mask = _locate_tiles(state, first_tile, rows, is_valid)
        shifts = tl.load(state.shifts + offsets, mask=mask, other=_MIN_SHIFT)
        tl.store(state.shifts + offsets, tl.exp2(shifts - maxima[None, :]) * row_factors[None, :], mask=mask)


def get_target_gradients(chunk: Chunk) -> Tensor:
    """Return the part of the statistics of `chunk` that holds `BlockScaledGradient.target_gradients`."""
    return chunk.stats.view(-1)[: len(chunk.stats)]


def compute_fp8_exponentials(
    chunk: Chunk,
    token_losses: Tensor,
    problem: GemmProblem,
    scale_inv: Tensor,
    chunk_rows: ChunkRows,
    options: LossOptions,
) -> None:
    """Run the logits GEMM `problem`, and fill the buffers of `chunk` and its entries of `token_losses`."""
    assert chunk.block_scales is not None
    row_count = len(chunk.stats)
    tile_count, padded_row_count = chunk.block_scales.shape
    state = SoftmaxState(
        chunk_rows.targets,
        target_logits=chunk.stats.new_empty(row_count),
        shifts=chunk.block_scales,
        partial_sums=chunk.block_scales.new_empty(tile_count, padded_row_count),
        row_count=row_count,
        padded_row_count=padded_row_count,
        tile_count=tile_count,
        scale_inv=scale_inv,
        scale_log2=options.logit_scale / LN_2.value,
    )
    epilogue = Epilogue(fp8_exponential_epilogue, [] if chunk.logits is None else [chunk.logits], arguments=state)
    launch_gemm(problem._replace(block_n=A_SCALE_BLOCK_SIZE.value), epilogue)
    arguments = token_losses, get_target_gradients(chunk), state, chunk_rows, options.z_loss
    launch_kernel(finish_fp8_rows_kernel, cdiv(row_count, ROW_BLOCK.value), ReduceConfig(), *arguments)
