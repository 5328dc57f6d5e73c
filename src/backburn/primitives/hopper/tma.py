"""Tensor Memory Accelerator (TMA) descriptors, and pipelines that TMA loads fill.

TMA clips stores and zero-fills loads at the bounds of a descriptor, so kernels need no predicates for partial tiles.
A store is clipped only to 16 bytes, so it may overwrite the padding after a row of another length.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from backburn.primitives.alignment import ALIGNMENT_BYTES, is_aligned
from backburn.primitives.hopper.compat import async_load
from backburn.primitives.hopper.pipeline import Pipeline, create_pipeline, get_full_barrier, producer_acquire
from backburn.runtime.launch import FakePointer

WGMMA_SWIZZLE_BYTES = gl.constexpr(128)  # the shared-memory swizzle of every WGMMA operand
UNBOUNDED_DIM_SIZE = gl.constexpr(2**30)  # the size of a dimension that TMA must not clip


class TmaBlock(NamedTuple):
    """The shape of one TMA transfer, and its layout in shared memory."""

    shape: tuple[int, ...]  # powers of two
    swizzle_bytes: int = WGMMA_SWIZZLE_BYTES.value  # 0 for no swizzle


class TmaDescriptor(NamedTuple):
    """A kernel argument that replaces Triton's `TensorDescriptor`, whose validation takes longer than a launch."""

    base: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: TmaBlock

    @property
    def specialization_key(self) -> tuple:
        return TmaDescriptor, self.base.dtype, self.block

    @staticmethod
    def make_fake_argument(dtype: torch.dtype, block: TmaBlock) -> TensorDescriptor:
        dim_count = len(block.shape)
        layout = gl.NVMMASharedLayout(block.swizzle_bytes, 8 * dtype.itemsize, dim_count)
        strides = [ALIGNMENT_BYTES] * (dim_count - 1) + [1]
        base = FakePointer(dtype, is_aligned=True)
        return TensorDescriptor(base, list(block.shape), strides, list(block.shape), layout)


def make_tma_descriptor(tensor: torch.Tensor, block: TmaBlock) -> TmaDescriptor:
    """Return a descriptor with the shape and strides of `tensor`, which must satisfy `is_tma_aligned`."""
    return TmaDescriptor(tensor, tensor.shape, tensor.stride(), block)


def is_tma_aligned(descriptor: TmaDescriptor) -> bool:
    """Return whether TMA can access the tensor of `descriptor` in place."""
    *outer_strides, last_stride = descriptor.strides
    return last_stride == 1 and is_aligned(descriptor.base, outer_strides)


def make_ragged_descriptor(descriptor: TmaDescriptor) -> TmaDescriptor:
    """Convert a descriptor of shape [..., rows, columns] to one that clips each transfer to a range of rows.

    The range is chosen at run time by `get_ragged_coords`, so one descriptor covers every segment of a ragged tensor.
    TMA clips only at the end of a dimension, so the range is addressed as the last rows of a row dimension of size
    2**30. Two new leading dimensions correct the address. The second moves the end of the row dimension to the end of
    the range. The first subtracts the 2**30 rows again, which works because addresses wrap around at 2**64.
    """
    unbounded = UNBOUNDED_DIM_SIZE.value
    *outer_shape, _, column_count = descriptor.shape
    row_stride = descriptor.strides[-2]
    return TmaDescriptor(
        descriptor.base,
        shape=(unbounded + 1, unbounded, *outer_shape, unbounded, column_count),
        strides=(2**34 - row_stride, row_stride, *descriptor.strides),
        block=TmaBlock((1, 1, *descriptor.block.shape), descriptor.block.swizzle_bytes),
    )


@gluon.jit
def get_ragged_coords(
    row_offset: gl.tensor, row_count: gl.tensor, outer_coords: gl.tuple, row: gl.tensor, column: gl.tensor
) -> gl.tuple:
    """Return the coordinates, in a ragged descriptor, of `row` within the `row_count` rows from `row_offset`."""
    range_coords = UNBOUNDED_DIM_SIZE, row_offset + row_count
    tile_coords = UNBOUNDED_DIM_SIZE - row_count + row, column
    return range_coords + outer_coords + tile_coords


@gluon.jit
def allocate_tiles(
    dtype: gl.constexpr, stage_count: gl.constexpr, row_count: gl.constexpr, column_count: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocate `stage_count` tiles in the swizzled shared-memory layout that both TMA and WGMMA support."""
    layout: gl.constexpr = gl.NVMMASharedLayout(WGMMA_SWIZZLE_BYTES, dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(dtype, [stage_count, row_count, column_count], layout)


@gluon.jit
def create_tma_pipeline(
    descriptor: tma.tensor_descriptor,
    stage_count: gl.constexpr,
    consumer_count: gl.constexpr,
    producer_count: gl.constexpr = 1,
) -> Pipeline:
    """Return a pipeline for the tiles of `descriptor`, which span the last two dimensions of its block."""
    buffers = allocate_tiles(descriptor.dtype, stage_count, descriptor.block_shape[-2], descriptor.block_shape[-1])
    return create_pipeline(buffers, consumer_count, producer_count)


@gluon.jit
def issue_tma_load(
    pipeline: Pipeline,
    pipeline_count: gl.tensor,
    descriptor: tma.tensor_descriptor,
    coords: gl.tuple,
    extra_bytes: gl.constexpr = 0,
) -> gl.shared_memory_descriptor:
    """Acquire the stage for `pipeline_count`, and start to load the tile at `coords` into it.

    The load commits the stage when it completes. Return the stage's full barrier, which also expects `extra_bytes`
    from further TMA loads that the caller issues.
    """
    buffer = producer_acquire(pipeline, pipeline_count)
    full_barrier = get_full_barrier(pipeline, pipeline_count)
    mbarrier.expect(full_barrier, descriptor.block_type.nbytes + extra_bytes)
    async_load(descriptor, coords, full_barrier, buffer)
    return full_barrier
