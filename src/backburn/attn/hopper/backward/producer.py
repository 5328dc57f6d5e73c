"""The producer warps of `backward_kernel`: the load warp and the mask warp.

The load warp runs the tile scheduler, and so chooses the order of the KV blocks and of each work tile's query blocks.
That order determines how long the work tiles wait on each other's dQ semaphores:

- In all swizzle groups but the last, KV blocks are scheduled from last to first, and query blocks ascend. A causal work
  tile then starts on its diagonal, where it is the first contributor. It reaches every other dQ tile well after the
  work tile that precedes it in the write order.
- The last group reverses both orders, so that the kernel ends with its shortest work tiles (LPT order).

With GQA, the query head changes fastest, so that all KV blocks advance through the query blocks at the same rate. But
each head of a work tile lengthens the time until the next KV block reads a query block again, until it has left L2. A
causal work tile can therefore sweep the query blocks twice: up for half of its heads, and down for the others. Shorter
work tiles turn earlier, so they are ahead in both sweeps, as the write order needs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from backburn.attn.common.block_info import BlockRange, TileCoord, count_blocks_before, get_block_index, get_block_range
from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import get_kv_seqlen_info, get_q_seqlen_info, locate_block
from backburn.attn.common.window import get_window_bounds
from backburn.attn.hopper.backward.dkv_reduce import split_part_index
from backburn.attn.hopper.backward.storage import (
    BLOCK_N,
    DQ_STORE_WARPS,
    BackwardPipelines,
    BackwardWorkspace,
    DqWriteOrder,
    IterationInfo,
    get_mask_word_buffer,
    read_iteration_info,
    write_iteration_info,
)
from backburn.attn.hopper.config import MAX_ITERATIONS_IN_L2, SPARSE_SWIZZLE_SIZE
from backburn.attn.hopper.descriptors import get_bias_coords, get_tile_coords
from backburn.attn.hopper.mask import get_mask_flags, store_mask_words
from backburn.attn.hopper.work_tile import MMA_WARPGROUPS, WorkTile, decode_batch_head, read_work_tile, write_work_tile
from backburn.primitives.hopper.compat import async_load
from backburn.primitives.hopper.pipeline import consumer_wait, get_stage_index, producer_acquire, producer_commit
from backburn.primitives.hopper.tile_scheduler import TileSchedulerParams, run_producer_loop
from backburn.primitives.hopper.tma import issue_tma_load
from backburn.primitives.hopper.wgmma import WGMMA_M

# A kernel can read only the globals that are constexpr.
_MAX_ITERATIONS_IN_L2 = gl.constexpr(MAX_ITERATIONS_IN_L2)
_SPARSE_SWIZZLE_SIZE = gl.constexpr(SPARSE_SWIZZLE_SIZE)


class BackwardInputs(NamedTuple):
    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    d_out: tma.tensor_descriptor
    row_stats: tma.tensor_descriptor
    bias: tma.tensor_descriptor  # None without a bias


@gluon.jit
def compute_iteration_info(
    work_tile: WorkTile,
    m_blocks: BlockRange,
    local_iteration: gl.tensor,
    ascending_m_blocks: gl.tensor,
    params: KernelParams,
    workspace: BackwardWorkspace,
    block_m: gl.constexpr,
) -> IterationInfo:
    """Return the query block, head, mask flags and dQ write order for iteration `local_iteration` of `work_tile`."""
    heads_per_sweep = workspace.heads_per_work_tile >> (ascending_m_blocks & (workspace.sweep_count == 2)).to(gl.int32)
    m_block_ordinal = local_iteration // heads_per_sweep
    is_second_sweep = m_block_ordinal >= m_blocks.iteration_count
    head = work_tile.head + local_iteration % heads_per_sweep + gl.where(is_second_sweep, heads_per_sweep, 0)
    descending_ordinal = gl.where(ascending_m_blocks, m_blocks.iteration_count - 1 - m_block_ordinal, m_block_ordinal)
    descending_ordinal = gl.where(is_second_sweep, m_block_ordinal - m_blocks.iteration_count, descending_ordinal)
    m_block, block_flags = get_block_index(m_blocks, descending_ordinal, params)

    # The KV blocks that contribute to this dQ tile are those that a forward pass over its queries would visit.
    # They contribute in the order of their tile indices, which descends in `n_block` if the query blocks ascend.
    window = work_tile.window
    contributors = get_block_range(window, head, m_block * block_m, params, block_m, BLOCK_N, is_transposed=False)
    n_block = work_tile.row_start // BLOCK_N
    lower_count = count_blocks_before(contributors.index_list, n_block, params) - contributors.start
    higher_count = contributors.iteration_count - 1 - lower_count
    earlier_count = gl.where(ascending_m_blocks, higher_count, lower_count)
    later_count = gl.where(ascending_m_blocks, lower_count, higher_count)
    dq_split_count = 1 << workspace.log2_dq_splits

    coord = TileCoord(window.batch, head, m_block * block_m, work_tile.row_start)
    mask_flags = get_mask_flags(block_flags, window, coord, params, block_m, BLOCK_N)
    return IterationInfo(
        q_start=m_block * block_m,
        head=head,
        mask_flags=mask_flags,
        write_order=DqWriteOrder(  # the contributors are assigned to the dQ splits round-robin
            index=earlier_count >> workspace.log2_dq_splits,
            is_last=later_count < dq_split_count,
            dq_split_index=earlier_count & (dq_split_count - 1),
        ),
    )


@gluon.jit
def load_m_block(
    inputs: BackwardInputs,
    pipelines: BackwardPipelines,
    params: KernelParams,
    work_tile: WorkTile,
    info: IterationInfo,
    iteration: gl.tensor,
) -> None:
    """Publish `info`, and issue the TMA loads of one iteration: Q, the row statistics, dO and the bias."""
    q_sequence = get_q_seqlen_info(params, work_tile.window.batch)
    write_iteration_info(pipelines.iteration_info, iteration, info)

    q_coords = get_tile_coords(inputs.q, q_sequence, info.head, info.q_start)
    q_barrier = issue_tma_load(
        pipelines.q, iteration, inputs.q, q_coords, extra_bytes=inputs.row_stats.block_type.nbytes
    )
    stats_coords = [q_sequence.batch * params.num_heads + info.head, 0, q_sequence.offset_padded + info.q_start]
    stats_buffer = pipelines.row_stats.index(get_stage_index(pipelines.q, iteration))
    async_load(inputs.row_stats, stats_coords, q_barrier, stats_buffer)

    # Acquire the buffers in the order of their release. The bias has one stage, which is released before dO's.
    # With two stages, dO's buffer was released an iteration earlier.
    d_out_stages: gl.constexpr = pipelines.d_out.buffers.shape[0]
    coord = TileCoord(work_tile.window.batch, info.head, info.q_start, work_tile.row_start)
    if inputs.bias is not None and d_out_stages == 1:
        issue_tma_load(pipelines.bias, iteration, inputs.bias, get_bias_coords(inputs.bias, coord))
    d_out_coords = get_tile_coords(inputs.d_out, q_sequence, info.head, info.q_start)
    issue_tma_load(pipelines.d_out, iteration, inputs.d_out, d_out_coords)
    if inputs.bias is not None and d_out_stages > 1:
        issue_tma_load(pipelines.bias, iteration, inputs.bias, get_bias_coords(inputs.bias, coord))


@gluon.jit
def load_kv(
    inputs: BackwardInputs,
    pipelines: BackwardPipelines,
    params: KernelParams,
    work_tile: WorkTile,
    work_index: gl.tensor,
) -> None:
    """Issue the TMA loads of K and V, which stay resident for the whole work tile."""
    kv_sequence = get_kv_seqlen_info(params, work_tile.window.batch)
    kv_head = work_tile.head // params.gqa_group_size
    k_coords = get_tile_coords(inputs.k, kv_sequence, kv_head, work_tile.row_start)
    issue_tma_load(pipelines.k, work_index, inputs.k, k_coords)
    for warpgroup_index in gl.static_range(MMA_WARPGROUPS):
        v_coords = get_tile_coords(inputs.v, kv_sequence, kv_head, work_tile.row_start + warpgroup_index * WGMMA_M)
        issue_tma_load(pipelines.v[warpgroup_index], work_index, inputs.v, v_coords)


@gluon.jit
def adapt_l2_swizzle(scheduler: TileSchedulerParams, workspace: BackwardWorkspace) -> TileSchedulerParams:
    """Enlarge the swizzle groups if a mask or varlen makes the work tiles short, which the host cannot know.

    Short work tiles leave space in L2 for more batch-heads. That spreads the tile indices of one batch-head apart, so
    that its work tiles wait less on each other's dQ semaphores. `select_backward_schedule` allocates enough `dq_accum`
    buffers for the largest result.
    """
    mean_iteration_count = gl.maximum(gl.load(workspace.mean_block_count), 1) * workspace.heads_per_work_tile
    target_size = gl.minimum(gl.maximum(_MAX_ITERATIONS_IN_L2 // mean_iteration_count, 1), _SPARSE_SWIZZLE_SIZE)
    group_count = gl.maximum(scheduler.outer_count // target_size, 1)
    l2_swizzle_size = gl.maximum(gl.cdiv(scheduler.outer_count, group_count), scheduler.l2_swizzle_size)
    last_group_size = (scheduler.outer_count - 1) % l2_swizzle_size + 1
    return TileSchedulerParams(
        scheduler.tile_counter, scheduler.outer_count, l2_swizzle_size, scheduler.block_count, last_group_size
    )


@gluon.jit
def load_work_tile(
    scheduler: TileSchedulerParams,
    batch_head_index: gl.tensor,
    block_index: gl.tensor,
    work_index: gl.tensor,
    first_iteration: gl.tensor,
    inputs: BackwardInputs,
    pipelines: BackwardPipelines,
    params: KernelParams,
    bias_broadcast_batch_size: gl.tensor,
    workspace: BackwardWorkspace,
) -> gl.tuple:
    """Map a scheduler tile to a KV block, and load it with its query blocks. See `run_producer_loop`."""
    block_m: gl.constexpr = pipelines.q.buffers.shape[1]
    heads_per_work_tile = workspace.heads_per_work_tile
    pair_index, part_index = split_part_index(workspace.dkv, batch_head_index)
    heads_per_output = heads_per_work_tile * workspace.dkv.part_count
    batch, head = decode_batch_head(pair_index, heads_per_output, bias_broadcast_batch_size, params)
    head += part_index * heads_per_work_tile
    ascending_m_blocks = batch_head_index < scheduler.outer_count - scheduler.last_group_size
    n_block = gl.where(ascending_m_blocks, scheduler.block_count - 1 - block_index, block_index)
    batch, kv_start = locate_block(params.varlen_k, batch, n_block, BLOCK_N)
    window = get_window_bounds(params, batch)
    if kv_start < window.column_count:  # which is seqlen_k
        m_blocks = get_block_range(window, head, kv_start, params, BLOCK_N, block_m, is_transposed=True)
        iteration_count = m_blocks.iteration_count * heads_per_work_tile
        work_tile = WorkTile(window, head, kv_start, iteration_count, batch_head_index, split_index=part_index)
        write_work_tile(pipelines.work_tiles, work_index, work_tile)
        # A fully masked work tile has no iterations, but its epilogue still waits for K and V and stores zeros.
        for local_iteration in range(gl.maximum(iteration_count, 1)):
            if iteration_count > 0:
                info = compute_iteration_info(
                    work_tile, m_blocks, local_iteration, ascending_m_blocks, params, workspace, block_m
                )
                load_m_block(inputs, pipelines, params, work_tile, info, first_iteration + local_iteration)
            # K and V load after the first query block, because the previous work tile releases them last.
            if local_iteration == 0:
                load_kv(inputs, pipelines, params, work_tile, work_index)
        work_index += 1
        first_iteration += iteration_count
    else:  # an empty varlen block never reaches the dQ store warps, so count it as finished for both of them
        gl.atomic_add(workspace.completion_semaphores + batch_head_index, DQ_STORE_WARPS, sem="relaxed")
    return work_index, first_iteration


@gluon.jit
def load_partition(
    inputs: BackwardInputs,
    pipelines: BackwardPipelines,
    params: KernelParams,
    scheduler: TileSchedulerParams,
    bias_broadcast_batch_size: gl.tensor,
    workspace: BackwardWorkspace,
) -> None:
    """The load warp."""
    if workspace.mean_block_count is not None:
        scheduler = adapt_l2_swizzle(scheduler, workspace)
    run_producer_loop(
        scheduler,
        pipelines.work_tiles,
        load_work_tile,
        (inputs, pipelines, params, bias_broadcast_batch_size, workspace),
    )


@gluon.jit
def mask_partition(pipelines: BackwardPipelines, params: KernelParams) -> None:
    """The mask warp, which evaluates the mask because the MMA warpgroups have no free registers for that.

    It is the second producer of the Q pipeline, so a stage of Q is full only when its mask words are ready too.
    """
    work_index = 0
    first_iteration = 0
    work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
    while work_tile.window.batch >= 0:
        for iteration in range(first_iteration, first_iteration + work_tile.iteration_count):
            info = read_iteration_info(consumer_wait(pipelines.iteration_info, iteration))
            for warpgroup_index in range(gl.where(info.mask_flags != 0, MMA_WARPGROUPS, 0)):
                kv_start = work_tile.row_start + warpgroup_index * WGMMA_M
                coord = TileCoord(work_tile.window.batch, info.head, info.q_start, kv_start)
                buffer = get_mask_word_buffer(pipelines, iteration, warpgroup_index)
                store_mask_words(buffer, work_tile.window, coord, info.mask_flags, params)
            # The acquire keeps this arrival out of the barrier phase of the stage's previous iteration.
            producer_acquire(pipelines.q, iteration)
            producer_commit(pipelines.q, iteration)
        work_index += 1
        first_iteration += work_tile.iteration_count
        work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
