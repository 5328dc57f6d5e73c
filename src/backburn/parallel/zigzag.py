"""Zigzag (head-tail) sharding, which balances the work of causal attention across ranks.

A sequence is split into `2 * world_size` chunks. Rank `r` holds chunk `r` from the start and chunk `r` from the end.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def get_zigzag_chunks(rank: int, world_size: int) -> tuple[int, int]:
    """Return the indices of the head chunk and the tail chunk of `rank`."""
    return rank, 2 * world_size - 1 - rank


def get_zigzag_shard(x: Tensor, world_size: int, rank: int, dim: int = 1) -> Tensor:
    """Return the shard of `rank` from the global tensor `x`."""
    chunks = x.tensor_split(2 * world_size, dim)
    return torch.cat([chunks[index] for index in get_zigzag_chunks(rank, world_size)], dim)


def concat_zigzag_shards(shards: Sequence[Tensor], dim: int = 1) -> Tensor:
    """Return the global tensor from the shards of all ranks, in rank order."""
    head_chunks, tail_chunks = zip(*(shard.tensor_split(2, dim) for shard in shards), strict=True)
    return torch.cat([*head_chunks, *reversed(tail_chunks)], dim)
