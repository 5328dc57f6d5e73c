"""The preprocessing kernel of the backward, which both kernel backends run. It stores these statistics for each query:

- `LSE_LOG2` and `ROW_MAX`: a probability is `compute_probs(score - row_max, lse_log2)`. Normally the row maximum is
  folded into `lse_log2` and the stored `row_max` is zero. It stays separate for float32 inputs and for very large
  scores. Kernels skip the subtraction unless the flag `needs_row_max` is set.
- `DELTA`: `rowsum(dO * O) - d_lse`, which the softmax gradient subtracts from dP.
- `DS_ROW_SUM`, for float32 only: the exact value of `rowsum(dS)`.

Like dS itself, the last two are divided by `dropout_scale`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionGradients, AttentionTensors
from backburn.attn.common.block_info import get_block_range
from backburn.attn.common.memory import load_tile, store_tile
from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import RowIndices, count_blocks, get_q_seqlen_info, locate_block
from backburn.attn.common.softmax import can_fold_row_max
from backburn.attn.common.softmax_stats import (
    EMPTY_ROW_LOG2_SUM,
    get_batch_head_index,
    load_lse_gradient,
    load_stats,
    store_sink_gradient,
)
from backburn.attn.common.varlen_preprocess import count_row_blocks
from backburn.attn.common.window import get_window_bounds
from backburn.runtime.launch import KernelConfig, StridedTensor, launch_kernel, make_strided_tensor

# The indices along the second dimension of `BackwardRowStats.table`.
LSE_LOG2, DELTA, ROW_MAX, DS_ROW_SUM = map(tl.constexpr, range(4))

_SAMPLE_COUNT = tl.constexpr(32)


class BackwardRowStats(NamedTuple):
    table: StridedTensor  # float32 [B * H, 3 or 4, seqlen_q padded to whole blocks]
    needs_row_max: Tensor  # int32 [1], nonzero if any `ROW_MAX` is nonzero


@dataclass(frozen=True)
class _PreprocessConfig(KernelConfig):
    block_m: int
    block_n: int | None
    head_dim: int
    head_dim_v: int

    def get_compiler_options(self) -> dict[str, int]:
        return {"num_warps": 4 if self.head_dim_v <= 128 else 8}


@triton.jit
def get_row_stat_pointers(
    table: StridedTensor, stat_index: tl.constexpr, rows: RowIndices, params: KernelParams
) -> tl.tensor:
    batch_head_stride, stat_stride, _ = table.strides
    offset = get_batch_head_index(rows, params) * batch_head_stride + stat_index * stat_stride
    offset += rows.sequence.offset_padded
    return table.pointer + offset + rows.indices


@triton.jit
def load_row_stats(row_stats: BackwardRowStats, rows: RowIndices, params: KernelParams) -> tl.tuple:
    """Return `(lse_log2, delta, row_max)`. The loads are masked, so `rows` may extend past the table's padding."""
    in_bounds = rows.indices < rows.sequence.seqlen
    lse_log2 = tl.load(get_row_stat_pointers(row_stats.table, LSE_LOG2, rows, params), in_bounds, EMPTY_ROW_LOG2_SUM)
    delta = tl.load(get_row_stat_pointers(row_stats.table, DELTA, rows, params), in_bounds, other=0.0)
    row_max = tl.load(get_row_stat_pointers(row_stats.table, ROW_MAX, rows, params), in_bounds, other=0.0)
    return lse_log2, delta, row_max


@triton.jit
def _estimate_mean_block_count(batch_size: tl.tensor, params: KernelParams, config: tl.constexpr) -> tl.tensor:
    """Return the mean number of query blocks in the main loop of a key block, weighted by that same number.

    The estimate samples key blocks that are spread over the batch, the heads and the sequence.
    """
    samples = tl.arange(0, _SAMPLE_COUNT)
    kv_block_count = count_blocks(params.varlen_k, params.seqlen_k, config.block_n)
    batch = samples * 19 % batch_size
    head = samples % params.num_heads
    kv_block_index = (2 * samples + 1) * kv_block_count // (2 * _SAMPLE_COUNT)
    batch, kv_start = locate_block(params.varlen_k, batch, kv_block_index, config.block_n)
    window = get_window_bounds(params, batch)
    block_range = get_block_range(window, head, kv_start, params, config.block_n, config.block_m, is_transposed=True)
    counts = block_range.iteration_count
    return tl.sum(counts.to(tl.int64) * counts) // tl.maximum(tl.sum(counts), 1)


