"""The state that the warps of `backward_kernel` share: pipelines in shared memory, and a workspace in global memory.

    Pipeline        Advances once per   Producers                   Consumers
    work_tiles      work tile           load warp                   all other warps
    k               work tile           load warp                   both MMA warpgroups
    v[i]            work tile           load warp                   MMA warpgroup i
    iteration_info  iteration           load warp                   mask warp and one dQ store warp
    q               iteration           load warp and mask warp     both MMA warpgroups
    d_out, bias     iteration           load warp                   both MMA warpgroups
    d_scores        iteration           both MMA warpgroups         both MMA warpgroups
    dq[i]           iteration           MMA warpgroup i             one dQ store warp

The full barriers of `q` also cover the row statistics, the mask words and the iteration info. One wait therefore gives
an MMA warpgroup all four.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from backburn.attn.hopper.backward.dkv_reduce import DkvWorkspace
from backburn.attn.hopper.work_tile import MMA_WARPGROUPS, WORK_TILE_ROWS
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.metadata import get_metadata_buffer, read_metadata, write_metadata
from backburn.primitives.hopper.pipeline import Pipeline, allocate_mbarriers, producer_commit

BLOCK_N = WORK_TILE_ROWS
DQ_STORE_WARPS = gl.constexpr(2)
Q_STAGES = gl.constexpr(2)
# The load warp publishes iteration `i` after it has acquired Q for `i - 1`, so the MMA warpgroups have finished
# iteration `i - 3`. With four stages, the mask words therefore need no empty barriers.
MASK_WORD_STAGES = gl.constexpr(4)
ROW_STAT_TILE_ROWS = gl.constexpr(4)  # LSE_LOG2, DELTA and ROW_MAX, padded to a power of two for TMA


class DqPipeline(NamedTuple):
    """A single-stage pipeline that passes dQ subtiles from one MMA warpgroup to the dQ store warps.

    The store warps take alternate iterations. Each field of barriers has one barrier for each store warp, so that a
    store warp observes every phase of the barriers that it waits on.
    """

    buffer: gl.shared_memory_descriptor
    accum_barriers: gl.shared_memory_descriptor  # the buffer holds the sum of the earlier KV blocks, for the last one
    full_barriers: gl.shared_memory_descriptor
    empty_barriers: gl.shared_memory_descriptor


class BackwardPipelines(NamedTuple):
    work_tiles: Pipeline
    # This has METADATA_STAGES stages and no empty barriers. The `q` pipeline bounds how far the MMA warpgroups lag
    # behind the load warp, and the single-stage `dq` pipelines bound how far the store warps lag behind those.
    iteration_info: Pipeline
    k: Pipeline
    v: tuple[Pipeline, Pipeline]
    q: Pipeline
    row_stats: gl.shared_memory_descriptor  # one buffer for each stage of `q`
    mask_words: gl.shared_memory_descriptor  # MASK_WORD_STAGES buffers for each MMA warpgroup
    d_out: Pipeline
    bias: Pipeline | None
    d_scores: Pipeline  # dS^T, after the softcap's gradient
    dq: tuple[DqPipeline, DqPipeline]


class BackwardWorkspace(NamedTuple):
    """Pointers to int32 values that are zero before the preprocess kernel, and the schedule that indexes them."""

    needs_row_max: gl.tensor  # set by the preprocess kernel if any row has a nonzero ROW_MAX
    mean_block_count: gl.tensor  # with a mask or varlen, the sampled query blocks per work tile; otherwise None
    completion_semaphores: gl.tensor  # per batch-head: counts (work tile, dQ store warp) pairs that have finished
    dq_semaphores: gl.tensor  # per split of each dQ tile: counts the KV blocks that have contributed
    m_block_count: int  # the dQ tiles per head in `dq_semaphores` and in the dQ accumulator
    dkv: DkvWorkspace
    # See `BackwardSchedule` for these four.
    heads_per_work_tile: int
    dq_accum_buffer_count: int
    log2_dq_splits: int
    sweep_count: int


class DqWriteOrder(NamedTuple):
    """The position of one KV block in the ordered reduction of one dQ tile."""

    index: gl.tensor  # the number of earlier contributions to the split, and so the semaphore value to wait for
    is_last: gl.tensor
    dq_split_index: gl.tensor


class IterationInfo(NamedTuple):
    """One main-loop iteration, which processes one block of queries of one head."""

    q_start: gl.tensor
    head: gl.tensor
    mask_flags: gl.tensor
    write_order: DqWriteOrder


@gluon.jit
def create_dq_pipeline(dq_accum: tma.tensor_descriptor) -> DqPipeline:
    return DqPipeline(
        buffer=gl.allocate_shared_memory(gl.float32, dq_accum.block_shape, dq_accum.layout),
        accum_barriers=allocate_mbarriers(DQ_STORE_WARPS, arrival_count=1),
        full_barriers=allocate_mbarriers(DQ_STORE_WARPS, arrival_count=1),
        empty_barriers=allocate_mbarriers(DQ_STORE_WARPS, arrival_count=1),
    )


@gluon.jit
def write_iteration_info(pipeline: Pipeline, iteration: gl.tensor, info: IterationInfo) -> None:
    write_order = info.write_order
    packed_order = 2 * write_order.index + write_order.is_last.to(gl.int32)
    fields = info.q_start, info.head, info.mask_flags, packed_order, write_order.dq_split_index
    write_metadata(get_metadata_buffer(pipeline.buffers, iteration), fields)
    producer_commit(pipeline, iteration)


@gluon.jit
def read_iteration_info(buffer: gl.shared_memory_descriptor) -> IterationInfo:
    q_start, head, mask_flags, packed_order, dq_split_index = read_metadata(buffer, field_count=5)
    write_order = DqWriteOrder(index=packed_order >> 1, is_last=packed_order & 1 != 0, dq_split_index=dq_split_index)
    return IterationInfo(q_start, head, mask_flags, write_order)


@gluon.jit
def get_mask_word_buffer(
    pipelines: BackwardPipelines, iteration: gl.tensor, warpgroup_index: gl.tensor
) -> gl.shared_memory_descriptor:
    stage_index = ptx.make_opaque(iteration & (MASK_WORD_STAGES - 1))
    return pipelines.mask_words.index(stage_index * MMA_WARPGROUPS + warpgroup_index)
