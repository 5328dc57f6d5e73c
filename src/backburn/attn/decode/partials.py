"""Store the partial result of each split, and combine those of a sequence in a fixed order.

`common/combine.py` iterates over a few splits of a block of queries. Here a row may have a hundred splits, whose loads
must not wait for each other, so a program loads many splits of one row at once.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.common.memory import get_padded_head_dim, store_tile
from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import RowIndices, get_q_seqlen_info
from backburn.attn.common.softmax_stats import finalize_softmax
from backburn.attn.decode.scheduler import Schedule, get_slot_range
from backburn.primitives.online_softmax import NEG_INF, update_online_softmax
from backburn.primitives.pdl import PdlConfig, wait_for_grid_dependency
from backburn.runtime.launch import StridedTensor

# A batch can have thousands of rows, so a program is small enough that all of them are resident at once.
_COMBINE_COLUMNS_PER_WARP = 128
_COMBINE_ELEMENTS_PER_WARP = 2048


class Outputs(NamedTuple):
    out: StridedTensor
    stats: Tensor
    lse: Tensor
    # float32 [slot_count * Sq * H, padded Dv] of unnormalized outputs, followed by the maximum and sum of each row. It
    # has no strides, and is only specialized on its alignment.
    partials: StridedTensor


@dataclass(frozen=True)
class CombineConfig(PdlConfig):
    head_dim_v: int
    split_block_size: int
    num_warps: int

    def get_compiler_options(self) -> dict[str, int]:
        return {"num_warps": self.num_warps, **super().get_compiler_options()}


@functools.cache
def select_combine_config(head_dim_v: int) -> CombineConfig:
    width = get_padded_head_dim(head_dim_v)
    num_warps = max(1, width // _COMBINE_COLUMNS_PER_WARP)
    return CombineConfig(head_dim_v, num_warps * _COMBINE_ELEMENTS_PER_WARP // width, num_warps)


def count_partial_elements(out: Tensor, schedule: Schedule) -> int:
    _, seqlen_q, num_heads, head_dim_v = out.shape
    return schedule.slot_count * seqlen_q * num_heads * (get_padded_head_dim(head_dim_v) + 2)


@triton.jit
def _get_partial_pointers(
    outputs: Outputs, schedule: Schedule, slots: tl.tensor, rows: RowIndices, params: KernelParams, width: tl.constexpr
) -> tl.tuple:
    """Return the pointers to the unnormalized outputs, the maxima and the sums of `rows` in `slots`."""
    rows_per_slot = tl.cast(params.seqlen_q, tl.int64) * params.num_heads
    row_indices = slots * rows_per_slot + rows.indices * params.num_heads + rows.head
    acc_pointers = outputs.partials.pointer + row_indices[:, None] * width + tl.arange(0, width)[None, :]
    row_max_pointers = outputs.partials.pointer + schedule.slot_count * rows_per_slot * width + 2 * row_indices
    return acc_pointers, row_max_pointers, row_max_pointers + 1


@triton.jit
def store_partial(
    outputs: Outputs, schedule: Schedule, slot: tl.tensor, rows: RowIndices, state: tl.tuple, params: KernelParams
) -> None:
    """Store `state`, the online softmax's `(acc_o, row_max, row_sum)` at the end of a split."""
    acc_o, row_max, row_sum = state
    pointers = _get_partial_pointers(outputs, schedule, slot, rows, params, acc_o.shape[1])
    in_bounds = rows.indices < params.seqlen_q
    tl.store(pointers[0], acc_o, mask=in_bounds[:, None])
    tl.store(pointers[1], row_max, mask=in_bounds)
    tl.store(pointers[2], row_sum, mask=in_bounds)


@triton.jit
def store_result(
    outputs: Outputs, rows: RowIndices, state: tl.tuple, params: KernelParams, head_dim_v: tl.constexpr
) -> None:
    """Normalize and store `state`, the `(acc_o, row_max, row_sum)` over all keys. Each row has its own head."""
    acc_o, row_max, row_sum = state
    output_scale = finalize_softmax(outputs.stats, outputs.lse, rows, row_max, row_sum, params)
    tile_rows = RowIndices(rows.sequence, rows.head[:, None], rows.indices)
    store_tile(outputs.out, tile_rows, head_dim_v, acc_o * output_scale[:, None])


@triton.jit
def combine_splits_kernel(
    outputs: Outputs, schedule: Schedule, kernel_params: KernelParams, config: tl.constexpr
) -> None:
    """Each program fills one row of the outputs."""
    wait_for_grid_dependency()
    token = tl.program_id(0) // kernel_params.num_heads
    batch = token // kernel_params.seqlen_q
    slot_start, split_count = get_slot_range(schedule, batch)
    if split_count == 1:  # the decoding kernel has stored the result
        return
    head = tl.full([1], tl.program_id(0) % kernel_params.num_heads, tl.int32)
    q_idx = tl.full([1], token % kernel_params.seqlen_q, tl.int32)
    row = RowIndices(get_q_seqlen_info(kernel_params, batch), head, q_idx)

    width: tl.constexpr = get_padded_head_dim(config.head_dim_v)
    row_max = tl.full([1], NEG_INF, tl.float32)
    row_sum = tl.zeros([1], tl.float32)
    acc_o = tl.zeros([1, width], tl.float32)
    for split_start in range(0, split_count, config.split_block_size):
        splits = split_start + tl.arange(0, config.split_block_size)
        in_bounds = splits < split_count
        pointers = _get_partial_pointers(outputs, schedule, slot_start + splits, row, kernel_params, width)
        partial_acc_o = tl.load(pointers[0], mask=in_bounds[:, None], other=0.0)
        partial_max = tl.load(pointers[1], mask=in_bounds, other=NEG_INF)
        partial_sum = tl.load(pointers[2], mask=in_bounds, other=0.0)
        # The maxima of the splits act as scores, so an empty split has a weight of 0.
        weights, row_max, rescale = update_online_softmax(partial_max[None, :], row_max, kernel_params.scale_log2)
        row_sum = row_sum * rescale + tl.sum(weights * partial_sum[None, :], 1)
        acc_o = acc_o * rescale[:, None] + tl.sum(weights.T * partial_acc_o, 0, keep_dims=True)
    store_result(outputs, row, (acc_o, row_max, row_sum), kernel_params, config.head_dim_v)
