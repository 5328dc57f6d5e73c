"""Attention's work tiles, which the persistent tile scheduler distributes to the CTAs.

A work tile is one block of 128 rows of one batch-head. The rows are keys in a kernel that accumulates dK or dV, and
queries otherwise. They stay resident in shared memory while the main loop streams blocks of the other sequence.

A batch-head is the scheduler's outer index: one batch entry and one query head. With GQA, a kernel that accumulates dK
or dV can put several query heads of one KV head in a batch-head. With split-KV, each split has its own batch-heads.

Every warp of a CTA keeps the same two counters, which it uses as pipeline counts. `work_index` counts the CTA's work
tiles, and `iteration` counts its main-loop iterations across all of them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import get_kv_seqlen_info, get_q_seqlen_info
from backburn.attn.common.window import WindowBounds
from backburn.masks.block_layout import MASK_BLOCK_SIZE
from backburn.primitives.hopper.metadata import consume_metadata, write_metadata
from backburn.primitives.hopper.pipeline import Pipeline, producer_acquire, producer_commit
from backburn.primitives.hopper.tma import create_tma_pipeline
from backburn.primitives.hopper.wgmma import WGMMA_M

MMA_WARPGROUPS = gl.constexpr(2)
# A work tile must lie within one block of a mask, and each MMA warpgroup computes WGMMA_M of its rows.
WORK_TILE_ROWS = gl.constexpr(MASK_BLOCK_SIZE)
assert WORK_TILE_ROWS.value == MMA_WARPGROUPS.value * WGMMA_M.value

WORK_TILE_FIELDS = gl.constexpr(8)  # the int32 fields that `write_work_tile` writes


class WorkTile(NamedTuple):
    window: WindowBounds  # with queries as rows; `window.batch` is negative in the end sentinel
    head: gl.tensor  # the first query head of the batch-head
    row_start: gl.tensor
    iteration_count: gl.tensor
    batch_head_index: gl.tensor
    split_index: gl.tensor  # the KV split in the forward, the part of dK and dV in `backward_kernel`, and otherwise 0


@gluon.jit
def create_warpgroup_pipelines(descriptor: tma.tensor_descriptor, stage_count: gl.constexpr) -> gl.tuple:
    """Return a separate TMA pipeline for each MMA warpgroup's rows of a work tile."""
    # Concatenating tuples in a loop would drop the field names of the pipelines in Triton 3.6.
    return (
        create_tma_pipeline(descriptor, stage_count, consumer_count=1),
        create_tma_pipeline(descriptor, stage_count, consumer_count=1),
    )


@gluon.jit
def decode_batch_head(
    batch_head_index: gl.tensor,
    heads_per_work_tile: gl.tensor,
    bias_broadcast_batch_size: gl.tensor,
    params: KernelParams,
) -> gl.tuple:
    """Return the batch index and the first query head of a batch-head.

    `bias_broadcast_batch_size` is the batch size if the bias is broadcast over the batch, and otherwise 1. The batch
    entries that read the same bias get consecutive indices, so that the bias stays in L2.
    """
    if params.pre_bias_scale is None:  # no bias
        batch = batch_head_index * heads_per_work_tile // params.num_heads
        return batch, batch_head_index * heads_per_work_tile % params.num_heads
    else:
        flat_head = batch_head_index // bias_broadcast_batch_size * heads_per_work_tile
        batch = flat_head // params.num_heads + batch_head_index % bias_broadcast_batch_size
        return batch, flat_head % params.num_heads


@gluon.jit
def write_work_tile(work_pipeline: Pipeline, work_index: gl.tensor, work_tile: WorkTile) -> None:
    """Pass `work_tile` from the producer warp to the other warps."""
    fields = (
        work_tile.window.batch,
        work_tile.window.min_diagonal,
        work_tile.window.max_diagonal,
        work_tile.head,
        work_tile.row_start,
        work_tile.iteration_count,
        work_tile.batch_head_index,
        work_tile.split_index,
    )
    write_metadata(producer_acquire(work_pipeline, work_index), fields)
    producer_commit(work_pipeline, work_index)


@gluon.jit
def read_work_tile(work_pipeline: Pipeline, work_index: gl.tensor, params: KernelParams) -> WorkTile:
    """Wait for the CTA's work tile number `work_index`, which can be the end sentinel, and return it."""
    fields = consume_metadata(work_pipeline, work_index, WORK_TILE_FIELDS)
    batch, min_diagonal, max_diagonal, head, row_start, iteration_count, batch_head_index, split_index = fields
    # The clamp keeps the sentinel's negative batch from loading `cu_seqlens` out of bounds.
    q_sequence = get_q_seqlen_info(params, gl.maximum(batch, 0))
    kv_sequence = get_kv_seqlen_info(params, gl.maximum(batch, 0))
    window = WindowBounds(batch, q_sequence.seqlen, kv_sequence.seqlen, min_diagonal, max_diagonal)
    return WorkTile(window, head, row_start, iteration_count, batch_head_index, split_index)
