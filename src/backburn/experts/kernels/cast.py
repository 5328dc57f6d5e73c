"""The kernels that cast grouped rows to FP8. A tile lies in one group, so no scale spans two groups.

A tile is loaded as four subtiles, and its row `4 * i + j` is row `i` of subtile `j`. A thread then holds four
consecutive rows, so the transposition moves 32-bit words through shared memory, not bytes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from backburn.matmul.groups import GROUP_BLOCK_ROWS, Group, RowGroups, load_block_count, load_group
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import Matrix, MatrixShape, RowTileConfig, Tile, load_tile, store_tile
from backburn.quantization.formats import Granularity
from backburn.quantization.scale_kernels import bitcast_to_float, compute_scale, get_abs_bits, update_amax
from backburn.runtime.launch import StridedTensor, has_ptx

SUBTILE_COUNT = tl.constexpr(4)
_SUBTILE_ROWS = tl.constexpr(GROUP_BLOCK_ROWS.value // SUBTILE_COUNT.value)


@dataclass(frozen=True)
class GroupCastConfig(RowTileConfig):
    granularity: Granularity = "tensor"
    strip_size: int = 1  # a CTA's number of column tiles. Their loop is unrolled, which needs fewer registers.


class CastSource(NamedTuple):
    matrix: Matrix
    groups: RowGroups | None  # None for a weight, in which each group has `group_size` rows
    group_size: int
    row_tokens: tl.tensor | None  # the row of `matrix` to read for each grouped row
    row_weights: tl.tensor | None  # a factor for each grouped row


class Amaxes(NamedTuple):
    """Those that the granularity needs from `group_amax_kernel`. The others are None."""

    groups: tl.tensor | None  # [groups]
    rows: tl.tensor | None  # [rows]
    columns: tl.tensor | None  # [groups, columns]


# An expert's weights take as long to read as to multiply, so they are cast for this multiple of a sample's amax. A
# prediction that holds leaves at most two of E4M3's 18 binades unused.
_PREDICTION_HEADROOM = tl.constexpr(4.0)


class RowwiseOutput(NamedTuple):
    data: Matrix
    scale_inv: tl.tensor


class TransposedOutput(NamedTuple):
    data: StridedTensor  # [row blocks or a weight's groups, columns, rows], with two strides in 32-bit words
    scale_inv: tl.tensor


class _Block(NamedTuple):
    block_index: tl.tensor
    group: Group
    columns: tl.tensor  # [1, block_columns]
    column_start: tl.tensor
    column_count: tl.tensor


@triton.jit
def _get_strip(source: CastSource, shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    """Return this CTA's row block and its range of columns, which is empty if that block does not exist."""
    column_count = shape.vectors_per_row * config.vector_size
    strip_width = config.strip_size * config.block_columns
    strip_count = tl.cdiv(column_count, strip_width)
    if source.row_tokens is None:
        block = tl.program_id(0) // strip_count
        column_start = tl.program_id(0) % strip_count * strip_width
    else:  # each token is gathered several times, so the CTAs sweep over one strip at a time, which stays in L2
        block_count = tl.num_programs(0) // strip_count
        block = tl.program_id(0) % block_count
        column_start = tl.program_id(0) // block_count * strip_width
    column_stop = tl.minimum(column_start + strip_width, column_count)
    if source.groups is not None:
        column_stop = tl.where(block < load_block_count(source.groups), column_stop, 0)
    return block, column_start, column_stop


@triton.jit
def _make_block(
    source: CastSource, index: tl.tensor, column_start: tl.tensor, shape: MatrixShape, config: tl.constexpr
) -> _Block:
    if source.groups is None:
        blocks_per_group = tl.cdiv(source.group_size, GROUP_BLOCK_ROWS)
        group_index = index // blocks_per_group
        row_start = group_index.to(tl.int64) * source.group_size
        group = Group(group_index, row_start, source.group_size, group_index * blocks_per_group)
    else:
        group = load_group(source.groups, tl.load(source.groups.block_groups + index))
    columns = column_start + tl.arange(0, config.block_columns)[None, :]
    return _Block(index, group, columns, column_start, shape.vectors_per_row * config.vector_size)


@triton.jit
def _get_subtile_rows(block: _Block, subtile_index: tl.constexpr) -> tl.tuple:
    """Return the rows of one subtile, and which of them are in the group."""
    first_row = (block.block_index - block.group.first_block) * GROUP_BLOCK_ROWS + subtile_index
    rows_in_group = first_row + tl.arange(0, _SUBTILE_ROWS)[:, None] * SUBTILE_COUNT
    return (block.group.row_start + rows_in_group).to(tl.int64), rows_in_group < block.group.row_count


@triton.jit
def _make_subtile(block: _Block, rows: tl.tensor, is_in_group: tl.tensor) -> Tile:
    return Tile(rows, block.columns, is_in_group & (block.columns < block.column_count), block.column_start)


