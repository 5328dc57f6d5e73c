"""Consecutive groups of rows, whose sizes only the GPU knows, and the row blocks that cover each group."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.primitives.pdl import PdlConfig, wait_for_grid_dependency
from backburn.runtime.launch import DeviceAssertConfig, Int64, launch_kernel

GROUP_BLOCK_ROWS = tl.constexpr(128)
_SCAN_BLOCK = tl.constexpr(1024)


class RowGroups(NamedTuple):
    """Each group starts a new row block, so no block has rows of two groups."""

    row_offsets: Tensor  # int32 [group_count + 1]
    block_offsets: Tensor  # int32 [group_count + 1]
    block_groups: Tensor  # int32 [an upper bound of the block count]: the group of each block
    group_count: int


class Group(NamedTuple):
    group_index: tl.tensor
    row_start: tl.tensor
    row_count: tl.tensor
    first_block: tl.tensor


@triton.jit
def load_group(groups: RowGroups, index: tl.tensor) -> Group:
    row_start = tl.load(groups.row_offsets + index)
    row_count = tl.load(groups.row_offsets + index + 1) - row_start
    return Group(index, row_start, row_count, tl.load(groups.block_offsets + index))


@triton.jit
def load_block_count(groups: RowGroups) -> tl.tensor:
    return tl.load(groups.block_offsets + groups.group_count)


@triton.jit
def load_grouped_row_count(groups: RowGroups) -> tl.tensor:
    """Return the number of rows that belong to a group. No grouped kernel accesses the rows after them."""
    return tl.load(groups.row_offsets + groups.group_count)


@triton.jit
def _store_blocks(groups: RowGroups, group_index: tl.tensor, first_block: tl.tensor, stop_block: tl.tensor) -> None:
    if group_index == 0:
        tl.store(groups.block_offsets, 0)
    tl.store(groups.block_offsets + group_index + 1, stop_block)
    for block_start in range(first_block, stop_block, _SCAN_BLOCK):
        blocks = block_start + tl.arange(0, _SCAN_BLOCK)
        tl.store(groups.block_groups + blocks, group_index, blocks < stop_block)


@triton.jit
def build_groups_kernel(
    offsets: tl.tensor, offsets_stride: tl.tensor, row_count: tl.tensor, groups: RowGroups, config: tl.constexpr
) -> None:
    """Write the entries of one group. Each CTA validates all offsets, so invalid ones yield only empty groups."""
    group_index = tl.program_id(0)
    first_block = 0
    invalid_count = 0
    for first_index in range(0, groups.group_count, _SCAN_BLOCK):
        indices = first_index + tl.arange(0, _SCAN_BLOCK)
        in_bounds = indices < groups.group_count
        stops = tl.load(offsets + indices * offsets_stride, in_bounds, other=0).to(tl.int64)
        starts = tl.load(offsets + (indices - 1) * offsets_stride, in_bounds & (indices > 0), other=0).to(tl.int64)
        invalid_count += tl.sum(((stops < starts) | (stops > row_count)).to(tl.int32))
        block_counts = tl.cdiv((stops - starts).to(tl.int32), GROUP_BLOCK_ROWS)
        first_block += tl.sum(tl.where(indices < group_index, block_counts, 0))
    is_valid = invalid_count == 0
    tl.device_assert(is_valid | (group_index > 0), "offsets must not decrease, and must stay from 0 to the row count")
    start = tl.load(offsets + (group_index - 1) * offsets_stride, is_valid & (group_index > 0), other=0).to(tl.int32)
    stop = tl.load(offsets + group_index * offsets_stride, is_valid, other=0).to(tl.int32)
    first_block = tl.where(is_valid, first_block, 0)
    stop_block = first_block + tl.cdiv(stop - start, GROUP_BLOCK_ROWS)
    if group_index == 0:
        tl.store(groups.row_offsets, 0)
    tl.store(groups.row_offsets + group_index + 1, stop)
    _store_blocks(groups, group_index, first_block, stop_block)


@triton.jit
def select_groups_kernel(groups: RowGroups, is_selected: tl.tensor, selection: RowGroups, config: tl.constexpr) -> None:
    wait_for_grid_dependency()
    group_index = tl.program_id(0)
    first_block = 0
    stop_block = 0
    for first_index in range(0, group_index + 1, _SCAN_BLOCK):
        indices = first_index + tl.arange(0, _SCAN_BLOCK)
        has_blocks = tl.load(is_selected + indices, indices <= group_index, other=0) != 0
        stops = tl.load(groups.block_offsets + indices + 1, has_blocks, other=0)
        block_counts = stops - tl.load(groups.block_offsets + indices, has_blocks, other=0)
        first_block += tl.sum(tl.where(indices < group_index, block_counts, 0))
        stop_block += tl.sum(block_counts)
    _store_blocks(selection, group_index, first_block, stop_block)


def select_row_groups(groups: RowGroups, is_selected: Tensor) -> RowGroups:
    """Return `groups` with row blocks only where `is_selected` is not 0, so that a GEMM along M skips the others."""
    selection = groups._replace(
        block_offsets=torch.empty_like(groups.block_offsets), block_groups=torch.empty_like(groups.block_groups)
    )
    launch_kernel(select_groups_kernel, groups.group_count, PdlConfig(), groups, is_selected, selection)
    return selection


def build_row_groups(offsets: Tensor, row_count: int) -> RowGroups:
    """Return the groups that end at `offsets`, which has at least one element, in a matrix of `row_count` rows."""
    group_count = len(offsets)
    block_rows = GROUP_BLOCK_ROWS.value
    max_block_count = (row_count + min(group_count, row_count) * (block_rows - 1)) // block_rows
    sizes = group_count + 1, group_count + 1, max_block_count
    row_offsets, block_offsets, block_groups = (offsets.new_empty(size, dtype=torch.int32) for size in sizes)
    groups = RowGroups(row_offsets, block_offsets, block_groups, group_count)
    launch_kernel(
        build_groups_kernel, group_count, DeviceAssertConfig(), offsets, Int64(offsets.stride(0)), row_count, groups
    )
    return groups
