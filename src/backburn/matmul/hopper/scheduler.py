"""The GEMM's static persistent schedule.

CTA `i` takes the work tiles `i`, `i + grid_size`, and so on. Without groups, every partition computes that
sequence itself. With groups that takes two dependent loads and four divisions, during which the tensor cores would be
idle, so the producer passes each tile to the consumers.

In a grouped GEMM, a tile belongs to one group, and its index along the grouped dimension is relative to that group.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from backburn.matmul.groups import Group, RowGroups, load_block_count, load_group
from backburn.matmul.hopper.config import BLOCK_M, CONSUMER_COUNT
from backburn.primitives.hopper.metadata import allocate_metadata, consume_metadata, write_metadata
from backburn.primitives.hopper.pipeline import Pipeline, create_pipeline, producer_acquire, producer_commit
from backburn.primitives.hopper.tma import get_ragged_coords
from backburn.primitives.tile_scheduler import swizzle_tile_index

_L2_SWIZZLE_SIZE = gl.constexpr(8)  # the row blocks whose A tiles stay in L2 while their CTAs sweep over the columns
_MAX_GROUP_SWIZZLE_SIZE = gl.constexpr(12)


class GemmShape(NamedTuple):
    m: gl.tensor
    n: gl.tensor
    k_sizes: gl.tuple  # one for each term
    split_count: gl.tensor
    rows_per_split: gl.tensor  # the distance between the partial results in the output
    groups: RowGroups  # an empty tuple unless the GEMM is grouped


class WorkTile(NamedTuple):
    row_start: gl.tensor
    column_start: gl.tensor
    split_index: gl.tensor
    group: Group  # an empty tuple unless the GEMM is grouped


@gluon.constexpr_function
def get_tile_width(config: gl.constexpr) -> int:
    """Return the number of output columns of one work tile."""
    return config.block_n // 2 if config.has_paired_b else config.block_n


@gluon.jit
def count_work_tiles(shape: GemmShape, config: gl.constexpr) -> gl.tensor:
    m_block_count = load_block_count(shape.groups) if config.grouped_dim == "m" else gl.cdiv(shape.m, BLOCK_M)
    matrix_count = shape.groups.group_count if config.grouped_dim == "k" else shape.split_count
    return m_block_count * gl.cdiv(shape.n, get_tile_width(config)) * matrix_count


@gluon.jit
def get_work_tile(tile_index: gl.tensor, shape: GemmShape, config: gl.constexpr) -> WorkTile:
    n_block_count = gl.cdiv(shape.n, get_tile_width(config))
    if config.grouped_dim == "m":
        group = load_group(shape.groups, gl.load(shape.groups.block_groups + tile_index // n_block_count))
        m_block_count = gl.cdiv(group.row_count, BLOCK_M)
        # Every sweep reads the group's whole B, so the sweeps get equal numbers of row blocks.
        swizzle_size = gl.cdiv(m_block_count, gl.cdiv(m_block_count, _MAX_GROUP_SWIZZLE_SIZE))
        index_in_group = tile_index - group.first_block * n_block_count
        m_block, n_block = swizzle_tile_index(index_in_group, m_block_count, n_block_count, swizzle_size)
        return WorkTile(m_block * BLOCK_M, n_block * get_tile_width(config), gl.to_tensor(0), group)
    else:
        m_block_count = gl.cdiv(shape.m, BLOCK_M)
        tiles_per_matrix = m_block_count * n_block_count
        index_in_matrix = tile_index % tiles_per_matrix
        m_block, n_block = swizzle_tile_index(index_in_matrix, m_block_count, n_block_count, _L2_SWIZZLE_SIZE)
        matrix_index = tile_index // tiles_per_matrix
        split_index = gl.to_tensor(0) if config.grouped_dim == "k" else matrix_index
        group = load_group(shape.groups, matrix_index) if config.grouped_dim == "k" else ()
        return WorkTile(m_block * BLOCK_M, n_block * get_tile_width(config), split_index, group)  # type: ignore[arg-type]


@gluon.jit
def create_tile_pipeline() -> Pipeline:
    return create_pipeline(allocate_metadata(stage_count=4, field_count=8), CONSUMER_COUNT)


@gluon.jit
def send_work_tile(pipeline: Pipeline, tile_number: gl.tensor, work_tile: WorkTile) -> None:
    """`tile_number` counts the tiles of this CTA."""
    group = work_tile.group
    fields = (
        work_tile.row_start, work_tile.column_start, group.group_index, group.row_start, group.row_count,
        group.first_block,
    )  # fmt: skip
    write_metadata(producer_acquire(pipeline, tile_number), fields)
    producer_commit(pipeline, tile_number)


@gluon.jit
def receive_work_tile(pipeline: Pipeline, tile_number: gl.tensor) -> WorkTile:
    fields = consume_metadata(pipeline, tile_number, 6)
    return WorkTile(fields[0], fields[1], gl.to_tensor(0), Group(fields[2], fields[3], fields[4], fields[5]))


@gluon.jit
def make_empty_work_tile(config: gl.constexpr) -> WorkTile:
    zero = gl.to_tensor(0)
    group = () if config.grouped_dim is None else Group(zero, zero, zero, zero)
    return WorkTile(zero, zero, zero, group)  # type: ignore[arg-type]


@gluon.jit
def get_tma_coords(descriptor: tma.tensor_descriptor, work_tile: WorkTile, coords: gl.tuple) -> gl.tuple:
    """Return the `(row, column)` of a matrix as coordinates of `descriptor`, whose rank tells how it has the groups."""
    if len(descriptor.block_shape) == 2:
        return coords
    elif len(descriptor.block_shape) == 3:  # one matrix for each group
        return work_tile.group.group_index, coords[0], coords[1]
    else:  # ragged rows, which TMA clips at the end of the group
        return get_ragged_coords(work_tile.group.row_start, work_tile.group.row_count, (), coords[0], coords[1])


@gluon.jit
def get_k_block_range(k: gl.tensor, work_tile: WorkTile, shape: GemmShape, config: gl.constexpr) -> gl.tuple:
    """Return the first K block and the number of K blocks that `work_tile` covers in a term of size `k`."""
    if config.grouped_dim is not None:
        return gl.to_tensor(0), gl.cdiv(work_tile.group.row_count if config.grouped_dim == "k" else k, config.block_k)
    else:
        k_block_count = gl.cdiv(k, config.block_k)
        blocks_per_split = gl.cdiv(k_block_count, shape.split_count)
        first_block = gl.minimum(work_tile.split_index * blocks_per_split, k_block_count)
        return first_block, gl.minimum(blocks_per_split, k_block_count - first_block)
