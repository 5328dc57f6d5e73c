"""The tiling of the elementwise kernels, which process one tile in each CTA."""

import triton
import triton.language as tl
from torch import Tensor

from backburn.primitives.row_tile import (
    MatrixShape,
    RowTileConfig,
    Tile,
    TileHeuristic,
    get_vector_size,
    make_tile,
    select_tile_config,
)
from backburn.runtime.tensor_utils import cdiv

_HEURISTIC = TileHeuristic(
    min_tile_elements=2048, elements_per_thread=16, max_covered_columns=0, split_block_columns=256
)


def select_elementwise_config(column_count: int, *matrices: Tensor | None) -> RowTileConfig:
    return select_tile_config(column_count, get_vector_size(column_count, *matrices), _HEURISTIC)


def count_column_tiles(shape: MatrixShape, config: RowTileConfig) -> int:
    return cdiv(shape.vectors_per_row * config.vector_size, config.block_columns)


def get_grid_size(shape: MatrixShape, config: RowTileConfig) -> int:
    return cdiv(shape.row_count, config.block_rows) * count_column_tiles(shape, config)


@triton.jit
def get_program_position(shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    """Return the row block and the first column of this CTA's tile."""
    column_tile_count = tl.cdiv(shape.vectors_per_row * config.vector_size, config.block_columns)
    return tl.program_id(0) // column_tile_count, tl.program_id(0) % column_tile_count * config.block_columns


@triton.jit
def make_program_tile(shape: MatrixShape, config: tl.constexpr) -> Tile:
    row_block, column_start = get_program_position(shape, config)
    return make_tile(row_block, column_start, shape, config)
