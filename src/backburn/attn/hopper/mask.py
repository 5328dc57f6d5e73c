"""Masking of the tiles that the causal mask, the sliding window or a block mask covers in part.

A mask is evaluated as int32 words, each with one key and up to 32 queries. The words are then rearranged so that each
thread has one word for each of its two accumulator rows, with the bits of its own elements at indices that are known at
compile time. Applying the mask then takes about one instruction per element. A set bit masks its element.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.params import KernelParams
from backburn.attn.common.window import WindowBounds, needs_window_mask
from backburn.masks.kernels.evaluate import BLOCK_PARTIAL, BLOCK_SEGMENTED, apply_block_mask, make_interval_bits
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.wgmma import WGMMA_M, exchange_bits, get_column_indices
from backburn.primitives.online_softmax import NEG_INF
from backburn.primitives.ptx import replace_where_set

# A mask flag beside BLOCK_PARTIAL and BLOCK_SEGMENTED: the window or the end of the sequence masks a part of the tile.
WINDOW_PARTIAL = gl.constexpr(4)


@gluon.jit
def get_mask_flags(
    block_flags: gl.tensor,
    window: WindowBounds,
    coord: TileCoord,
    params: KernelParams,
    block_m: gl.constexpr,
    block_n: gl.constexpr,
) -> gl.tensor:
    """Add WINDOW_PARTIAL to the flags of a tile's mask block. The result is 0 if the tile needs no masking."""
    is_partial = needs_window_mask(window, coord.q_start, coord.kv_start, params, block_m, block_n)
    return block_flags | gl.where(is_partial, WINDOW_PARTIAL, 0)


@gluon.jit
def _evaluate_mask(
    window: WindowBounds,
    coord: TileCoord,
    mask_flags: gl.tensor,
    q_offsets: gl.tensor,
    kv_offsets: gl.tensor,
    params: KernelParams,
    query_count: gl.constexpr,
) -> gl.tensor:
    """Return a word for each key at `kv_offsets` in the tile, with a bit for `query_count` queries from `q_offsets`."""
    q_start = coord.q_start + q_offsets
    kv_idx = coord.kv_start + kv_offsets
    unmasked_start = kv_idx - window.max_diagonal
    unmasked_stop = gl.minimum(kv_idx - window.min_diagonal + 1, window.row_count)
    unmasked = make_interval_bits(unmasked_start, unmasked_stop, q_start)
    unmasked = gl.where(kv_idx < window.column_count, unmasked, 0)
    if params.mask.block_metadata is not None:  # noqa: SIM102 (this condition is evaluated at compile time)
        if mask_flags & (BLOCK_PARTIAL | BLOCK_SEGMENTED) != 0:
            unmasked = apply_block_mask(
                unmasked, params.mask, mask_flags, coord.batch, coord.head, q_start, kv_idx, query_count
            )
    return ~unmasked


@gluon.constexpr_function
def _get_quad_layout(word_count: int) -> gl.DistributedLinearLayout:
    """Return the layout of a [row, lane within the quad, word] tensor that matches the accumulator layout."""
    register_bases = [[8, 0, 0], *([0, 0, 1 << bit] for bit in range(word_count.bit_length() - 1))]
    lane_bases = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    warp_bases = [[16, 0, 0], [32, 0, 0]]
    return gl.DistributedLinearLayout(register_bases, lane_bases, warp_bases, [], [64, 4, word_count])


