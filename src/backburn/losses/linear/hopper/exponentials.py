"""Compute the softmax in the epilogue of the logits GEMM, so that no kernel makes a pass over the logits.

The gradient of a row's logits `z` is `exp(z - c) / S - one_hot(target)`, where `S = sum(exp(z - c))` and `c` is any
shift. The epilogue stores `E = exp(z - c)` in bfloat16, and partial sums of it. The target's entry is then overwritten
so that the gradient is `E / S`. The gradient GEMMs read `E` as it is, and apply `1 / S` to the rows of X and of dX.

The shift must be known before the GEMM, so it is the target's logit, which one dot product gives. `S` is then at least
1, and entries that underflow are negligible. An entry overflows only if the token's loss is above about 40 nats. The
epilogue records the row maxima too, and in that case the GEMM runs again with them as the shifts. That second launch
reads its M on the GPU, and is normally empty.

The shifts are rounded to float32, which limits the logits to about 1e8 in magnitude.

float16 lacks the exponent range for this. All values here are in base-2 units.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.losses.linear.args import Chunk
from backburn.losses.linear.hopper.compaction import ChunkRows
from backburn.losses.options import LossOptions
from backburn.matmul.hopper.config import BLOCK_N, SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import EpilogueContext, get_row_start, split_subtiles, store_subtile
from backburn.matmul.hopper.host import Epilogue, GemmProblem, launch_gemm
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.wgmma import get_column_indices, get_row_indices, sum_rows_per_lane
from backburn.runtime.launch import Int64, KernelConfig, launch_kernel
from backburn.runtime.tensor_utils import cdiv

LN_2 = tl.constexpr(math.log(2))
# Up to this exponent, `S` times any weight fits in float32, and `1 / S` times any useful gradient fits in bfloat16.
_MAX_EXPONENT = tl.constexpr(60.0)
ROW_BLOCK = tl.constexpr(16)
TILE_BLOCK = tl.constexpr(256)


class SoftmaxState(NamedTuple):
    """The exponent of an entry is `product * scale_log2 - shift`, where `product` is the GEMM's result."""

    targets: Tensor  # [rows]
    shift_products: Tensor  # [rows]: the product whose exponent is 0
    partial_sums: Tensor  # [column tiles, rows], without the target's entry
    partial_maxima: Tensor  # [column tiles, rows], of the exponents
    row_count: int
    tile_count: int
    scale_log2: float


@gluon.jit
def store_exponentials(exponents: gl.tensor, context: EpilogueContext, subtile_width: gl.constexpr) -> gl.tensor:
    """Return the row sums of `exp2(exponents)`, and store those exponentials if there is an output.

    `subtile_width` is the width of the output's staging buffers. It sets the order of summation, so a launch without
    an output must pass the same value to get the same bits.
    """
    lane_sums = gl.zeros_like(sum_rows_per_lane(exponents))
    subtiles = split_subtiles(exponents, subtile_width)
    for index in gl.static_range(len(subtiles)):
        exponentials = gl.exp2(subtiles[index])
        lane_sums += gl.convert_layout(sum_rows_per_lane(exponentials), lane_sums.type.layout, assert_trivial=True)
        if len(context.outputs) > 0:
            store_subtile(context, exponentials, 0, index)
    return gl.sum(lane_sums, 1)


