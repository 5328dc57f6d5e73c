"""The L2 swizzle, which maps a linear tile index to a (batch, head) pair and a block of rows.

The pairs are scheduled in groups of `l2_swizzle_size`, which is small enough for a group's tensors to stay in the L2
cache. Within a group, the pair varies fastest and the block index slowest. A caller that numbers its blocks from the
longest main loop to the shortest therefore gets longest-processing-time (LPT) order in each group.
"""

import triton
import triton.language as tl


@triton.jit
def swizzle_tile_index(
    tile_index: tl.tensor, batch_head_count: tl.tensor, block_count: tl.tensor, l2_swizzle_size: tl.tensor
) -> tl.tuple:
    """Return the `(batch_head_index, block_index)` of `tile_index`, where each pair has `block_count` blocks.

    Past the last tile, `batch_head_index` is `batch_head_count`, which tells a persistent kernel to stop.
    """
    group_start = tile_index // (l2_swizzle_size * block_count) * l2_swizzle_size
    # The last group may be smaller. The lower bound avoids a division by zero past the last tile.
    group_size = tl.maximum(tl.minimum(l2_swizzle_size, batch_head_count - group_start), 1)
    index_in_group = tile_index - group_start * block_count
    is_valid = tile_index < batch_head_count * block_count
    batch_head_index = tl.where(is_valid, group_start + index_in_group % group_size, batch_head_count)
    return batch_head_index, index_in_group // group_size
