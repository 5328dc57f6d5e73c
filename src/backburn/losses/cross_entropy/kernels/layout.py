"""Divide rows of any length and stride into aligned 16-byte vectors.

A vocabulary such as 50,257 leaves most rows unaligned. So each row has a body of whole vectors, which are aligned
relative to the start of the matrix, and edges of less than one vector before and after it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.primitives.pdl import PdlConfig
from backburn.runtime.launch import Int64, StridedTensor

_VECTOR_BYTES = 16
_MAX_NARROW_ROW_VECTORS = 256


@dataclass(frozen=True)
class TileConfig(PdlConfig):
    """A tile is `[block_vectors, vector_size]`, and each thread holds whole vectors of it."""

    vector_size: int
    block_vectors: int
    num_warps: int

    def get_compiler_options(self) -> dict[str, int]:
        return {**super().get_compiler_options(), "num_warps": self.num_warps}


def select_tile(logits: Tensor) -> tuple[int, int, int]:
    """Return the fields of a `TileConfig`, which give each thread four loads in flight."""
    vector_size = _VECTOR_BYTES // logits.itemsize
    num_warps = 1 if logits.shape[1] <= _MAX_NARROW_ROW_VECTORS * vector_size else 4
    return vector_size, 128 * num_warps, num_warps


class RowMatrix(NamedTuple):
    """The kernel argument for a matrix whose column stride is 1."""

    base: StridedTensor  # has no strides, and only specializes the kernel on the pointer's alignment
    row_stride: Int64


def make_row_matrix(matrix: Tensor) -> RowMatrix:
    """Return `matrix` as a kernel argument. It is copied if its column stride is not 1."""
    if matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    return RowMatrix(StridedTensor(matrix, ()), Int64(matrix.stride(0)))


class RowValues(NamedTuple):
    """The kernel argument for one value per row. Its stride causes no specialization."""

    pointer: Tensor
    stride: Int64


def make_row_values(values: Tensor) -> RowValues:
    return RowValues(values, Int64(values.stride(0)))


class RowBody(NamedTuple):
    first_column: tl.tensor
    vector_count: tl.tensor


@triton.jit
def get_row_body(matrix: RowMatrix, row: tl.tensor, column_count: tl.tensor, config: tl.constexpr) -> RowBody:
    first_column = (-(row * matrix.row_stride) & (config.vector_size - 1)).to(tl.int32)
    return RowBody(first_column, tl.maximum(column_count - first_column, 0) // config.vector_size)


@triton.jit
def get_row_pointer(matrix: RowMatrix, row: tl.tensor) -> tl.tensor:
    return matrix.base.pointer + row * matrix.row_stride


@triton.jit
def get_body_pointer(matrix: RowMatrix, row: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the start of the row's body, in a form whose alignment the compiler can prove."""
    return matrix.base.pointer + tl.cdiv(row * matrix.row_stride, config.vector_size) * config.vector_size


@triton.jit
def get_tile_offsets(config: tl.constexpr) -> tl.tensor:
    """Return the offset of each element of a tile from the tile's start."""
    return tl.arange(0, config.block_vectors)[:, None] * config.vector_size + tl.arange(0, config.vector_size)[None, :]


@triton.jit
def get_edge_columns(body: RowBody, config: tl.constexpr) -> tl.tensor:
    """Return the columns outside `body` as `[rows, 2 * vector_size]`, followed by columns that are out of bounds."""
    indices = tl.arange(0, 2 * config.vector_size)[None, :]
    return tl.where(indices < body.first_column, indices, indices + body.vector_count * config.vector_size)