@triton.jit
def _load_subtiles(source: CastSource, block: _Block, config: tl.constexpr) -> tl.tuple:
    subtiles: tl.tuple = ()
    for index in tl.static_range(SUBTILE_COUNT):
        rows, is_in_group = _get_subtile_rows(block, index)
        source_rows = rows if source.row_tokens is None else tl.load(source.row_tokens + rows, is_in_group, other=0)
        subtile = load_tile(source.matrix, _make_subtile(block, source_rows, is_in_group), config)
        if source.row_weights is not None:
            subtile *= tl.load(source.row_weights + rows, is_in_group, other=0.0).to(tl.float32)
        subtiles += (subtile,)
    return subtiles


@triton.jit
def _compute_max_abs_bits(subtiles: tl.tuple) -> tl.tensor:
    max_bits = get_abs_bits(subtiles[0])
    for index in tl.static_range(1, SUBTILE_COUNT):
        max_bits = tl.maximum(max_bits, get_abs_bits(subtiles[index]))
    return max_bits


@triton.jit
def group_amax_kernel(source: CastSource, amaxes: Amaxes, shape: MatrixShape, config: tl.constexpr) -> None:
    """Accumulate into the zeroed `amaxes`."""
    wait_for_grid_dependency()
    block_index, strip_start, strip_stop = _get_strip(source, shape, config)
    for tile_index in tl.static_range(tl.constexpr(config.strip_size)):
        column_start = strip_start + tile_index * config.block_columns
        if column_start < strip_stop:
            block = _make_block(source, block_index, column_start, shape, config)
            subtiles = _load_subtiles(source, block, config)
            if amaxes.groups is not None:
                update_amax(amaxes.groups + block.group.group_index, tl.max(_compute_max_abs_bits(subtiles)))
            if amaxes.rows is not None:
                for index in tl.static_range(SUBTILE_COUNT):
                    rows, is_in_group = _get_subtile_rows(block, index)
                    update_amax(
                        amaxes.rows + rows, tl.max(get_abs_bits(subtiles[index]), 1, keep_dims=True), is_in_group
                    )
            if amaxes.columns is not None:
                pointers = amaxes.columns + block.group.group_index.to(tl.int64) * block.column_count + block.columns
                max_bits = tl.max(_compute_max_abs_bits(subtiles), 0, keep_dims=True)
                update_amax(pointers, max_bits, block.columns < block.column_count)


@triton.jit
def invert_scale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """The conversion to FP8 saturates an infinity, so its inverse scale becomes NaN to expose the overflow."""
    return tl.div_rn(1.0, scale) + amax * 0.0


@triton.jit
def _store_rowwise(
    output: RowwiseOutput,
    subtiles: tl.tuple,
    block: _Block,
    tile_amax: tl.tensor,
    amaxes: Amaxes,
    fp8_max: tl.tensor,
    config: tl.constexpr,
) -> None:
    for index in tl.static_range(SUBTILE_COUNT):
        rows, is_in_group = _get_subtile_rows(block, index)
        if config.granularity == "row":
            amax = tl.load(amaxes.rows + rows, is_in_group, other=0.0)
        elif config.granularity == "block":
            amax = bitcast_to_float(tl.max(get_abs_bits(subtiles[index]), 1, keep_dims=True))
        else:
            amax = tile_amax
        scale = compute_scale(amax, fp8_max)
        if config.granularity == "row":
            if block.column_start == 0:
                tl.store(output.scale_inv + rows, invert_scale(scale, amax), is_in_group)
        elif config.granularity != "tensor":
            offsets = (
                rows * tl.cdiv(block.column_count, config.block_columns) + block.column_start // config.block_columns
            )
            tl.store(output.scale_inv + offsets, invert_scale(scale, amax), is_in_group)
        elements = (subtiles[index] * scale).to(output.data.base.pointer.dtype.element_ty)
        store_tile(output.data, _make_subtile(block, rows, is_in_group), elements, config)


@triton.constexpr_function
def _get_pack_asm(dtype: tl.dtype) -> str:
    convert = f"cvt.rn.satfinite.{'e5m2' if dtype == tl.float8e5 else 'e4m3'}x2.f32"
    return f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"


