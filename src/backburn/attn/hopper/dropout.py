"""Dropout on a tile in the WGMMA accumulator layout.

Shuffles rearrange the Philox output so that each thread's words hold the bits of its own elements, at bit indices that
are known at compile time. Applying dropout then takes about one instruction per element. A set bit drops its element.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.dropout import generate_dropout_bits, get_dropout_bit_index
from backburn.attn.common.params import KernelParams
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.wgmma import (
    deinterleave_columns,
    exchange_bits,
    get_column_indices,
    get_row_indices,
    interleave_columns,
)
from backburn.primitives.ptx import replace_where_set


@gluon.jit
def generate_dropout_words(
    philox_state: gl.tuple,
    params: KernelParams,
    coord: TileCoord,
    column_count: gl.constexpr,
    is_transposed: gl.constexpr,
) -> gl.tensor:
    """Return each thread's dropout bits for a [64, column_count] tile, with one word for every 64 columns.

    A generated word covers a part of one 16 x 16 block, whose elements belong to four lanes. Those lanes therefore
    generate words for four different blocks and exchange nibbles. The index of a nibble then identifies its block.
    """
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    quad = gl.arange(0, 32, gl.SliceLayout(1, layout))[:, None]
    column_block = gl.arange(0, column_count // 16, gl.SliceLayout(0, layout))[None, :]
    if is_transposed:
        words = generate_dropout_bits(philox_state, params, coord, column_block * 8 + quad % 8, quad // 8)
        # The backward has no free registers for the loop-invariant values that the exchange derives from this index.
        column_block = ptx.prevent_hoisting(column_block)
    else:
        words = generate_dropout_bits(philox_state, params, coord, quad, column_block)
    for lane_mask in gl.static_range(1, 3):
        words = exchange_bits(words, column_block & lane_mask != 0, lane_mask, bit_distance=4 * lane_mask)
    return ptx.transpose_8x8(words) if is_transposed else words


@gluon.jit
def _broadcast_words_to_pairs(words: gl.tensor, pairs: gl.tensor, is_transposed: gl.constexpr) -> gl.tuple:
    """Return the word for each pair of adjacent columns, and the bit index of the even column.

    The bit index of the odd column is 16 higher.
    """
    words = words.reshape([4, 8, pairs.shape[1] // 32, 4])
    for _ in gl.static_range(4):  # `gl.join` repeats a value within a thread
        words = gl.join(words, words)
    words = words.permute([0, 4, 1, 2, 5, 6, 7, 3]).reshape(pairs.shape)
    rows = get_row_indices(pairs)[:, None]
    columns = 2 * get_column_indices(pairs)[None, :]
    q_idx, kv_idx = (columns, rows) if is_transposed else (rows, columns)
    bit_index = get_dropout_bit_index(q_idx, kv_idx & 8) + columns // 16 % 4 * 4
    return gl.convert_layout(words, pairs.type.layout, assert_trivial=True), bit_index


@gluon.jit
def apply_dropout_to_pairs(pairs: gl.tensor, dropout_words: gl.tensor) -> gl.tensor:
    """Zero the dropped elements in the result of `pack_16bit_pairs`, for a tile with queries as rows."""
    words, bit_index = _broadcast_words_to_pairs(dropout_words, pairs, is_transposed=False)
    # Shift both bits of a pair to the top of their bytes, and expand each one to a 16-bit mask.
    return pairs & ~ptx.replicate_sign_bits(words << (7 - bit_index % 8), bit_index // 8 * 0x1111 + 0x2200)


@gluon.jit
def apply_dropout(tile: gl.tensor, dropout_words: gl.tensor, is_transposed: gl.constexpr) -> gl.tensor:
    """Zero the dropped elements of a float32 tile. The epilogue applies `params.dropout_scale`."""
    even, odd = deinterleave_columns(tile)
    words, bit_index = _broadcast_words_to_pairs(dropout_words, even, is_transposed)
    even = replace_where_set(even, words, 1 << bit_index, 0.0)
    odd = replace_where_set(odd, words, 1 << (bit_index + 16), 0.0)
    return interleave_columns(even, odd)