@gluon.jit
def _compute_query_row_words(
    window: WindowBounds, coord: TileCoord, mask_flags: gl.tensor, params: KernelParams
) -> gl.tensor:
    """Return the [row, lane within the quad] mask words of a tile with queries as rows.

    Each lane evaluates four keys for the 16 queries of its warp. Groups of eight lanes then transpose those bits.
    """
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [8, 4, 1], [4, 1, 1], [2, 1, 0])
    quad = ptx.prevent_hoisting(gl.arange(0, 32, gl.SliceLayout(1, gl.SliceLayout(2, layout))))[:, None]
    lane = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    byte = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    kv_offsets = (quad & 1 | lane << 1 | (quad & 6) << 2)[:, :, None] + 32 * byte
    q_offsets = (quad // 8 * 16)[:, :, None]
    key_words = _evaluate_mask(window, coord, mask_flags, q_offsets, kv_offsets, params, query_count=16)
    top_words = gl.sum((key_words & 255) << 8 * byte, 2)  # for the warp's rows 0 to 7
    bottom_words = gl.sum((key_words >> 8 & 255) << 8 * byte, 2)  # for its rows 8 to 15
    for bit in gl.static_range(3):
        top_words = exchange_bits(top_words, quad & 1 << bit != 0, lane_mask=4 << bit, bit_distance=1 << bit)
        bottom_words = exchange_bits(bottom_words, quad & 1 << bit != 0, lane_mask=4 << bit, bit_distance=1 << bit)
    return gl.join(top_words, bottom_words).reshape([4, 8, 4, 2]).permute([0, 3, 1, 2]).reshape([WGMMA_M, 4])


@gluon.jit
def _compute_key_words(
    window: WindowBounds,
    coord: TileCoord,
    mask_flags: gl.tensor,
    params: KernelParams,
    words_per_key: gl.constexpr,
    layout: gl.constexpr,
) -> gl.tensor:
    """Return the [key, word] mask words of 64 keys, with 32 queries in each word."""
    q_offsets = 32 * gl.arange(0, words_per_key, gl.SliceLayout(0, layout))
    kv_offsets = ptx.prevent_hoisting(gl.arange(0, WGMMA_M, gl.SliceLayout(1, layout)))
    return _evaluate_mask(window, coord, mask_flags, q_offsets[None, :], kv_offsets[:, None], params, query_count=32)


@gluon.jit
def _extract_lane_bits(key_words: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Convert [key, word] mask words to [key, lane within the quad] mask words for a transposed tile.

    A lane needs two bits of each byte, so its bits from up to four words fit in one.
    """
    lane = ptx.prevent_hoisting(gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, layout))))[None, :][:, :, None]
    word_index = gl.arange(0, key_words.shape[1], gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    return gl.sum((key_words[:, None, :] >> 2 * lane & 0x03030303) << 2 * word_index, 2)


@gluon.jit
def compute_mask_words(
    window: WindowBounds, coord: TileCoord, mask_flags: gl.tensor, params: KernelParams, is_transposed: gl.constexpr
) -> gl.tensor:
    """Return the words for `apply_mask`.

    The tile has 64 queries by up to 128 keys or, if `is_transposed`, 64 keys by 64 queries.
    """
    mask_words = gl.zeros([WGMMA_M, 4], gl.int32, gl.SliceLayout(2, _get_quad_layout(1)))
    if mask_flags != 0:
        if is_transposed:
            layout: gl.constexpr = _get_quad_layout(2)
            key_words = _compute_key_words(window, coord, mask_flags, params, 2, gl.SliceLayout(1, layout))
            lane_words = _extract_lane_bits(key_words, layout)
        else:
            lane_words = _compute_query_row_words(window, coord, mask_flags, params)
        mask_words = gl.convert_layout(lane_words, mask_words.type.layout, assert_trivial=True)
    return mask_words


@gluon.jit
def store_mask_words(
    buffer: gl.shared_memory_descriptor,
    window: WindowBounds,
    coord: TileCoord,
    mask_flags: gl.tensor,
    params: KernelParams,
) -> None:
    """With one warp, evaluate the mask for 64 keys and store it in `buffer` for `load_mask_words`."""
    words_per_key: gl.constexpr = buffer.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, words_per_key], [32, 1], [1, 1], [1, 0])
    buffer.store(_compute_key_words(window, coord, mask_flags, params, words_per_key, layout))


@gluon.jit
def load_mask_words(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    """Return the words for `apply_mask` on a transposed tile, from a buffer that `store_mask_words` filled."""
    layout: gl.constexpr = _get_quad_layout(buffer.shape[1])
    return _extract_lane_bits(buffer.load(gl.SliceLayout(1, layout)), layout)


@gluon.jit
def _broadcast_to_tile(mask_words: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """Return the word for each element of `tile`, from [row, lane within the quad] words. This moves no data."""
    per_lane = tile.reshape([WGMMA_M, tile.shape[1] // 8, 4, 2])
    layout: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, per_lane.type.layout))
    words = gl.convert_layout(mask_words, layout, assert_trivial=True)
    words = words[:, None, :][:, :, :, None].broadcast_to(per_lane.shape).reshape(tile.shape)
    return gl.convert_layout(words, tile.type.layout, assert_trivial=True)


@gluon.jit
def apply_mask(scores: gl.tensor, mask_words: gl.tensor, is_transposed: gl.constexpr) -> gl.tensor:
    """Return `scores` with -inf in the masked elements."""
    columns = get_column_indices(scores)
    mask_words = ptx.prevent_hoisting(mask_words)
    # The index of each column's bit, as `_extract_lane_bits` or `_compute_query_row_words` arranged it.
    bit_index = columns & 0b11001 | columns >> 5 << 1 if is_transposed else columns >> 3 << 1 | columns & 1
    return replace_where_set(scores, _broadcast_to_tile(mask_words, scores), 1 << bit_index[None, :], NEG_INF)
