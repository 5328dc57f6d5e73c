"""Map the scores of a tile to their dropout bits. A tile must start at a multiple of 16 queries and of 16 keys.

Each 32-bit word covers two queries, 8 apart, by 16 keys. Score (i, j) of a tile belongs to the word at row
`i // 16 * 8 + i % 8` and column `j // 16`.
"""

import triton
import triton.language as tl

from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.params import KernelParams
from backburn.random import kernels as random_kernels


@triton.jit
def generate_dropout_bits(
    philox_state: tl.tuple, params: KernelParams, coord: TileCoord, word_rows: tl.tensor, word_columns: tl.tensor
) -> tl.tensor:
    """Return the words at `word_rows` and `word_columns` of the tile at `coord`. A set bit marks a dropped score."""
    word_rows = coord.q_start // 2 + word_rows
    word_columns = coord.kv_start // 16 + word_columns
    batch, head = coord.batch, coord.head
    if params.dropout_origin is not None:
        batch_offset, head_offset, row_offset, column_offset = params.dropout_origin
        batch = batch_offset + batch
        head = head_offset + head
        word_rows = row_offset + word_rows
        word_columns = column_offset + word_columns
    return random_kernels.generate_dropout_bits(
        philox_state, params.dropout_threshold, batch, head, word_rows, word_columns
    )


@triton.jit
def get_dropout_bit_index(q_idx: tl.tensor, kv_idx: tl.tensor) -> tl.tensor:
    """Return the index of a score's bit within its word."""
    return (kv_idx & 1) << 4 | (kv_idx & 6) << 1 | (q_idx & 8) >> 2 | (kv_idx & 8) >> 3
