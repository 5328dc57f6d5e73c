"""The deterministic, semaphore-ordered reduction of dQ over KV blocks.

Every KV block that a block of queries attends to contributes to that block's dQ tile, each from its own work tile.
The contributions are added in the order of the work tiles' tile indices, so dQ has the same bits in every run. Each dQ
tile has a semaphore that counts the finished contributions. The contribution with `DqWriteOrder.index == n` waits until
the semaphore is `n`, and then:

- the first one stores its float32 subtiles in `dq_accum` with TMA, and increments the semaphore;
- each middle one adds its subtiles with a TMA reduce-add, and increments the semaphore;
- the last one loads the sum, adds its own subtiles in registers, and stores the scaled 16-bit result in `dq`.

So `dq_accum` needs no zeroing and no postprocess kernel, and a tile with a single contribution does not use it at all.
The preprocess kernel zeroes the dQ tiles that get no contribution.

Each MMA warpgroup computes one 64 x 64 subtile of the dQ tile and stages it in shared memory. The dQ store warps wait
for the semaphores and issue the TMA operations. One ordered update takes at least as long as a main-loop iteration, so
two store warps take alternate iterations. If there are too few dQ tiles to keep all SMs busy, each tile's KV blocks are
assigned round-robin to several dQ splits. Each split is reduced on its own, and the host sums the results.

Why this cannot deadlock, even if other kernels occupy some SMs: a work tile waits for other work tiles in three places.

1. On a dQ semaphore, it waits for KV blocks of its own batch-head that have lower tile indices. The write order counts
   only the KV blocks that do contribute, so every expected increment happens.
2. On a completion semaphore, it waits for the batch-head that previously used its buffer of `dq_accum`. No swizzle
   group has more batch-heads than there are buffers, so that one is in an earlier group and has lower tile indices too.
3. With GQA, it waits for the earlier parts of its dK and dV, which have lower tile indices as `dkv_reduce` explains.

A tile index is taken only by a running CTA, and each CTA processes its work tiles in the order of their indices. The
unfinished work tile with the lowest index is therefore running and waits for nothing, so it finishes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import SeqlenInfo, get_kv_seqlen_info, get_q_seqlen_info
from backburn.attn.hopper.backward.storage import (
    BLOCK_N,
    DQ_STORE_WARPS,
    BackwardPipelines,
    BackwardWorkspace,
    DqPipeline,
    DqWriteOrder,
    read_iteration_info,
)
from backburn.attn.hopper.descriptors import get_tile_coords
from backburn.attn.hopper.work_tile import MMA_WARPGROUPS, read_work_tile
from backburn.primitives.hopper.compat import async_atomic_add, async_load, async_store, barrier, reinterpret
from backburn.primitives.hopper.pipeline import consumer_wait, sync_and_arrive
from backburn.primitives.hopper.semaphore import increment_semaphore, wait_semaphore
from backburn.primitives.hopper.tile_scheduler import TileSchedulerParams
from backburn.primitives.hopper.tma import WGMMA_SWIZZLE_BYTES
from backburn.primitives.hopper.wgmma import WGMMA_M, get_accumulator_layout

# The shape of a 64 x 64 subtile in `dq_accum`. Its elements are in the order of the threads' registers, so that the
# warpgroup accesses shared memory without bank conflicts.
DQ_ACCUM_SUBTILE_SHAPE = (16, 256)


class DqDestination(NamedTuple):
    """The location of one split of one dQ tile."""

    semaphore: gl.tensor
    accum_tile_index: gl.tensor  # in `dq_accum`
    q_sequence: SeqlenInfo
    head: gl.tensor  # in `dq`, which has one head for each split of each query head
    q_start: gl.tensor


@gluon.jit
def _get_barrier(barriers: gl.shared_memory_descriptor, iteration: gl.tensor) -> gl.shared_memory_descriptor:
    """Return the barrier, in one field of a `DqPipeline`, of the store warp that handles `iteration`."""
    return barriers.index(iteration & 1)


@gluon.jit
def _wait_barrier(barriers: gl.shared_memory_descriptor, iteration: gl.tensor) -> None:
    """Wait for the barrier phase of `iteration`. The wait for iteration -1 returns immediately."""
    mbarrier.wait(_get_barrier(barriers, iteration), iteration >> 1 & 1)


@gluon.jit
def _convert_to_register_order(subtile: gl.tensor) -> gl.tensor:
    """Reindex an accumulator to `DQ_ACCUM_SUBTILE_SHAPE`. This moves no data."""
    return subtile.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([16, 256])


@gluon.jit
def _convert_to_matrix_order(subtile: gl.tensor) -> gl.tensor:
    """Invert `_convert_to_register_order`."""
    matrix = subtile.reshape([8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([WGMMA_M, WGMMA_M])
    return gl.convert_layout(matrix, get_accumulator_layout(WGMMA_M), assert_trivial=True)


@gluon.jit
def _get_output_buffer(pipeline: DqPipeline, dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    """Return the first half of the float32 buffer as a 64 x 64 tile of the 16-bit `dtype`."""
    layout: gl.constexpr = gl.NVMMASharedLayout(WGMMA_SWIZZLE_BYTES, 16)
    return reinterpret(pipeline.buffer, dtype, [2, WGMMA_M, WGMMA_M], layout).index(0)


@gluon.jit
def acquire_dq_buffer(pipeline: DqPipeline, iteration: gl.tensor) -> None:
    """In an MMA warpgroup, wait until TMA has read the subtile of the previous iteration."""
    _wait_barrier(pipeline.empty_barriers, iteration - 1)


@gluon.jit
def stage_dq_subtile(
    pipeline: DqPipeline,
    iteration: gl.tensor,
    write_order: DqWriteOrder,
    acc_dq: gl.tensor,
    dq_scale: gl.tensor,
    dtype: gl.constexpr,
) -> None:
    """After `acquire_dq_buffer`, pass `acc_dq` to a store warp. The last contribution passes the final result."""
    subtile = _convert_to_register_order(acc_dq)
    if write_order.is_last:
        if write_order.index > 0:
            _wait_barrier(pipeline.accum_barriers, iteration)
            subtile += pipeline.buffer.load(subtile.type.layout)
            barrier()  # every thread must read the sum before the result overwrites it
        _get_output_buffer(pipeline, dtype).store((_convert_to_matrix_order(subtile) * dq_scale).to(dtype))
    else:
        pipeline.buffer.store(subtile)
    sync_and_arrive(_get_barrier(pipeline.full_barriers, iteration))


@gluon.jit
def _get_accum_coords(
    dq_accum: tma.tensor_descriptor, destination: DqDestination, warpgroup_index: gl.constexpr
) -> gl.tuple:
    return (MMA_WARPGROUPS * destination.accum_tile_index + warpgroup_index) * dq_accum.block_shape[0], 0


@gluon.jit
def reduce_dq_tile(
    dq_pipelines: gl.tuple,
    iteration: gl.tensor,
    write_order: DqWriteOrder,
    destination: DqDestination,
    dq_accum: tma.tensor_descriptor,
    dq: tma.tensor_descriptor,
    block_m: gl.constexpr,
) -> None:
    """In a store warp, wait for the earlier contributions to a dQ tile, then write both warpgroups' subtiles."""
    if write_order.index > 0:
        wait_semaphore(destination.semaphore, write_order.index)

    # For the last contribution, load the sum of the earlier ones for the MMA warpgroups.
    for warpgroup_index in gl.static_range(MMA_WARPGROUPS):
        pipeline = dq_pipelines[warpgroup_index]
        accum_coords = _get_accum_coords(dq_accum, destination, warpgroup_index)
        if write_order.is_last & (write_order.index > 0):
            _wait_barrier(pipeline.empty_barriers, iteration - 1)
            mbarrier.expect(_get_barrier(pipeline.accum_barriers, iteration), dq_accum.block_type.nbytes)
            async_load(dq_accum, accum_coords, _get_barrier(pipeline.accum_barriers, iteration), pipeline.buffer)
        else:  # no warpgroup waits, but the barrier's phase must advance with the iteration
            sync_and_arrive(_get_barrier(pipeline.accum_barriers, iteration))

    for warpgroup_index in gl.static_range(MMA_WARPGROUPS):
        pipeline = dq_pipelines[warpgroup_index]
        accum_coords = _get_accum_coords(dq_accum, destination, warpgroup_index)
        _wait_barrier(pipeline.full_barriers, iteration)
        # TMA uses the async proxy. The fence is on this side of the barrier so that the warpgroup does not stall on it.
        fence_async_shared()
        if write_order.is_last:
            # The subtiles divide the columns of a 64 x 128 tile, or the rows of a 128 x 64 tile.
            row = 0 if block_m == WGMMA_M else warpgroup_index * WGMMA_M
            column = warpgroup_index * WGMMA_M if block_m == WGMMA_M else 0
            dq_coords = get_tile_coords(dq, destination.q_sequence, destination.head, destination.q_start + row, column)
            async_store(dq, dq_coords, _get_output_buffer(pipeline, dq.dtype))
        elif write_order.index == 0:
            async_store(dq_accum, accum_coords, pipeline.buffer)
        else:
            async_atomic_add(dq_accum, accum_coords, pipeline.buffer)

    # Release each buffer as soon as TMA has read it.
    for warpgroup_index in gl.static_range(MMA_WARPGROUPS):
        tma.store_wait(MMA_WARPGROUPS - 1 - warpgroup_index)
        sync_and_arrive(_get_barrier(dq_pipelines[warpgroup_index].empty_barriers, iteration))
    if not write_order.is_last:
        increment_semaphore(destination.semaphore)


