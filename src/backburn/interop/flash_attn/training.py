"""The six training functions of flash-attn 2.

With `return_attn_probs`, each attention function returns the output, the log-sum-exp and the `[B, H, Sq, Sk]`
probabilities, in which dropped elements are negated. Computing the probabilities is slow and meant for tests. Without
dropout they are an empty tensor, as in flash-attn, so the call has no extra cost. The `max_seqlen` arguments only
determine the shape of the probabilities.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, cast, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.attn.args import AttentionOptions
from backburn.attn.interface import attention, attention_dropout_mask, varlen_attention
from backburn.attn.qkv_packed import qkv_packed_attention, unpack_qkv
from backburn.interop.flash_attn.options import convert_options, normalize_flag
from backburn.random.seeds import make_seed_tensor

type _Inputs = _SeparateInputs | _PackedInputs
type _Result = Tensor | tuple[Tensor, Tensor, Tensor]


class _SeparateInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


class _PackedInputs(NamedTuple):
    q: Tensor | None  # None if `packed` holds it
    packed: Tensor


class _VarlenArgs(NamedTuple):
    cu_seqlens: tuple[Tensor, Tensor]  # for the queries and the keys
    max_seqlen_q: int
    max_seqlen_k: int


class _FlashAttentionFunction[**P](Protocol):
    """The overloads that the six functions share: a literal `return_attn_probs=True` makes the result a tuple."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *args: object, return_attn_probs: Literal[True], **kwargs: object
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor: ...


def _overload_result_type[**P](function: Callable[P, _Result]) -> _FlashAttentionFunction[P]:
    """Return `function` itself. This decorator only changes its static type."""
    return cast(_FlashAttentionFunction[P], function)


@_overload_result_type
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Compute attention. `q` is `[B, Sq, H, D]`, and `k` and `v` are `[B, Sk, Hkv, D]`."""
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _compute_result(_SeparateInputs(q, k, v), options, return_attn_probs)


@_overload_result_type
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Compute attention with `kv` of shape `[B, Sk, 2, Hkv, D]`, whose gradient is written as one tensor."""
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _compute_result(_PackedInputs(q, kv), options, return_attn_probs)


@_overload_result_type
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Compute attention with `qkv` of shape `[B, S, 3, H, D]`, whose gradient is written as one tensor."""
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _compute_result(_PackedInputs(q=None, packed=qkv), options, return_attn_probs)


@_overload_result_type
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
) -> _Result:
    """Compute variable-length attention. `q` is `[total_q, H, D]`, and `k` and `v` are `[total_k, Hkv, D]`."""
    if block_table is not None:
        raise ValueError("block_table must be None here; for a paged KV cache, use flash_attn_with_kvcache")
    varlen = _VarlenArgs((cu_seqlens_q, cu_seqlens_k), max_seqlen_q, max_seqlen_k)
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _compute_result(_SeparateInputs(q, k, v), options, return_attn_probs, varlen)


@_overload_result_type
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Compute variable-length attention. `kv` is `[total_k, 2, Hkv, D]`, and its gradient is written as one tensor."""
    varlen = _VarlenArgs((cu_seqlens_q, cu_seqlens_k), max_seqlen_q, max_seqlen_k)
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _compute_result(_PackedInputs(q, kv), options, return_attn_probs, varlen)


@_overload_result_type
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Compute variable-length attention. `qkv` is `[total, 3, H, D]`, and its gradient is written as one tensor."""
    varlen = _VarlenArgs((cu_seqlens, cu_seqlens), max_seqlen, max_seqlen)
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _compute_result(_PackedInputs(q=None, packed=qkv), options, return_attn_probs, varlen)


@overload
def _run_attention(
    inputs: _Inputs, options: AttentionOptions, varlen: _VarlenArgs | None, return_lse: Literal[False] = False
) -> Tensor: ...
@overload
def _run_attention(
    inputs: _Inputs, options: AttentionOptions, varlen: _VarlenArgs | None, return_lse: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def _run_attention(
    inputs: _Inputs, options: AttentionOptions, varlen: _VarlenArgs | None, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    if isinstance(inputs, _PackedInputs):
        cu_seqlens = None if varlen is None else varlen.cu_seqlens
        return qkv_packed_attention(inputs.q, inputs.packed, cu_seqlens, return_lse=return_lse, **options)
    if varlen is None:
        return attention(*inputs, return_lse=return_lse, **options)
    return varlen_attention(*inputs, *varlen.cu_seqlens, return_lse=return_lse, **options)


def _compute_result(
    inputs: _Inputs, options: AttentionOptions, return_attn_probs: object, varlen: _VarlenArgs | None = None
) -> _Result:
    if not normalize_flag("return_attn_probs", return_attn_probs):
        return _run_attention(inputs, options, varlen)
    dropout_p = options["dropout_p"]
    if not dropout_p:
        out, lse = _run_attention(inputs, options, varlen, return_lse=True)
        return out, lse, out.new_empty(0)
    device = inputs.packed.device if isinstance(inputs, _PackedInputs) else inputs.k.device
    seed = make_seed_tensor(None, device)
    out, lse = _run_attention(inputs, {**options, "seed": seed}, varlen, return_lse=True)
    with torch.no_grad():
        q, k, _ = unpack_qkv(*inputs) if isinstance(inputs, _PackedInputs) else inputs
        probs = _compute_probs(q, k, {**options, "dropout_p": 0.0}, varlen)
    return out, lse, probs.where(attention_dropout_mask(seed, probs.shape, dropout_p), -probs)


def _compute_probs(q: Tensor, k: Tensor, options: AttentionOptions, varlen: _VarlenArgs | None) -> Tensor:
    """Return the `[B, H, Sq, Sk]` attention probabilities, as the kernels compute them.

    Attention with one-hot values outputs the probabilities, so each call yields those of `head_dim` keys.
    """
    seqlen_k = k.shape[-3]
    head_dim = k.shape[-1]
    key_positions = torch.arange(seqlen_k, device=k.device)
    if varlen is not None:
        cu_seqlens_q, cu_seqlens_k = (offsets.to(k.device, torch.int64) for offsets in varlen.cu_seqlens)
        sequence_indices = torch.searchsorted(cu_seqlens_k, key_positions, right=True) - 1
        key_positions = key_positions - cu_seqlens_k[sequence_indices]
        seqlen_k = int(varlen.max_seqlen_k)

    chunks = []
    for chunk_start in range(0, max(seqlen_k, 1), head_dim):
        one_hot = key_positions[:, None, None] == torch.arange(chunk_start, chunk_start + head_dim, device=k.device)
        v = one_hot.to(k.dtype).expand(k.shape)
        chunks.append(_run_attention(_SeparateInputs(q, k, v), options, varlen))
    probs = torch.cat(chunks, -1)[..., :seqlen_k]

    if varlen is not None:
        # Pad each sequence to `max_seqlen_q`. An index past its end becomes -1, which selects an appended row of zeros.
        row_indices = cu_seqlens_q[:-1, None] + torch.arange(int(varlen.max_seqlen_q), device=k.device)
        row_indices = row_indices.where(row_indices < cu_seqlens_q[1:, None], -1)
        probs = F.pad(probs, (0, 0, 0, 0, 0, 1))[row_indices]
    return probs.transpose(1, 2)
