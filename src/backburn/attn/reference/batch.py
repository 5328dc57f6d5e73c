"""Reference attention for a batch of sequences of equal length.

It processes one block of queries at a time, so its memory is linear in sequence length. `batch_indices` holds the index
of each batch entry in the original call, which determines its dropout mask.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionGradients, AttentionTensors, convert_lse_to_stats
from backburn.masks.rules import evaluate_rules
from backburn.random.reference import compute_attention_keep_mask

_CPU_SCORES_PER_BLOCK = 2**19  # few enough to stay in cache
_GPU_SCORES_PER_BLOCK = 2**25  # enough to amortize the kernel launches
_BLOCK_M_MULTIPLE = 32


class _ScoreBlock(NamedTuple):
    q_slice: slice
    kv_slice: slice
    scores: Tensor  # [B, H, queries, keys], divided by `args.score_scale`, and -inf where masked
    softcap_derivative: Tensor | None
    is_dropped: Tensor | None


def _convert_to_head_major(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a `[B, S, H, D]` tensor as `[B, H, S, D]` in `dtype`."""
    return x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)


def _pack_gqa_heads(x: Tensor, num_kv_heads: int) -> Tensor:
    """Concatenate the rows of the query heads that share a KV head: `[B, H, S, N]` to `[B, Hkv, H // Hkv * S, N]`."""
    return x.unflatten(1, (num_kv_heads, -1)).flatten(2, 3)


def _matmul_with_kv_head(x: Tensor, kv: Tensor) -> Tensor:
    """Multiply each query head's matrix in `x` by its KV head's matrix in `kv`."""
    return (_pack_gqa_heads(x, kv.shape[1]) @ kv).view(*x.shape[:-1], kv.shape[3])


def _compute_kv_gradient(x: Tensor, y: Tensor, num_kv_heads: int) -> Tensor:
    """Return `x.mT @ y`, summed over the query heads that share a KV head."""
    return _pack_gqa_heads(x, num_kv_heads).mT @ _pack_gqa_heads(y, num_kv_heads)


def _slice_bias(bias: Tensor, q_slice: slice, kv_slice: slice) -> Tensor:
    """Return one block of a bias or of its gradient, and leave broadcast dimensions unchanged."""
    return bias[:, :, q_slice if bias.shape[2] > 1 else slice(None), kv_slice if bias.shape[3] > 1 else slice(None)]


def _get_kv_range(q_range: range, seqlen_k: int, args: AttentionArgs) -> range:
    """Return the keys in the window of any query in `q_range`, and at least one key."""
    if args.batch_q_offsets is not None:  # reading the offsets would synchronize with the GPU
        return range(seqlen_k)
    q_offset = args.q_offset or 0
    start = min(max(q_range.start + q_offset - args.window_left, 0), seqlen_k - 1)
    stop = min(max(q_range.stop + q_offset + args.window_right, start + 1), seqlen_k)
    return range(start, stop)


def _compute_dropped_mask(
    args: AttentionArgs, batch_indices: Tensor, num_heads: int, q_range: range, kv_range: range
) -> Tensor | None:
    if args.seed is None:
        return None
    batch_offset, head_offset, q_offset, kv_offset = args.dropout_offsets or (0, 0, 0, 0)
    return ~compute_attention_keep_mask(
        args.seed,
        args.dropout_p,
        batch_offset + batch_indices,
        range(head_offset, head_offset + num_heads),
        range(q_offset + q_range.start, q_offset + q_range.stop),
        range(kv_offset + kv_range.start, kv_offset + kv_range.stop),
    )


