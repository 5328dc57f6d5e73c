"""Warpgroup matrix multiplication (WGMMA), and operations on tiles in the WGMMA accumulator layout.

An accumulator has 64 rows, of which warp `w` holds rows `16 * w` to `16 * w + 15`. In each 8 x 8 block of those rows,
lane `4 * r + c` holds row `r`, columns `2 * c` and `2 * c + 1`. The four lanes that share a row are a quad.
Only `exchange_bits` moves data between threads: every layout conversion here is asserted to be trivial.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from backburn.primitives.hopper import ptx

WGMMA_M = gl.constexpr(64)


@gluon.constexpr_function
def get_accumulator_layout(column_count: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, column_count, 16])


@gluon.jit
def make_accumulator(column_count: gl.constexpr) -> gl.tensor:
    """Return a float32 accumulator of zeros with the shape [WGMMA_M, column_count]."""
    return gl.zeros([WGMMA_M, column_count], gl.float32, get_accumulator_layout(column_count))


@gluon.jit
def slice_columns(tile: gl.shared_memory_descriptor, column_count: gl.constexpr) -> gl.tuple:
    """Return the first `column_count` columns of `tile` as slices whose widths are powers of two.

    `column_count` must be the width of `tile`, or three quarters of it.
    """
    if column_count == tile.shape[1]:
        return (tile,)
    else:
        half_width: gl.constexpr = tile.shape[1] // 2
        return tile.slice(0, half_width, dim=1), tile.slice(half_width, column_count - half_width, dim=1)


@gluon.jit
def issue_wgmma(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, mma_k: gl.constexpr) -> gl.tensor:
    """Issue the asynchronous GEMM `a[:, :mma_k] @ b[:, :mma_k].T`. Pass the result to `warpgroup_mma_wait`."""
    a_slices = slice_columns(a, mma_k)
    b_slices = slice_columns(b, mma_k)
    acc = make_accumulator(b.shape[0])
    for index in gl.static_range(len(a_slices)):
        acc = warpgroup_mma(a_slices[index], b_slices[index].permute([1, 0]), acc, use_acc=index > 0, is_async=True)
    return acc


@gluon.jit
def get_row_indices(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, WGMMA_M, gl.SliceLayout(1, tile.type.layout))


@gluon.jit
def get_column_indices(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))


@gluon.jit
def scale_rows(tile: gl.tensor, row_scales: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(row_scales, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def sum_rows_per_lane(tile: gl.tensor) -> gl.tensor:
    """Return [WGMMA_M, 4] partial row sums, one for each lane of a quad. Unlike a full sum, this needs no shuffle."""
    return gl.sum(gl.sum(tile.reshape([WGMMA_M, tile.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def deinterleave_columns(tile: gl.tensor) -> gl.tuple:
    """Return the even and the odd columns of `tile`."""
    return gl.split(tile.reshape([WGMMA_M, tile.shape[1] // 2, 2]))


@gluon.jit
def interleave_columns(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    """Return the tile with these even and odd columns, in the accumulator layout."""
    tile = gl.join(even, odd).reshape([WGMMA_M, 2 * even.shape[1]])
    return gl.convert_layout(tile, get_accumulator_layout(tile.shape[1]), assert_trivial=True)


@gluon.jit
def pack_16bit_pairs(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round a float32 tile to the 16-bit `dtype`, and pack each two adjacent columns into an int32.

    The compiler would unpack a tensor of `dtype` to one element for each register wherever control flow merges.
    """
    even, odd = deinterleave_columns(tile)
    return ptx.pack_pair(even, odd, dtype)


@gluon.jit
def unpack_16bit_pairs(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Convert the result of `pack_16bit_pairs` to a float32 tile."""
    even, odd = ptx.unpack_pair(pairs, dtype)
    return interleave_columns(even, odd)


@gluon.jit
def convert_to_operand_a(pairs: gl.tensor, operand_b: gl.shared_memory_descriptor) -> gl.tensor:
    """Convert the result of `pack_16bit_pairs` to the register operand A of a WGMMA with `operand_b`."""
    even, odd = ptx.split_pair(pairs)
    layout: gl.constexpr = gl.DotOperandLayout(0, get_accumulator_layout(operand_b.shape[1]), 2)
    tile = interleave_columns(even, odd).to(operand_b.dtype, bitcast=True)
    return gl.convert_layout(tile, layout, assert_trivial=True)


@gluon.jit
def exchange_bits(
    words: gl.tensor, is_upper_lane: gl.tensor, lane_mask: gl.constexpr, bit_distance: gl.constexpr
) -> gl.tensor:
    """Run one butterfly stage of a bit-matrix transpose across lanes.

    The stage swaps bit `lane_mask` of the lane index with bit `bit_distance` of the bit index within the int32 `words`.
    Both are powers of two, and `is_upper_lane` is `lane_index & lane_mask != 0`.
    """
    lower_bits: gl.constexpr = 0xFFFFFFFF // ((1 << bit_distance) + 1)  # 0x55555555, 0x33333333, 0x0F0F0F0F, ...
    local_bits = gl.where(is_upper_lane, ~lower_bits, lower_bits)
    peer_words = ptx.shuffle_xor(words, lane_mask)
    peer_words = ptx.rotate_left(peer_words, gl.where(is_upper_lane, -bit_distance, bit_distance))
    return (words & local_bits) | (peer_words & ~local_bits)
