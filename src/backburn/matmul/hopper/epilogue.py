"""The interface between the GEMM's main loop and an epilogue, and the plain epilogue that stores the result.

An epilogue is a Gluon function `(accumulator, context, arguments, constant)`. Each consumer warpgroup calls it with its
float32 accumulator, which is 64 x 256 or 64 x 128. It processes the accumulator in subtiles, so that each store
overlaps the next one.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.matmul.hopper.config import SUBTILE_WIDTH
from backburn.matmul.hopper.scheduler import GemmShape, WorkTile, get_tma_coords
from backburn.matmul.hopper.storage import GemmStorage, get_input_buffer
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.epilogue import issue_tma_store
from backburn.primitives.hopper.pipeline import consumer_release_after_loads, consumer_wait
from backburn.primitives.hopper.wgmma import WGMMA_M, get_accumulator_layout, get_column_indices


class EpilogueContext(NamedTuple):
    shape: GemmShape
    work_tile: WorkTile
    warpgroup_index: gl.tensor
    outputs: gl.tuple  # TMA descriptors
    staging_buffers: gl.shared_memory_descriptor  # two for this warpgroup
    inputs: gl.tuple  # TMA descriptors
    storage: GemmStorage  # the next stages of its pipeline hold the inputs
    pipeline_count: gl.tensor
    row_inputs: gl.tuple  # `Epilogue.row_inputs` for this warpgroup's rows, with 0 past the last row


@gluon.jit
def get_row_start(context: EpilogueContext) -> gl.tensor:
    """Return the row of the result at which this warpgroup's accumulator starts."""
    return context.work_tile.row_start + context.warpgroup_index * WGMMA_M


@gluon.jit
def split_subtiles(tile: gl.tensor, width: gl.constexpr) -> gl.tuple:
    """Split an accumulator into a tuple of accumulators with `width` columns each. No data moves between threads."""
    if tile.shape[1] == width:
        return (gl.convert_layout(tile, get_accumulator_layout(width), assert_trivial=True),)
    else:
        left, right = tile.reshape([WGMMA_M, 2, tile.shape[1] // 2]).permute([0, 2, 1]).split()
        return split_subtiles(left, width) + split_subtiles(right, width)


@gluon.jit
def store_columns(
    context: EpilogueContext,
    subtile: gl.tensor,
    output_index: gl.constexpr,
    column: gl.tensor,
    buffer_index: gl.tensor,
    max_pending_stores: gl.constexpr = 1,
    accumulates: gl.constexpr = False,
) -> None:
    """Start to store `subtile` from any `column` of an output. `buffer_index` must alternate between 0 and 1."""
    row = context.work_tile.split_index * context.shape.rows_per_split + get_row_start(context)
    coords = get_tma_coords(context.outputs[output_index], context.work_tile, (row, column))
    staging_buffer = context.staging_buffers.index(buffer_index)
    issue_tma_store(subtile, staging_buffer, context.outputs[output_index], coords, max_pending_stores, accumulates)


@gluon.jit
def store_subtile(
    context: EpilogueContext,
    subtile: gl.tensor,
    output_index: gl.constexpr,
    subtile_index: gl.constexpr,
    accumulates: gl.constexpr = False,
) -> None:
    """Start to store `subtile` to an output, or with `accumulates` to add it.

    The two staging buffers alternate, so an epilogue must store each subtile to all of its outputs, in order.
    """
    store_index: gl.constexpr = subtile_index * len(context.outputs) + output_index
    column = context.work_tile.column_start + subtile_index * subtile.shape[1]
    # After an odd number of stores, the previous tile's last store has the same buffer as this tile's first.
    max_pending_stores: gl.constexpr = 1 if store_index > 0 else 0
    store_columns(context, subtile, output_index, column, store_index % 2, max_pending_stores, accumulates)


@gluon.jit
def load_input_subtiles(
    context: EpilogueContext, subtile_index: gl.constexpr, input_count: gl.constexpr, layout: gl.constexpr = None
) -> gl.tuple:
    """Return one subtile of each epilogue input, in float32. An epilogue must load every subtile in order."""
    pipeline_count = context.pipeline_count + subtile_index
    consumer_wait(context.storage.pipeline, pipeline_count)
    subtiles: gl.tuple = ()
    for input_index in gl.static_range(input_count):
        buffer = get_input_buffer(
            context.storage, pipeline_count, input_index, context.warpgroup_index, context.inputs[input_index].dtype
        )
        subtiles += (buffer.load(get_accumulator_layout(SUBTILE_WIDTH) if layout is None else layout),)
    consumer_release_after_loads(context.storage.pipeline, pipeline_count)
    return [ptx.convert_to_float32(subtile) for subtile in subtiles]


class StoreArguments(NamedTuple):
    """The arguments of `store_epilogue`. Each may be None."""

    scale: gl.tensor  # points to one float32
    bias: gl.tensor  # points to a contiguous [N]


@gluon.jit
def store_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: StoreArguments, accumulates: gl.constexpr
) -> None:
    """Store `scale * accumulator + bias`, plus any input, or with `accumulates` add it to the output."""
    subtiles = split_subtiles(accumulator, context.staging_buffers.shape[2])
    stores_per_input: gl.constexpr = SUBTILE_WIDTH // subtiles[0].shape[1]  # 2 for a float32 output
    for index in gl.static_range(len(subtiles)):
        subtile = subtiles[index]
        if arguments.scale is not None:
            subtile *= gl.load(arguments.scale)
        if arguments.bias is not None:
            columns = context.work_tile.column_start + index * subtile.shape[1] + get_column_indices(subtile)
            subtile += gl.load(arguments.bias + columns, mask=columns < context.shape.n).to(gl.float32)[None, :]
        if len(context.inputs) > 0:
            if index % stores_per_input == 0:
                residual = load_input_subtiles(context, index // stores_per_input, 1)[0]
            subtile += split_subtiles(residual, subtile.shape[1])[index % stores_per_input]
        store_subtile(context, subtile, 0, index, accumulates)
