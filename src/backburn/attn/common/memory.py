"""Load and store tiles of a [B, S, H, D] tensor through pointers, with 64-bit offsets and bounds checks."""

import triton
import triton.language as tl

from backburn.attn.common.seqlen_info import RowIndices
from backburn.runtime.launch import StridedTensor


@triton.constexpr_function
def get_padded_head_dim(head_dim: int) -> int:
    """Round `head_dim` up to a power of two, and to at least 16, which a tensor core needs."""
    return max(16, 1 << (head_dim - 1).bit_length())


@triton.jit
def get_tile_pointers(tensor: StridedTensor, rows: RowIndices, head_dim: tl.constexpr) -> tl.tuple:
    """Return the pointers to the elements of `rows`, and a mask of those that are in bounds."""
    columns = tl.arange(0, get_padded_head_dim(head_dim))
    batch_stride, row_stride, head_stride, column_stride = tensor.strides
    base = tensor.pointer + tl.cast(rows.sequence.batch, tl.int64) * batch_stride + rows.head.to(tl.int64) * head_stride
    tokens = (rows.sequence.offset + rows.indices).to(tl.int64)
    pointers = base + tokens[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    in_bounds = (rows.indices < rows.sequence.seqlen)[:, None] & (columns < head_dim)[None, :]
    return pointers, in_bounds


@triton.jit
def load_tile(tensor: StridedTensor, rows: RowIndices, head_dim: tl.constexpr) -> tl.tensor:
    """Load `rows`, with zeros for the rows past the end of the sequence and for the columns past `head_dim`."""
    pointers, in_bounds = get_tile_pointers(tensor, rows, head_dim)
    return tl.load(pointers, mask=in_bounds, other=0.0)


@triton.jit
def store_tile(tensor: StridedTensor, rows: RowIndices, head_dim: tl.constexpr, tile: tl.tensor) -> None:
    pointers, in_bounds = get_tile_pointers(tensor, rows, head_dim)
    tl.store(pointers, tile, mask=in_bounds)
