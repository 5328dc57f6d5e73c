"""Attention's forward and backward passes over one shard of the scores, for ring attention and similar schemes.

A shard is a range of queries and a range of keys. Its forward returns an unrounded partial output and a log-sum-exp,
which `merge_attention` combines across the keys. Its backward takes the merged results and returns partial gradients.

Dropout must generate the same bits as in the unsharded call. The kernels' tiles must start on a boundary of the dropout
words, so a shard that starts elsewhere is padded in front.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.attn.args import (
    AttentionArgs,
    AttentionOptions,
    BackwardArgs,
    ForwardArgs,
    ForwardOutputs,
    convert_lse_to_stats,
)
from backburn.attn.combine import combine_outputs
from backburn.attn.lse_range import mask_low_lse, validate_lse_limit
from backburn.attn.op import attention_op, backward_op, reduce_sinks_gradient
from backburn.attn.validation import (
    ScoreShape,
    normalize_attention_call,
    normalize_causal,
    normalize_score_coordinates,
    validate_mask,
)
from backburn.attn.varlen import resolve_q_offset
from backburn.masks.block_layout import BlockMask
from backburn.masks.constructors import from_dense
from backburn.masks.mask import Mask
from backburn.masks.slicing import MaskSlicer
from backburn.random.seeds import resolve_seed
from backburn.runtime.backends import BackendName, get_forced_backend
from backburn.runtime.tensor_utils import get_accumulation_dtype
from backburn.runtime.validation import FLOAT_DTYPES, validate_device, validate_shape, validate_tensor

_OPTION_NAMES = tuple(AttentionOptions.__annotations__)
_DROPOUT_ALIGNMENT = 16  # the multiple of queries and of keys at which the kernels can start generating dropout bits

# Takes the numbers of padding queries and padding keys, and returns the mask of the padded shard, if it needs one.
type MaskSliceGetter = Callable[[tuple[int, int]], BlockMask | None]


class ShardGradients(NamedTuple):
    """One shard's partial sum of each gradient."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None


class Shard(NamedTuple):
    """A validated call on one shard. Its methods take and return tensors without padding."""

    args: AttentionArgs  # these describe the padded tensors
    padding: tuple[int, int]  # the numbers of queries and of keys to insert in front
    backend: BackendName | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> ForwardOutputs:
        q_padding, kv_padding = self.padding
        q = _pad_tokens(q, q_padding)
        k = _pad_tokens(k, kv_padding)
        v = _pad_tokens(v, kv_padding)
        out, lse, stats = attention_op(ForwardArgs(q, k, v, self.args, self.backend))
        return ForwardOutputs(
            out=_remove_padding(out, q_padding),
            lse=_remove_padding(lse, q_padding, dim=2),
            stats=_remove_padding(stats, q_padding, dim=3),
        )

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        stats: Tensor,
        d_out: Tensor,
        d_lse: Tensor | None,
        needs_bias_gradient: bool = False,
    ) -> ShardGradients:
        q_padding, kv_padding = self.padding
        if q_padding:
            stats = F.pad(stats, (q_padding, 0))
            stats[:, :, 1, :q_padding] = torch.inf  # a `log2_sum` of inf marks the padding rows as fully masked
            d_lse = None if d_lse is None else F.pad(d_lse, (q_padding, 0))
        dq, dk, dv, d_sinks, d_bias = backward_op(
            BackwardArgs(
                q=_pad_tokens(q, q_padding),
                k=_pad_tokens(k, kv_padding),
                v=_pad_tokens(v, kv_padding),
                out=_pad_tokens(out, q_padding),
                stats=stats,
                d_out=_pad_tokens(d_out, q_padding),
                d_lse=d_lse,
                needs_bias_gradient=needs_bias_gradient,
                attention_args=self.args,
                backend=self.backend,
            )
        )
        if d_bias is not None:
            bias_q_padding = q_padding if d_bias.shape[2] > 1 else 0
            d_bias = d_bias[:, :, bias_q_padding:, kv_padding:]
        return ShardGradients(
            q=_remove_padding(dq, q_padding),
            k=_remove_padding(dk, kv_padding),
            v=_remove_padding(dv, kv_padding),
            sinks=reduce_sinks_gradient(d_sinks),
            bias=d_bias,
        )


def _pad_tokens(x: Tensor, padding: int) -> Tensor:
    """Insert `padding` zero tokens at the start of a `[B, S, H, D]` tensor."""
    return F.pad(x, (0, 0, 0, 0, padding, 0)) if padding else x


def _remove_padding(x: Tensor, padding: int, dim: int = 1) -> Tensor:
    return x.narrow(dim, padding, x.shape[dim] - padding).contiguous() if padding else x