@gluon.jit
def _get_m_block_offset(params: KernelParams, batch: gl.tensor, block_m: gl.constexpr) -> gl.tensor:
    """Return the index of a varlen sequence's first dQ tile among the tiles of one head, or 0 without varlen.

    The first term can allot a sequence one tile too few. Only a sequence with more than BLOCK_N keys uses semaphores
    and `dq_accum`, and after such a sequence the second term is larger by at least one.
    """
    return get_q_seqlen_info(params, batch).offset // block_m + get_kv_seqlen_info(params, batch).offset // BLOCK_N


@gluon.jit
def dq_store_partition(
    dq_accum: tma.tensor_descriptor,
    dq: tma.tensor_descriptor,
    pipelines: BackwardPipelines,
    params: KernelParams,
    scheduler: TileSchedulerParams,
    workspace: BackwardWorkspace,
    store_warp_index: gl.constexpr,
) -> None:
    """A dQ store warp, which handles the iterations with `iteration % DQ_STORE_WARPS == store_warp_index`."""
    block_m: gl.constexpr = pipelines.q.buffers.shape[1]
    buffer_count = workspace.dq_accum_buffer_count
    log2_dq_splits = workspace.log2_dq_splits
    work_index = 0
    first_iteration = 0
    work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
    while work_tile.window.batch >= 0:
        batch_head_index = work_tile.batch_head_index
        if batch_head_index >= buffer_count:  # wait for all work tiles of the previous user of the `dq_accum` buffer
            previous_semaphore = workspace.completion_semaphores + batch_head_index - buffer_count
            wait_semaphore(previous_semaphore, DQ_STORE_WARPS * scheduler.block_count)

        # Adding a query head to these offsets gives its index in `dq_semaphores` and in `dq_accum`.
        m_block_offset = _get_m_block_offset(params, work_tile.window.batch, block_m)
        semaphore_head_offset = batch_head_index * workspace.heads_per_work_tile - work_tile.head
        accum_head_offset = batch_head_index % buffer_count * workspace.heads_per_work_tile - work_tile.head

        start_iteration = first_iteration + (first_iteration + store_warp_index) % DQ_STORE_WARPS
        for iteration in range(start_iteration, first_iteration + work_tile.iteration_count, DQ_STORE_WARPS):
            info = read_iteration_info(consumer_wait(pipelines.iteration_info, iteration))
            dq_split_index = info.write_order.dq_split_index
            m_block = m_block_offset + info.q_start // block_m
            semaphore_index = (semaphore_head_offset + info.head) * workspace.m_block_count + m_block
            accum_index = (accum_head_offset + info.head) * workspace.m_block_count + m_block
            destination = DqDestination(
                semaphore=workspace.dq_semaphores + (semaphore_index << log2_dq_splits | dq_split_index),
                accum_tile_index=accum_index << log2_dq_splits | dq_split_index,
                q_sequence=get_q_seqlen_info(params, work_tile.window.batch),
                head=info.head << log2_dq_splits | dq_split_index,
                q_start=info.q_start,
            )
            reduce_dq_tile(pipelines.dq, iteration, info.write_order, destination, dq_accum, dq, block_m)
        increment_semaphore(workspace.completion_semaphores + batch_head_index)

        work_index += 1
        first_iteration += work_tile.iteration_count
        work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
