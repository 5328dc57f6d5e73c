"""The Triton kernel that transposes a batch of matrices, with one square tile per CTA.

Sizes and strides are passed in units of vectors, for the reason that `primitives.row_tile` explains.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.transpose import reference
from backburn.ops.transpose.args import TransposeArgs
from backburn.runtime.launch import Int64, KernelConfig, StridedTensor, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_INTEGER_DTYPE_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_VECTOR_SIZE = 16
_MIN_KERNEL_DIM_SIZE = 8


@dataclass(frozen=True)
class _TransposeConfig(KernelConfig):
    block_size: int
    load_vector_size: int  # divides the column count and the strides of `x`
    store_vector_size: int  # divides the row count of `x`


@triton.jit
def transpose_kernel(
    x: StridedTensor, y: StridedTensor, shape_in_vectors: tl.tuple, strides_in_vectors: tl.tuple, config: tl.constexpr
) -> None:
    vectors_per_column, vectors_per_row = shape_in_vectors
    batch_stride, row_stride = strides_in_vectors
    row_count = vectors_per_column * config.store_vector_size
    column_count = vectors_per_row * config.load_vector_size
    row_block_count = tl.cdiv(row_count, config.block_size).to(tl.int32)
    column_block_count = tl.cdiv(column_count, config.block_size).to(tl.int32)
    batch = (tl.program_id(0) // (row_block_count * column_block_count)).to(tl.int64)
    tile_index = tl.program_id(0) % (row_block_count * column_block_count)
    row_start = (tile_index // column_block_count).to(tl.int64) * config.block_size
    rows = row_start + tl.arange(0, config.block_size)[:, None]
    column_start = (tile_index % column_block_count).to(tl.int64) * config.block_size
    columns = column_start + tl.arange(0, config.block_size)[None, :]
    in_bounds = (rows < row_count) & (columns < column_count)
    x_pointers = x.pointer + (batch * batch_stride + rows * row_stride) * config.load_vector_size + columns
    elements = tl.load(x_pointers, mask=in_bounds)
    tl.store(y.pointer + (batch * column_count + columns) * row_count + rows, elements, mask=in_bounds)


def run_transpose(y: Tensor, args: TransposeArgs) -> None:
    row_count, column_count = args.x.shape[-2:]
    # With another column stride, the transpose is probably a plain copy. A small dimension leaves tiles almost empty.
    if args.x.stride(-1) != 1 or min(row_count, column_count) < _MIN_KERNEL_DIM_SIZE:
        reference.run_transpose(y, args)
        return
    integer_dtype = _INTEGER_DTYPE_BY_ITEMSIZE[args.x.itemsize]
    x = args.x.view(integer_dtype).reshape(-1, row_count, column_count)
    batch_stride, row_stride, _ = x.stride()
    config = _TransposeConfig(
        block_size=128 if x.itemsize == 1 else 64,
        load_vector_size=math.gcd(_MAX_VECTOR_SIZE, column_count, batch_stride, row_stride),
        store_vector_size=math.gcd(_MAX_VECTOR_SIZE, row_count),
    )
    launch_kernel(
        transpose_kernel,
        len(x) * cdiv(row_count, config.block_size) * cdiv(column_count, config.block_size),
        config,
        StridedTensor(x, ()),
        StridedTensor(y.view(integer_dtype), ()),
        (Int64(row_count // config.store_vector_size), Int64(column_count // config.load_vector_size)),
        (Int64(batch_stride // config.load_vector_size), Int64(row_stride // config.load_vector_size)),
    )
