"""flash-attn 2's `flash_attn_with_kvcache`."""

from collections.abc import Callable
from typing import Literal, Protocol, cast, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.attn.args import ForwardArgs, KvCacheLayout
from backburn.attn.kv_cache.interface import attend_to_cache
from backburn.attn.kv_cache.op import AppendArgs, append_op
from backburn.attn.kv_cache.validation import normalize_cache_call, validate_no_gradient
from backburn.interop.flash_attn.options import convert_options, normalize_flag
from backburn.ops.rotary.interface import apply_rotary
from backburn.runtime.fast_path import make_inference_fast_path
from backburn.runtime.tensor_utils import apply_autocast
from backburn.runtime.validation import (
    normalize_count,
    validate_device,
    validate_float_tensor,
    validate_matching_tensor,
    validate_shape,
)


class _KvCacheFunction[**P](Protocol):
    """A literal `return_softmax_lse=True` makes the result a tuple."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *args: object, return_softmax_lse: Literal[True], **kwargs: object
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor: ...


def _overload_result_type[**P](function: Callable[P, Tensor | tuple[Tensor, Tensor]]) -> _KvCacheFunction[P]:
    """Return `function` itself. This decorator only changes its static type."""
    return cast(_KvCacheFunction[P], function)


@_overload_result_type
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append `k` and `v` to the caches in place, and compute `bb.attention_with_kv_cache` over the result.

    Args:
        k, v: `[B, Snew, Hkv, D]`, written from index `cache_seqlens` on. `cache_seqlens` itself is not updated.
        rotary_cos, rotary_sin: `[positions, R / 2]`. They rotate `k` and `q` from position `cache_seqlens` on. Without
            `causal` or a window, every query has that first position.
        cache_seqlens: The lengths before the append, as an int or a `[B]`. None means the whole cache.
        cache_batch_idx: `[B]`: the index of each sequence in the caches. With `k`, the indices must be distinct.
        cache_leftpad: `[B]`: the index of each sequence's first key.
        num_splits: If it is positive, the keys of a sequence are divided into at most that many splits.
    """
    # These conversions may read tensors, so they precede the fast path.
    options = convert_options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic=False)
    return_softmax_lse = normalize_flag("return_softmax_lse", return_softmax_lse)
    out, lse = _append_and_attend(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        options["scale"], options["causal"], options["window"], options["softcap"],
        normalize_flag("rotary_interleaved", rotary_interleaved), alibi_slopes, num_splits,
    )  # fmt: skip
    if k is not None and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([k_cache, v_cache])  # a replay bypasses the dispatcher
    return (out, lse) if return_softmax_lse else out


@make_inference_fast_path
def _append_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    scale: float | None,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    is_interleaved: bool,
    alibi_slopes: Tensor | None,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    validate_float_tensor("q", q, min_dims=1)
    # A scalar length depends on the capacity, so a placeholder is validated first.
    seqlens = cache_seqlens if isinstance(cache_seqlens, Tensor) else q.new_empty(q.shape[0], dtype=torch.int32)
    max_split_count = normalize_count("num_splits", num_splits) or None
    layout = KvCacheLayout(seqlens, block_table, cache_batch_idx, cache_leftpad, max_split_count)
    args = normalize_cache_call(
        q, k_cache, v_cache, layout, causal=causal, window=window, scale=scale, softcap=softcap,
        alibi_slopes=alibi_slopes,
    )  # fmt: skip
    new_tokens = None if k is None and v is None else _normalize_new_tokens(k, v, args)
    if not isinstance(cache_seqlens, Tensor):
        seqlens.fill_(_normalize_scalar_seqlen(cache_seqlens, layout.get_capacity(k_cache), k))
    has_rotary = rotary_cos is not None or rotary_sin is not None
    if new_tokens is None:
        if has_rotary:
            raise ValueError("rotary_cos and rotary_sin rotate the new keys, so k and v must not be None")
        return attend_to_cache(args, layout)

    k, v = new_tokens
    if has_rotary:
        tables = _validate_rotary_tables(rotary_cos, rotary_sin, args.q)
        has_query_positions = causal or window != (None, None)
        q, k = _rotate_new_tokens(args.q, k, tables, seqlens, is_interleaved, has_query_positions)
        args = args._replace(q=q)
    new_seqlens = append_op(AppendArgs(k_cache, v_cache, k, v, layout, args.backend))
    return attend_to_cache(args, layout._replace(seqlens=new_seqlens))


def _normalize_new_tokens(k: Tensor | None, v: Tensor | None, args: ForwardArgs) -> tuple[Tensor, Tensor]:
    """Return `k` and `v` after autocast."""
    if k is None or v is None:
        raise ValueError("k and v must both be None or both be tensors")
    validate_no_gradient({"k": k, "v": v})
    validate_float_tensor("k", k, min_dims=2)
    validate_float_tensor("v", v)
    k = apply_autocast(k)
    v = apply_autocast(v)
    for name, x, cache in ("k", k, args.k), ("v", v, args.v):
        expected_shape = args.q.shape[0], k.shape[1], *cache.shape[2:]
        validate_matching_tensor(name, x, expected_shape, args.q, allow_float32=False)
        if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(
                f"{name}_cache must not be an expanded tensor if {name} is appended to it, got strides "
                f"{cache.stride()} for shape {tuple(cache.shape)}: clone it first"
            )
    return k, v


def _normalize_scalar_seqlen(cache_seqlens: object, capacity: int, k: Tensor | None) -> int:
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("cache_seqlens must not be None, since it is the index at which k and v are appended")
        return capacity
    seqlen = normalize_count("cache_seqlens", cache_seqlens, "an int, an integer tensor or None")
    new_count = 0 if k is None else k.shape[1]
    if seqlen + new_count > capacity:
        raise ValueError(
            f"cache_seqlens must be at most the capacity {capacity} minus the {new_count} new keys, got {seqlen}"
        )
    return seqlen


def _validate_rotary_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must both be None or both be tensors")
    validate_no_gradient({"rotary_cos": cos, "rotary_sin": sin})
    for name, table in ("rotary_cos", cos), ("rotary_sin", sin):
        validate_float_tensor(name, table)
        validate_device(name, table.device, q.device)
    if cos.dim() != 2 or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(f"rotary_cos must be [positions, at most {q.shape[3] // 2}], got shape {tuple(cos.shape)}")
    validate_shape("rotary_sin", sin, cos.shape)
    return cos, sin


def _rotate_new_tokens(
    q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor], seqlens: Tensor, interleaved: bool, has_query_positions: bool
) -> tuple[Tensor, Tensor]:
    def rotate_pair(first: Tensor, second: Tensor, has_positions: bool) -> tuple[Tensor, Tensor]:
        seqlen = first.shape[1]
        positions = seqlens[:, None]
        if has_positions and seqlen != 1:
            positions = positions + torch.arange(seqlen, device=seqlens.device)
        # Unlike indexing, `embedding` rejects a negative position.
        cos, sin = (F.embedding(positions, table).expand(-1, seqlen, -1) for table in tables)
        return apply_rotary(first, second, cos, sin, interleaved=interleaved)

    if q.shape[1] == k.shape[1] and (has_query_positions or q.shape[1] == 1):
        return rotate_pair(q, k, has_positions=True)
    # The positions differ, so each tensor is paired with one that has no heads.
    return rotate_pair(q, q[:, :, :0], has_query_positions)[0], rotate_pair(k, k[:, :, :0], has_positions=True)[0]
