"""Convert the arguments of PyTorch's `scaled_dot_product_attention` to those of `bb.attention`.

SDPA's tensors are `[..., H, S, D]`, with any number of batch dimensions that broadcast. They are reshaped to
`[B, H, S, D]`, without a copy where their strides allow it, and passed to `bb.attention` as transposed views.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from backburn.attn.interface import attention
from backburn.attn.validation import MAX_HEAD_DIM
from backburn.interop.scalars import unwrap_scalar
from backburn.runtime.validation import FLOAT_DTYPES, validate_bool, validate_tensor

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias  # importing it loads the compiler, which is slow


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute attention with PyTorch's signature and semantics.

    Tensors are `[..., heads, seqlen, head_dim]`, and the causal mask is aligned to the top left. A call that backburn
    does not support falls back to PyTorch. `docs/migrating.md` lists those calls.
    """
    if _needs_fallback(query, key, value):
        return get_native_sdpa()(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    validate_bool("is_causal", is_causal)
    validate_bool("enable_gqa", enable_gqa)
    q_offset = 0
    if hasattr(attn_mask, "seq_len_kv"):  # recognizes a `CausalBias` without importing it
        q_offset = _get_causal_bias_offset(cast("CausalBias", attn_mask), is_causal, query, key)
        is_causal = True
        attn_mask = None
    elif attn_mask is not None:
        validate_tensor("attn_mask", attn_mask, (torch.bool, *FLOAT_DTYPES), "a bool or floating-point tensor")

    q, k, v = query, key, value
    if enable_gqa:
        k, v = _equalize_kv_heads(q, k, v)
    leading_shape: tuple[int, ...] = query.shape[:-2]
    if not _is_canonical_shape(q, k, v, enable_gqa):
        q, k, v, leading_shape = _broadcast_inputs(q, k, v, enable_gqa)
    if attn_mask is not None:
        attn_mask = _reshape_mask_to_4d(attn_mask, (*leading_shape, q.shape[2], k.shape[2]))
    if _can_fold_heads_into_batch(q, k, v, attn_mask):
        q, k, v = (x.flatten(0, 1).unsqueeze(1) for x in (q, k, v))
    is_bool_mask = attn_mask is not None and attn_mask.dtype == torch.bool
    out = attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        causal=is_causal,
        q_offset=q_offset,
        mask=attn_mask if is_bool_mask else None,
        bias=None if is_bool_mask else attn_mask,
        scale=unwrap_scalar(scale),
        dropout_p=unwrap_scalar(dropout_p),
    )
    out = out.transpose(1, 2).view(*leading_shape, q.shape[2], v.shape[3])
    # PyTorch's output is contiguous too, except that its fused kernels follow the layout of a 4-D `query`.
    return out.contiguous() if query.is_contiguous() or query.dim() != 4 else out


def get_native_sdpa() -> Callable[..., Tensor]:
    """Return PyTorch's own function, even while `torch.nn.functional` is patched."""
    return torch._C._nn.scaled_dot_product_attention


def is_math_backend_forced() -> bool:
    """Return whether every fused SDPA backend is disabled. Programs do that for double backward or forward-mode AD."""
    cuda = torch.backends.cuda
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def _needs_fallback(*inputs: object) -> bool:
    """Return whether PyTorch must run the call. It also raises the error for a non-tensor or a 0-D or 1-D input."""
    for x in inputs:
        # Wrapper subclasses, such as `DTensor`, define `__tensor_flatten__`.
        if not isinstance(x, Tensor) or x.is_nested or hasattr(x, "__tensor_flatten__"):
            return True
        if x.dim() < 2 or not 1 <= x.shape[-1] <= MAX_HEAD_DIM or not (x.is_cuda or x.is_cpu or x.is_meta):
            return True
    if torch._C._are_functorch_transforms_active():
        return True
    return not torch.compiler.is_compiling() and is_math_backend_forced()


