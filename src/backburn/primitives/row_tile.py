"""View tensors as row-major matrices, and load and store 2-D tiles of them.

Column counts and row strides are passed to kernels in units of `vector_size` elements. `vector_size` is a compile-time
power of two up to 8. The sizes therefore remain run-time values that cause no recompilation, while the compiler can
still prove the alignment that vectorized loads and stores require.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, overload

import triton
import triton.language as tl
from torch import Tensor

from backburn.primitives.pdl import PdlConfig
from backburn.runtime.launch import Int64, StridedTensor

MAX_VECTOR_SIZE = 8
MAX_COLUMN_COUNT = 2**30  # column indices are 32-bit
_MAX_BLOCK_ROWS = 256  # the per-row values of a tile use shared memory too
_MAX_NUM_WARPS = 16
_WARP_SIZE = 32


@dataclass(frozen=True)
class RowTileConfig(PdlConfig):
    """The compile-time tile shape of a row-wise kernel."""

    block_rows: int
    block_columns: int
    vector_size: int
    covers_row: bool  # whether one tile spans all columns
    num_warps: int
    num_stages: int = 1  # the pipeline depth of a loop over tiles

    def get_compiler_options(self) -> dict[str, int]:
        return {**super().get_compiler_options(), "num_warps": self.num_warps}


class TileHeuristic(NamedTuple):
    """The parameters from which `select_tile_config` derives a kernel's tile shape. They were tuned on an H100.

    The shape does not depend on the row count, so a row is reduced in the same order at any batch size.
    """

    min_tile_elements: int
    elements_per_thread: int
    max_covered_columns: int  # the longest row that one tile covers
    split_block_columns: int  # `block_columns` for longer rows


class Matrix(NamedTuple):
    """The kernel argument for a matrix whose column stride is 1."""

    base: StridedTensor  # has no strides, and only specializes the kernel on the pointer's alignment
    stride_in_vectors: Int64


class MatrixShape(NamedTuple):
    row_count: Int64
    vectors_per_row: int


class Tile(NamedTuple):
    """The indices of one tile."""

    rows: tl.tensor  # [block_rows, 1]
    columns: tl.tensor  # [1, block_columns]
    in_bounds: tl.tensor  # [block_rows, block_columns]
    column_start: tl.tensor


@overload
def reshape_to_matrix(x: Tensor) -> Tensor: ...
@overload
def reshape_to_matrix(x: Tensor | None) -> Tensor | None: ...
def reshape_to_matrix(x: Tensor | None) -> Tensor | None:
    """Return `x` as `[row_count, column_count]` with column stride 1. The result is a copy if no such view exists."""
    if x is None:
        return None
    column_count = x.shape[-1] if x.dim() else 1
    matrix = x.reshape(-1, column_count)
    return matrix if matrix.stride(1) == 1 or column_count == 1 else matrix.contiguous()


def get_vector_size(column_count: int, *matrices: Tensor | None) -> int:
    """Return the largest power of two up to `MAX_VECTOR_SIZE` that divides `column_count` and every row stride."""
    if column_count > MAX_COLUMN_COUNT:
        raise ValueError(f"the last dimension must have at most 2**30 elements, got {column_count}")
    combined_bits = MAX_VECTOR_SIZE | column_count
    for matrix in matrices:
        if matrix is not None and len(matrix) > 1:
            combined_bits |= matrix.stride(0)
    return combined_bits & -combined_bits  # the lowest set bit


def make_matrix_arg(vector_size: int, matrix: Tensor) -> Matrix:
    return Matrix(StridedTensor(matrix, ()), Int64(matrix.stride(0) // vector_size))


def make_matrix_args(vector_size: int, *matrices: Tensor | None) -> tuple:
    """Return a `Matrix` for each tensor in `matrices`, and None for each None."""
    return tuple([None if matrix is None else make_matrix_arg(vector_size, matrix) for matrix in matrices])


def make_matrix_shape(row_count: int, column_count: int, vector_size: int) -> MatrixShape:
    return MatrixShape(Int64(row_count), column_count // vector_size)


@overload
def make_contiguous_arg(x: Tensor) -> StridedTensor: ...
@overload
def make_contiguous_arg(x: Tensor | None) -> StridedTensor | None: ...
def make_contiguous_arg(x: Tensor | None) -> StridedTensor | None:
    """Return a contiguous `x` as a kernel argument that is specialized on its alignment."""
    return None if x is None else StridedTensor(x.contiguous(), ())


@functools.lru_cache(maxsize=1024)
def select_tile_config(
    column_count: int, vector_size: int, heuristic: TileHeuristic, num_stages: int = 1
) -> RowTileConfig:
    covers_row = column_count <= heuristic.max_covered_columns
    next_power_of_two = 1 << (column_count - 1).bit_length()
    block_columns = next_power_of_two if covers_row else heuristic.split_block_columns
    block_rows = max(1, min(heuristic.min_tile_elements // block_columns, _MAX_BLOCK_ROWS))
    elements_per_warp = _WARP_SIZE * heuristic.elements_per_thread
    num_warps = max(1, min(_MAX_NUM_WARPS, block_rows * block_columns // elements_per_warp))
    return RowTileConfig(block_rows, block_columns, vector_size, covers_row, num_warps, num_stages)


@triton.jit
def make_tile(row_block: tl.tensor, column_start: tl.tensor, shape: MatrixShape, config: tl.constexpr) -> Tile:
    rows = tl.cast(row_block, tl.int64) * config.block_rows + tl.arange(0, config.block_rows)[:, None]
    columns = column_start + tl.arange(0, config.block_columns)[None, :]
    in_bounds = (rows < shape.row_count) & (columns < shape.vectors_per_row * config.vector_size)
    return Tile(rows, columns, in_bounds, column_start)


@triton.jit
def _get_tile_pointers(matrix: Matrix, tile: Tile, config: tl.constexpr) -> tl.tensor:
    return matrix.base.pointer + tile.rows * matrix.stride_in_vectors * config.vector_size + tile.columns


@triton.jit
def load_tile(matrix: Matrix, tile: Tile, config: tl.constexpr) -> tl.tensor:
    """Load `tile` of `matrix` as float32. Out-of-bounds elements are 0."""
    return tl.load(_get_tile_pointers(matrix, tile, config), mask=tile.in_bounds, other=0.0).to(tl.float32)


@triton.jit
def store_tile(matrix: Matrix, tile: Tile, elements: tl.tensor, config: tl.constexpr) -> None:
    tl.store(_get_tile_pointers(matrix, tile, config), elements, mask=tile.in_bounds)


@triton.jit
def load_per_column(vector: StridedTensor, tile: Tile, shape: MatrixShape, config: tl.constexpr) -> tl.tensor:
    """Load one float32 value for each column of `tile`, as `[1, block_columns]`."""
    in_bounds = tile.columns < shape.vectors_per_row * config.vector_size
    return tl.load(vector.pointer + tile.columns, mask=in_bounds, other=0.0).to(tl.float32)


@triton.jit
def load_per_row(vector: tl.tensor, tile: Tile, shape: MatrixShape) -> tl.tensor:
    """Load one value for each row of `tile`, as `[block_rows, 1]`. Return 0 if `vector` is None."""
    return 0.0 if vector is None else tl.load(vector + tile.rows, mask=tile.rows < shape.row_count, other=0.0)


@triton.jit
def store_per_row(vector: tl.tensor, tile: Tile, elements: tl.tensor, shape: MatrixShape) -> None:
    """Store one value for each row of `tile`, unless `vector` is None."""
    if vector is not None:
        tl.store(vector + tile.rows, elements, mask=tile.rows < shape.row_count)


@triton.jit
def sum_rows(elements: tl.tensor) -> tl.tensor:
    """Return the sum of each row, as `[block_rows, 1]`."""
    return tl.sum(elements, 1, keep_dims=True)
