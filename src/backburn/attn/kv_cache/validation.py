"""Validate the shapes, dtypes and devices of a KV cache and of its indices. The backends validate the values."""

from collections.abc import Mapping
from typing import Unpack

import torch
from torch import Tensor

from backburn.attn.args import AttentionOptionsWithLse, ForwardArgs, KvCacheLayout
from backburn.attn.validation import MAX_HEAD_DIM, normalize_attention_call
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.symbolic import is_statically_true
from backburn.runtime.tensor_utils import apply_autocast, get_autocast_dtype
from backburn.runtime.validation import (
    MAX_LENGTH,
    validate_device,
    validate_float_tensor,
    validate_shape,
    validate_tensor,
)

PAGE_SIZE_MULTIPLE = 16


def validate_no_gradient(tensors: Mapping[str, object]) -> None:
    for name, x in tensors.items():
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but attention over a KV cache computes none: call it under "
                "torch.no_grad(), or use bb.attention"
            )


def _validate_cache_tensor(name: str, cache: Tensor, q: Tensor, is_paged: bool) -> None:
    validate_float_tensor(name, cache)
    if cache.dim() != 4:
        dim_names = "pages, page_size" if is_paged else "batch, capacity"
        raise ValueError(f"{name} must be [{dim_names}, heads, head_dim], got shape {tuple(cache.shape)}")
    validate_device(name, cache.device, q.device)
    if get_autocast_dtype(cache) != q.dtype:
        raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {cache.dtype}")


def _validate_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, layout: KvCacheLayout) -> None:
    is_paged = layout.block_table is not None
    _validate_cache_tensor("k_cache", k_cache, q, is_paged)
    _validate_cache_tensor("v_cache", v_cache, q, is_paged)
    page_count, page_size, num_kv_heads, head_dim = k_cache.shape
    if head_dim != q.shape[3]:
        raise ValueError(f"k_cache must have q's head_dim, {q.shape[3]}, got {head_dim}")
    if (q.shape[2] % num_kv_heads if num_kv_heads else q.shape[2]) != 0:
        raise ValueError(f"k_cache's head count must divide q's, got {num_kv_heads} and {q.shape[2]}")
    validate_shape("v_cache", v_cache, (page_count, page_size, num_kv_heads, v_cache.shape[3]))
    if not 1 <= v_cache.shape[3] <= MAX_HEAD_DIM:
        raise ValueError(f"v_cache's head_dim must be from 1 to {MAX_HEAD_DIM}, got {v_cache.shape[3]}")
    if is_paged and (page_size == 0 or page_size % PAGE_SIZE_MULTIPLE != 0):
        raise ValueError(
            f"with block_table, the page size k_cache.shape[1] must be a positive multiple of {PAGE_SIZE_MULTIPLE}, "
            f"got {page_size}"
        )
    if not is_paged and layout.batch_indices is None and page_count != q.shape[0]:
        raise ValueError(f"without block_table, k_cache must have q's batch size, {q.shape[0]}, got {page_count}")
    capacity = layout.get_capacity(k_cache)
    if is_statically_true(capacity > MAX_LENGTH) or is_statically_true(page_count > MAX_LENGTH):
        raise ValueError(
            f"k_cache must have at most 2**29 pages, and 2**29 keys per sequence, got {page_count} and {capacity}"
        )


def _validate_index_tensor(name: str, x: Tensor, q: Tensor, dim_count: int = 1) -> None:
    validate_tensor(name, x, (torch.int32, torch.int64), "an int32 or int64 tensor")
    if x.dim() != dim_count or x.shape[0] != q.shape[0]:
        expected_shape = f"[{q.shape[0]}]" if dim_count == 1 else f"[{q.shape[0]}, max_pages]"
        raise ValueError(f"{name} must be {expected_shape} for q's batch size, got shape {tuple(x.shape)}")
    validate_device(name, x.device, q.device)


def _validate_layout(layout: KvCacheLayout, q: Tensor) -> None:
    _validate_index_tensor("cache_seqlens", layout.seqlens, q)
    if layout.block_table is not None:
        _validate_index_tensor("block_table", layout.block_table, q, dim_count=2)
    for name, x in ("cache_batch_idx", layout.batch_indices), ("cache_leftpad", layout.left_padding):
        if x is not None:
            _validate_index_tensor(name, x, q)
            if layout.block_table is not None:
                raise ValueError(f"{name} must be None if block_table is set")


def normalize_cache_call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, layout: KvCacheLayout, **options: Unpack[AttentionOptionsWithLse]
) -> ForwardArgs:
    """Validate the arguments of `attention_with_kv_cache`. The caches in the result are not yet autocast."""
    validate_no_gradient({"q": q, "k_cache": k_cache, "v_cache": v_cache, "sinks": options.get("sinks")})
    validate_float_tensor("q", q)
    q = apply_autocast(q)
    q, _, _, args = normalize_attention_call(q, q, q, **options)  # these options do not depend on the keys
    _validate_layout(layout, q)
    _validate_caches(q, k_cache, v_cache, layout)
    return ForwardArgs(q, k_cache, v_cache, args._replace(q_offset=None), get_forced_backend())
