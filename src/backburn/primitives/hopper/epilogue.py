"""Epilogues, which store a warpgroup's accumulator to global memory.

`issue_tma_store` stages the tile in shared memory. `store_from_registers` is for kernels that have none left for that.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from backburn.primitives.hopper.compat import async_atomic_add, async_store, barrier
from backburn.primitives.hopper.wgmma import get_column_indices
from backburn.runtime.launch import Int64, StridedTensor

_VECTOR_SIZE = gl.constexpr(8)


@gluon.jit
def issue_tma_store(
    tile: gl.tensor,
    staging_buffer: gl.shared_memory_descriptor,
    descriptor: tma.tensor_descriptor,
    coords: gl.tuple,
    max_pending_stores: gl.constexpr = 0,
    accumulates: gl.constexpr = False,
) -> None:
    """Convert `tile` to the dtype of `descriptor`, and start to store or add it at `coords` through `staging_buffer`.

    This first waits until all but the last `max_pending_stores` of the warpgroup's TMA stores have read their buffers.
    The caller must call `tma.store_wait(0)` before it exits or uses `staging_buffer` for anything else.
    """
    tma.store_wait(max_pending_stores)
    barrier()
    staging_buffer.store(tile.to(descriptor.dtype))
    fence_async_shared()
    if accumulates:
        async_atomic_add(descriptor, coords, staging_buffer)
    else:
        async_store(descriptor, coords, staging_buffer)


class GlobalOutput(NamedTuple):
    """An output tensor for `store_from_registers`.

    Sizes and strides are counted in vectors of 8 elements, which tells the compiler that the stores are aligned.
    """

    base: StridedTensor  # has no strides, and only specializes the kernel on the alignment of the address
    strides_in_vectors: tuple[Int64, ...]  # of all dimensions but the last
    vectors_per_row: int


def make_global_output(tensor: Tensor) -> GlobalOutput:
    """The last dimension of `tensor` must be contiguous. Its size and all other strides must be multiples of 8."""
    strides_in_vectors = tuple(Int64(stride // _VECTOR_SIZE.value) for stride in tensor.stride()[:-1])
    return GlobalOutput(StridedTensor(tensor, ()), strides_in_vectors, tensor.shape[-1] // _VECTOR_SIZE.value)


@gluon.jit
def store_from_registers(
    output: GlobalOutput,
    tile: gl.tensor,
    origin: gl.tuple,
    row_dim: gl.constexpr,
    row_indices: gl.tensor,
    row_count: gl.tensor,
    column_start: gl.tensor = 0,
) -> None:
    """Store `tile` in a matrix that is a view of `output`, and skip the elements outside that matrix.

    `origin` is the index of the first row of the matrix in every dimension of `output` but the last. The matrix has
    `row_count` rows along `row_dim`. The tile goes to its rows `row_indices`, from column `column_start`.
    """
    rows = gl.convert_layout(row_indices, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]
    columns = get_column_indices(tile)[None, :] + column_start
    vector_offsets = 0
    for dim in gl.static_range(len(origin)):
        if dim != row_dim:
            vector_offsets += origin[dim] * output.strides_in_vectors[dim]
    vector_offsets += (origin[row_dim] + rows) * output.strides_in_vectors[row_dim]
    in_bounds = (rows < row_count) & (columns < output.vectors_per_row * _VECTOR_SIZE)
    pointers = output.base.pointer + vector_offsets * _VECTOR_SIZE + columns
    gl.store(pointers, tile.to(output.base.pointer.dtype.element_ty), mask=in_bounds)