def make_shard(
    args: AttentionArgs,
    q_range: range,
    kv_range: range,
    slice_mask: MaskSliceGetter,
    backend: BackendName | None,
    batch_head_offset: Sequence[int] = (0, 0),
    needs_bias_gradient: bool = False,
) -> Shard:
    """Return the call on the queries `q_range` and the keys `kv_range`, which hold global indices.

    `batch_head_offset` has the global indices of the shard's first batch entry and head.
    """
    q_padding = kv_padding = 0
    if args.seed is not None and len(q_range) > 0 and len(kv_range) > 0:
        q_padding = q_range.start % _DROPOUT_ALIGNMENT
        kv_padding = kv_range.start % _DROPOUT_ALIGNMENT

    bias = args.bias
    if bias is not None and needs_bias_gradient:
        # The kernels take a bias with one key to be broadcast over the entire softmax row, which holds for no shard.
        bias = bias.expand(-1, -1, -1, len(kv_range))
        if len(kv_range) == 1:
            kv_padding += _DROPOUT_ALIGNMENT
    if bias is not None and (q_padding or kv_padding):
        bias_q_padding = q_padding if bias.shape[2] > 1 else 0
        bias_kv_padding = kv_padding if needs_bias_gradient or bias.shape[3] > 1 else 0
        bias = F.pad(bias, (bias_kv_padding, 0, bias_q_padding, 0))

    q_start = q_range.start - q_padding
    kv_start = kv_range.start - kv_padding
    args = args._replace(
        q_offset=(args.q_offset or 0) + q_start - kv_start,
        bias=bias,
        dropout_offsets=[*batch_head_offset, q_start, kv_start],
        is_partial=True,
    )
    block_mask = slice_mask((q_padding, kv_padding))
    if block_mask is not None:
        args = args.with_block_mask(block_mask)
    return Shard(args, (q_padding, kv_padding), backend)


@torch.no_grad()
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, *, offsets: Sequence[int] = (0, 0, 0, 0), **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]:
    """Compute attention over one shard. Return an unrounded float32 output and a log-sum-exp, for `merge_attention`.

    Autograd does not record this call. Every tensor is the shard's own slice, and positions are global.

    A float32 log-sum-exp cannot represent a row at or below `-2**23`, such as one whose bias is float32's `finfo.min`
    for every key. Such a row is fully masked here, in `merge_attention` and in `attention_backward`.

    Args:
        offsets: The global indices of the shard's first batch entry, head, query and key.
        options: The keyword parameters of `attention`, except `return_lse`. Dropout requires a `seed`, and `q_offset`
            defaults to 0. A `bb.masks.Mask` covers the global queries and keys. Pass `sinks` to exactly one of the
            shards that are merged.
    """
    q, k, v, shard = _normalize_shard_call(q, k, v, offsets, options)
    out, lse, _ = shard.forward(q, k, v)
    lse = mask_low_lse(lse)
    is_fully_masked = lse == -torch.inf
    return out.masked_fill(is_fully_masked.mT[..., None], 0), lse


@torch.no_grad()
def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    d_lse: Tensor | None = None,
    offsets: Sequence[int] = (0, 0, 0, 0),
    **options: Unpack[AttentionOptions],
) -> ShardGradients:
    """Return one shard's partial gradients of q, k, v, the sinks and a bias that requires one. Sum them in float32.

    `out` and `lse` are the merged results for the shard's queries, and `d_out` and `d_lse` are their gradients.
    The other parameters are the same as in `attention_forward`.
    """
    bias = options.get("bias")
    needs_bias_gradient = isinstance(bias, Tensor) and bias.requires_grad
    q, k, v, shard = _normalize_shard_call(q, k, v, offsets, options, needs_bias_gradient)
    batch_size, seqlen_q, num_heads, _ = q.shape
    accumulation_dtype = get_accumulation_dtype(q)
    for name, x in (("out", out), ("d_out", d_out)):
        _validate_result(
            name, x, (batch_size, seqlen_q, num_heads, v.shape[3]), (q.dtype, accumulation_dtype), q.device
        )
    for name, x in (("lse", lse), ("d_lse", lse if d_lse is None else d_lse)):
        _validate_result(name, x, (batch_size, num_heads, seqlen_q), (accumulation_dtype,), q.device)
    validate_lse_limit(lse)

    stats = convert_lse_to_stats(mask_low_lse(lse), shard.args)
    gradients = shard.backward(q, k, v, out, stats, d_out.to(q.dtype), d_lse, needs_bias_gradient)
    if bias is None or gradients.bias is None:
        return gradients
    return gradients._replace(bias=gradients.bias.sum_to_size(bias.shape))


