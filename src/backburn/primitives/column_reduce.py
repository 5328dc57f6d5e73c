"""A deterministic two-stage sum of each column, for the gradients of weights and biases.

The row blocks are assigned round-robin to row partitions. Each CTA accumulates the partial sums of one partition in
registers, and `reduce_partials_kernel` then sums the partitions in a fixed order, without atomics. The partition count
depends on the SM count, so the sums are bitwise reproducible on one GPU model but may differ between models.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    MatrixShape,
    RowTileConfig,
    Tile,
    get_vector_size,
    load_tile,
    make_contiguous_arg,
    make_matrix_arg,
    make_matrix_shape,
    make_tile,
)
from backburn.runtime.launch import StridedTensor, get_device_limits, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_REDUCE_TILE_SHAPES = (16, 128), (128, 32), (512, 32)  # (block_rows, block_columns) of `reduce_partials_kernel`


def get_partition_count(row_count: int, column_count: int, config: RowTileConfig, warps_per_sm: int) -> int:
    """Return the number of row partitions that keeps `warps_per_sm` warps resident on every SM."""
    row_block_count = cdiv(row_count, config.block_rows)
    if row_block_count <= 2:
        return 1
    cta_count = get_device_limits().sm_count * max(1, warps_per_sm // config.num_warps)
    column_block_count = cdiv(column_count, config.block_columns)
    return max(1, min(row_block_count, cta_count // column_block_count))


def allocate_partials(output: Tensor | None, partition_count: int) -> StridedTensor | None:
    """Return the buffer for the partial sums of `output`. A single partition writes directly to `output`."""
    if output is None or partition_count == 1:
        return make_contiguous_arg(output)
    return make_contiguous_arg(output.new_empty(partition_count, len(output), dtype=torch.float32))


@triton.jit
def get_partition_coord(shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    """Return the partition index of this CTA, the partition count, and the first column of this CTA."""
    column_block_count = (
        1 if config.covers_row else tl.cdiv(shape.vectors_per_row * config.vector_size, config.block_columns)
    )
    partition_index = tl.program_id(0) // column_block_count
    partition_count = tl.num_programs(0) // column_block_count
    column_start = tl.program_id(0) % column_block_count * config.block_columns
    return partition_index, partition_count, column_start


@triton.jit
def store_partials(
    partials: StridedTensor,
    partition_index: tl.tensor,
    tile: Tile,
    accumulator: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """Sum each column of `accumulator`, and store the sums in row `partition_index` of `partials`."""
    column_count = shape.vectors_per_row * config.vector_size
    pointers = partials.pointer + partition_index.to(tl.int64) * column_count + tile.columns
    tl.store(pointers, tl.sum(accumulator, 0, keep_dims=True), mask=tile.columns < column_count)


@triton.jit
def reduce_partials_kernel(reductions: tl.tuple, shape: MatrixShape, config: tl.constexpr) -> None:
    """Each element of `reductions` is a pair `(partials, output)`. Consecutive CTAs alternate between the pairs."""
    wait_for_grid_dependency()
    column_start = tl.program_id(0) // len(reductions) * config.block_columns
    for index in tl.static_range(len(reductions)):
        if tl.program_id(0) % len(reductions) == index:
            partials, output = reductions[index]
            first_tile = make_tile(0, column_start, shape, config)
            accumulator = tl.zeros(first_tile.in_bounds.shape, tl.float32)
            for row_block in range(tl.cdiv(shape.row_count, config.block_rows).to(tl.int32)):
                accumulator += load_tile(partials, make_tile(row_block, column_start, shape, config), config)
            store_partials(output, tl.cast(0, tl.int32), first_tile, accumulator, shape, config)


@functools.lru_cache(maxsize=1024)
def _select_reduce_config(partition_count: int, vector_size: int) -> RowTileConfig:
    """Select the tile with the fewest rows that needs at most two iterations, since load latency bounds the kernel."""
    block_rows, block_columns = next(
        ((rows, columns) for rows, columns in _REDUCE_TILE_SHAPES if partition_count <= 2 * rows),
        _REDUCE_TILE_SHAPES[-1],
    )
    return RowTileConfig(block_rows, block_columns, vector_size, covers_row=False, num_warps=8)


def reduce_partials(partition_count: int, *pairs: tuple[StridedTensor | None, Tensor | None]) -> None:
    """Sum the partitions. Each pair holds a result of `allocate_partials` and the output that it was allocated for."""
    required_pairs = [(partials.pointer, output) for partials, output in pairs if partials is not None]
    if not required_pairs or partition_count == 1:
        return
    first_partials, _ = required_pairs[0]
    column_count = first_partials.shape[1]
    vector_size = get_vector_size(column_count)
    config = _select_reduce_config(partition_count, vector_size)
    reductions = tuple(
        (make_matrix_arg(vector_size, partials), make_contiguous_arg(output)) for partials, output in required_pairs
    )
    grid_size = len(reductions) * cdiv(column_count, config.block_columns)
    shape = make_matrix_shape(partition_count, column_count, vector_size)
    launch_kernel(reduce_partials_kernel, grid_size, config, reductions, shape)
