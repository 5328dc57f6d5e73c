"""The shared memory of the pipeline, whose stages hold either a K block or a subtile of the epilogue's inputs."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.matmul.hopper.config import BLOCK_M, CONSUMER_COUNT, PIPELINE_BYTES, SUBTILE_WIDTH
from backburn.matmul.hopper.gather import GATHER_THREAD_COUNT
from backburn.matmul.hopper.scheduler import create_tile_pipeline
from backburn.primitives.hopper.compat import reinterpret
from backburn.primitives.hopper.pipeline import Pipeline, create_pipeline, get_stage_buffer, get_stage_index
from backburn.primitives.hopper.tma import WGMMA_SWIZZLE_BYTES, allocate_tiles
from backburn.primitives.hopper.wgmma import WGMMA_M


class GemmStorage(NamedTuple):
    pipeline: Pipeline  # its buffers hold the B tiles
    a_buffers: gl.shared_memory_descriptor  # one for each stage and consumer, under the barriers of `pipeline`
    tile_pipeline: Pipeline  # an empty tuple unless the GEMM is grouped


@gluon.constexpr_function
def get_stage_bytes(config: gl.constexpr) -> int:
    return (BLOCK_M.value + config.block_n) * WGMMA_SWIZZLE_BYTES.value


@gluon.jit
def allocate_storage(a_dtype: gl.constexpr, b_dtype: gl.constexpr, config: gl.constexpr) -> GemmStorage:
    stage_count: gl.constexpr = PIPELINE_BYTES // get_stage_bytes(config)
    if config.is_b_k_major:
        b_buffers = allocate_tiles(b_dtype, stage_count, config.block_n, config.block_k)
    else:
        b_buffers = allocate_tiles(b_dtype, stage_count, config.block_k, config.block_n)
    # Only 16-bit operands can be M-major, and their tiles are square.
    a_buffers = allocate_tiles(a_dtype, stage_count * CONSUMER_COUNT, WGMMA_M, config.block_k)
    producer_count: gl.constexpr = 1 + GATHER_THREAD_COUNT if config.gathers_a else 1
    # Do not annotate this. Triton would evaluate it twice, and reuse the memory of the first pipeline's live mbarriers.
    tile_pipeline = () if config.grouped_dim is None else create_tile_pipeline()
    pipeline = create_pipeline(b_buffers, CONSUMER_COUNT, producer_count)
    return GemmStorage(pipeline, a_buffers, tile_pipeline)  # type: ignore[arg-type]


@gluon.jit
def get_a_buffer(
    storage: GemmStorage, pipeline_count: gl.tensor, warpgroup_index: gl.tensor
) -> gl.shared_memory_descriptor:
    return storage.a_buffers.index(get_stage_index(storage.pipeline, pipeline_count) * CONSUMER_COUNT + warpgroup_index)


@gluon.jit
def get_input_buffer(
    storage: GemmStorage,
    pipeline_count: gl.tensor,
    input_index: gl.constexpr,
    warpgroup_index: gl.tensor,
    dtype: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """Return the buffer for one warpgroup's subtile of an epilogue input, which has the 16-bit `dtype`.

    The inputs fill the stage's B buffer. The narrow tile's has room for only one, so the other takes the A buffers.
    """
    layout: gl.constexpr = gl.NVMMASharedLayout(WGMMA_SWIZZLE_BYTES, dtype.primitive_bitwidth)
    b_buffer = get_stage_buffer(storage.pipeline, pipeline_count)
    b_bits: gl.constexpr = b_buffer.shape[0] * b_buffer.shape[1] * b_buffer.dtype.primitive_bitwidth
    capacity: gl.constexpr = b_bits // (WGMMA_M * SUBTILE_WIDTH * dtype.primitive_bitwidth)
    if input_index * CONSUMER_COUNT < capacity:
        subtiles = reinterpret(b_buffer, dtype, [capacity, WGMMA_M, SUBTILE_WIDTH], layout)
        return subtiles.index(input_index * CONSUMER_COUNT + warpgroup_index)
    else:
        a_buffer = get_a_buffer(storage, pipeline_count, warpgroup_index)
        return reinterpret(a_buffer, dtype, [WGMMA_M, SUBTILE_WIDTH], layout)
