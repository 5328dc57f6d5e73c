"""The deterministic reduction of dK and dV over the work tiles of a GQA group.

If the query heads of a KV head are divided among several work tiles, each of those computes one part of dK and dV:

- Every part but the last is stored in a workspace in 16 bits, from registers, and increments a semaphore.
- The last part waits until the semaphore counts all others. It adds them to its accumulators in a fixed order, so the
  result has the same bits in every run, and then stores dK and dV as any other work tile does.

This cannot deadlock. The earlier parts have the same KV block and lower batch-head indices (see `split_part_index`),
and so lower tile indices. Their increments wait for nothing. The argument in `dq_reduce` therefore covers this wait.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import SeqlenInfo, count_blocks
from backburn.attn.hopper.work_tile import MMA_WARPGROUPS, WORK_TILE_ROWS
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.compat import barrier
from backburn.primitives.hopper.semaphore import wait_semaphore
from backburn.primitives.hopper.wgmma import WGMMA_M, get_accumulator_layout
from backburn.runtime.launch import StridedTensor


class DkvWorkspace(NamedTuple):
    """Each head of the kernel's dK and dV is the sum of `part_count` parts. One part needs no workspace."""

    parts: StridedTensor  # contiguous [B, heads of dK, part_count - 1, seqlen_k, 2, head_dim_padded], with no strides
    semaphores: gl.tensor  # int32 [B, heads of dK, KV blocks, MMA_WARPGROUPS], zero at launch
    num_heads: int  # of dK
    part_count: int
    part_stride: int  # the difference of the batch-head indices of consecutive parts


class DkvPart(NamedTuple):
    """The part of one MMA warpgroup in one work tile."""

    index: gl.tensor
    output_head: gl.tensor
    sequence: SeqlenInfo
    kv_start: gl.tensor


class _PartLocation(NamedTuple):
    semaphore: gl.tensor
    first_part: gl.tensor  # a pointer to the warpgroup's first row in part 0
    part_size: gl.tensor  # in elements
    row_count: gl.tensor  # from the warpgroup's first row to the end of the sequence


def allocate_dkv_parts(dk: Tensor, part_count: int, head_dim_padded: int) -> StridedTensor:
    batch_size, seqlen_k, num_heads, _ = dk.shape
    return StridedTensor(dk.new_empty(batch_size, num_heads, part_count - 1, seqlen_k, 2, head_dim_padded), ())


@gluon.jit
def split_part_index(workspace: DkvWorkspace, batch_head_index: gl.tensor) -> gl.tuple:
    """Return the index of a batch-head's (batch, head of dK) pair, and which part of that pair it computes.

    `part_stride` pairs compute one part before any computes the next, so that the last part seldom has to wait.
    """
    run_index = batch_head_index // workspace.part_stride
    pair_index = run_index // workspace.part_count * workspace.part_stride + batch_head_index % workspace.part_stride
    return pair_index, run_index % workspace.part_count


@gluon.jit
def _locate_part(
    workspace: DkvWorkspace, part: DkvPart, params: KernelParams, head_dim_padded: gl.constexpr
) -> _PartLocation:
    sequence = part.sequence
    kv_start = part.kv_start
    pair_index = sequence.batch * workspace.num_heads + part.output_head
    semaphores_per_pair = MMA_WARPGROUPS * count_blocks(params.varlen_k, params.seqlen_k, WORK_TILE_ROWS)
    semaphore_index = pair_index * semaphores_per_pair + (sequence.offset_padded + kv_start) // WGMMA_M
    seqlen_k = gl.cast(params.seqlen_k, gl.int64)
    first_row = pair_index * (workspace.part_count - 1) * seqlen_k + sequence.offset + kv_start
    return _PartLocation(
        semaphore=workspace.semaphores + semaphore_index,
        first_part=workspace.parts.pointer + first_row * (2 * head_dim_padded),
        part_size=seqlen_k * (2 * head_dim_padded),
        row_count=sequence.seqlen - kv_start,
    )


@gluon.constexpr_function
def _get_part_layout(column_count: int) -> gl.DistributedLinearLayout:
    """Return the layout of `_swap_column_bits` of an accumulator, in which a thread has runs of eight columns."""
    register_bases = [
        [0, 1],
        [0, 2],
        [0, 4],
        *([0, 1 << bit] for bit in range(5, column_count.bit_length() - 1)),
        [8, 0],
    ]
    lane_bases = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(register_bases, lane_bases, [[16, 0], [32, 0]], [], [64, column_count])


@gluon.jit
def _swap_column_bits(tile: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Convert between the column order of an accumulator and that of a part, which allows 128-bit accesses.

    The permutation is its own inverse, and moves no data.
    """
    swapped = tile.reshape([WGMMA_M, tile.shape[1] // 32, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(tile.shape)
    return gl.convert_layout(swapped, layout, assert_trivial=True)


@gluon.jit
def _get_part_pointers(location: _PartLocation, part_index: gl.tensor, head_dim_padded: gl.constexpr) -> gl.tuple:
    """Return the pointers to dK and to dV of part `part_index`, and a mask of the rows that are in bounds."""
    layout: gl.constexpr = _get_part_layout(head_dim_padded)
    # The main loop has no free registers for the loop-invariant values that derive from this index.
    rows = ptx.prevent_hoisting(gl.arange(0, WGMMA_M, gl.SliceLayout(1, layout)))[:, None]
    columns = gl.arange(0, head_dim_padded, gl.SliceLayout(0, layout))[None, :]
    dk_pointers = location.first_part + part_index * location.part_size + rows * (2 * head_dim_padded) + columns
    return dk_pointers, dk_pointers + head_dim_padded, rows < location.row_count


@gluon.jit
def store_part(workspace: DkvWorkspace, part: DkvPart, dk: gl.tensor, dv: gl.tensor, params: KernelParams) -> None:
    """Store a part that is not the last one, and increment its semaphore."""
    location = _locate_part(workspace, part, params, dk.shape[1])
    dk_pointers, dv_pointers, in_bounds = _get_part_pointers(location, part.index, dk.shape[1])
    layout: gl.constexpr = _get_part_layout(dk.shape[1])
    gl.store(dk_pointers, _swap_column_bits(dk, layout), mask=in_bounds)
    gl.store(dv_pointers, _swap_column_bits(dv, layout), mask=in_bounds)
    barrier()  # the release by one thread must cover the stores of all threads
    gl.atomic_add(location.semaphore, 1, sem="release")


@gluon.jit
def add_earlier_parts(
    workspace: DkvWorkspace, part: DkvPart, dk: gl.tensor, dv: gl.tensor, params: KernelParams
) -> gl.tuple:
    """Wait for the parts before the last part `part`, and return `dk` and `dv` with those added."""
    location = _locate_part(workspace, part, params, dk.shape[1])
    wait_semaphore(location.semaphore, part.index)
    layout: gl.constexpr = get_accumulator_layout(dk.shape[1])
    for part_index in range(part.index):
        dk_pointers, dv_pointers, in_bounds = _get_part_pointers(location, part_index, dk.shape[1])
        dk_part = gl.load(dk_pointers, mask=in_bounds, cache_modifier=".cg")
        dv_part = gl.load(dv_pointers, mask=in_bounds, cache_modifier=".cg")
        dk += _swap_column_bits(ptx.convert_to_float32(dk_part), layout)
        dv += _swap_column_bits(ptx.convert_to_float32(dv_part), layout)
    return dk, dv
