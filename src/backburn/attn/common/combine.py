"""Combine partial attention results, each of which covers a subset of the keys.

- `combine_kernel` finishes a split-KV forward. It reduces all splits in one launch and in a fixed order, applies the
  sinks and the dropout scale, and writes the output, the LSE and the statistics.
- `accumulate_kernel` is for ring attention. It adds or combines one partial result into a float32 accumulator in
  place, and accepts strided views.

Both do their arithmetic in `_combine_row_stats`. It uses the softmax statistics rather than the LSE, which loses the
row sum when the scores are very large. `attn/combine.py` has the PyTorch reference.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.args import ForwardOutputs
from backburn.attn.common.memory import get_padded_head_dim, load_tile, store_tile
from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import RowIndices, SeqlenInfo, get_q_seqlen_info
from backburn.attn.common.softmax_stats import EMPTY_ROW_LOG2_SUM, finalize_softmax, load_stats
from backburn.primitives.online_softmax import NEG_INF, get_safe_row_max
from backburn.runtime.launch import KernelConfig, StridedTensor, launch_kernel, make_strided_tensor
from backburn.runtime.tensor_utils import cdiv

_COMBINE_BLOCK_M = 16  # small, because a split-KV call has few queries
_ACCUMULATE_TILE_ELEMENTS = 4096


class SplitKVParams(NamedTuple):
    """The partial outputs of split `s` and batch index `b` are stored at batch index `s * batch_size + b`.

    A forward kernel therefore has the same machine code with and without splits.
    """

    num_splits: int
    batch_size: int


@dataclass(frozen=True)
class _CombineConfig(KernelConfig):
    block_m: int
    head_dim: int


@triton.jit
def _combine_row_stats(
    row_max: tl.tensor, row_sum: tl.tensor, partial_stats: tl.tuple, scale_log2: tl.tensor
) -> tl.tuple:
    """Add a partial result's `(row_max, log2_sum)` to a running maximum and sum, which start at -inf and 0.

    Return the new maximum and sum, the factor that rescales the unnormalized output of the earlier partial results, and
    this result's term of the new sum, which is the factor on its normalized output.
    """
    partial_max, log2_sum = partial_stats
    is_empty = log2_sum == EMPTY_ROW_LOG2_SUM
    partial_max = tl.where(is_empty, NEG_INF, partial_max)
    log2_sum = tl.where(is_empty, 0.0, log2_sum)
    new_row_max = tl.maximum(row_max, partial_max)
    safe_row_max = get_safe_row_max(new_row_max)
    rescale = tl.exp2((row_max - safe_row_max) * scale_log2)
    partial_sum = tl.exp2((partial_max - safe_row_max) * scale_log2 + log2_sum)
    return new_row_max, row_sum * rescale + partial_sum, rescale, partial_sum


@triton.jit
def combine_kernel(
    partial_out: StridedTensor,
    partial_stats: tl.tensor,
    out: StridedTensor,
    stats: tl.tensor,
    lse: tl.tensor,
    kernel_params: KernelParams,
    split_kv: SplitKVParams,
    config: tl.constexpr,
) -> None:
    block_count = tl.cdiv(kernel_params.seqlen_q, config.block_m)
    head = tl.program_id(0) % kernel_params.num_heads
    batch_block_index = tl.program_id(0) // kernel_params.num_heads
    batch = batch_block_index // block_count
    q_idx = batch_block_index % block_count * config.block_m + tl.arange(0, config.block_m)

    row_max = tl.full(q_idx.shape, NEG_INF, tl.float32)
    row_sum = tl.zeros(q_idx.shape, tl.float32)
    acc_o = tl.zeros([q_idx.shape[0], get_padded_head_dim(config.head_dim)], tl.float32)
    for split_index in range(split_kv.num_splits):
        partial_rows = RowIndices(
            get_q_seqlen_info(kernel_params, split_index * split_kv.batch_size + batch), head, q_idx
        )
        split_stats = load_stats(partial_stats, partial_rows, kernel_params)
        row_max, row_sum, rescale, partial_sum = _combine_row_stats(
            row_max, row_sum, split_stats, kernel_params.scale_log2
        )
        acc_o = acc_o * rescale[:, None] + load_tile(partial_out, partial_rows, config.head_dim) * partial_sum[:, None]

    rows = RowIndices(get_q_seqlen_info(kernel_params, batch), head, q_idx)
    output_scale = finalize_softmax(stats, lse, rows, row_max, row_sum, kernel_params)
    store_tile(out, rows, config.head_dim, acc_o * output_scale[:, None])


def allocate_partial_outputs(
    outputs: ForwardOutputs, params: KernelParams, split_kv: SplitKVParams
) -> tuple[ForwardOutputs, KernelParams]:
    """Return the tensors that the forward kernel must fill, and the parameters to launch it with.

    With several splits, those parameters neutralize the sinks and the dropout scale, which `combine_partials` applies.
    """
    if split_kv.num_splits == 1:
        return outputs, params
    partials = ForwardOutputs(*(x.new_empty(split_kv.num_splits * len(x), *x.shape[1:]) for x in outputs))
    sinks = None if params.sinks is None else torch.full_like(params.sinks, -torch.inf)
    return partials, params._replace(sinks=sinks, dropout_scale=1.0)


def combine_partials(
    partials: ForwardOutputs, outputs: ForwardOutputs, params: KernelParams, split_kv: SplitKVParams
) -> None:
    """Fill `outputs` from the `partials` that `allocate_partial_outputs` returned. One split needs no launch."""
    if split_kv.num_splits == 1:
        return
    launch_kernel(
        combine_kernel,
        split_kv.batch_size * params.num_heads * cdiv(params.seqlen_q, _COMBINE_BLOCK_M),
        _CombineConfig(_COMBINE_BLOCK_M, head_dim=outputs.out.shape[3]),
        make_strided_tensor(partials.out),
        partials.stats,
        make_strided_tensor(outputs.out),
        outputs.stats,
        outputs.lse,
        params,
        split_kv,
    )


@triton.jit
def _get_strided_stats_pointers(stats: StridedTensor, rows: RowIndices) -> tl.tuple:
    """Return the pointers to the row maxima and to the log2 sums in a view of shape [B, H, 2, Sq]."""
    batch_stride, head_stride, stat_stride, row_stride = stats.strides
    pointers = stats.pointer + rows.sequence.batch * batch_stride + rows.head * head_stride + rows.indices * row_stride
    return pointers, pointers + stat_stride


@triton.jit
def _load_strided_stats(stats: StridedTensor, rows: RowIndices) -> tl.tuple:
    """Return `(row_max, log2_sum)`, as `load_stats` does for a contiguous tensor."""
    row_max_pointers, log2_sum_pointers = _get_strided_stats_pointers(stats, rows)
    in_bounds = rows.indices < rows.sequence.seqlen
    row_max = tl.load(row_max_pointers, mask=in_bounds, other=0.0)
    log2_sum = tl.load(log2_sum_pointers, mask=in_bounds, other=EMPTY_ROW_LOG2_SUM)
    return row_max, log2_sum


@triton.jit
def accumulate_kernel(
    accumulator: StridedTensor,
    partial: StridedTensor,
    stats: StridedTensor,
    partial_stats: StridedTensor,
    scale_log2: tl.tensor,
    seqlen: tl.tensor,
    num_heads: tl.tensor,
    config: tl.constexpr,
) -> None:
    block_count = tl.cdiv(seqlen, config.block_m)
    head = tl.program_id(0) % num_heads
    batch_block_index = tl.program_id(0) // num_heads
    indices = batch_block_index % block_count * config.block_m + tl.arange(0, config.block_m)
    rows = RowIndices(SeqlenInfo(batch_block_index // block_count, 0, seqlen, 0), head, indices)
    accumulator_tile = load_tile(accumulator, rows, config.head_dim)
    partial_tile = load_tile(partial, rows, config.head_dim).to(tl.float32)
    if scale_log2 is None:
        store_tile(accumulator, rows, config.head_dim, accumulator_tile + partial_tile)
    else:
        # The accumulator is the first of two partial results.
        first_stats = _load_strided_stats(stats, rows)
        second_stats = _load_strided_stats(partial_stats, rows)
        row_max = tl.full(indices.shape, NEG_INF, tl.float32)
        row_sum = tl.zeros(indices.shape, tl.float32)
        row_max, row_sum, _, accumulator_sum = _combine_row_stats(row_max, row_sum, first_stats, scale_log2)
        row_max, row_sum, rescale, partial_sum = _combine_row_stats(row_max, row_sum, second_stats, scale_log2)
        inverse_sum = tl.where(row_sum == 0, 0.0, 1 / row_sum)
        combined_tile = accumulator_tile * (accumulator_sum * rescale * inverse_sum)[:, None]
        combined_tile += partial_tile * (partial_sum * inverse_sum)[:, None]
        store_tile(accumulator, rows, config.head_dim, combined_tile)

        tl.debug_barrier()  # every thread must have read `stats` before any thread overwrites it
        row_max_pointers, log2_sum_pointers = _get_strided_stats_pointers(stats, rows)
        in_bounds = indices < seqlen
        tl.store(row_max_pointers, get_safe_row_max(row_max), mask=in_bounds)
        tl.store(log2_sum_pointers, tl.where(row_sum == 0, EMPTY_ROW_LOG2_SUM, tl.log2(row_sum)), mask=in_bounds)


def launch_accumulate(
    accumulator: Tensor,
    partial: Tensor,
    stats: Tensor | None = None,
    partial_stats: Tensor | None = None,
    scale_log2: float | None = None,
) -> None:
    """Add `partial` to the [B, S, H, D] `accumulator` in place.

    With the last three arguments, both tensors are attention outputs, and they are combined into `accumulator` and
    `stats` instead.
    """
    batch_size, seqlen, num_heads, head_dim = accumulator.shape
    block_m = _ACCUMULATE_TILE_ELEMENTS // get_padded_head_dim(head_dim)
    launch_kernel(
        accumulate_kernel,
        batch_size * num_heads * cdiv(seqlen, block_m),
        _CombineConfig(block_m, head_dim),
        make_strided_tensor(accumulator),
        make_strided_tensor(partial),
        None if stats is None else make_strided_tensor(stats),
        None if partial_stats is None else make_strided_tensor(partial_stats),
        scale_log2,
        seqlen,
        num_heads,
    )