def merge_attention(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge `(out, lse)` pairs for the same queries and disjoint keys into the pair for all of the keys.

    Both results are float32, or float64 for float64 parts, and are differentiable.
    """
    if not parts or not all(isinstance(part, (tuple, list)) and len(part) == 2 for part in parts):
        raise TypeError("merge_attention takes one or more pairs (out, lse), each as a separate argument")
    first_out, _ = parts[0]
    validate_tensor("out", first_out, FLOAT_DTYPES, "a floating-point tensor")
    if first_out.dim() not in (3, 4):
        raise ValueError(
            "out must be [batch, seqlen, heads, head_dim] or [tokens, heads, head_dim], "
            f"got shape {tuple(first_out.shape)}"
        )
    *batch_shape, seqlen_q, num_heads, _ = first_out.shape
    lse_shape = (*batch_shape, num_heads, seqlen_q)
    for out, lse in parts:
        _validate_result("out", out, first_out.shape, FLOAT_DTYPES, first_out.device)
        _validate_result("lse", lse, lse_shape, (get_accumulation_dtype(first_out),), first_out.device)
    out, lse = combine_outputs([(out, mask_low_lse(lse)) for out, lse in parts])
    validate_lse_limit(lse)
    return out, lse


def _validate_result(
    name: str, x: Tensor, expected_shape: Sequence[int], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """Validate an output or a log-sum-exp that the caller passes back, or its gradient."""
    validate_tensor(name, x, dtypes, f"a {' or '.join(map(str, dict.fromkeys(dtypes)))} tensor")
    validate_shape(name, x, expected_shape)
    validate_device(name, x.device, device)


def normalize_call_without_mask(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor, AttentionArgs]:
    """Call `normalize_attention_call` without the mask, which the caller slices for each shard."""
    is_causal = normalize_causal(options.get("causal", False), options.get("mask"))
    options_without_mask: AttentionOptions = {**options, "mask": None, "causal": is_causal}
    return normalize_attention_call(q, k, v, **options_without_mask)


def _normalize_shard_call(
    q: Tensor, k: Tensor, v: Tensor, offsets: object, options: AttentionOptions, needs_bias_gradient: bool = False
) -> tuple[Tensor, Tensor, Tensor, Shard]:
    """Validate the arguments that `attention_forward` and `attention_backward` share."""
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(f"options must be keyword parameters of `attention` other than return_lse, got {name!r}")
    *batch_head_offset, q_start, kv_start = normalize_score_coordinates("offsets", offsets)
    if options.get("q_offset") is None:
        options = {**options, "q_offset": 0}
    q, k, v, args = normalize_call_without_mask(q, k, v, options)
    if args.dropout_p > 0:
        seed = options.get("seed")
        if seed is None:
            raise ValueError("dropout_p > 0 requires a seed, since all shards and both passes must use the same mask")
        args = args._replace(seed=resolve_seed(seed, args.dropout_p, q.device))

    q_range = range(q_start, q_start + q.shape[1])
    kv_range = range(kv_start, kv_start + k.shape[1])
    slice_mask = _make_mask_slice_getter(options.get("mask"), q, k, q_range, kv_range, args)
    shard = make_shard(
        args, q_range, kv_range, slice_mask, get_forced_backend(), batch_head_offset, needs_bias_gradient
    )
    return q, k, v, shard


def _make_mask_slice_getter(
    mask: Mask | Tensor | None, q: Tensor, k: Tensor, q_range: range, kv_range: range, args: AttentionArgs
) -> MaskSliceGetter:
    """Validate `mask`, which is a `Mask` of the global scores or a bool tensor of the shard's own."""
    score_shape = ScoreShape(q.shape[0], q.shape[2], len(q_range), len(kv_range), k.shape[2], is_varlen=False)
    if isinstance(mask, Mask):
        # The global lengths are unknown, so any mask that reaches the end of the shard is valid.
        _, _, mask_seqlen_q, mask_seqlen_k = mask.shape
        global_shape = score_shape._replace(
            seqlen_q=max(mask_seqlen_q or 0, q_range.stop), seqlen_k=max(mask_seqlen_k or 0, kv_range.stop)
        )
        validate_mask(mask, q, global_shape)
    elif mask is not None:
        validate_mask(mask, q, score_shape)
        mask = from_dense(mask)
        q_range, kv_range = range(len(q_range)), range(len(kv_range))
    slicer = MaskSlicer(mask, q.device, resolve_q_offset(args, q.device))
    return functools.partial(slicer.slice_mask, q_range, kv_range, forced_backend=get_forced_backend())
