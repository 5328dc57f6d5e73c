"""`attention_with_kv_cache`."""

from typing import Literal, TypedDict, Unpack, overload

from torch import Tensor

from backburn.attn.args import ForwardArgs, KvCacheLayout, Window
from backburn.attn.kv_cache.op import CacheAttentionArgs, cache_attention_op
from backburn.attn.kv_cache.validation import normalize_cache_call
from backburn.runtime.fast_path import make_inference_fast_path
from backburn.runtime.tensor_utils import apply_autocast


class CacheAttentionOptions(TypedDict, total=False):
    """The keyword parameters of `attention_with_kv_cache`, except `return_lse`."""

    block_table: Tensor | None
    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


@overload
def attention_with_kv_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, *,
    return_lse: Literal[False] = False, **options: Unpack[CacheAttentionOptions],
) -> Tensor: ...  # fmt: skip
@overload
def attention_with_kv_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, *,
    return_lse: Literal[True], **options: Unpack[CacheAttentionOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention_with_kv_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, *,
    return_lse: bool, **options: Unpack[CacheAttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def attention_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    block_table: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `attention` in which batch entry `b` attends to the first `cache_seqlens[b]` keys of a cache.

    The last query of an entry is aligned with the last of those keys. The rest of the cache is never read, and may hold
    NaN. No gradient is recorded, and an input that requires one raises `ValueError` unless gradients are disabled.
    A length or page index out of range raises `ValueError` on the CPU, and fails a device-side assertion on a GPU.

    Args:
        q: `[B, Sq, H, D]`.
        k_cache: `[B, capacity, Hkv, D]`, or `[pages, page_size, Hkv, D]` with `block_table`, with any strides.
        v_cache: Like `k_cache`, with any head dimension `Dv`.
        cache_seqlens: An int32 or int64 `[B]` on `q`'s device.
        block_table: An int32 or int64 `[B, max_pages]`. Key `j` of entry `b` is row `j % page_size` of page
            `block_table[b, j // page_size]`, where `page_size` is a multiple of 16. Unused elements are ignored.
        causal, window, scale, softcap, alibi_slopes, sinks, return_lse: As in `attention`.

    Returns:
        The output, `[B, Sq, H, Dv]`, or `(out, lse)` with `return_lse`.
    """
    out, lse = _run_cache_attention(
        q, k_cache, v_cache, cache_seqlens, block_table, causal, window, scale, softcap, alibi_slopes, sinks, return_lse
    )
    return (out, lse) if return_lse else out


def attend_to_cache(args: ForwardArgs, layout: KvCacheLayout) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp for the `args` that `normalize_cache_call` returned."""
    args = args._replace(k=apply_autocast(args.k), v=apply_autocast(args.v))
    out, lse, _ = cache_attention_op(CacheAttentionArgs(args, layout))
    return out, lse


@make_inference_fast_path
def _run_cache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    causal: bool,
    window: Window | None,
    scale: float | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    layout = KvCacheLayout(cache_seqlens, block_table)
    args = normalize_cache_call(
        q, k_cache, v_cache, layout, causal=causal, window=window, scale=scale, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, return_lse=return_lse,
    )  # fmt: skip
    return attend_to_cache(args, layout)
