"""Load an A whose rows are selected by an index. TMA cannot gather on Hopper, so a warpgroup uses `cp.async`.

As in CUTLASS's `cp.async` main loop, only the full barrier orders these copies before WGMMA, with no proxy fence.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from backburn.matmul.groups import Group
from backburn.primitives.alignment import ALIGNMENT_BYTES
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.wgmma import WGMMA_M
from backburn.runtime.launch import StridedTensor

GATHER_THREAD_COUNT = gl.constexpr(128)
_NO_ROW = gl.constexpr(-1)
_MAX_BYTES = (2**32 - 1) * ALIGNMENT_BYTES  # the offsets of the rows have 32 bits
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed in Triton 3.9


class GatheredMatrix(NamedTuple):
    """A row-major matrix whose sizes are counted in 16-byte vectors, which proves the alignment to the compiler."""

    base: StridedTensor  # has no strides, and only specializes the kernel on the alignment of the address
    stride_in_vectors: int
    vectors_per_row: int
    row_indices: Tensor  # the row of this matrix for each grouped row


def make_gathered_matrix(matrix: Tensor, row_indices: Tensor) -> GatheredMatrix:
    vector_size = ALIGNMENT_BYTES // matrix.itemsize
    assert matrix.shape[1] % vector_size == 0, "a gathered row must consist of whole 16-byte vectors"
    if len(matrix) * matrix.stride(0) * matrix.itemsize > _MAX_BYTES:
        matrix = matrix.contiguous()
    assert matrix.nbytes <= _MAX_BYTES, f"a gathered matrix may have at most {_MAX_BYTES} bytes, got {matrix.nbytes}"
    stride = matrix.stride(0) // vector_size
    return GatheredMatrix(StridedTensor(matrix, ()), stride, matrix.shape[1] // vector_size, row_indices)


@gluon.constexpr_function
def _get_vector_size(dtype: gl.dtype) -> int:
    return 8 * ALIGNMENT_BYTES // dtype.primitive_bitwidth


@gluon.constexpr_function
def _get_copy_layout(dtype: gl.dtype) -> gl.BlockedLayout:
    """Eight threads copy one 128-byte swizzle span."""
    return gl.BlockedLayout([1, _get_vector_size(dtype)], [4, 8], [4, 1], [1, 0])


@gluon.jit
def load_row_offsets(matrix: GatheredMatrix, group: Group, first_row: gl.tensor) -> gl.tensor:
    """Return the offsets, in vectors, of 64 rows of `group`. Past its end they are `_NO_ROW`."""
    layout: gl.constexpr = gl.SliceLayout(1, _get_copy_layout(matrix.base.pointer.dtype.element_ty))
    rows = first_row + gl.arange(0, WGMMA_M, layout)
    indices = gl.load(matrix.row_indices + group.row_start + rows, rows < group.row_count).to(gl.int32)
    return gl.where(rows < group.row_count, indices * matrix.stride_in_vectors, _NO_ROW)


@gluon.jit
def gather_rows(
    buffer: gl.shared_memory_descriptor, matrix: GatheredMatrix, row_offsets: gl.tensor, column_start: gl.tensor
) -> None:
    """Start to fill `buffer`, with zeros for `_NO_ROW` and past the last column."""
    vector_size: gl.constexpr = _get_vector_size(buffer.dtype)
    columns = column_start + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _get_copy_layout(buffer.dtype)))[None, :]
    # The producer has too few registers to keep a 64-bit address for each row.
    offsets = ptx.prevent_hoisting(row_offsets)[:, None]
    in_bounds = (offsets != _NO_ROW) & (columns < matrix.vectors_per_row * vector_size)
    pointers = matrix.base.pointer + columns + offsets.to(gl.uint32, bitcast=True).to(gl.int64) * vector_size
    _async_load(buffer, pointers, in_bounds)


@gluon.jit
def arrive_after_gathers(barrier: gl.shared_memory_descriptor) -> None:
    """Make each of the `GATHER_THREAD_COUNT` threads arrive on `barrier` when its copies are complete."""
    async_copy.mbarrier_arrive(barrier, increment_count=False)
