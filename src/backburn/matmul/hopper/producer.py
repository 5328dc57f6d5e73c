"""The GEMM's producer, which fills the pipeline. It is one warp, or a warpgroup if it gathers A."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from backburn.matmul.hopper.config import CONSUMER_COUNT, SUBTILE_WIDTH
from backburn.matmul.hopper.gather import GatheredMatrix, arrive_after_gathers, gather_rows, load_row_offsets
from backburn.matmul.hopper.scheduler import (
    GemmShape,
    WorkTile,
    count_work_tiles,
    get_k_block_range,
    get_tma_coords,
    get_work_tile,
    send_work_tile,
)
from backburn.matmul.hopper.storage import GemmStorage, get_a_buffer, get_input_buffer, get_stage_bytes
from backburn.primitives.hopper.compat import async_load
from backburn.primitives.hopper.pipeline import get_full_barrier, producer_acquire
from backburn.primitives.hopper.tma import WGMMA_SWIZZLE_BYTES
from backburn.primitives.hopper.wgmma import WGMMA_M


@gluon.jit
def _get_operand_coords(
    operand: tma.tensor_descriptor,
    work_tile: WorkTile,
    row: gl.tensor,
    k_start: gl.tensor,
    is_k_major: gl.constexpr,
    config: gl.constexpr,
) -> gl.tuple:
    if config.grouped_dim == "k" and is_k_major:  # one matrix for each K block
        return work_tile.group.first_block + k_start // config.block_k, row, 0
    else:
        return get_tma_coords(operand, work_tile, (row, k_start) if is_k_major else (k_start, row))


@gluon.jit
def _load_k_block(
    a: tma.tensor_descriptor,
    b_parts: gl.tuple,
    work_tile: WorkTile,
    k_start: gl.tensor,
    storage: GemmStorage,
    pipeline_count: gl.tensor,
    config: gl.constexpr,
) -> None:
    """Acquire one stage and start its TMA loads. `b_parts` has the descriptor of B, or of each paired matrix."""
    b_buffer = producer_acquire(storage.pipeline, pipeline_count)
    full_barrier = get_full_barrier(storage.pipeline, pipeline_count)
    mbarrier.expect(full_barrier, config.block_n * WGMMA_SWIZZLE_BYTES if config.gathers_a else get_stage_bytes(config))
    b_coords = _get_operand_coords(b_parts[0], work_tile, work_tile.column_start, k_start, config.is_b_k_major, config)
    part_width: gl.constexpr = config.block_n // len(b_parts)
    for index in gl.static_range(len(b_parts)):
        part_buffer = b_buffer.slice(index * part_width, part_width, 0 if config.is_b_k_major else 1)
        async_load(b_parts[index], b_coords, full_barrier, part_buffer)
    if not config.gathers_a:
        for index in gl.static_range(CONSUMER_COUNT):
            row = work_tile.row_start + index * WGMMA_M
            a_coords = _get_operand_coords(a, work_tile, row, k_start, config.is_a_k_major, config)
            async_load(a, a_coords, full_barrier, get_a_buffer(storage, pipeline_count, index))


@gluon.jit
def _load_gathered_tile(
    a: tma.tensor_descriptor,
    b_parts: gl.tuple,
    matrix: GatheredMatrix,
    work_tile: WorkTile,
    block_count: gl.tensor,
    storage: GemmStorage,
    pipeline_count: gl.tensor,
    config: gl.constexpr,
) -> None:
    """Load every K block of a tile whose A is gathered from the rows of `matrix`."""
    if config.grouped_dim == "m":
        tile_offsets: gl.tuple = ()
        for index in gl.static_range(CONSUMER_COUNT):
            tile_offsets += (load_row_offsets(matrix, work_tile.group, work_tile.row_start + index * WGMMA_M),)
    else:
        next_offsets = load_row_offsets(matrix, work_tile.group, 0)
    for k_block in range(block_count):
        count = pipeline_count + k_block
        k_start = k_block * config.block_k
        if config.grouped_dim == "k":
            offsets = next_offsets
            next_offsets = load_row_offsets(matrix, work_tile.group, k_start + config.block_k)
        _load_k_block(a, b_parts, work_tile, k_start, storage, count, config)
        for index in gl.static_range(CONSUMER_COUNT):
            buffer = get_a_buffer(storage, count, index)
            if config.grouped_dim == "m":
                gather_rows(buffer, matrix, tile_offsets[index], k_start)
            else:
                gather_rows(buffer, matrix, offsets, work_tile.row_start + index * WGMMA_M)
        arrive_after_gathers(get_full_barrier(storage.pipeline, count))


@gluon.jit
def _load_epilogue_inputs(
    inputs: gl.tuple, work_tile: WorkTile, storage: GemmStorage, pipeline_count: gl.tensor, config: gl.constexpr
) -> None:
    """Load one stage for each subtile, with that subtile of every input."""
    for subtile_index in range(config.block_n // SUBTILE_WIDTH):
        count = pipeline_count + subtile_index
        producer_acquire(storage.pipeline, count)
        full_barrier = get_full_barrier(storage.pipeline, count)
        mbarrier.expect(full_barrier, len(inputs) * CONSUMER_COUNT * inputs[0].block_type.nbytes)
        for input_index in gl.static_range(len(inputs)):
            column = work_tile.column_start + subtile_index * SUBTILE_WIDTH
            if config.has_interleaved_inputs:
                column = 2 * column + input_index * SUBTILE_WIDTH
            for warpgroup_index in gl.static_range(CONSUMER_COUNT):
                row = work_tile.row_start + warpgroup_index * WGMMA_M
                coords = get_tma_coords(inputs[input_index], work_tile, (row, column))
                buffer = get_input_buffer(storage, count, input_index, warpgroup_index, inputs[input_index].dtype)
                async_load(inputs[input_index], coords, full_barrier, buffer)
        if config.gathers_a:
            arrive_after_gathers(full_barrier)


@gluon.jit
def load_partition(
    a_terms: gl.tuple,
    b_terms: gl.tuple,
    gathered: GatheredMatrix,
    inputs: gl.tuple,
    storage: GemmStorage,
    shape: GemmShape,
    config: gl.constexpr,
) -> None:
    pipeline_count = 0
    tile_number = 0
    for tile_index in range(gl.program_id(0), count_work_tiles(shape, config), gl.num_programs(0)):
        work_tile = get_work_tile(tile_index, shape, config)
        if config.grouped_dim is not None:
            send_work_tile(storage.tile_pipeline, tile_number, work_tile)
        tile_number += 1  # noqa: SIM113 (Gluon has no enumerate)
        for term in gl.static_range(len(a_terms)):
            first_block, block_count = get_k_block_range(shape.k_sizes[term], work_tile, shape, config)
            if config.gathers_a:
                _load_gathered_tile(
                    a_terms[0], b_terms, gathered, work_tile, block_count, storage, pipeline_count, config
                )
                pipeline_count += block_count
            else:
                for k_block in range(first_block, first_block + block_count):
                    b_parts = b_terms if config.has_paired_b else (b_terms[term],)
                    k_start = k_block * config.block_k
                    _load_k_block(a_terms[term], b_parts, work_tile, k_start, storage, pipeline_count, config)
                    pipeline_count += 1
        if len(inputs) > 0:
            _load_epilogue_inputs(inputs, work_tile, storage, pipeline_count, config)
            pipeline_count += config.block_n // SUBTILE_WIDTH