def _compute_score_block(
    q: Tensor, k: Tensor, args: AttentionArgs, batch_indices: Tensor, q_range: range
) -> _ScoreBlock:
    kv_range = _get_kv_range(q_range, k.shape[2], args)
    q_slice = slice(q_range.start, q_range.stop)
    kv_slice = slice(kv_range.start, kv_range.stop)
    q_idx = torch.arange(q_range.start, q_range.stop, device=q.device)
    kv_idx = torch.arange(kv_range.start, kv_range.stop, device=q.device)
    q_positions = q_idx[:, None] + (args.q_offset or 0)
    if args.batch_q_offsets is not None:
        q_positions = q_positions + args.batch_q_offsets.view(-1, 1, 1, 1)
    distances = kv_idx - q_positions

    scores = _matmul_with_kv_head(q[:, :, q_slice], k[:, :, kv_slice].mT).mul_(args.qk_prescale)
    softcap_derivative = None
    if args.softcap is not None:
        scores.tanh_()
        softcap_derivative = 1 - scores.square()
    if args.bias is not None:
        scores.mul_(args.pre_bias_scale).add_(_slice_bias(args.bias, q_slice, kv_slice))
    if args.alibi_slopes is not None:
        scores.addcmul_(args.alibi_slopes[..., None, None] / -args.score_scale, distances.abs().to(scores.dtype))
    scores.masked_fill_((distances < -args.window_left) | (distances > args.window_right), -torch.inf)
    if args.block_mask is not None:
        is_masked = ~evaluate_rules(args.block_mask.rules, q_idx, kv_idx)
        # Each head of the mask applies to a group of consecutive query heads.
        scores.unflatten(1, (is_masked.shape[1], -1)).masked_fill_(is_masked[:, :, None], -torch.inf)

    is_dropped = _compute_dropped_mask(args, batch_indices, q.shape[1], q_range, kv_range)
    return _ScoreBlock(q_slice, kv_slice, scores, softcap_derivative, is_dropped)


