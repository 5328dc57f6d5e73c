"""Multi-stage producer-consumer pipelines in shared memory, synchronized with mbarriers.

Each stage has a buffer, a full barrier and an empty barrier. The protocol is that of CUTLASS:

    producer: producer_acquire, fill the buffer, producer_commit (or a TMA load completes the full barrier)
    consumer: consumer_wait, read the buffer, consumer_release

A producer or consumer is one partition of `gl.warp_specialize`, and arrives on a barrier once. In place of a pipeline
state object, each partition passes `pipeline_count`, the number of stages that have passed through the pipeline before
this one. That count determines both the stage index and the barrier phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.compat import ARRIVE_SYNCHRONIZES_WARPS, barrier


class Pipeline(NamedTuple):
    """The first dimension of each field is the stage."""

    buffers: gl.shared_memory_descriptor
    full_barriers: gl.shared_memory_descriptor
    empty_barriers: gl.shared_memory_descriptor  # None if other barriers already keep the producer from overwriting


@gluon.jit
def allocate_mbarriers(barrier_count: gl.constexpr, arrival_count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate and initialize mbarriers whose phases complete after `arrival_count` arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [barrier_count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(barrier_count):
        mbarrier.init(barriers.index(index), count=arrival_count)
    return barriers


@gluon.jit
def create_pipeline(
    buffers: gl.shared_memory_descriptor, consumer_count: gl.constexpr, producer_count: gl.constexpr = 1
) -> Pipeline:
    """Return a pipeline with one stage for each of `buffers`."""
    full_barriers = allocate_mbarriers(buffers.shape[0], arrival_count=producer_count)
    empty_barriers = allocate_mbarriers(buffers.shape[0], arrival_count=consumer_count)
    return Pipeline(buffers, full_barriers, empty_barriers)


@gluon.jit
def get_stage_index(pipeline: Pipeline, pipeline_count: gl.tensor) -> gl.tensor:
    stage_count: gl.constexpr = pipeline.full_barriers.shape[0]
    return ptx.make_opaque(gl.cast(pipeline_count, gl.uint32) % stage_count).to(gl.int32)


@gluon.jit
def _get_phase(pipeline: Pipeline, pipeline_count: gl.tensor) -> gl.tensor:
    stage_count: gl.constexpr = pipeline.full_barriers.shape[0]
    return (gl.cast(pipeline_count, gl.uint32) // stage_count % 2).to(gl.int32)


@gluon.jit
def get_stage_buffer(pipeline: Pipeline, pipeline_count: gl.tensor) -> gl.shared_memory_descriptor:
    """Return the buffer for `pipeline_count` without waiting."""
    return pipeline.buffers.index(get_stage_index(pipeline, pipeline_count))


@gluon.jit
def get_full_barrier(pipeline: Pipeline, pipeline_count: gl.tensor) -> gl.shared_memory_descriptor:
    return pipeline.full_barriers.index(get_stage_index(pipeline, pipeline_count))


@gluon.jit
def _get_empty_barrier(pipeline: Pipeline, pipeline_count: gl.tensor) -> gl.shared_memory_descriptor:
    return pipeline.empty_barriers.index(get_stage_index(pipeline, pipeline_count))


@gluon.jit
def sync_and_arrive(target_barrier: gl.shared_memory_descriptor) -> None:
    """Synchronize the warps of this partition, then arrive on the mbarrier `target_barrier` with one thread."""
    if not ARRIVE_SYNCHRONIZES_WARPS:
        barrier()
    mbarrier.arrive(target_barrier)


@gluon.jit
def producer_acquire(pipeline: Pipeline, pipeline_count: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until the consumers release the stage for `pipeline_count`, and return its buffer."""
    # The phase is inverted so that the first acquire of each stage does not block.
    mbarrier.wait(_get_empty_barrier(pipeline, pipeline_count), _get_phase(pipeline, pipeline_count) ^ 1)
    return get_stage_buffer(pipeline, pipeline_count)


@gluon.jit
def producer_commit(pipeline: Pipeline, pipeline_count: gl.tensor) -> None:
    """Signal that this producer has filled the stage for `pipeline_count`."""
    sync_and_arrive(get_full_barrier(pipeline, pipeline_count))


@gluon.jit
def consumer_wait(pipeline: Pipeline, pipeline_count: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until the producers fill the stage for `pipeline_count`, and return its buffer."""
    mbarrier.wait(get_full_barrier(pipeline, pipeline_count), _get_phase(pipeline, pipeline_count))
    return get_stage_buffer(pipeline, pipeline_count)


@gluon.jit
def consumer_release(pipeline: Pipeline, pipeline_count: gl.tensor) -> None:
    """Signal that this consumer has finished reading the stage for `pipeline_count`."""
    sync_and_arrive(_get_empty_barrier(pipeline, pipeline_count))


@gluon.jit
def consumer_release_after_loads(pipeline: Pipeline, pipeline_count: gl.tensor) -> None:
    """Release a stage that TMA fills and that this consumer read with ordinary loads, not only with WGMMA.

    TMA writes through the async proxy, so without the proxy fence its next write could be ordered before those loads.
    """
    fence_async_shared()
    consumer_release(pipeline, pipeline_count)
