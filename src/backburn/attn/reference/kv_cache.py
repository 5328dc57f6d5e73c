"""Reference operators for a KV cache. They read the lengths on the host, and so synchronize with a GPU."""

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionTensors, KvCacheLayout
from backburn.attn.reference import batch


def _validate_range(name: str, values: Tensor, is_valid: Tensor, description: str) -> None:
    if not is_valid.all():
        index = (~is_valid).nonzero()[0].tolist()
        raise ValueError(f"{name} must be {description}, got {name}{index}={int(values[*index])}")


def validate_layout_values(cache: Tensor, layout: KvCacheLayout, appended_count: int = 0) -> None:
    """Require that the keys of `layout`, and `appended_count` more for each sequence, lie within `cache`."""
    seqlens = layout.seqlens.long()
    capacity = layout.get_capacity(cache)
    description = f"from 0 to the cache's capacity {capacity}"
    if appended_count:
        description += f" minus the {appended_count} new keys"
    _validate_range("cache_seqlens", seqlens, (seqlens >= 0) & (seqlens <= capacity - appended_count), description)
    seqlens = seqlens + appended_count
    if (left_padding := layout.left_padding) is not None:
        is_valid = (left_padding >= 0) & (left_padding <= seqlens)
        _validate_range("cache_leftpad", left_padding, is_valid, "from 0 to cache_seqlens")
    description = f"from 0 to {len(cache) - 1}, to index the cache's first dimension"
    if (indices := layout.batch_indices) is not None:
        _validate_range("cache_batch_idx", indices, (indices >= 0) & (indices < len(cache)), description)
    if (pages := layout.block_table) is not None:
        is_unused = torch.arange(pages.shape[1], device=pages.device) * cache.shape[1] >= seqlens[:, None]
        _validate_range("block_table", pages, is_unused | ((pages >= 0) & (pages < len(cache))), description)


def _locate_keys(cache: Tensor, layout: KvCacheLayout, batch_index: int, start: int, stop: int) -> tuple:
    """Return the index into `cache` of the positions `[start, stop)` of one sequence."""
    if layout.block_table is None:
        cache_index = batch_index if layout.batch_indices is None else int(layout.batch_indices[batch_index])
        return cache_index, slice(start, stop)
    positions = torch.arange(start, stop, device=cache.device)
    page_size = cache.shape[1]
    return layout.block_table[batch_index, positions // page_size], positions % page_size


def forward(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs, layout: KvCacheLayout) -> None:
    """Fill `tensors.out`, `tensors.stats` and `lse`, given a `layout` whose values are valid."""
    q, k_cache, v_cache, out, stats = tensors
    batch_indices = torch.arange(len(q), device=q.device)
    for batch_index, stop in enumerate(layout.seqlens.tolist()):
        start = 0 if layout.left_padding is None else int(layout.left_padding[batch_index])
        keys = _locate_keys(k_cache, layout, batch_index, start, stop)
        entry = slice(batch_index, batch_index + 1)
        entry_tensors = AttentionTensors(q[entry], k_cache[keys][None], v_cache[keys][None], out[entry], stats[entry])
        alibi_slopes = None if args.alibi_slopes is None else args.alibi_slopes[entry]
        entry_args = args._replace(q_offset=stop - start - q.shape[1], alibi_slopes=alibi_slopes)
        batch.forward(entry_tensors, lse[entry], entry_args, batch_indices[entry])


def append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, layout: KvCacheLayout, new_seqlens: Tensor) -> None:
    """Write `k` and `v` after the keys of `layout`, whose values are valid, and fill `new_seqlens`."""
    token_count = k.shape[1]
    for batch_index, seqlen in enumerate(layout.seqlens.tolist()):
        keys = _locate_keys(k_cache, layout, batch_index, seqlen, seqlen + token_count)
        k_cache[keys] = k[batch_index]
        v_cache[keys] = v[batch_index]
    torch.add(layout.seqlens, token_count, out=new_seqlens)
