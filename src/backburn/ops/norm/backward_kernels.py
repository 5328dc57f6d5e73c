"""The Triton kernels for the backward pass of the norms.

With `dx_hat = dy * weight`, the input gradient is `rstd * (dx_hat - mean(dx_hat) - x_hat * mean(dx_hat * x_hat))`.
RMSNorm omits `mean(dx_hat)`. The weight and bias gradients are the column sums of `dy * x_hat` and `dy`.

`norm_backward_kernel` computes the input gradients and each row partition's column sums in one pass over memory, and
`reduce_partials` sums the partitions. There are two special cases:

- If a row does not fit in registers, `row_reduce_kernel` first computes its two sums.
- With few rows, summing the partitions would take as long as the main kernel. Instead, narrow tiles reduce all rows as
  one partition, in `few_rows_backward_kernel` or, if the row sums are precomputed, in `norm_backward_kernel`.
"""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.dropout.kernels import DropoutParams, apply_dropout, make_dropout_params
from backburn.ops.norm.args import NormBackwardArgs, NormGradients
from backburn.ops.norm.kernels import AffineParams, load_weight, make_affine_params
from backburn.primitives.column_reduce import (
    allocate_partials,
    get_partition_coord,
    get_partition_count,
    reduce_partials,
    store_partials,
)
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    Matrix,
    MatrixShape,
    RowTileConfig,
    Tile,
    TileHeuristic,
    get_vector_size,
    load_per_row,
    load_tile,
    make_matrix_args,
    make_matrix_shape,
    make_tile,
    reshape_to_matrix,
    select_tile_config,
    store_per_row,
    store_tile,
    sum_rows,
)
from backburn.runtime.launch import StridedTensor, get_device_limits, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_HEURISTIC = TileHeuristic(
    min_tile_elements=4096, elements_per_thread=32, max_covered_columns=8192, split_block_columns=4096
)
# A 16-bit RMSNorm without a residual needs fewer registers per element, so one tile can cover a longer row.
_LOW_REGISTER_HEURISTIC = _HEURISTIC._replace(max_covered_columns=16384)
_ROW_REDUCE_HEURISTIC = TileHeuristic(
    min_tile_elements=8192, elements_per_thread=16, max_covered_columns=0, split_block_columns=8192
)
# A tile with more columns reloads the weight in each iteration instead of keeping it in registers.
_MAX_RESIDENT_WEIGHT_COLUMNS = tl.constexpr(8192)
_MAX_NUM_STAGES = 4
_WARPS_PER_SM = 8
_RESERVED_SHARED_MEMORY_BYTES = 2**14
_COLUMN_REDUCE_BLOCK_ROWS = 128
# With fewer rows than these, a column-reduction tile would be almost empty.
_FEW_ROWS_RANGE = range(_COLUMN_REDUCE_BLOCK_ROWS // 4, 2 * _COLUMN_REDUCE_BLOCK_ROWS + 1)


@dataclass(frozen=True, kw_only=True)
class FewRowsConfig(RowTileConfig):
    column_reduce_config: RowTileConfig  # for the CTAs that compute the weight and bias gradients


class BackwardInputs(NamedTuple):
    dy: Matrix
    h: Matrix
    mean: Tensor | None  # None for RMSNorm
    rstd: Tensor
    affine: AffineParams


class RowVectors(NamedTuple):
    """Optional vectors with one element per row. `row_reduce_kernel` writes the last two."""

    d_mean: Tensor | None
    d_rstd: Tensor | None
    sum_dxhat: Tensor | None
    dot_xhat_dxhat: Tensor | None


class InputGradients(NamedTuple):
    upstream_dh: Matrix | None  # the gradient of the output `h`
    dh: Matrix  # the total gradient of `h`
    dx: Matrix | None  # None if it equals `dh`
    dropout: DropoutParams


class BackwardTensors(NamedTuple):
    inputs: BackwardInputs
    row_vectors: RowVectors
    gradients: InputGradients
    d_weight_partials: StridedTensor | None
    d_bias_partials: StridedTensor | None


@triton.jit
def _load_input_tiles(inputs: BackwardInputs, tile: Tile, shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    """Return `dy`, `x_hat` and `rstd` for `tile`."""
    dy = load_tile(inputs.dy, tile, config)
    h = load_tile(inputs.h, tile, config)
    rstd = load_per_row(inputs.rstd, tile, shape)
    if inputs.mean is not None:
        h = tl.where(tile.in_bounds, h - load_per_row(inputs.mean, tile, shape), 0.0)
    return dy, h * rstd, rstd


@triton.jit
def row_reduce_kernel(
    inputs: BackwardInputs, row_vectors: RowVectors, shape: MatrixShape, config: tl.constexpr
) -> None:
    """Store the sums of `dx_hat` and of `dx_hat * x_hat` for each row."""
    wait_for_grid_dependency()
    first_tile = make_tile(tl.program_id(0), 0, shape, config)
    acc_sum = tl.zeros(first_tile.in_bounds.shape, tl.float32)
    acc_dot = tl.zeros(first_tile.in_bounds.shape, tl.float32)
    for column_start in range(0, shape.vectors_per_row * config.vector_size, config.block_columns):
        tile = make_tile(tl.program_id(0), column_start, shape, config)
        dy, x_hat, _ = _load_input_tiles(inputs, tile, shape, config)
        dx_hat = dy * load_weight(inputs.affine, tile, shape, config)
        acc_sum += dx_hat
        acc_dot += dx_hat * x_hat
    store_per_row(row_vectors.sum_dxhat, first_tile, sum_rows(acc_sum), shape)
    store_per_row(row_vectors.dot_xhat_dxhat, first_tile, sum_rows(acc_dot), shape)


@triton.jit
def _store_input_gradients(
    tensors: BackwardTensors,
    input_tiles: tl.tuple,
    weight: tl.tensor,
    tile: Tile,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """Compute and store one tile of `dh` and `dx`. `input_tiles` is the result of `_load_input_tiles`."""
    dy, x_hat, rstd = input_tiles
    dx_hat = dy * weight
    inv_count = tl.div_rn(1.0, tl.cast(shape.vectors_per_row * config.vector_size, tl.float32))
    if config.covers_row:
        dot_xhat_dxhat = sum_rows(dx_hat * x_hat)
    else:
        dot_xhat_dxhat = load_per_row(tensors.row_vectors.dot_xhat_dxhat, tile, shape)
    if tensors.row_vectors.d_rstd is not None:
        dot_xhat_dxhat += load_per_row(tensors.row_vectors.d_rstd, tile, shape) * rstd
    if tensors.inputs.mean is not None:
        sum_dxhat = sum_rows(dx_hat) if config.covers_row else load_per_row(tensors.row_vectors.sum_dxhat, tile, shape)
        dx_hat -= sum_dxhat * inv_count
    dh = (dx_hat - x_hat * (dot_xhat_dxhat * inv_count)) * rstd
    if tensors.row_vectors.d_mean is not None:
        dh += load_per_row(tensors.row_vectors.d_mean, tile, shape) * inv_count
    if tensors.gradients.upstream_dh is not None:
        dh += load_tile(tensors.gradients.upstream_dh, tile, config)
    store_tile(tensors.gradients.dh, tile, dh, config)
    if tensors.gradients.dx is not None:
        dx = apply_dropout(dh, tile, tensors.gradients.dropout, shape, config)
        store_tile(tensors.gradients.dx, tile, dx, config)


@triton.jit
def _process_partition(
    tensors: BackwardTensors,
    partition_coord: tl.tuple,
    shape: MatrixShape,
    config: tl.constexpr,
    with_input_gradients: tl.constexpr,
) -> None:
    """Store one row partition's partial weight and bias gradients and, optionally, its input gradients.

    `partition_coord` has the form that `get_partition_coord` returns.
    """
    partition_index, partition_count, column_start = partition_coord
    first_tile = make_tile(partition_index, column_start, shape, config)
    weight = load_weight(tensors.inputs.affine, first_tile, shape, config)
    acc_d_weight = tl.zeros(first_tile.in_bounds.shape, tl.float32)
    acc_d_bias = tl.zeros(first_tile.in_bounds.shape, tl.float32)
    row_block_count = tl.cdiv(shape.row_count, config.block_rows).to(tl.int32)
    # The loop runs from the last rows, which the previous kernel is most likely to have left in L2.
    for reverse_index in tl.range(partition_index, row_block_count, partition_count, num_stages=config.num_stages):
        tile = make_tile(row_block_count - 1 - reverse_index, column_start, shape, config)
        dy, x_hat, rstd = _load_input_tiles(tensors.inputs, tile, shape, config)
        if config.block_columns > _MAX_RESIDENT_WEIGHT_COLUMNS:
            weight = load_weight(tensors.inputs.affine, tile, shape, config)
        acc_d_weight += dy * x_hat
        acc_d_bias += dy
        if with_input_gradients:
            _store_input_gradients(tensors, (dy, x_hat, rstd), weight, tile, shape, config)
    if tensors.d_weight_partials is not None:
        store_partials(tensors.d_weight_partials, partition_index, first_tile, acc_d_weight, shape, config)
    if tensors.d_bias_partials is not None:
        store_partials(tensors.d_bias_partials, partition_index, first_tile, acc_d_bias, shape, config)


@triton.jit
def norm_backward_kernel(tensors: BackwardTensors, shape: MatrixShape, config: tl.constexpr) -> None:
    wait_for_grid_dependency()
    _process_partition(tensors, get_partition_coord(shape, config), shape, config, with_input_gradients=True)


@triton.jit
def few_rows_backward_kernel(tensors: BackwardTensors, shape: MatrixShape, config: tl.constexpr) -> None:
    """The first CTAs each reduce one block of columns. The others each compute the input gradients of a row block."""
    wait_for_grid_dependency()
    reduce_config: tl.constexpr = config.column_reduce_config
    row_block = tl.program_id(0) - tl.cdiv(
        shape.vectors_per_row * reduce_config.vector_size, reduce_config.block_columns
    )
    if row_block < 0:
        partition_index = tl.cast(0, tl.int32)
        column_start = tl.program_id(0) * reduce_config.block_columns
        _process_partition(
            tensors, (partition_index, 1, column_start), shape, reduce_config, with_input_gradients=False
        )
    else:
        tile = make_tile(row_block, 0, shape, config)
        weight = load_weight(tensors.inputs.affine, tile, shape, config)
        input_tiles = _load_input_tiles(tensors.inputs, tile, shape, config)
        _store_input_gradients(tensors, input_tiles, weight, tile, shape, config)


def _select_heuristic(gradients: NormGradients, args: NormBackwardArgs) -> TileHeuristic:
    is_low_register = args.mean is None and args.dh is None and gradients.dx is None and args.dy.itemsize == 2
    heuristic = _LOW_REGISTER_HEURISTIC if is_low_register else _HEURISTIC
    if args.h.shape[-1] > 2048:
        # Two rows per iteration are faster than one. For shorter rows, the larger tile is slower.
        return heuristic._replace(min_tile_elements=8192)
    return heuristic


def _select_config(
    column_count: int,
    vector_size: int,
    heuristic: TileHeuristic,
    loaded_tensors: Sequence[Tensor | None],
    weight: Tensor | None,
) -> RowTileConfig:
    """Select the tile shape, and the most pipeline stages with which the CTAs of one SM fit in its shared memory."""
    config = select_tile_config(column_count, vector_size, heuristic)
    bytes_per_element = sum(x.itemsize for x in loaded_tensors if x is not None)
    if weight is not None and config.block_columns > _MAX_RESIDENT_WEIGHT_COLUMNS.value:
        bytes_per_element += weight.itemsize
    ctas_per_sm = max(1, _WARPS_PER_SM // config.num_warps)
    bytes_per_stage = ctas_per_sm * config.block_rows * config.block_columns * bytes_per_element
    available_bytes = get_device_limits().shared_memory_bytes - _RESERVED_SHARED_MEMORY_BYTES
    num_stages = min(_MAX_NUM_STAGES, 1 + available_bytes // bytes_per_stage)
    return select_tile_config(column_count, vector_size, heuristic, num_stages)


@functools.cache
def _select_few_rows_config(config: RowTileConfig) -> RowTileConfig:
    if not config.covers_row:
        # The row sums are precomputed, so the CTAs that reduce the columns can compute the input gradients too.
        return RowTileConfig(
            block_rows=32,
            block_columns=64,
            vector_size=config.vector_size,
            covers_row=False,
            num_warps=4,
            num_stages=config.num_stages,
        )
    column_reduce_config = RowTileConfig(
        block_rows=_COLUMN_REDUCE_BLOCK_ROWS,
        block_columns=max(16, config.block_columns // _COLUMN_REDUCE_BLOCK_ROWS),
        vector_size=config.vector_size,
        covers_row=False,
        num_warps=config.num_warps,
    )
    return FewRowsConfig(**asdict(config), column_reduce_config=column_reduce_config)


def _make_contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def run_norm_backward(gradients: NormGradients, args: NormBackwardArgs) -> None:
    row_count = args.rstd.numel()
    column_count = args.h.shape[-1]
    loaded_tensors = args.dy, args.h, args.dh
    matrices = [reshape_to_matrix(x) for x in (*loaded_tensors, gradients.dh, gradients.dx)]
    vector_size = get_vector_size(column_count, *matrices)
    config = _select_config(column_count, vector_size, _select_heuristic(gradients, args), loaded_tensors, args.weight)
    shape = make_matrix_shape(row_count, column_count, vector_size)
    dy, h, upstream_dh, dh, dx = make_matrix_args(vector_size, *matrices)
    affine = make_affine_params(args.weight, bias=None, zero_centered=args.zero_centered)
    inputs = BackwardInputs(dy, h, _make_contiguous(args.mean), args.rstd.contiguous(), affine)

    row_vectors = RowVectors(
        _make_contiguous(args.d_mean), _make_contiguous(args.d_rstd), sum_dxhat=None, dot_xhat_dxhat=None
    )
    if not config.covers_row:
        row_vectors = row_vectors._replace(
            sum_dxhat=None if args.mean is None else args.rstd.new_empty(row_count),
            dot_xhat_dxhat=args.rstd.new_empty(row_count),
        )
        row_reduce_config = select_tile_config(column_count, vector_size, _ROW_REDUCE_HEURISTIC)
        launch_kernel(row_reduce_kernel, row_count, row_reduce_config, inputs, row_vectors, shape)

    has_parameters = gradients.d_weight is not None or gradients.d_bias is not None
    if has_parameters and row_count in _FEW_ROWS_RANGE:
        config = _select_few_rows_config(config)
        partition_count = 1
    else:
        partition_count = get_partition_count(row_count, column_count, config, _WARPS_PER_SM)
    d_weight_partials = allocate_partials(gradients.d_weight, partition_count)
    d_bias_partials = allocate_partials(gradients.d_bias, partition_count)
    input_gradients = InputGradients(upstream_dh, dh, dx, make_dropout_params(args.seed, args.dropout_p))
    tensors = BackwardTensors(inputs, row_vectors, input_gradients, d_weight_partials, d_bias_partials)
    if isinstance(config, FewRowsConfig):
        grid_size = cdiv(column_count, config.column_reduce_config.block_columns) + cdiv(row_count, config.block_rows)
        launch_kernel(few_rows_backward_kernel, grid_size, config, tensors, shape)
    else:
        grid_size = partition_count * cdiv(column_count, config.block_columns)
        launch_kernel(norm_backward_kernel, grid_size, config, tensors, shape)
        reduce_partials(partition_count, (d_weight_partials, gradients.d_weight), (d_bias_partials, gradients.d_bias))
