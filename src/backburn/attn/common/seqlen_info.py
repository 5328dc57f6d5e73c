"""The offset and length of each sequence, in an ordinary batch or in a varlen one.

Varlen work is scheduled in padded blocks of `VARLEN_BLOCK` rows. The blocks of sequence `s` start at index
`cu_seqlens[s] // VARLEN_BLOCK + s`. That leaves enough blocks for each sequence, and needs no prefix sum over the block
counts of the earlier sequences. The remaining blocks are empty.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from backburn.attn.common.params import KernelParams, VarlenInfo
from backburn.masks.block_layout import MASK_BLOCK_SIZE

# Every kernel's block size must divide the mask's block size, so it divides this one too.
VARLEN_BLOCK = tl.constexpr(MASK_BLOCK_SIZE)


class SeqlenInfo(NamedTuple):
    """The queries or the keys of one sequence in a [B, S, H, D] tensor."""

    batch: tl.tensor  # the index along B, which is 0 in a varlen call
    offset: tl.tensor  # the first index along S
    seqlen: tl.tensor
    offset_padded: tl.tensor  # the first index in a workspace that consists of padded blocks


class RowIndices(NamedTuple):
    """Rows of one head. `indices` are relative to the start of the sequence."""

    sequence: SeqlenInfo
    head: tl.tensor
    indices: tl.tensor


@triton.jit
def _get_seqlen_info(varlen: VarlenInfo, seqlen: tl.tensor, batch: tl.tensor) -> SeqlenInfo:
    if varlen is None:
        return SeqlenInfo(batch, 0, seqlen, 0)
    else:
        offset = tl.load(varlen.cu_seqlens + batch)
        end = tl.load(varlen.cu_seqlens + batch + 1)
        return SeqlenInfo(0, offset, end - offset, (offset // VARLEN_BLOCK + batch) * VARLEN_BLOCK)


@triton.jit
def get_q_seqlen_info(params: KernelParams, batch: tl.tensor) -> SeqlenInfo:
    return _get_seqlen_info(params.varlen_q, params.seqlen_q, batch)


@triton.jit
def get_kv_seqlen_info(params: KernelParams, batch: tl.tensor) -> SeqlenInfo:
    return _get_seqlen_info(params.varlen_k, params.seqlen_k, batch)


@triton.jit
def count_blocks(varlen: VarlenInfo, seqlen: tl.tensor, block_size: tl.constexpr) -> tl.tensor:
    """Return the number of blocks of `block_size` rows per batch index. In a varlen call, it covers all sequences."""
    if varlen is None:
        return tl.cdiv(seqlen, block_size)
    else:
        return varlen.padded_block_count * (VARLEN_BLOCK // block_size)


@triton.jit
def locate_block(varlen: VarlenInfo, batch: tl.tensor, block_index: tl.tensor, block_size: tl.constexpr) -> tl.tuple:
    """Return the sequence index and the first row of a block. An empty block starts past the end of its sequence."""
    if varlen is None:
        return batch, block_index * block_size
    else:
        pointer = varlen.block_to_sequence + 2 * (block_index * block_size // VARLEN_BLOCK)
        return tl.load(pointer), tl.load(pointer + 1) + block_index * block_size % VARLEN_BLOCK