@gluon.jit
def exponential_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, state: SoftmaxState, constant: gl.constexpr
) -> None:
    """Record the tile's sum and maximum for each row, and store the exponentials if there is an output."""
    column_start = context.work_tile.column_start
    rows = get_row_start(context) + get_row_indices(accumulator)
    in_bounds = rows < state.row_count
    shifts = gl.load(state.shift_products + rows, mask=in_bounds, other=0.0) * state.scale_log2
    target_columns = gl.load(state.targets + rows, mask=in_bounds, other=-1).to(gl.int32) - column_start
    exponents = accumulator * state.scale_log2 - shifts[:, None]
    # Few tiles have a target or padding in a warp's rows, so each warp branches on its own.
    column_count = context.shape.n - column_start
    if ptx.vote_any((target_columns.to(gl.uint32) < BLOCK_N) | (column_count < BLOCK_N)):
        columns = ptx.prevent_hoisting(get_column_indices(accumulator))[None, :]
        exponents = gl.where((columns == target_columns[:, None]) | (columns >= column_count), float("-inf"), exponents)
    maxima = gl.max(exponents, 1)
    sums = store_exponentials(exponents, context, SUBTILE_WIDTH)
    sums = gl.convert_layout(sums, rows.type.layout, assert_trivial=True)
    offsets = (column_start // BLOCK_N).to(gl.int64) * state.row_count + rows
    gl.store(state.partial_sums + offsets, sums, mask=in_bounds)
    gl.store(state.partial_maxima + offsets, maxima, mask=in_bounds)


@triton.jit
def _load_partials(
    partials: tl.tensor, state: SoftmaxState, first_tile: tl.tensor, rows: tl.tensor, is_valid: tl.tensor
) -> tl.tensor:
    """Return a [tiles, rows] block of `partials`, with 0 for missing tiles and ignored rows."""
    tiles = first_tile + tl.arange(0, TILE_BLOCK)[:, None]
    mask = (tiles < state.tile_count) & is_valid[None, :]
    return tl.load(partials + tiles.to(tl.int64) * state.row_count + rows[None, :], mask=mask, other=0.0)


@triton.jit
def raise_shifts_kernel(
    state: SoftmaxState,
    raised_shift_products: tl.tensor,
    valid_row_count: tl.tensor,
    retry_row_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Raise the shift of each row that overflowed to its maximum, and extend the retry to cover that row."""
    rows = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    is_valid = rows < tl.load(valid_row_count)
    maxima = tl.zeros([ROW_BLOCK], tl.float32)
    for first_tile in range(0, state.tile_count, TILE_BLOCK):
        maxima = tl.maximum(maxima, tl.max(_load_partials(state.partial_maxima, state, first_tile, rows, is_valid), 0))
    overflows = maxima > _MAX_EXPONENT
    shift_products = tl.load(state.shift_products + rows, mask=rows < state.row_count)
    shift_products += tl.where(overflows, maxima / state.scale_log2, 0.0)
    tl.store(raised_shift_products + rows, shift_products, mask=rows < state.row_count)
    required_row_count = tl.max(tl.where(overflows, rows + 1, 0), 0)
    if required_row_count > 0:
        tl.atomic_max(retry_row_count, required_row_count, sem="relaxed")


class LossOutputs(NamedTuple):
    token_losses: Tensor
    stats: Tensor  # column 0 gets the factor that turns a row of exponentials into the gradient of its products
    stats_stride: int
    exponentials: Tensor | None
    exponentials_stride: Int64


@triton.jit
def finish_rows_kernel(
    outputs: LossOutputs,
    state: SoftmaxState,
    chunk_rows: ChunkRows,
    target_products: tl.tensor,
    z_loss: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Store each row's loss, its factor, and its target's entry among the exponentials."""
    rows = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    in_bounds = rows < state.row_count
    is_valid = rows < tl.load(chunk_rows.valid_row_count)
    other_sums = tl.zeros([ROW_BLOCK], tl.float32)
    for first_tile in range(0, state.tile_count, TILE_BLOCK):
        other_sums += tl.sum(_load_partials(state.partial_sums, state, first_tile, rows, is_valid), 0)
    shift_products = tl.load(state.shift_products + rows, mask=is_valid, other=0.0)
    target_exponents = (tl.load(target_products + rows, mask=is_valid, other=0.0) - shift_products) * state.scale_log2
    target_exponentials = tl.exp2(target_exponents)
    sums = other_sums + target_exponentials
    log2_sums = tl.log2(sums)
    lse = (log2_sums + shift_products * state.scale_log2) * LN_2
    losses = (log2_sums - target_exponents) * LN_2 + z_loss * lse * lse
    tokens = tl.load(chunk_rows.token_indices + rows, mask=in_bounds)
    tl.store(outputs.token_losses + tokens, tl.where(is_valid, losses, 0.0), mask=in_bounds)

    # The gradient of the logits is `softmax_weight * E / S - one_hot(target)`.
    # A weight of exactly 0 could not be factored out.
    z_loss_term = 2 * z_loss * lse
    softmax_weights = tl.where(z_loss_term == -1, 2.0**-24, 1 + z_loss_term)
    row_factors = softmax_weights / sums * (state.scale_log2 * LN_2)
    tl.store(outputs.stats + rows * outputs.stats_stride, row_factors, mask=in_bounds)
    if outputs.exponentials is not None:
        # This forms `p - 1` from the sum of the other entries, so it does not cancel when `p` is near 1.
        target_entries = (z_loss_term * target_exponentials - other_sums) / softmax_weights
        offsets = rows * outputs.exponentials_stride + tl.load(state.targets + rows, mask=is_valid)
        tl.store(outputs.exponentials + offsets, target_entries, mask=is_valid)


@dataclass(frozen=True)
class ReduceConfig(KernelConfig):
    def get_compiler_options(self) -> dict[str, int]:
        return {"num_warps": 8}


def compute_exponentials(
    chunk: Chunk,
    token_losses: Tensor,
    problem: GemmProblem,
    chunk_rows: ChunkRows,
    target_products: Tensor,
    retry_row_count: Tensor,
    options: LossOptions,
) -> None:
    """Run the logits GEMM `problem`, and fill the buffers of `chunk` and its entries of `token_losses`."""
    ((x, weight),) = problem.terms
    row_count = len(x)
    tile_count = cdiv(len(weight), BLOCK_N.value)
    partial_sums, partial_maxima = x.new_empty(2, tile_count, row_count, dtype=torch.float32).unbind()
    scale_log2 = options.logit_scale / LN_2.value
    state = SoftmaxState(
        chunk_rows.targets, target_products, partial_sums, partial_maxima, row_count, tile_count, scale_log2
    )
    gemm_outputs = [] if chunk.logits is None else [chunk.logits]
    problem = problem._replace(block_n=BLOCK_N.value)  # the partial sums have one row for each tile
    launch_gemm(problem, Epilogue(exponential_epilogue, gemm_outputs, arguments=state))

    grid_size = cdiv(row_count, ROW_BLOCK.value)
    raised_state = state._replace(shift_products=torch.empty_like(target_products))
    arguments = state, raised_state.shift_products, chunk_rows.valid_row_count, retry_row_count
    launch_kernel(raise_shifts_kernel, grid_size, ReduceConfig(), *arguments)
    retry_problem = problem._replace(device_m=retry_row_count)
    launch_gemm(retry_problem, Epilogue(exponential_epilogue, gemm_outputs, arguments=raised_state))

    exponentials_stride = Int64(0 if chunk.logits is None else chunk.logits.stride(0))
    outputs = LossOutputs(token_losses, chunk.stats, chunk.stats.stride(0), chunk.logits, exponentials_stride)
    launch_kernel(
        finish_rows_kernel,
        grid_size,
        ReduceConfig(),
        outputs,
        raised_state,
        chunk_rows,
        target_products,
        options.z_loss,
    )
