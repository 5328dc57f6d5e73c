"""Attention's public functions."""

import inspect
from collections.abc import Sequence
from typing import Literal, Unpack, cast, overload

import torch
from torch import Tensor

from backburn.attn.args import AttentionOptions, AttentionOptionsWithLse, ForwardArgs, ForwardOutputs, Window
from backburn.attn.dispatch import is_decoding_call, select_attention_backend
from backburn.attn.op import attention_function, attention_op
from backburn.attn.validation import normalize_attention_call, normalize_score_coordinates
from backburn.masks.mask import Mask
from backburn.random.reference import compute_attention_keep_mask
from backburn.random.seeds import make_seed_tensor, resolve_seed, validate_seed
from backburn.runtime.backends import Explanation, get_forced_backend
from backburn.runtime.fast_path import make_args_fast_path, make_fast_path
from backburn.runtime.validation import normalize_float

_DROPOUT_MASK_CHUNK_SIZE = 2**26  # the number of elements generated at a time, which bounds the temporaries


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[AttentionOptions]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[AttentionOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    q_offset: int | Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `dropout(softmax(scale * q @ k.T + bias)) @ v` for every head, with memory linear in sequence length.

    A fully masked query has an output and gradients of zero.

    Args:
        q: `[B, Sq, H, D]`, in float16, bfloat16, float32 or float64, with any strides.
        k: `[B, Sk, Hkv, D]`. With GQA or MQA, query head `h` uses KV head `h // (H // Hkv)`.
        v: `[B, Sk, Hkv, Dv]`. The head dimensions `D` and `Dv` may each be from 1 to 512.
        causal: Mask the keys after each query's position.
        window: A sliding window `(left, right)`: the number of keys before and after its position that a query attends
            to. A bound of None is unlimited.
        mask: A `bb.masks.Mask`, or a bool tensor broadcastable to `[B, H, Sq, Sk]` that is True where a query attends
            to a key.
        bias: Added to the scores. It is broadcastable to `[B, H, Sq, Sk]`, has `q`'s dtype or float32, and gets a
            gradient of its own shape.
        alibi_slopes: `[H]` or `[B, H]`. The slope times the distance from query to key is subtracted from each score.
            The slopes are constants, so they must not require a gradient.
        softcap: Replaces each score `s = scale * q . k` by `softcap * tanh(s / softcap)`.
        sinks: Attention sinks, `[H]`: one more logit in the softmax denominator of each row. They get a gradient.
        scale: The softmax scale. None means `D ** -0.5`.
        q_offset: The position of query 0 among the keys: an int, or an integer tensor `[]` or `[B]`.
            None means `Sk - Sq`, which aligns the last query with the last key. It applies to `causal`, `window`,
            ALiBi, `masks.prefix_lm` and `masks.global_window`. Other masks and `bias` are indexed from query 0.
        dropout_p: The dropout probability. Dropout applies whether or not a module is in training mode.
        seed: The dropout seed, an int or an int64 tensor. None draws one from PyTorch's generator for `q`'s device.
        deterministic: Whether gradients must be bitwise reproducible. They always are, so this has no effect.
        return_lse: Also return each row's natural log-sum-exp, `[B, H, Sq]`, which is differentiable.

    Returns:
        The output, `[B, Sq, H, Dv]`, or `(out, lse)` with `return_lse`.
    """
    # The fast path takes the parameters of `_make_forward_args` by position, since they form its cache key.
    out, lse, _ = (_run_with_mask_object if isinstance(mask, Mask) else _run_attention)(
        q, k, v, False, None, None, bias, sinks, seed, causal, window, mask, alibi_slopes, softcap, scale, q_offset,
        dropout_p, deterministic, return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None, *,
    return_lse: Literal[False] = False, **options: Unpack[AttentionOptions],
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None, *,
    return_lse: Literal[True], **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None, *,
    return_lse: bool, **options: Unpack[AttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    q_offset: int | Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `attention` over variable-length sequences that are concatenated along the token dimension.

    Each sequence behaves as one batch entry, also for dropout. A `mask` or `bias` is indexed by sequence, head and
    position within the sequence, and must cover the longest sequence. Tokens that belong to no sequence have an output
    and gradients of zero, whatever their values.

    Args:
        q: `[total_q, H, D]`.
        k: `[total_k, Hkv, D]`.
        v: `[total_k, Hkv, Dv]`.
        cu_seqlens_q: The cumulative sequence lengths, an int32 or int64 `[sequences + 1]` on `q`'s device or the CPU.
            Sequence `s` has the queries `q[cu_seqlens_q[s] : cu_seqlens_q[s + 1]]`.
        cu_seqlens_k: The cumulative sequence lengths of `k` and `v`. None means `cu_seqlens_q`.

    Returns:
        The output, `[total_q, H, Dv]`, or with `return_lse` the pair `(out, lse)`, where `lse` is `[H, total_q]`.
    """
    out, lse, _ = (_run_with_mask_object if isinstance(mask, Mask) else _run_attention)(
        q, k, v, True, cu_seqlens_q, cu_seqlens_k, bias, sinks, seed, causal, window, mask, alibi_slopes, softcap,
        scale, q_offset, dropout_p, deterministic, return_lse,
    )  # fmt: skip
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)


