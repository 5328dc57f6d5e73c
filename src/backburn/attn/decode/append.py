"""The kernel that appends keys and values to a KV cache. Each program copies one token."""

from dataclasses import dataclass

import triton
import triton.language as tl

from backburn.attn.decode.cache import (
    CacheParams,
    get_cache_pointers,
    load_validated_batch_index,
    load_validated_pages,
)
from backburn.runtime.launch import DeviceAssertConfig

_HEAD_BLOCK_SIZE = tl.constexpr(8)


@dataclass(frozen=True)
class AppendConfig(DeviceAssertConfig):
    head_dim: int
    head_dim_v: int


@triton.jit
def _copy_heads(
    tensors: tl.tuple, source_index: tl.tuple, cache_index: tl.tuple, num_heads: tl.tensor, head_dim: tl.constexpr
) -> None:
    """Copy one token between `tensors`, the new rows and their cache. An index is that of the first two dimensions."""
    source, cache = tensors
    for head_start in range(0, num_heads, _HEAD_BLOCK_SIZE):
        heads = head_start + tl.arange(0, _HEAD_BLOCK_SIZE)
        source_pointers, column_mask = get_cache_pointers(source, source_index[0], source_index[1], heads, head_dim)
        cache_pointers, _ = get_cache_pointers(cache, cache_index[0], cache_index[1], heads, head_dim)
        in_bounds = (heads < num_heads)[:, None] & column_mask
        tl.store(cache_pointers, tl.load(source_pointers, mask=in_bounds), mask=in_bounds)


@triton.jit
def append_kernel(
    k_tensors: tl.tuple,
    v_tensors: tl.tuple,
    cache: CacheParams,
    new_seqlens: tl.tensor,
    token_count: tl.tensor,
    num_heads: tl.tensor,
    config: tl.constexpr,
) -> None:
    batch = tl.program_id(0) // token_count
    token = tl.program_id(0) % token_count
    seqlen = tl.load(cache.seqlens + batch)
    has_space = (seqlen >= 0) & (seqlen <= cache.capacity - token_count)
    tl.device_assert(has_space, "cache_seqlens must be from 0 to the cache's capacity minus the number of new keys")
    position = seqlen + token
    if cache.block_table.pointer is None:
        page = load_validated_batch_index(cache, batch)
    else:
        page = load_validated_pages(cache, batch, position // cache.page_size, has_space)
    cache_index = page, position % cache.page_size
    _copy_heads(k_tensors, (batch, token), cache_index, num_heads, config.head_dim)
    _copy_heads(v_tensors, (batch, token), cache_index, num_heads, config.head_dim_v)
    tl.store(new_seqlens + batch, seqlen + token_count, mask=token == 0)