@triton.jit
def backward_preprocess_kernel(
    out: StridedTensor,
    d_out: StridedTensor,
    dq: StridedTensor,
    row_stats: BackwardRowStats,
    stats: tl.tensor,
    d_lse: tl.tensor,
    d_sinks: tl.tensor,
    mean_block_count: tl.tensor,
    kernel_params: KernelParams,
    config: tl.constexpr,
) -> None:
    block_count = count_blocks(kernel_params.varlen_q, kernel_params.seqlen_q, config.block_m)
    if mean_block_count is not None:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if tl.program_id(0) == 0:
            batch_size = tl.num_programs(0) // block_count // kernel_params.num_heads
            tl.store(mean_block_count, _estimate_mean_block_count(batch_size, kernel_params, config))
    head = tl.program_id(0) % kernel_params.num_heads
    batch_block_index = tl.program_id(0) // kernel_params.num_heads
    batch, q_start = locate_block(
        kernel_params.varlen_q, batch_block_index // block_count, batch_block_index % block_count, config.block_m
    )
    rows = RowIndices(get_q_seqlen_info(kernel_params, batch), head, q_start + tl.arange(0, config.block_m))
    if q_start >= rows.sequence.seqlen:
        return

    out_tile = load_tile(out, rows, config.head_dim_v)
    d_out_tile = load_tile(d_out, rows, config.head_dim_v)
    row_max, log2_sum = load_stats(stats, rows, kernel_params)
    # The gradients of a row's scores, including its sink, sum to the gradient of its LSE.
    ds_row_sum = load_lse_gradient(d_lse, log2_sum, rows, kernel_params)
    delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1) - ds_row_sum
    if kernel_params.sinks is not None:
        ds_row_sum -= store_sink_gradient(d_sinks, (row_max, log2_sum), delta, rows, kernel_params)
    if d_out_tile.dtype == tl.float32:  # the rounding error of a folded maximum would be significant in float32
        unfolded_row_max = row_max
        lse_log2 = log2_sum
        tl.store(
            get_row_stat_pointers(row_stats.table, DS_ROW_SUM, rows, kernel_params),
            ds_row_sum / kernel_params.dropout_scale,
        )
    else:
        unfolded_row_max = tl.where(can_fold_row_max(row_max, kernel_params), 0.0, row_max)
        lse_log2 = (row_max - unfolded_row_max) * kernel_params.scale_log2 + log2_sum
    tl.store(get_row_stat_pointers(row_stats.table, LSE_LOG2, rows, kernel_params), lse_log2)
    tl.store(get_row_stat_pointers(row_stats.table, DELTA, rows, kernel_params), delta / kernel_params.dropout_scale)
    tl.store(get_row_stat_pointers(row_stats.table, ROW_MAX, rows, kernel_params), unfolded_row_max)
    tl.store(row_stats.needs_row_max + tl.zeros_like(rows.indices), 1, mask=unfolded_row_max != 0)

    if config.block_n is not None:
        window = get_window_bounds(kernel_params, batch)
        kv_blocks = get_block_range(
            window, head, q_start, kernel_params, config.block_m, config.block_n, is_transposed=False
        )
        if kv_blocks.iteration_count == 0:
            store_tile(dq, rows, config.head_dim, 0.0)


def preprocess_backward(
    tensors: AttentionTensors,
    gradients: AttentionGradients,
    args: AttentionArgs,
    params: KernelParams,
    block_m: int,
    needs_row_max: Tensor,
    block_n: int | None = None,
    mean_block_count: Tensor | None = None,
) -> BackwardRowStats:
    """Launch the preprocessing kernel. `needs_row_max` must hold one int32 zero.

    A backend whose key blocks write dQ passes their size as `block_n`. The kernel then zeroes the dQ tiles that no key
    block writes, and stores an estimate of the main loop's length in `mean_block_count`, unless that is None.
    """
    q = tensors.q
    batch_head_count = q.shape[0] * params.num_heads
    block_count = count_row_blocks(params.seqlen_q, args, block_m)
    stat_count = 4 if q.dtype == torch.float32 else 3
    table = tensors.stats.new_empty(batch_head_count, stat_count, block_count * block_m)
    row_stats = BackwardRowStats(make_strided_tensor(table), needs_row_max)
    launch_kernel(
        backward_preprocess_kernel,
        batch_head_count * block_count,
        _PreprocessConfig(block_m, block_n, head_dim=q.shape[3], head_dim_v=tensors.v.shape[3]),
        make_strided_tensor(tensors.out),
        make_strided_tensor(gradients.out),
        make_strided_tensor(gradients.q),
        row_stats,
        tensors.stats,
        gradients.lse,
        gradients.sinks,
        mean_block_count,
        params,
    )
    return row_stats
