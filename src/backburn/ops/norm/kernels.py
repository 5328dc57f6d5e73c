"""The Triton kernel for the forward pass of the norms.

Each CTA normalizes one block of rows. If a row fits in registers, it is read once. A longer row is read twice: once to
merge the moments of its tiles, and once to normalize it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.dropout.kernels import DropoutParams, apply_dropout, make_dropout_params
from backburn.ops.norm.args import NormArgs, NormOutputs
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    Matrix,
    MatrixShape,
    RowTileConfig,
    Tile,
    TileHeuristic,
    get_vector_size,
    load_per_column,
    load_tile,
    make_contiguous_arg,
    make_matrix_args,
    make_matrix_shape,
    make_tile,
    reshape_to_matrix,
    select_tile_config,
    store_per_row,
    store_tile,
    sum_rows,
)
from backburn.runtime.launch import StridedTensor, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_HEURISTIC = TileHeuristic(
    min_tile_elements=4096, elements_per_thread=32, max_covered_columns=32768, split_block_columns=16384
)
# Without a residual in registers, fewer threads can hold a long row, so that a second CTA fits on the SM.
_LONG_ROW_HEURISTIC = _HEURISTIC._replace(elements_per_thread=64, split_block_columns=32768)


class AffineParams(NamedTuple):
    weight: StridedTensor | None
    weight_offset: float  # 1 for a zero-centered weight, and otherwise 0
    bias: StridedTensor | None


def make_affine_params(weight: Tensor | None, bias: Tensor | None, zero_centered: bool) -> AffineParams:
    return AffineParams(make_contiguous_arg(weight), 1.0 if zero_centered else 0.0, make_contiguous_arg(bias))


@triton.jit
def load_weight(affine: AffineParams, tile: Tile, shape: MatrixShape, config: tl.constexpr) -> tl.tensor:
    """Return `weight + weight_offset` for the columns of `tile`, or 1 if there is no weight."""
    return 1.0 if affine.weight is None else load_per_column(affine.weight, tile, shape, config) + affine.weight_offset


@triton.jit
def apply_affine(
    x_hat: tl.tensor, affine: AffineParams, tile: Tile, shape: MatrixShape, config: tl.constexpr
) -> tl.tensor:
    elements = x_hat * load_weight(affine, tile, shape, config)
    if affine.bias is not None:
        elements += load_per_column(affine.bias, tile, shape, config)
    return elements


@triton.jit
def _compute_norm_input(
    x: Matrix, residual: Matrix, h: Matrix, tile: Tile, dropout: DropoutParams, shape: MatrixShape, config: tl.constexpr
) -> tl.tensor:
    """Return a tile of `dropout(x) + residual` and store it in `h`. Without a residual, return the tile of `x`.

    The sum is rounded to the dtype of `h` first, so that the forward and backward passes normalize the same values.
    """
    elements = load_tile(x, tile, config)
    if residual is not None:
        elements = apply_dropout(elements, tile, dropout, shape, config) + load_tile(residual, tile, config)
        elements = elements.to(h.base.pointer.dtype.element_ty)
        store_tile(h, tile, elements, config)
    return elements.to(tl.float32)


@triton.jit
def _compute_moments(elements: tl.tensor, tile: Tile, column_count: tl.tensor, is_layer_norm: tl.constexpr) -> tl.tuple:
    """Return the mean of each row of a tile, and M2, its sum of squared deviations. The mean is 0 for RMSNorm."""
    if is_layer_norm:
        mean = tl.div_rn(sum_rows(elements), column_count.to(tl.float32))
        elements = tl.where(tile.in_bounds, elements - mean, 0.0)
    else:
        mean = 0.0
    return mean, sum_rows(elements * elements)


@triton.jit
def norm_kernel(
    EPILOGUE_FN: tl.constexpr,
    y: Matrix,
    x: Matrix,
    residual: Matrix,
    h: Matrix,
    mean_pointer: tl.tensor,
    rstd_pointer: tl.tensor,
    affine: AffineParams,
    dropout: DropoutParams,
    eps: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """Compute LayerNorm, or RMSNorm if `mean_pointer` is None.

    Each output tile goes to `EPILOGUE_FN(y, tile, elements, config)`, which is `store_tile` or a fused FP8 cast.
    """
    wait_for_grid_dependency()
    is_layer_norm: tl.constexpr = mean_pointer is not None
    column_count = tl.cast(shape.vectors_per_row * config.vector_size, tl.int32)
    first_tile = make_tile(tl.program_id(0), 0, shape, config)
    first_elements = _compute_norm_input(x, residual, h, first_tile, dropout, shape, config)
    first_count = tl.minimum(column_count, config.block_columns)
    mean, m2 = _compute_moments(first_elements, first_tile, first_count, is_layer_norm)
    if not config.covers_row:
        # Merge the tiles with the parallel form of Welford's algorithm. The elements are shifted by the mean of the
        # first tile, so that a large mean is rounded only once.
        mean_delta, m2 = _compute_moments(first_elements - mean, first_tile, first_count, is_layer_norm)
        mean_delta += tl.zeros_like(m2)
        for column_start in range(config.block_columns, column_count, config.block_columns):
            tile = make_tile(tl.program_id(0), column_start, shape, config)
            tile_count = tl.minimum(column_count - column_start, config.block_columns)
            elements = _compute_norm_input(x, residual, h, tile, dropout, shape, config)
            if is_layer_norm:
                elements = tl.where(tile.in_bounds, elements - mean, 0.0)
            tile_mean_delta, tile_m2 = _compute_moments(elements, tile, tile_count, is_layer_norm)
            tile_fraction = tile_count / (column_start + tile_count)
            difference = tile_mean_delta - mean_delta
            mean_delta = mean_delta + difference * tile_fraction
            m2 = m2 + tile_m2 + difference * difference * tile_fraction * column_start
        mean += mean_delta
    rstd = tl.div_rn(1.0, tl.sqrt_rn(m2 / column_count + eps))
    store_per_row(mean_pointer, first_tile, mean, shape)
    store_per_row(rstd_pointer, first_tile, rstd, shape)

    EPILOGUE_FN(y, first_tile, apply_affine((first_elements - mean) * rstd, affine, first_tile, shape, config), config)
    if not config.covers_row:
        tl.debug_barrier()  # other threads may have stored the elements of `h` that this thread loads
        # The loop runs from the last tile, which is the most likely to be in cache.
        column_block_count = tl.cdiv(column_count, config.block_columns)
        for reverse_index in range(1, column_block_count):
            column_block = column_block_count - reverse_index
            tile = make_tile(tl.program_id(0), column_block * config.block_columns, shape, config)
            x_hat = (load_tile(x if h is None else h, tile, config) - mean) * rstd
            EPILOGUE_FN(y, tile, apply_affine(x_hat, affine, tile, shape, config), config)


def select_norm_config(column_count: int, vector_size: int, has_residual: bool) -> RowTileConfig:
    heuristic = _LONG_ROW_HEURISTIC if column_count > 8192 and not has_residual else _HEURISTIC
    return select_tile_config(column_count, vector_size, heuristic)


def run_norm(outputs: NormOutputs, args: NormArgs) -> None:
    row_count = outputs.rstd.numel()
    column_count = args.x.shape[-1]
    matrices = [reshape_to_matrix(x) for x in (outputs.y, args.x, args.residual, outputs.h)]
    vector_size = get_vector_size(column_count, *matrices)
    config = select_norm_config(column_count, vector_size, has_residual=args.residual is not None)
    launch_kernel(
        norm_kernel,
        cdiv(row_count, config.block_rows),
        config,
        store_tile,
        *make_matrix_args(vector_size, *matrices),
        outputs.mean,
        outputs.rstd,
        make_affine_params(args.weight, args.bias, args.zero_centered),
        make_dropout_params(args.seed, args.dropout_p),
        args.eps,
        make_matrix_shape(row_count, column_count, vector_size),
    )
