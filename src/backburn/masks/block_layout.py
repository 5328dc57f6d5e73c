"""The layout of a mask's block metadata, which lets attention skip fully masked blocks of scores.

The score matrix is divided into mask blocks of 128 x 128. Where a dimension would have more than 1,024 blocks, they
grow along it by powers of two, so the metadata of one batch element and head takes about 8 MiB at most. A block is
*empty* if all its scores are masked, *partial* if some are, and *full* if none is.

The metadata holds one *block index list* for each row of blocks, followed by one for each column. The list for `count`
blocks is `count + 1` pairs of int16. Pair `n` holds:

- twice the number of non-empty blocks before block `n`, plus one if block `n` is non-empty;
- four times the index of the `n`th non-empty block, plus the flags of that block.

The first element converts a range of blocks into a range of the list in constant time, and the main loop then iterates
over the second. Metadata is *conservative* if it lists empty blocks or sets flags that a block does not need. That
gives the same results more slowly.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from backburn.masks.rules import MAX_POSITION, Rules
from backburn.runtime.tensor_utils import cdiv

MASK_BLOCK_SIZE = 128  # every attention tile size divides this
MAX_BLOCK_COUNT = 1024  # along each dimension

# The flags of a non-empty block.
BLOCK_PARTIAL = 1  # some of its scores are masked
BLOCK_SEGMENTED = 2  # some of its scores are masked by `Rules.segment_ids` and by no other rule


class BlockMask(NamedTuple):
    """A mask's rules with their block metadata. It applies to sequence lengths up to `seqlen_q` and `seqlen_k`."""

    rules: Rules
    block_metadata: Tensor  # int16 [B, H, size]; B may be 1 even if the rules have several batch elements
    seqlen_q: int | None  # None if the rules are the same for all queries; there is then one row of blocks
    seqlen_k: int


def get_block_count(seqlen: int | None) -> int:
    """Return the number of mask blocks along a dimension of length `seqlen`."""
    if seqlen is None:
        return 1
    return cast(int, torch.sym_min(cdiv(seqlen, MASK_BLOCK_SIZE), MAX_BLOCK_COUNT))


def get_log2_block_size(seqlen: int | None) -> int:
    """Return the log2 of the mask block size along a dimension of length `seqlen`."""
    min_block_size = MAX_POSITION if seqlen is None else max(MASK_BLOCK_SIZE, cdiv(seqlen, MAX_BLOCK_COUNT))
    return (min_block_size - 1).bit_length()


def get_metadata_size(seqlen_q: int | None, seqlen_k: int) -> int:
    """Return the number of int16 elements in the block metadata of one batch element and head."""
    row_count = get_block_count(seqlen_q)
    column_count = get_block_count(seqlen_k)
    pair_count = 2 * row_count * column_count + row_count + column_count
    return 2 * pair_count