def _make_forward_args(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_varlen: bool,
    cu_seqlens_q: Tensor,  # None unless `is_varlen`
    cu_seqlens_k: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    seed: int | Tensor | None,
    causal: bool,
    window: Window | None,
    mask: Mask | Tensor | None,
    alibi_slopes: Tensor | None,
    softcap: float | None,
    scale: float | None,
    q_offset: int | Tensor | None,
    dropout_p: float,
    deterministic: bool | None,
    return_lse: bool,
) -> ForwardArgs:
    """Validate the public arguments, resolve the dropout seed, and return the operator's arguments."""
    q, k, v, args = normalize_attention_call(
        q,
        k,
        v,
        (cu_seqlens_q, cu_seqlens_k) if is_varlen else None,
        causal=causal,
        window=window,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        scale=scale,
        q_offset=q_offset,
        dropout_p=dropout_p,
        seed=seed,
        deterministic=deterministic,
        return_lse=return_lse,
    )
    if args.dropout_p > 0:
        args = args._replace(seed=resolve_seed(seed, args.dropout_p, q.device))
    return ForwardArgs(q, k, v, args, get_forced_backend())


_run_attention = make_fast_path(attention_op, attention_function, _make_forward_args)
_run_with_forward_args = make_args_fast_path(attention_op, attention_function)


def _run_with_mask_object(*values: object) -> ForwardOutputs:
    """Run a call whose mask is a `Mask`. A cache key cannot describe one, so the call is validated every time."""
    return _run_with_forward_args(_make_forward_args(*values))  # type: ignore[arg-type]


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[AttentionOptionsWithLse],
) -> Explanation:
    """Return the backend that `attention` would use, and the reason why each faster backend is not used.

    With `cu_seqlens_q`, the result describes `varlen_attention`.
    """
    inspect.signature(attention).bind(q, k, v, **options)  # raises TypeError for an unknown option
    is_varlen = cu_seqlens_q is not None or cu_seqlens_k is not None
    # The validation rejects a `cu_seqlens_k` without a `cu_seqlens_q`.
    cu_seqlens = (cast(Tensor, cu_seqlens_q), cu_seqlens_k) if is_varlen else None
    q, k, v, args = normalize_attention_call(q, k, v, cu_seqlens, **options)
    head_dims = q.shape[3], v.shape[3]
    has_bias = args.bias is not None
    is_decoding = is_decoding_call(q, k, args)
    return select_attention_backend(get_forced_backend(), q.device, q.dtype, head_dims, has_bias, is_decoding)


def attention_dropout_mask(
    seed: int | Tensor,
    shape: Sequence[int],
    dropout_p: float,
    device: torch.device | str | None = None,
    *,
    offsets: Sequence[int] = (0, 0, 0, 0),
) -> Tensor:
    """Return a bool tensor that is True for the probabilities that `attention` keeps with this seed.

    Args:
        seed: An int or an int64 tensor.
        shape: `(B, H, Sq, Sk)`.
        dropout_p: The dropout probability.
        device: None means the device of `seed` if it is a tensor, and otherwise PyTorch's default device.
        offsets: The indices of the first batch entry, head, query and key, which select a slice of a larger mask.
    """
    sizes = normalize_score_coordinates("shape", shape)
    starts = normalize_score_coordinates("offsets", offsets)
    dropout_p = normalize_float("dropout_p", dropout_p, 0, 1)
    if device is None and isinstance(seed, Tensor):
        device = seed.device
    keep = torch.ones(sizes, dtype=torch.bool, device=device)
    validate_seed(seed, keep.device)
    if dropout_p == 0 or keep.numel() == 0:
        return keep

    seed = make_seed_tensor(seed, keep.device)
    batch_range, head_range, q_range, kv_range = (
        range(start, start + size) for start, size in zip(starts, sizes, strict=True)
    )
    batch_indices = torch.arange(batch_range.start, batch_range.stop, device=keep.device)
    rows_per_chunk = max(16, _DROPOUT_MASK_CHUNK_SIZE * len(q_range) // keep.numel())
    for row_start in range(0, len(q_range), rows_per_chunk):
        row_stop = row_start + rows_per_chunk
        keep[:, :, row_start:row_stop] = compute_attention_keep_mask(
            seed, dropout_p, batch_indices, head_range, q_range[row_start:row_stop], kv_range
        )
    return keep
