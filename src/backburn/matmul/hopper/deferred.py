"""Deferred epilogues, which store a tile while the tensor cores compute the next one.

The epilogue only rounds the accumulator to 16 bits and returns it, which takes 64 registers. A second function
`(subtiles, context, arguments, constant, step)` then runs one step after each of the next tile's first K blocks.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.matmul.hopper.config import SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import EpilogueContext, split_subtiles, store_subtile
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.wgmma import interleave_columns, make_accumulator, pack_16bit_pairs, unpack_16bit_pairs


class DeferredTile(NamedTuple):
    subtiles: gl.tuple  # from `pack_16bit_pairs`
    context: EpilogueContext
    first_step: gl.tensor  # the step count if there is no tile


@gluon.jit
def make_deferred_tile(
    subtiles: gl.tuple, context: EpilogueContext, exists: gl.tensor, config: gl.constexpr
) -> DeferredTile:
    return DeferredTile(subtiles, context, gl.where(exists, 0, config.deferred_step_count))


@gluon.jit
def make_zero_subtiles(config: gl.constexpr) -> gl.tuple:
    subtiles = split_subtiles(make_accumulator(config.block_n), SUBTILE_WIDTH)
    return [pack_16bit_pairs(subtile, gl.bfloat16) for subtile in subtiles]


@gluon.jit
def run_deferred_step(
    function: gl.constexpr, arguments: gl.tuple, tile: DeferredTile, step: gl.tensor, config: gl.constexpr
) -> None:
    for index in gl.static_range(gl.constexpr(config.deferred_step_count)):
        if step == index:
            function(tile.subtiles, tile.context, arguments, gl.constexpr(config.epilogue_constant), index)


@gluon.jit
def finish_deferred_tile(
    function: gl.constexpr, arguments: gl.tuple, tile: DeferredTile, completed_count: gl.tensor, config: gl.constexpr
) -> None:
    for step in range(tile.first_step + completed_count, config.deferred_step_count):
        run_deferred_step(function, arguments, tile, step, config)


@gluon.jit
def unpack_subtile(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Convert one deferred subtile to float32. It is constant in the loop over K, but must be converted in its step."""
    return unpack_16bit_pairs(ptx.prevent_hoisting(pairs), dtype)


@gluon.jit
def get_16bit_subtile(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    even, odd = ptx.split_pair(ptx.prevent_hoisting(pairs))
    return interleave_columns(even, odd).to(dtype, bitcast=True)


@gluon.jit
def store_subtile_step(
    subtiles: gl.tuple, context: EpilogueContext, arguments: gl.tuple, constant: gl.constexpr, step: gl.constexpr
) -> None:
    store_subtile(context, get_16bit_subtile(subtiles[step], context.outputs[0].dtype), 0, step)
