"""Copy each token to the rows of its assignments, and sum those rows back into the token.

Both kernels iterate over tokens. So each token is read or written once, and a sum has a fixed order with no atomics.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from backburn.experts.kernels.tiles import get_grid_size, make_program_tile, select_elementwise_config
from backburn.matmul.layout import allocate_aligned
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    Matrix,
    MatrixShape,
    RowTileConfig,
    Tile,
    load_tile,
    make_matrix_args,
    make_matrix_shape,
    reshape_to_matrix,
    store_tile,
)
from backburn.runtime.launch import launch_kernel


@dataclass(frozen=True)
class PermuteConfig(RowTileConfig):
    top_k: int = 1


@triton.jit
def _make_assigned_tile(
    token_tile: Tile, assignments: tl.tensor, assignment_rows: tl.tensor, shape: MatrixShape
) -> tl.tuple:
    """Return the tile of the rows of `assignments`, and which of those select an expert."""
    rows = tl.load(assignment_rows + assignments, token_tile.rows < shape.row_count, other=-1).to(tl.int64)
    return Tile(rows, token_tile.columns, token_tile.in_bounds & (rows >= 0), token_tile.column_start), rows >= 0


@triton.jit
def dispatch_kernel(
    tokens: Matrix, rows: Matrix, assignment_rows: tl.tensor, shape: MatrixShape, config: tl.constexpr
) -> None:
    wait_for_grid_dependency()
    tile = make_program_tile(shape, config)
    elements = load_tile(tokens, tile, config)
    for slot in tl.range(config.top_k, loop_unroll_factor=min(config.top_k, 8)):
        assigned_tile, _ = _make_assigned_tile(tile, tile.rows * config.top_k + slot, assignment_rows, shape)
        store_tile(rows, assigned_tile, elements, config)


@triton.jit
def combine_kernel(
    tokens: Matrix,
    rows: Matrix,
    assignment_rows: tl.tensor,
    expert_weights: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    tile = make_program_tile(shape, config)
    total = tl.full([config.block_rows, config.block_columns], 0, tl.float32)
    for slot in tl.range(config.top_k, loop_unroll_factor=min(config.top_k, 8)):
        assignments = tile.rows * config.top_k + slot
        assigned_tile, has_expert = _make_assigned_tile(tile, assignments, assignment_rows, shape)
        elements = load_tile(rows, assigned_tile, config)
        if expert_weights is not None:
            elements *= tl.load(expert_weights + assignments, has_expert, other=0.0).to(tl.float32)
        total += elements
    store_tile(tokens, tile, total, config)


def _launch_permute(kernel: triton.JITFunction, tokens: Tensor, rows: Tensor, *operands: Tensor | None) -> None:
    token_count, column_count = tokens.shape
    config = PermuteConfig(
        **vars(select_elementwise_config(column_count, tokens, rows)), top_k=len(rows) // token_count
    )
    matrices = make_matrix_args(config.vector_size, tokens, rows)
    shape = make_matrix_shape(token_count, column_count, config.vector_size)
    launch_kernel(kernel, get_grid_size(shape, config), config, *matrices, *operands, shape)


def dispatch_tokens(tokens: Tensor, assignment_rows: Tensor) -> Tensor:
    rows = allocate_aligned(assignment_rows.numel(), tokens.shape[1], tokens.dtype, tokens.device)
    _launch_permute(dispatch_kernel, reshape_to_matrix(tokens), rows, assignment_rows.contiguous())
    return rows


def combine_rows(tokens: Tensor, rows: Tensor, assignment_rows: Tensor, expert_weights: Tensor | None = None) -> None:
    weights = None if expert_weights is None else expert_weights.contiguous()
    _launch_permute(combine_kernel, tokens, rows, assignment_rows.contiguous(), weights)
