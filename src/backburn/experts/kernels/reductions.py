"""The gradients of the biases and of the routing weights, and the zeros after the last group."""

import triton
import triton.language as tl
from torch import Tensor

from backburn.experts.kernels.tiles import (
    count_column_tiles,
    get_grid_size,
    get_program_position,
    make_program_tile,
)
from backburn.matmul.groups import RowGroups, load_group, load_grouped_row_count
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    Matrix,
    MatrixShape,
    RowTileConfig,
    Tile,
    get_vector_size,
    load_tile,
    make_matrix_arg,
    make_matrix_shape,
    store_tile,
)
from backburn.runtime.launch import Int64, KernelConfig, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_ASSIGNMENT_BLOCK = tl.constexpr(256)


@triton.jit
def sum_groups_kernel(
    sums: tl.tensor,
    rows: Matrix,
    row_tokens: tl.tensor,
    row_weights: tl.tensor,
    groups: RowGroups,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    group_index, column_start = get_program_position(shape, config)
    group = load_group(groups, group_index)
    column_count = shape.vectors_per_row * config.vector_size
    columns = column_start + tl.arange(0, config.block_columns)[None, :]
    total = tl.full([config.block_rows, config.block_columns], 0, tl.float32)
    for first_row in range(0, group.row_count, config.block_rows):
        rows_in_group = first_row + tl.arange(0, config.block_rows)[:, None]
        is_in_group = rows_in_group < group.row_count
        row_indices = (group.row_start + rows_in_group).to(tl.int64)
        source_rows = row_indices if row_tokens is None else tl.load(row_tokens + row_indices, is_in_group, other=0)
        elements = load_tile(
            rows, Tile(source_rows, columns, is_in_group & (columns < column_count), column_start), config
        )
        if row_weights is not None:
            elements *= tl.load(row_weights + row_indices, is_in_group, other=0.0).to(tl.float32)
        total += elements
    pointers = sums + group_index.to(tl.int64) * column_count + columns
    tl.store(pointers, tl.sum(total, 0, keep_dims=True), columns < column_count)


def sum_groups(
    sums: Tensor, rows: Tensor, groups: RowGroups, row_tokens: Tensor | None = None, row_weights: Tensor | None = None
) -> None:
    """Write the weighted sum of each group's rows to the contiguous `sums`. `row_tokens` gathers them from `rows`."""
    vector_size = get_vector_size(rows.shape[1], rows)
    config = RowTileConfig(128, 64, vector_size, covers_row=False, num_warps=8)
    shape = make_matrix_shape(len(rows), rows.shape[1], vector_size)
    grid_size = groups.group_count * count_column_tiles(shape, config)
    arguments = sums, make_matrix_arg(vector_size, rows), row_tokens, row_weights, groups, shape
    launch_kernel(sum_groups_kernel, grid_size, config, *arguments)


@triton.jit
def sum_routing_gradient_kernel(
    d_expert_weights: tl.tensor,
    partials: tl.tensor,
    bias_terms: tl.tensor,
    assignment_rows: tl.tensor,
    partial_count: tl.tensor,
    row_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    assignments = tl.program_id(0) * _ASSIGNMENT_BLOCK + tl.arange(0, _ASSIGNMENT_BLOCK)
    in_bounds = assignments < row_count
    rows = tl.load(assignment_rows + assignments, in_bounds, other=-1)
    total = tl.zeros([_ASSIGNMENT_BLOCK], tl.float32)
    for index in range(partial_count):
        total += tl.load(partials + index * row_count + rows, rows >= 0, other=0.0)
    if bias_terms is not None:
        total += tl.load(bias_terms + assignments, rows >= 0, other=0.0).to(tl.float32)
    tl.store(d_expert_weights + assignments, total, in_bounds)


def sum_routing_gradient(
    d_expert_weights: Tensor, partials: Tensor, bias_terms: Tensor | None, assignment_rows: Tensor
) -> None:
    """Add the `[count, rows]` partial sums of each assignment's row to its element of the contiguous `bias_terms`."""
    partial_count, row_count = partials.shape
    arguments = d_expert_weights, partials, bias_terms, assignment_rows.contiguous(), partial_count, Int64(row_count)
    launch_kernel(sum_routing_gradient_kernel, cdiv(row_count, _ASSIGNMENT_BLOCK.value), KernelConfig(), *arguments)


@triton.jit
def zero_ungrouped_rows_kernel(matrix: Matrix, groups: RowGroups, shape: MatrixShape, config: tl.constexpr) -> None:
    wait_for_grid_dependency()
    tile = make_program_tile(shape, config)
    is_ungrouped = tile.in_bounds & (tile.rows >= load_grouped_row_count(groups))
    store_tile(matrix, Tile(tile.rows, tile.columns, is_ungrouped, tile.column_start), 0.0, config)


def zero_ungrouped_rows(matrix: Tensor, groups: RowGroups) -> None:
    row_count, column_count = matrix.shape
    # Few rows are usually written, so large tiles keep the grid small.
    config = RowTileConfig(128, 256, get_vector_size(column_count, matrix), covers_row=False, num_warps=8)
    shape = make_matrix_shape(row_count, column_count, config.vector_size)
    argument = make_matrix_arg(config.vector_size, matrix)
    launch_kernel(zero_ungrouped_rows_kernel, get_grid_size(shape, config), config, argument, groups, shape)
