"""The GEMM kernel. A producer loads tiles, and two consumer warpgroups share each tile.

The kernel is persistent, so the producer loads the first stages of the next tile while the consumers run the epilogue.
An epilogue's elementwise inputs pass through the same pipeline, after the last K block of their tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from backburn.matmul.hopper.config import SUBTILE_WIDTH
from backburn.matmul.hopper.deferred import finish_deferred_tile, make_deferred_tile, make_zero_subtiles
from backburn.matmul.hopper.epilogue import EpilogueContext
from backburn.matmul.hopper.gather import GatheredMatrix
from backburn.matmul.hopper.mainloop import make_scale_reader, run_mainloop
from backburn.matmul.hopper.producer import load_partition
from backburn.matmul.hopper.scheduler import (
    GemmShape,
    WorkTile,
    count_work_tiles,
    get_k_block_range,
    get_work_tile,
    make_empty_work_tile,
    receive_work_tile,
)
from backburn.matmul.hopper.storage import GemmStorage, allocate_storage
from backburn.primitives.hopper.pipeline import consumer_release, consumer_wait
from backburn.primitives.hopper.tma import allocate_tiles
from backburn.primitives.hopper.wgmma import WGMMA_M, get_accumulator_layout
from backburn.primitives.pdl import wait_for_grid_dependency


@gluon.jit
def _load_row_input(vector: gl.tensor, work_tile: WorkTile, warpgroup_index: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, get_accumulator_layout(SUBTILE_WIDTH))
    rows = work_tile.row_start + warpgroup_index * WGMMA_M + gl.arange(0, WGMMA_M, layout)
    return gl.load(vector + work_tile.group.row_start + rows, rows < work_tile.group.row_count, other=0.0)


@gluon.jit
def mma_partition(
    epilogue: gl.constexpr,
    step_function: gl.constexpr,
    epilogue_arguments: gl.tuple,
    row_vectors: gl.tuple,
    outputs: gl.tuple,
    staging_buffers: gl.shared_memory_descriptor,
    storage: GemmStorage,
    shape: GemmShape,
    inputs: gl.tuple,
    a_scales: gl.tuple,
    warpgroup_index: gl.constexpr,
    config: gl.constexpr,
) -> None:
    step_count: gl.constexpr = config.deferred_step_count
    pipeline_count = 0
    tile_number = 0
    tile_count = count_work_tiles(shape, config)
    if step_count > 0:
        subtiles = make_zero_subtiles(config)
        previous_tile = make_empty_work_tile(config)
    for tile_index in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        if config.grouped_dim is None:
            work_tile = get_work_tile(tile_index, shape, config)
        else:
            work_tile = receive_work_tile(storage.tile_pipeline, tile_number)
        tile_number += 1  # noqa: SIM113 (Gluon has no enumerate)
        row_inputs = [_load_row_input(vector, work_tile, warpgroup_index) for vector in row_vectors]
        iteration_count = 0
        for term in gl.static_range(len(shape.k_sizes)):
            iteration_count += get_k_block_range(shape.k_sizes[term], work_tile, shape, config)[1]
        if config.grouped_dim == "m" and warpgroup_index > 0:  # noqa: SIM102 (only this condition is constant)
            # If the group ends in the first half of the tile, the other warpgroup gets all of the tensor cores' time.
            if work_tile.row_start + WGMMA_M >= work_tile.group.row_count:
                for count in range(pipeline_count, pipeline_count + iteration_count):
                    consumer_wait(storage.pipeline, count)
                    consumer_release(storage.pipeline, count)
                pipeline_count += iteration_count
                iteration_count = 0
        reader = make_scale_reader(a_scales[0], work_tile, shape, warpgroup_index, config) if len(a_scales) else None
        if step_count > 0:
            context = EpilogueContext(
                shape, previous_tile, warpgroup_index, outputs, staging_buffers, (), storage, pipeline_count, ()
            )
            deferred_tile = make_deferred_tile(subtiles, context, tile_index > gl.program_id(0), config)
        accumulator = run_mainloop(
            storage, reader, pipeline_count, iteration_count, warpgroup_index, config,
            step_function if step_count > 0 else None, epilogue_arguments, deferred_tile if step_count > 0 else None,
        )  # fmt: skip
        pipeline_count += iteration_count
        context = EpilogueContext(
            shape, work_tile, warpgroup_index, outputs, staging_buffers, inputs, storage, pipeline_count, row_inputs
        )
        if step_count > 0:
            subtiles = epilogue(accumulator, context, epilogue_arguments, gl.constexpr(config.epilogue_constant))
            previous_tile = work_tile
        else:
            epilogue(accumulator, context, epilogue_arguments, gl.constexpr(config.epilogue_constant))
        if len(inputs) > 0:
            pipeline_count += config.block_n // SUBTILE_WIDTH
    if step_count > 0:
        last_context = EpilogueContext(
            shape, previous_tile, warpgroup_index, outputs, staging_buffers, (), storage, pipeline_count, ()
        )
        last_tile = make_deferred_tile(subtiles, last_context, tile_count > gl.program_id(0), config)
        finish_deferred_tile(step_function, epilogue_arguments, last_tile, 0, config)
    tma.store_wait(0)


@gluon.jit
def _drop_none(first: tma.tensor_descriptor, second: tma.tensor_descriptor, third: tma.tensor_descriptor) -> gl.tuple:
    descriptors: gl.tuple = ()
    if first is not None:
        descriptors += (first,)
    if second is not None:
        descriptors += (second,)
    if third is not None:
        descriptors += (third,)
    return descriptors


@gluon.jit
def _allocate_staging_buffers(output: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    if output is None:  # `gl.warp_specialize` cannot pass None, so the buffers exist but stay unused
        return allocate_tiles(gl.bfloat16, 2, WGMMA_M, SUBTILE_WIDTH)
    else:
        return allocate_tiles(output.dtype, 2, WGMMA_M, output.block_shape[-1])


@gluon.jit
def gemm_kernel(
    a0: tma.tensor_descriptor,
    a1: tma.tensor_descriptor,
    a2: tma.tensor_descriptor,
    b0: tma.tensor_descriptor,
    b1: tma.tensor_descriptor,
    b2: tma.tensor_descriptor,
    input0: tma.tensor_descriptor,
    input1: tma.tensor_descriptor,
    output0: tma.tensor_descriptor,
    output1: tma.tensor_descriptor,
    output2: tma.tensor_descriptor,
    shape: GemmShape,
    device_m: gl.tensor,
    device_k: gl.tensor,
    a_scales: gl.tensor,
    gathered: GatheredMatrix,
    epilogue: gl.constexpr,
    step_function: gl.constexpr,
    epilogue_arguments: gl.tuple,
    row_vectors: gl.tuple,
    config: gl.constexpr,
) -> None:
    """Descriptors must be top-level parameters, so each list of them has a fixed length and is padded with None."""
    a_terms = _drop_none(a0, a1, a2)
    b_terms = _drop_none(b0, b1, b2)
    inputs = _drop_none(input0, input1, None)
    outputs = _drop_none(output0, output1, output2)
    optional_a_scales = _drop_none(a_scales, None, None)

    storage = allocate_storage(a0.dtype, b0.dtype, config)
    staging0 = _allocate_staging_buffers(output0)
    staging1 = _allocate_staging_buffers(output0)
    fence_async_shared()  # makes the barriers' initialization visible to TMA

    wait_for_grid_dependency()
    m = shape.m if device_m is None else gl.minimum(gl.load(device_m), shape.m)
    k_sizes = shape.k_sizes if device_k is None else (gl.minimum(gl.load(device_k), shape.k_sizes[0]),)
    device_shape = GemmShape(m, shape.n, k_sizes, shape.split_count, shape.rows_per_split, shape.groups)
    gl.warp_specialize(
        [
            (
                mma_partition,
                (
                    epilogue,
                    step_function,
                    epilogue_arguments,
                    row_vectors,
                    outputs,
                    staging0,
                    storage,
                    device_shape,
                    inputs,
                    optional_a_scales,
                    gl.constexpr(0),
                    config,
                ),
            ),
            (
                mma_partition,
                (
                    epilogue,
                    step_function,
                    epilogue_arguments,
                    row_vectors,
                    outputs,
                    staging1,
                    storage,
                    device_shape,
                    inputs,
                    optional_a_scales,
                    gl.constexpr(1),
                    config,
                ),
            ),
            (load_partition, (a_terms, b_terms, gathered, inputs, storage, device_shape, config)),
        ],
        worker_num_warps=[4, 4 if config.gathers_a else 1],
        worker_num_regs=[232, 40],
    )
