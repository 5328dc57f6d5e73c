"""Address the keys and values of a KV cache, which may be paged."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.args import KvCacheLayout
from backburn.attn.common.memory import get_padded_head_dim
from backburn.runtime.launch import Int64, StridedTensor


class BatchTable(NamedTuple):
    """A `[B, N]` tensor, such as a block table, on whose strides kernels are not specialized."""

    pointer: Tensor | None  # None if there is no table
    batch_stride: Int64 | None
    column_stride: Int64 | None


class CacheParams(NamedTuple):
    """The device-side form of `KvCacheLayout`, for the kernels that validate it."""

    seqlens: Tensor
    block_table: BatchTable
    batch_indices: Tensor | None
    left_padding: Tensor | None
    capacity: int
    page_count: int  # the size of the cache's first dimension
    page_size: int  # the size of its second


def make_batch_table(table: Tensor | None) -> BatchTable:
    return BatchTable(None, None, None) if table is None else BatchTable(table, *map(Int64, table.stride()))


def make_cache_params(cache: Tensor, layout: KvCacheLayout) -> CacheParams:
    return CacheParams(
        seqlens=layout.seqlens.contiguous(),
        block_table=make_batch_table(layout.block_table),
        batch_indices=None if layout.batch_indices is None else layout.batch_indices.contiguous(),
        left_padding=None if layout.left_padding is None else layout.left_padding.contiguous(),
        capacity=layout.get_capacity(cache),
        page_count=cache.shape[0],
        page_size=cache.shape[1],
    )


@triton.jit
def load_batch_table(table: BatchTable, batch: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `table[batch, columns]`, and 0 where `mask` is false."""
    pointers = table.pointer + batch * table.batch_stride + columns * table.column_stride
    return tl.load(pointers, mask=mask, other=0)


@triton.jit
def load_validated_pages(cache: CacheParams, batch: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pages = load_batch_table(cache.block_table, batch, columns, mask)
    is_valid = ~mask | ((pages >= 0) & (pages < cache.page_count))
    tl.device_assert(is_valid, "block_table must hold indices of pages of the cache, up to each sequence's length")
    return pages


@triton.jit
def load_validated_batch_index(cache: CacheParams, batch: tl.tensor) -> tl.tensor:
    """Return the index of the sequence `batch` in the first dimension of a cache that is not paged."""
    if cache.batch_indices is None:
        return batch
    else:
        index = tl.load(cache.batch_indices + batch)
        tl.device_assert((index >= 0) & (index < cache.page_count), "cache_batch_idx must index the cache's batch")
        return index.to(tl.int32)


@triton.jit
def get_cache_pointers(
    tensor: StridedTensor, pages: tl.tensor, rows: tl.tensor, heads: tl.tensor, head_dim: tl.constexpr
) -> tl.tuple:
    """Return the pointers to the tile `tensor[pages, rows, heads]`, and the mask of its columns.

    Each index is a scalar or a vector with one element for each row of the tile, and at least one is a vector.
    """
    page_stride, row_stride, head_stride, column_stride = tensor.strides
    offsets = pages.to(tl.int64) * page_stride + heads.to(tl.int64) * head_stride + rows.to(tl.int64) * row_stride
    columns = tl.arange(0, get_padded_head_dim(head_dim))[None, :]
    return tensor.pointer + offsets[:, None] + columns.to(tl.int64) * column_stride, columns < head_dim
