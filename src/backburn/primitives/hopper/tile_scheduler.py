"""The dynamic persistent tile scheduler.

One CTA runs on each SM. Its producer warp takes tile indices from an atomic counter in global memory, and passes each
work tile to the consumer warps through a metadata pipeline. A sentinel in that pipeline ends the kernel.

Only a running CTA takes a tile index, and each CTA processes its tiles in increasing order. A tile can therefore wait
for a tile with a lower index without a deadlock, even if part of the grid is not resident.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.primitives.hopper.metadata import allocate_metadata, write_metadata
from backburn.primitives.hopper.pipeline import Pipeline, create_pipeline, producer_acquire, producer_commit
from backburn.primitives.tile_scheduler import swizzle_tile_index

_WORK_PIPELINE_STAGES = gl.constexpr(2)


class TileSchedulerParams(NamedTuple):
    """A grid of `outer_count` x `block_count` tiles, in which tiles with the same outer index share an operand.

    The scheduler issues all tiles of `l2_swizzle_size` outer indices before the next ones, so that the shared operands
    stay in L2. Within such a swizzle group, the block index increases and the outer index changes fastest.

    The last group determines how evenly the CTAs finish, so it has a size of its own, from 1 to `outer_count`. The
    group before it has the outer indices that remain.
    """

    tile_counter: gl.tensor  # a pointer to an int32 that is zero at launch
    outer_count: int
    l2_swizzle_size: int
    block_count: int
    last_group_size: int


@gluon.jit
def fetch_next_tile(scheduler: TileSchedulerParams) -> gl.tuple:
    """Return the outer index and block index of the next tile. The outer index is `outer_count` if no tile is left."""
    tile_index = gl.atomic_add(scheduler.tile_counter, 1, sem="relaxed")
    last_group_start = scheduler.outer_count - scheduler.last_group_size
    is_last_group = tile_index >= last_group_start * scheduler.block_count
    outer_offset = gl.where(is_last_group, last_group_start, 0)
    outer_index, block_index = swizzle_tile_index(
        tile_index - outer_offset * scheduler.block_count,
        gl.where(is_last_group, scheduler.last_group_size, last_group_start),
        scheduler.block_count,
        gl.where(is_last_group, scheduler.last_group_size, scheduler.l2_swizzle_size),
    )
    return outer_offset + outer_index, block_index


@gluon.jit
def create_work_pipeline(field_count: gl.constexpr, consumer_count: gl.constexpr) -> Pipeline:
    """Return the pipeline that passes work tiles of `field_count` int32 fields to the consumers."""
    return create_pipeline(allocate_metadata(_WORK_PIPELINE_STAGES, field_count), consumer_count)


@gluon.jit
def run_producer_loop(
    scheduler: TileSchedulerParams, work_pipeline: Pipeline, load_work_tile: gl.constexpr, arguments: gl.tuple
) -> None:
    """In the producer warp, call `load_work_tile` for each tile that this CTA takes, then write the end sentinel.

    The call is `load_work_tile(scheduler, outer_index, block_index, work_index, first_iteration, *arguments)`.
    `work_index` and `first_iteration` are the numbers of work tiles and main-loop iterations that this CTA has issued,
    for use as pipeline counts. The function writes the work tile to `work_pipeline`, issues its loads, and returns both
    counts updated. To skip an empty tile, it returns them unchanged. All fields of the end sentinel are -1.
    """
    work_index = 0
    first_iteration = 0
    outer_index, block_index = fetch_next_tile(scheduler)
    while outer_index < scheduler.outer_count:
        work_index, first_iteration = load_work_tile(
            scheduler, outer_index, block_index, work_index, first_iteration, *arguments
        )
        outer_index, block_index = fetch_next_tile(scheduler)
    write_metadata(producer_acquire(work_pipeline, work_index), ())
    producer_commit(work_pipeline, work_index)
