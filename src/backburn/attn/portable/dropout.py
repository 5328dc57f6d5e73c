"""Apply dropout to a tile whose register layout Triton chooses.

The result is correct in any layout, and the code is tuned for the accumulator layout of NVIDIA's tensor cores. There,
each thread generates one word for every 32 scores that it holds. After a few warp shuffles, that word contains the
bits of exactly those scores, at bit indices that are known at compile time.
"""

import triton
import triton.language as tl

from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.dropout import generate_dropout_bits, get_dropout_bit_index
from backburn.attn.common.params import KernelParams
from backburn.attn.common.softmax import compute_d_scores
from backburn.primitives.ptx import replace_where_set


@triton.jit
def _exchange_bits(words: tl.tensor, lanes: tl.tensor, lane_mask: tl.constexpr, field_width: tl.constexpr) -> tl.tensor:
    """Exchange fields of `field_width` bits between the lanes `i` and `i ^ lane_mask`.

    The lower lane receives the even fields of both words, and the higher lane receives the odd fields.
    """
    even_fields: tl.constexpr = (2**32 - 1) // (2**field_width + 1)
    peer_words = tl.gather(words, (lanes ^ lane_mask).broadcast_to(words.shape), 2)
    lower_words = words & even_fields | peer_words << field_width & ~even_fields
    higher_words = words & ~even_fields | peer_words >> field_width & even_fields
    return tl.where(lanes & lane_mask == 0, lower_words, higher_words)


@triton.jit
def _generate_tile_bits(
    philox_state: tl.tuple, coord: TileCoord, params: KernelParams, shape: tl.constexpr, is_transposed: tl.constexpr
) -> tl.tuple:
    """Return, for each score of a tile of `shape`, its dropout word and a mask of its bit in that word.

    The 32 lanes of a warp generate the words of a group of 16 rows by 64 columns. In a generated word, the index of a
    nibble is given by the low three bits of the key index. After the exchanges, the lane implies those bits, and the
    index of the nibble is given by bits 0, 4 and 5 of the column.
    """
    row_group_count: tl.constexpr = shape[0] // 16
    column_group_count: tl.constexpr = (shape[1] + 63) // 64
    # Both indices are in units of 16 scores.
    row_blocks = tl.arange(0, row_group_count)[:, None, None]
    column_blocks = 4 * tl.arange(0, column_group_count)[None, :, None]
    lanes = tl.arange(0, 32)[None, None, :]
    rows = tl.arange(0, shape[0])[:, None]
    columns = tl.arange(0, shape[1])[None, :]
    if is_transposed:
        word_rows = 8 * (column_blocks + lanes // 8) + lanes % 4 * 2 + lanes // 4 % 2
        words = generate_dropout_bits(philox_state, params, coord, word_rows, row_blocks)
        words = _exchange_bits(words, lanes, lane_mask=4, field_width=16)
        words = _exchange_bits(words, lanes, lane_mask=8, field_width=4)
        words = _exchange_bits(words, lanes, lane_mask=16, field_width=8)
        q_idx, kv_idx = columns, rows
    else:
        word_rows = 8 * row_blocks + lanes // 4
        words = generate_dropout_bits(philox_state, params, coord, word_rows, column_blocks + lanes % 4)
        words = _exchange_bits(words, lanes, lane_mask=1, field_width=4)
        words = _exchange_bits(words, lanes, lane_mask=2, field_width=8)
        q_idx, kv_idx = rows, columns
    # Broadcast each lane's word to the scores that the lane holds in the accumulator layout.
    words = words.reshape(row_group_count, column_group_count, 8, 4).permute(0, 2, 1, 3)
    words = words.reshape(row_group_count, 1, 8, column_group_count, 1, 4, 1)
    words = words.broadcast_to(row_group_count, 2, 8, column_group_count, shape[1] // column_group_count // 8, 4, 2)
    words = words.reshape(shape[0], shape[1])
    return words, 1 << get_dropout_bit_index(q_idx, kv_idx & 8 | columns & 1 | (columns & 48) >> 3)


@triton.jit
def apply_dropout(
    tile: tl.tensor,
    philox_state: tl.tuple,
    coord: TileCoord,
    params: KernelParams,
    is_transposed: tl.constexpr,
    replacement: tl.tensor = 0.0,
) -> tl.tensor:
    """Replace the dropped elements of the float32 `tile` by `replacement`. The kept elements are not scaled."""
    if params.seed is not None:
        words, bit_masks = _generate_tile_bits(philox_state, coord, params, tile.shape, is_transposed)
        # ptxas tests seven bits with one R2P instruction if they are used consecutively. So the even columns, whose
        # bits are in the low half of the word, are processed before the odd columns.
        tile = replace_where_set(tile, words, bit_masks & 0xFFFF, replacement)
        tile = replace_where_set(tile, words, bit_masks & ~0xFFFF, replacement)
    return tile


@triton.jit
def compute_d_scores_with_dropout(
    probs: tl.tensor,
    d_probs: tl.tensor,
    delta: tl.tensor,
    philox_state: tl.tuple,
    coord: TileCoord,
    params: KernelParams,
) -> tl.tensor:
    """Return `compute_d_scores` without forming the dropped probabilities. Dropout then only predicates one FMA."""
    if params.seed is None:
        return compute_d_scores(probs, probs, d_probs, delta, params)
    else:
        d_scores_if_dropped = probs * -delta
        d_scores_if_kept = tl.fma(probs, d_probs, d_scores_if_dropped)
        return apply_dropout(
            d_scores_if_kept, philox_state, coord, params, is_transposed=False, replacement=d_scores_if_dropped
        )
