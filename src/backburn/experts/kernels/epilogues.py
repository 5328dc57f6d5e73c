"""The scales and biases that the grouped GEMMs' epilogues share, and the epilogue that only stores the result."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.matmul.hopper.config import SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import EpilogueContext, get_row_start, split_subtiles
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.wgmma import (
    get_column_indices,
    get_row_indices,
    make_accumulator,
    pack_16bit_pairs,
    scale_rows,
)
from backburn.quantization.scale_kernels import get_abs_bits, update_amax


class StoreArguments(NamedTuple):
    """The scales are inverse scales of FP8 operands. Those of grouped rows are in the context's `row_inputs`."""

    group_scales: tuple  # one [groups] for each operand with the granularity "tensor"
    m_scales: gl.tensor | None  # [groups, M], if the groups are along K
    n_scales: gl.tensor | None  # [groups, N]
    bias: gl.tensor | None  # contiguous [groups, N]


@gluon.jit
def load_result_scales(context: EpilogueContext, group_scales: gl.tuple, row_scales: gl.tuple) -> gl.tensor:
    """Return the product of all of these scales for each row. Without any, the compiler removes the factor of 1."""
    scales = gl.full_like(get_row_indices(make_accumulator(SUBTILE_WIDTH)), 1.0, dtype=gl.float32)
    for index in gl.static_range(len(group_scales)):
        scales *= gl.load(group_scales[index] + context.work_tile.group.group_index)
    for index in gl.static_range(len(row_scales)):
        scales *= row_scales[index]
    return scales


@gluon.jit
def load_per_column(
    vectors: gl.tensor, vector_index: gl.tensor, subtile: gl.tensor, context: EpilogueContext, index: gl.constexpr
) -> gl.tensor:
    """Return the part for subtile `index` of one vector in the contiguous `[vectors, N]`."""
    vector = vectors + vector_index.to(gl.int64) * context.shape.n
    # The indices are constant, but the registers cannot hold them during the loop over K.
    columns = context.work_tile.column_start + index * SUBTILE_WIDTH + ptx.prevent_hoisting(get_column_indices(subtile))
    return gl.load(vector + columns, mask=columns < context.shape.n, other=0.0).to(gl.float32)[None, :]


@gluon.jit
def update_group_amax(amaxes: gl.tensor, amax: gl.tensor, context: EpilogueContext, dtype: gl.constexpr) -> None:
    """The amax is rounded like the values of `dtype`, so that it is infinite if one of them overflows float16."""
    update_amax(amaxes + context.work_tile.group.group_index, get_abs_bits(amax.to(dtype).to(gl.float32)))


@gluon.jit
def grouped_store_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: StoreArguments, constant: gl.constexpr
) -> gl.tuple:
    group_index = context.work_tile.group.group_index
    scales = load_result_scales(context, arguments.group_scales, context.row_inputs)
    subtiles = split_subtiles(accumulator, SUBTILE_WIDTH)
    if arguments.m_scales is not None:
        rows = get_row_start(context) + get_row_indices(subtiles[0])
        scales *= gl.load(
            arguments.m_scales + group_index.to(gl.int64) * context.shape.m + rows, rows < context.shape.m
        )
    packed: gl.tuple = ()
    for index in gl.static_range(len(subtiles)):
        subtile = scale_rows(subtiles[index], scales)
        if arguments.n_scales is not None:
            subtile *= load_per_column(arguments.n_scales, group_index, subtile, context, index)
        if arguments.bias is not None:
            subtile += load_per_column(arguments.bias, group_index, subtile, context, index)
        packed += (pack_16bit_pairs(subtile, context.outputs[0].dtype),)
    return packed