def _get_causal_bias_offset(causal_bias: "CausalBias", is_causal: bool, query: Tensor, key: Tensor) -> int:
    """Return the `q_offset` with which `causal=True` is equivalent to `causal_bias`."""
    if is_causal:
        raise ValueError("is_causal must be False when attn_mask is a CausalBias")
    q_offset = causal_bias.seq_len_kv - causal_bias.seq_len_q if causal_bias.variant.name == "LOWER_RIGHT" else 0
    bias_lengths = (causal_bias.seq_len_q, causal_bias.seq_len_kv)
    input_lengths = (query.shape[-2], key.shape[-2])
    if q_offset and bias_lengths != input_lengths:
        raise ValueError(f"attn_mask must be a CausalBias for the lengths {input_lengths}, got one for {bias_lengths}")
    return q_offset


def _equalize_kv_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the heads of `k` and `v` to a common count. PyTorch's GQA allows their head counts to differ."""
    if min(q.dim(), k.dim(), v.dim()) < 3 or any(not x.shape[-3] or q.shape[-3] % x.shape[-3] for x in (k, v)):
        raise ValueError(
            f"with enable_gqa, the head counts of key and value must divide query's, got {_format_shapes(q, k, v)}"
        )
    if k.shape[-3] == v.shape[-3]:
        return k, v
    num_kv_heads = math.lcm(k.shape[-3], v.shape[-3])
    return k.repeat_interleave(num_kv_heads // k.shape[-3], -3), v.repeat_interleave(num_kv_heads // v.shape[-3], -3)


def _is_canonical_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """Return whether the inputs are 4-D and need no broadcasting."""
    return (
        q.dim() == k.dim() == v.dim() == 4
        and q.shape[0] == k.shape[0] == v.shape[0]
        and (enable_gqa or q.shape[1] == k.shape[1] == v.shape[1])
    )


def _broadcast_inputs(
    q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Return the inputs as 4-D tensors, and the output's shape without its last two dimensions.

    A single KV head is not expanded, since `attention` handles it as multi-query attention.
    """
    try:
        kv_leading_shapes = ((*x.shape[:-3], 1) if enable_gqa else x.shape[:-2] for x in (k, v))
        leading_shape = torch.broadcast_shapes(q.shape[:-2], *kv_leading_shapes)
    except RuntimeError:
        raise ValueError(
            "query, key and value must be broadcastable in all but their last two dimensions, and GQA requires "
            f"enable_gqa=True, got {_format_shapes(q, k, v)}"
        ) from None
    kv_head_shape = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
    kv_leading_shape = (*leading_shape[:-1], *(kv_head_shape or (1,)))
    return (
        _expand_and_flatten_batch(q, leading_shape),
        _expand_and_flatten_batch(k, kv_leading_shape),
        _expand_and_flatten_batch(v, kv_leading_shape),
        leading_shape,
    )


def _expand_and_flatten_batch(x: Tensor, leading_shape: tuple[int, ...]) -> Tensor:
    """Expand `x` to `leading_shape`, whose last size is the head count, and merge the batch dimensions into one."""
    return x.expand(1, *(leading_shape or (1,)), *x.shape[-2:])[None].flatten(0, -4)


def _reshape_mask_to_4d(mask: Tensor, score_shape: tuple[int, ...]) -> Tensor:
    """Return `mask` as a 4-D tensor. It is expanded only if it varies along some of several batch dimensions."""
    size_pairs = zip(reversed(mask.shape), reversed(score_shape), strict=False)
    if mask.dim() > len(score_shape) or any(size != 1 and size != score_size for size, score_size in size_pairs):
        raise ValueError(f"attn_mask must be broadcastable to {score_shape}, got shape {tuple(mask.shape)}")
    mask = mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask
    if len(score_shape) <= 4:
        return mask
    if all(size == 1 for size in mask.shape[:-3]):
        return mask.flatten(0, -4)
    return _expand_and_flatten_batch(mask, (*score_shape[:-3], mask.shape[-3]))


def _can_fold_heads_into_batch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Return whether each head can be passed as a batch entry with one head.

    The kernels then write the output and the gradients in the inputs' `[B, H, S, D]` layout, which saves a copy.
    """
    is_mask_shared = mask is None or mask.shape[0] == mask.shape[1] == 1
    return q.is_contiguous() and k.is_contiguous() and v.is_contiguous() and q.shape[1] == k.shape[1] and is_mask_shared


def _format_shapes(*tensors: Tensor) -> str:
    return ", ".join(str(tuple(x.shape)) for x in tensors)
