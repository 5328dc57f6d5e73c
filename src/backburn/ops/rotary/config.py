"""The compile-time constants of the rotary kernels, and the choice of their tile shape.

A row of a tile is one head of one token, and a column is one pair of channels. The rows are `block_heads` consecutive
heads of each of `block_tokens` tokens. A thread owns one vector of one row, so it keeps the same `cos` and `sin` in
registers while the tile advances over the heads of Q and K. A *head group* is the `unroll_factor` consecutive head
blocks that are loaded together.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from backburn.ops.rotary.args import RotaryOptions, get_rotated_pair_count
from backburn.primitives.row_tile import MAX_VECTOR_SIZE, RowTileConfig
from backburn.runtime.launch import get_register_limit_options
from backburn.runtime.tensor_utils import cdiv

_WARP_SIZE = 32
_MAX_ACCESS_BYTES = 16
_MAX_HEAD_PADDING = 1 / 8  # the fraction by which rounding up to whole blocks may increase the head count


class RotaryHeuristic(NamedTuple):
    num_warps: int
    bytes_in_flight: int  # the bytes of one tensor that a thread loads before it stores any
    max_registers: int | None = None
    num_stages: int = 1  # the pipeline depth of the loop over head blocks
    splits_heads: bool = False  # each CTA processes one head group instead of all heads


class HeadLayout(NamedTuple):
    """The properties of a call that determine its `RotaryConfig`. The token count is not among them."""

    q_head_count: int  # 0 if the call skips the operand
    k_head_count: int
    head_dim: int
    rotated_pair_count: int
    interleaved: bool
    has_channel_tables: bool
    itemsize: int
    vector_size: int
    table_vector_size: int


@dataclass(frozen=True, kw_only=True)
class RotaryConfig(RowTileConfig):
    q_head_count: int
    k_head_count: int
    head_dim: int
    rotated_pair_count: int
    # The channels that are not rotated fill further columns of the tile. Unless `interleaved`, the first this many are
    # paired with the remaining ones.
    unrotated_pair_count: int
    interleaved: bool
    has_channel_tables: bool
    table_vector_size: int
    block_tokens: int
    block_heads: int
    unroll_factor: int  # the maximum number of head blocks that are loaded before the first is stored
    splits_heads: bool
    split_count: int  # the CTAs for each token block: 1, or one for each head group of Q and then of K
    first_k_split: int
    max_registers: int | None

    def get_compiler_options(self) -> dict[str, int]:
        return {**super().get_compiler_options(), **get_register_limit_options(self.max_registers)}


def _get_vector_size(sizes: Sequence[int], tensors: Sequence[Tensor | None]) -> int:
    """Return the largest vector size that divides `sizes` and the strides of the tensors with contiguous channels."""
    strides = [
        stride
        for x in tensors
        if x is not None and x.stride(-1) == 1
        for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True)
        if size > 1
    ]
    return math.gcd(MAX_VECTOR_SIZE, *sizes, *strides)


def get_head_layout(
    q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor, options: RotaryOptions, *other_inputs: Tensor | None
) -> HeadLayout:
    """Return the layout of a call that reads `q`, `k` and `other_inputs`, and writes contiguous tensors."""
    operand = k if q is None else q
    assert operand is not None
    head_dim = operand.shape[-1]
    rotated_pair_count = get_rotated_pair_count(cos, options)
    half_offsets = [] if options.interleaved else [rotated_pair_count]
    return HeadLayout(
        q_head_count=0 if q is None else q.shape[-2],
        k_head_count=0 if k is None else k.shape[-2],
        head_dim=head_dim,
        rotated_pair_count=rotated_pair_count,
        interleaved=options.interleaved,
        has_channel_tables=options.has_channel_tables,
        itemsize=operand.itemsize,
        vector_size=_get_vector_size([head_dim, *half_offsets], [q, k, *other_inputs]),
        table_vector_size=_get_vector_size([cos.shape[-1], *half_offsets], [cos, sin]),
    )


def _select_block_heads(head_counts: Sequence[int], block_rows: int) -> int:
    """Return the largest power of two up to `block_rows` that leaves few rows of the tiles masked."""
    block_heads = block_rows
    max_padded_count = sum(head_counts) * (1 + _MAX_HEAD_PADDING)
    while sum(cdiv(count, block_heads) * block_heads for count in head_counts) > max_padded_count:
        block_heads //= 2
    return block_heads


@functools.lru_cache(maxsize=1024)
def select_rotary_config(layout: HeadLayout, heuristic: RotaryHeuristic) -> RotaryConfig:
    unrotated_channel_count = layout.head_dim - 2 * layout.rotated_pair_count
    pair_alignment = 1 if layout.interleaved else layout.vector_size
    min_unrotated_pair_count = cdiv(unrotated_channel_count, 2 * pair_alignment) * pair_alignment
    block_columns = 1 << (layout.rotated_pair_count + min_unrotated_pair_count - 1).bit_length()
    # Splitting the unrotated channels evenly could divide a 32-byte sector between two accesses.
    unrotated_pair_count = min(unrotated_channel_count, block_columns - layout.rotated_pair_count)

    # A thread loads one vector of interleaved pairs, or one vector from each half.
    access_size = min(layout.vector_size, _MAX_ACCESS_BYTES // layout.itemsize)
    pairs_per_thread = max(1, access_size // 2) if layout.interleaved else access_size
    threads_per_row = cdiv(block_columns, pairs_per_thread)
    block_rows = max(1, heuristic.num_warps * _WARP_SIZE // threads_per_row)
    block_heads = _select_block_heads((layout.q_head_count, layout.k_head_count), block_rows)
    bytes_per_thread = 2 * layout.itemsize * block_rows * block_columns // (heuristic.num_warps * _WARP_SIZE)
    unroll_factor = max(1, heuristic.bytes_in_flight // max(bytes_per_thread, _MAX_ACCESS_BYTES))
    q_group_count = cdiv(layout.q_head_count, block_heads * unroll_factor)
    k_group_count = cdiv(layout.k_head_count, block_heads * unroll_factor)
    return RotaryConfig(
        block_rows=block_rows,
        block_columns=block_columns,
        vector_size=layout.vector_size,
        covers_row=True,
        num_warps=heuristic.num_warps,
        num_stages=heuristic.num_stages,
        q_head_count=layout.q_head_count,
        k_head_count=layout.k_head_count,
        head_dim=layout.head_dim,
        rotated_pair_count=layout.rotated_pair_count,
        unrotated_pair_count=unrotated_pair_count,
        interleaved=layout.interleaved,
        has_channel_tables=layout.has_channel_tables,
        table_vector_size=layout.table_vector_size,
        block_tokens=block_rows // block_heads,
        block_heads=block_heads,
        unroll_factor=unroll_factor,
        splits_heads=heuristic.splits_heads,
        split_count=q_group_count + k_group_count if heuristic.splits_heads else 1,
        first_k_split=q_group_count if heuristic.splits_heads else 0,
        max_registers=heuristic.max_registers,
    )
