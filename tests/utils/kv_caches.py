"""KV caches whose unused slots hold NaN, and the tolerance rule for attention over them."""

from typing import NamedTuple

import torch

from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.attention import attention_reference
from tests.utils.tolerance import assert_error_within_bound

INVALID_PAGE = -(2**30)


class Cache(NamedTuple):
    k: torch.Tensor
    v: torch.Tensor
    seqlens: torch.Tensor
    block_table: torch.Tensor | None


def make_sequences(seqlens, num_kv_heads=1, head_dim=64, head_dim_v=None, dtype=HALF_DTYPE):
    """Return a `(k, v)` of shape `[seqlen, Hkv, D]` for each length."""
    return [
        tuple(randn(seqlen, num_kv_heads, size, dtype=dtype) for size in (head_dim, head_dim_v or head_dim))
        for seqlen in seqlens
    ]


def make_cache(sequences, capacity, page_size=None, reserved_count=0):
    """Store `sequences` in a cache. Its pages are shuffled, and cover `reserved_count` more keys for each sequence."""
    seqlens = torch.tensor([len(k) for k, _ in sequences], dtype=torch.int32, device=DEVICE)
    caches = [x.new_full((len(sequences), capacity, *x.shape[1:]), torch.nan) for x in sequences[0]]
    for batch_index, sequence in enumerate(sequences):
        for cache, x in zip(caches, sequence, strict=True):
            cache[batch_index, : len(x)] = x
    if page_size is None:
        return Cache(*caches, seqlens, None)
    max_pages = capacity // page_size
    permutation = torch.randperm(len(sequences) * max_pages, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    paged_caches = [x.view(len(permutation), page_size, *x.shape[2:])[permutation] for x in caches]
    block_table = permutation.argsort().view(len(sequences), max_pages).int()
    is_unused = torch.arange(max_pages, device=DEVICE) * page_size >= seqlens[:, None] + reserved_count
    return Cache(*paged_caches, seqlens, block_table.masked_fill(is_unused, INVALID_PAGE))


def _compute_reference(q, sequences, dtype, sinks=None, alibi_slopes=None, **options):
    sinks = None if sinks is None else sinks.to(dtype)
    results = []
    for batch_index, (k, v) in enumerate(sequences):
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.dim() == 1 else alibi_slopes[batch_index]
        inputs = (x[None].to(dtype) for x in (q[batch_index], k, v))
        results.append(attention_reference(*inputs, sinks, alibi_slopes=slopes, **options))
    return [torch.cat(tensors) for tensors in zip(*results, strict=True)]


def assert_cache_attention_close(actual_results, q, sequences, **options):
    """Compare `(out, lse)` with the formula, applied to each of `sequences`."""
    exact_results = _compute_reference(q, sequences, torch.float64, **options)
    low_precision_results = _compute_reference(q, sequences, q.dtype, **options)
    for name, actual, exact, low_precision in zip(
        ("out", "lse"), actual_results, exact_results, low_precision_results, strict=True
    ):
        assert_error_within_bound(name, actual, exact, low_precision, exact, q.dtype)
