"""Host code for the bias in both kernel backends: its memory layout, and the reduction of its gradient.

The gradient has three paths:

- A bias that varies by query and by key has its own kernel in each backend. See `bias_reduce.py`.
- A bias that varies only by key uses the per-key sums of dS that the dK kernel stores.
- A bias that is broadcast over the keys changes only the LSE, so its gradient follows from `d_lse` and the sinks.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionGradients, AttentionTensors
from backburn.attn.common.bias_reduce import BiasReduceParams
from backburn.attn.common.softmax_stats import EMPTY_ROW_LOG2_SUM
from backburn.masks.block_layout import MASK_BLOCK_SIZE
from backburn.runtime.launch import StridedTensor, get_device_limits
from backburn.runtime.tensor_utils import cdiv, remove_broadcast_dims
from backburn.runtime.transfer import snapshot_to_device

BIAS_VECTOR_SIZE = 8  # rows start and end at multiples of this many elements, which allows 16-byte loads
BROADCAST_BIAS_WIDTH = MASK_BLOCK_SIZE  # covers any tile, since every kernel's block size divides the mask's
_MIN_BROADCAST_COUNT_PER_SPLIT = 8


def align_bias(bias: Tensor) -> Tensor:
    """Return `bias` with contiguous, aligned rows of whole vectors, and with size 1 in each expanded dimension.

    A bias that is broadcast over the keys is repeated to `BROADCAST_BIAS_WIDTH` columns. No other broadcast dimension
    is materialized.
    """
    bias = remove_broadcast_dims(bias)
    seqlen_k = bias.shape[3]
    if seqlen_k == 1:
        return bias.expand(-1, -1, -1, BROADCAST_BIAS_WIDTH).contiguous()
    outer_strides = [stride for size, stride in zip(bias.shape[:3], bias.stride(), strict=False) if size > 1]
    has_whole_vectors = all(count % BIAS_VECTOR_SIZE == 0 for count in (seqlen_k, *outer_strides))
    if has_whole_vectors and bias.stride(3) == 1 and bias.data_ptr() % 16 == 0:
        return bias
    # The padding stays uninitialized, because the scores past the last key are masked.
    padded_bias = bias.new_empty(*bias.shape[:3], cdiv(seqlen_k, BIAS_VECTOR_SIZE) * BIAS_VECTOR_SIZE)
    padded_bias[..., :seqlen_k] = bias
    return padded_bias


def allocate_dbias_per_key(tensors: AttentionTensors, gradients: AttentionGradients) -> Tensor | None:
    """Return a [B, H, Sk] buffer for the per-key sums of dS if a trained bias varies only by key, or else None."""
    if gradients.bias is None or gradients.bias.shape[2] > 1 or gradients.bias.shape[3] == 1:
        return None
    batch_size, _, num_heads, _ = tensors.q.shape
    return tensors.stats.new_empty(batch_size, num_heads, tensors.k.shape[1])


def compute_bias_gradient(
    tensors: AttentionTensors,
    gradients: AttentionGradients,
    args: AttentionArgs,
    dbias_per_key: Tensor | None,
    tile_shape: tuple[int, int],
    launch: Callable[[BiasReduceParams], None],
) -> None:
    """Fill `gradients.bias`, after the other gradients have been computed.

    `launch` runs the backend's bias-gradient kernel, whose work tiles have `tile_shape`, as `(block_m, block_n)`.
    """
    d_bias = gradients.bias
    assert d_bias is not None
    if dbias_per_key is not None:
        _reduce_into(d_bias[:, :, 0], dbias_per_key, args.cu_seqlens_k)
    elif d_bias.shape[3] == 1:
        _reduce_into(d_bias[..., 0], _compute_dbias_per_query(tensors, gradients), args.cu_seqlens_q)
    else:
        batch_size = args.varlen_batch_size or len(tensors.q)
        _run_bias_gradient_kernel(d_bias, batch_size, tensors.q.shape[2], tile_shape, launch)


def _run_bias_gradient_kernel(
    d_bias: Tensor,
    batch_size: int,
    num_heads: int,
    tile_shape: tuple[int, int],
    launch: Callable[[BiasReduceParams], None],
) -> None:
    bias_batch_size, bias_num_heads, seqlen_q, seqlen_k = d_bias.shape
    block_m, block_n = tile_shape
    broadcast_head_count = num_heads // bias_num_heads
    broadcast_count = batch_size // bias_batch_size * broadcast_head_count
    tile_count = bias_batch_size * bias_num_heads * cdiv(seqlen_q, block_m) * cdiv(seqlen_k, block_n)
    # A small bias with a large broadcast has too few tiles to occupy the GPU, so its reduction is split.
    # The partial sums take 33 MiB at most.
    max_useful_splits = 4 * get_device_limits().sm_count // tile_count
    num_splits = max(1, min(max_useful_splits, broadcast_count // _MIN_BROADCAST_COUNT_PER_SPLIT))
    partial_sums = d_bias if num_splits == 1 else d_bias.new_empty(num_splits, *d_bias.shape, dtype=torch.float32)
    launch(
        BiasReduceParams(
            d_bias=StridedTensor(partial_sums, (seqlen_q * seqlen_k, seqlen_k)),
            batch_size=bias_batch_size,
            num_heads=bias_num_heads,
            seqlen_q=seqlen_q,
            broadcast_head_count=broadcast_head_count,
            broadcast_count=broadcast_count,
            broadcast_count_per_split=cdiv(broadcast_count, num_splits),
            work_tile_count=num_splits * tile_count,
        )
    )
    if num_splits > 1:
        d_bias.copy_(partial_sums.sum(0))


def _compute_dbias_per_query(tensors: AttentionTensors, gradients: AttentionGradients) -> Tensor:
    """Return `rowsum(dS)` as [B, H, Sq], which is `d_lse` minus the row's contribution to the sink's gradient."""
    _, log2_sums = tensors.stats.unbind(2)
    if gradients.lse is None:
        row_sums = torch.zeros_like(log2_sums)
    else:
        row_sums = gradients.lse.where(log2_sums != EMPTY_ROW_LOG2_SUM.value, 0)
    return row_sums if gradients.sinks is None else row_sums - gradients.sinks


def _reduce_into(output: Tensor, source: Tensor, cu_seqlens: Tensor | None) -> None:
    """Sum the [B, H, S] or varlen [1, H, tokens] `source` over the dimensions in which `output` has size 1."""
    if cu_seqlens is None:
        output.copy_(source.sum_to_size(output.shape))
        return
    batch_size, num_heads, seqlen = output.shape
    token_count = source.shape[2]
    cu_seqlens = snapshot_to_device(cu_seqlens, source.device).long()
    tokens = torch.arange(token_count, device=source.device)
    sequence_indices = (torch.searchsorted(cu_seqlens, tokens, right=True) - 1).clamp_(0, len(cu_seqlens) - 2)
    is_in_sequence = (tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1])
    contributions = source[0].where(is_in_sequence, 0).sum_to_size(num_heads, token_count).T
    positions = (tokens - cu_seqlens[sequence_indices]).clamp_(0, seqlen - 1)
    output_indices = sequence_indices.clamp(max=batch_size - 1) * seqlen + positions
    # Unlike `index_add_`, `index_put_` sorts its indices on a GPU, so the order of the additions is deterministic.
    sums = source.new_zeros(batch_size * seqlen, num_heads)
    sums.index_put_((output_indices,), contributions, accumulate=True)
    output.copy_(sums.view(batch_size, seqlen, num_heads).mT)