def _generate_score_blocks(q: Tensor, k: Tensor, args: AttentionArgs, batch_indices: Tensor) -> Iterator[_ScoreBlock]:
    """Yield the scores of each block of queries. `q` and `k` are `[B, H, S, D]`."""
    batch_size, num_heads, seqlen_q, _ = q.shape
    scores_per_block = _CPU_SCORES_PER_BLOCK if q.is_cpu else _GPU_SCORES_PER_BLOCK
    scores_per_query = batch_size * num_heads * k.shape[2]
    block_m = max(1, scores_per_block // (scores_per_query * _BLOCK_M_MULTIPLE)) * _BLOCK_M_MULTIPLE
    for q_start in range(0, seqlen_q, block_m):
        yield _compute_score_block(q, k, args, batch_indices, range(q_start, min(q_start + block_m, seqlen_q)))


def _apply_dropout_mask(probs: Tensor, block: _ScoreBlock) -> Tensor:
    return probs if block.is_dropped is None else probs.masked_fill(block.is_dropped, 0)


def _compute_unnormalized_probs(scores: Tensor, row_max: Tensor, args: AttentionArgs) -> Tensor:
    return (scores - row_max).mul_(args.scale_log2).exp2_()


def _get_sink_scores(q: Tensor, args: AttentionArgs) -> Tensor:
    """Return each head's sink as one more score that has no value vector. Having no sink equals a sink of -inf."""
    return q.new_full((1, 1), -torch.inf) if args.sinks is None else args.sinks[:, None] / args.score_scale


def _is_empty(tensors: AttentionTensors) -> bool:
    return tensors.q.numel() == 0 or tensors.k.numel() == 0


def forward(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs, batch_indices: Tensor) -> None:
    """Write `tensors.out`, `tensors.stats` and `lse`."""
    if _is_empty(tensors):
        lse[:] = -torch.inf if args.sinks is None else args.sinks[:, None]
        tensors.out.zero_()
        tensors.stats[:] = convert_lse_to_stats(lse, args)
        return
    q, k, v = (_convert_to_head_major(x, tensors.stats.dtype) for x in (tensors.q, tensors.k, tensors.v))
    sink_scores = _get_sink_scores(q, args)
    with torch.autocast(q.device.type, enabled=False):
        for block in _generate_score_blocks(q, k, args, batch_indices):
            row_max = block.scores.amax(-1).maximum(sink_scores)
            is_fully_masked = row_max == -torch.inf
            row_max.masked_fill_(is_fully_masked, 0)
            probs = _compute_unnormalized_probs(block.scores, row_max[..., None], args)
            row_sum = probs.sum(-1) + _compute_unnormalized_probs(sink_scores, row_max, args)
            row_sum.masked_fill_(is_fully_masked, torch.inf)
            acc_o = _matmul_with_kv_head(_apply_dropout_mask(probs, block), v[:, :, block.kv_slice])

            tensors.out[:, block.q_slice] = (acc_o / row_sum[..., None] * args.dropout_scale).transpose(1, 2)
            tensors.stats[..., block.q_slice] = torch.stack([row_max, row_sum.log2()], dim=2)
            block_lse = row_max * args.score_scale + row_sum.log()
            lse[..., block.q_slice] = block_lse.masked_fill(is_fully_masked, -torch.inf)


def _run_empty_backward(tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs) -> None:
    """Write the gradients of a call without queries or without keys, in which only the sinks have a nonzero one."""
    for gradient in (gradients.q, gradients.k, gradients.v):
        gradient.zero_()
    if gradients.sinks is None or args.sinks is None:
        return
    row_max, log2_sum = tensors.stats.unbind(2)
    d_out, out = (_convert_to_head_major(x, tensors.stats.dtype) for x in (gradients.out, tensors.out))
    delta = (d_out * out).sum(-1)
    if gradients.lse is not None:
        delta -= gradients.lse
    sink_probs = _compute_unnormalized_probs(_get_sink_scores(tensors.q, args), row_max, args)
    gradients.sinks[:] = -delta * sink_probs / log2_sum.exp2()
    gradients.sinks.masked_fill_(args.sinks[:, None] == -torch.inf, 0)


def backward(
    tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs, batch_indices: Tensor
) -> None:
    """Write the gradients. `gradients.bias` must be in the accumulation dtype, and is accumulated into."""
    if _is_empty(tensors):
        _run_empty_backward(tensors, gradients, args)
        return
    dtype = tensors.stats.dtype
    q, k, v, d_out = (_convert_to_head_major(x, dtype) for x in (tensors.q, tensors.k, tensors.v, gradients.out))
    num_kv_heads = k.shape[1]
    acc_dk = torch.zeros_like(k)
    acc_dv = torch.zeros_like(v)
    with torch.autocast(q.device.type, enabled=False):
        for block in _generate_score_blocks(q, k, args, batch_indices):
            q_slice, kv_slice = block.q_slice, block.kv_slice
            row_max, log2_sum = tensors.stats[..., q_slice].unbind(2)
            row_sum = log2_sum.exp2()
            probs = _compute_unnormalized_probs(block.scores, row_max[..., None], args)
            probs.div_(row_sum[..., None]).clamp_(max=1)
            probs_dropped = _apply_dropout_mask(probs, block)
            scaled_d_out = d_out[:, :, q_slice] * args.dropout_scale
            acc_dv[:, :, kv_slice] += _compute_kv_gradient(probs_dropped, scaled_d_out, num_kv_heads)

            # dS = P * (dP - delta), where delta is the row sum of P * dP.
            d_scores = _matmul_with_kv_head(scaled_d_out, v[:, :, kv_slice].mT).mul_(probs_dropped)
            if args.is_partial:  # the row sum includes the keys of other shards, so it comes from the merged output
                delta = (d_out[:, :, q_slice] * _convert_to_head_major(tensors.out[:, q_slice], dtype)).sum(-1)
            else:
                delta = d_scores.sum(-1)
            if gradients.lse is not None:
                delta -= gradients.lse[..., q_slice].masked_fill(row_sum == torch.inf, 0)
            d_scores -= probs.mul_(delta[..., None])

            if gradients.sinks is not None:
                sink_probs = _compute_unnormalized_probs(_get_sink_scores(q, args), row_max, args)
                gradients.sinks[..., q_slice] = -delta * sink_probs / row_sum
            if gradients.bias is not None:
                d_bias = _slice_bias(gradients.bias, q_slice, kv_slice)
                d_bias += d_scores.sum_to_size(d_bias.shape)
            if block.softcap_derivative is not None:
                d_scores *= block.softcap_derivative

            dq = _matmul_with_kv_head(d_scores, k[:, :, kv_slice]) * args.scale
            gradients.q[:, q_slice] = dq.transpose(1, 2)
            acc_dk[:, :, kv_slice] += _compute_kv_gradient(d_scores, q[:, :, q_slice], num_kv_heads)
    gradients.k.copy_((acc_dk * args.scale).transpose(1, 2))
    gradients.v.copy_(acc_dv.transpose(1, 2))