@triton.jit
def _pack_fp8_words(subtiles: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Convert four float32 subtiles to `dtype`, and return them as the bytes of one uint32 tensor.

    The PTX takes two instructions for a word. The other form would share its conversions with the row-wise output, and
    the ptxas of Triton 3.6 then reads some of the bytes from the wrong registers.
    """
    if has_ptx():
        return tl.inline_asm_elementwise(_get_pack_asm(dtype), "=r,f,f,f,f", subtiles, tl.uint32, is_pure=True, pack=1)
    else:
        words = tl.zeros(subtiles[0].shape, tl.uint32)
        for index in tl.static_range(SUBTILE_COUNT):
            words |= subtiles[index].to(dtype).to(tl.uint8, bitcast=True).to(tl.uint32) << 8 * index
        return words


@triton.jit
def _store_transposed(
    output: TransposedOutput,
    subtiles: tl.tuple,
    block: _Block,
    tile_amax: tl.tensor,
    amaxes: Amaxes,
    fp8_max: tl.tensor,
    is_weight: tl.constexpr,
    config: tl.constexpr,
) -> None:
    group = block.group
    has_column = block.columns < block.column_count
    scale_row = group.group_index if config.granularity == "row" else block.block_index
    scale_offsets = scale_row.to(tl.int64) * block.column_count + block.columns
    if config.granularity == "row":
        amax = tl.load(amaxes.columns + scale_offsets, has_column, other=0.0)
    elif config.granularity == "block":
        amax = bitcast_to_float(tl.max(_compute_max_abs_bits(subtiles), 0, keep_dims=True))
    else:
        amax = tile_amax
    scale = compute_scale(amax, fp8_max)
    if config.granularity != "tensor":
        tl.store(output.scale_inv + scale_offsets, invert_scale(scale, amax), has_column)
    words = _pack_fp8_words([subtile * scale for subtile in subtiles], output.data.pointer.dtype.element_ty)
    matrix_stride, column_stride = output.data.strides
    if is_weight:
        offset = group.group_index * matrix_stride + (block.block_index - group.first_block) * _SUBTILE_ROWS
    else:
        offset = block.block_index * matrix_stride
    pointers = (
        output.data.pointer.to(tl.pointer_type(tl.uint32))
        + offset
        + block.columns * column_stride
        + tl.arange(0, _SUBTILE_ROWS)[:, None]
    )
    tl.store(pointers, words, has_column)


@triton.jit
def _cast_tile(
    source: CastSource,
    block: _Block,
    amax: tl.tensor,
    amaxes: Amaxes,
    rowwise: RowwiseOutput,
    transposed: TransposedOutput,
    fp8_max: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Return the bits of the tile's own amax. `amax` is the one to cast for, with the granularity "tensor"."""
    subtiles = _load_subtiles(source, block, config)
    if config.granularity == "square":
        amax = bitcast_to_float(tl.max(_compute_max_abs_bits(subtiles)))
    if rowwise is not None:
        _store_rowwise(rowwise, subtiles, block, amax, amaxes, fp8_max, config)
    if transposed is not None:
        _store_transposed(transposed, subtiles, block, amax, amaxes, fp8_max, source.groups is None, config)
    if config.granularity == "tensor":
        scale_inv = transposed.scale_inv if rowwise is None else rowwise.scale_inv
        group_scale_inv = invert_scale(compute_scale(amax, fp8_max), amax)
        tl.store(scale_inv + block.group.group_index, group_scale_inv, _is_first_tile(block))
    return tl.max(_compute_max_abs_bits(subtiles))


@triton.jit
def _is_first_tile(block: _Block) -> tl.tensor:
    return (block.block_index == block.group.first_block) & (block.column_start == 0)


@triton.jit
def group_cast_kernel(
    source: CastSource,
    amaxes: Amaxes,
    bounds: tl.tensor,
    rowwise: RowwiseOutput,
    transposed: TransposedOutput,
    fp8_max: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """Either output may be None. With the granularity "tensor", they share their scales.

    Unless `bounds` is None, `amaxes.groups` is a sample's. The zeroed `bounds` then receives the predicted amax of each
    group, or the true one if that is larger.
    """
    wait_for_grid_dependency()
    block_index, strip_start, strip_stop = _get_strip(source, shape, config)
    for tile_index in tl.static_range(tl.constexpr(config.strip_size)):
        column_start = strip_start + tile_index * config.block_columns
        if column_start < strip_stop:
            block = _make_block(source, block_index, column_start, shape, config)
            amax = tl.load(amaxes.groups + block.group.group_index) if config.granularity == "tensor" else 0.0
            if bounds is not None:
                amax *= _PREDICTION_HEADROOM
            max_bits = _cast_tile(source, block, amax, amaxes, rowwise, transposed, fp8_max, config)
            if bounds is not None:
                raises_bound = (max_bits > get_abs_bits(amax)) | _is_first_tile(block)
                update_amax(bounds + block.group.group_index, tl.maximum(max_bits, get_abs_bits(amax)), raises_bound)


@triton.jit
def recast_weight_kernel(
    source: CastSource,
    ctas_per_group: tl.tensor,
    amaxes: Amaxes,
    bounds: tl.tensor,
    rowwise: RowwiseOutput,
    transposed: TransposedOutput,
    fp8_max: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """Cast the groups whose prediction failed again. The CTAs loop, so that few are launched to do nothing."""
    wait_for_grid_dependency()
    group_index = tl.program_id(0) // ctas_per_group
    bound = tl.load(bounds + group_index)
    if get_abs_bits(bound) > get_abs_bits(tl.load(amaxes.groups + group_index) * _PREDICTION_HEADROOM):
        column_tile_count = tl.cdiv(shape.vectors_per_row * config.vector_size, config.block_columns)
        block_count = tl.cdiv(source.group_size, GROUP_BLOCK_ROWS)
        for tile_index in range(tl.program_id(0) % ctas_per_group, block_count * column_tile_count, ctas_per_group):
            block_index = group_index * block_count + tile_index // column_tile_count
            column_start = tile_index % column_tile_count * config.block_columns
            block = _make_block(source, block_index, column_start, shape, config)
            _cast_tile(source, block, bound, amaxes, rowwise, transposed, fp8_max, config)
