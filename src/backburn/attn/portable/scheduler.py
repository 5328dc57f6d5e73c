"""The static tile scheduler of the portable kernels, which assigns one block of rows to each program."""

import triton
import triton.language as tl

from backburn.attn.common.params import VarlenInfo
from backburn.attn.common.seqlen_info import count_blocks, locate_block
from backburn.primitives.tile_scheduler import swizzle_tile_index

L2_SWIZZLE_SIZE = tl.constexpr(4)  # the number of heads that run concurrently, whose tensors must fit in L2


@triton.jit
def get_work_tile(
    varlen: VarlenInfo,
    seqlen: tl.tensor,
    num_heads: tl.tensor,
    block_size: tl.constexpr,
    reverse_block_order: tl.constexpr,
) -> tl.tuple:
    """Return the `(batch, head, row_start)` of this program's block.

    The grid is one-dimensional, because the other dimensions are limited to 65,535. Under a causal mask, the last query
    blocks and the first key blocks have the longest main loops. The L2 swizzle starts those blocks of several heads
    first, so that none of them starts when the grid is almost finished.
    """
    block_count = count_blocks(varlen, seqlen, block_size)
    batch_head_count = tl.num_programs(0) // block_count
    batch_head_index, block_index = swizzle_tile_index(tl.program_id(0), batch_head_count, block_count, L2_SWIZZLE_SIZE)
    batch = batch_head_index // num_heads
    if reverse_block_order:
        block_index = block_count - 1 - block_index
    batch, row_start = locate_block(varlen, batch, block_index, block_size)
    return batch, batch_head_index % num_heads, row_start
