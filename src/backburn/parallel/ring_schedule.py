"""The schedule of ring attention: which blocks of the score matrix each rank computes at each step.

The sequence has zigzag sharding. At the step with distance `d`, rank `r` attends to the keys of rank `r - d`. This
module only computes indices, and reads no tensor.
"""

import functools
from typing import NamedTuple

from backburn.attn.args import UNBOUNDED
from backburn.parallel.zigzag import get_zigzag_chunks


class BlockPair(NamedTuple):
    """A block of queries and a block of keys, which take one call of the attention operator."""

    q_slice: slice  # within the shard of the rank that owns the queries
    kv_slice: slice  # within the shard of the rank that owns the keys
    q_positions: range  # the sequence positions that the masks and dropout use
    kv_positions: range

    @property
    def is_diagonal(self) -> bool:
        """The diagonal blocks are computed first, and contain each query and each key of a rank exactly once."""
        return self.q_positions == self.kv_positions


class RingSchedule(NamedTuple):
    world_size: int
    chunk_size: int  # half of the sequence length on one rank
    window_left: int
    window_right: int
    depends_on_positions: bool  # whether there is a mask, ALiBi or dropout
    masked_chunk_pairs: frozenset[tuple[int, int]] = frozenset()  # the fully masked (query chunk, key chunk) pairs

    def get_chunk_positions(self, chunk_index: int) -> range:
        return range(chunk_index * self.chunk_size, (chunk_index + 1) * self.chunk_size)

    def get_block_pairs(self, q_rank: int, kv_rank: int) -> list[BlockPair]:
        """Return the blocks for the queries of `q_rank` and the keys of `kv_rank`, with the diagonal ones first."""
        is_full_or_causal = self.window_left == UNBOUNDED and self.window_right in (0, UNBOUNDED)
        if is_full_or_causal and not self.depends_on_positions:
            return [self._get_merged_block_pair(q_rank, kv_rank)]
        chunk_slices = self._get_chunk_slices()
        block_pairs = [
            BlockPair(q_slice, kv_slice, self.get_chunk_positions(q_chunk), self.get_chunk_positions(kv_chunk))
            for q_slice, q_chunk in zip(chunk_slices, get_zigzag_chunks(q_rank, self.world_size), strict=True)
            for kv_slice, kv_chunk in zip(chunk_slices, get_zigzag_chunks(kv_rank, self.world_size), strict=True)
            if q_chunk == kv_chunk or self._has_unmasked_scores(q_chunk, kv_chunk)
        ]
        return sorted(block_pairs, key=lambda block_pair: not block_pair.is_diagonal)

    def _get_chunk_slices(self) -> tuple[slice, slice]:
        """Return the slices of the head chunk and the tail chunk within a shard."""
        return slice(0, self.chunk_size), slice(self.chunk_size, 2 * self.chunk_size)

    def _has_unmasked_scores(self, q_chunk: int, kv_chunk: int) -> bool:
        min_distance = (abs(kv_chunk - q_chunk) - 1) * self.chunk_size + 1
        max_distance = self.window_right if kv_chunk > q_chunk else self.window_left
        return min_distance <= max_distance and (q_chunk, kv_chunk) not in self.masked_chunk_pairs

    def _get_merged_block_pair(self, q_rank: int, kv_rank: int) -> BlockPair:
        """Return one block for the whole step, which is valid if only the order of the positions matters.

        The two chunks of a rank are then treated as adjacent, and the positions only preserve that order.
        """
        shard_size = 2 * self.chunk_size
        whole_shard = slice(0, shard_size)
        if kv_rank == q_rank:
            return BlockPair(whole_shard, whole_shard, range(shard_size), range(shard_size))
        head_chunk, tail_chunk = self._get_chunk_slices()
        if self.window_right == UNBOUNDED:
            q_slice, kv_slice = whole_shard, whole_shard
        elif kv_rank < q_rank:
            q_slice, kv_slice = whole_shard, head_chunk
        else:
            q_slice, kv_slice = tail_chunk, whole_shard
        # The queries follow all keys, so that the causal mask leaves the whole block unmasked.
        kv_positions = range(kv_slice.stop)
        q_positions = range(kv_positions.stop, kv_positions.stop + q_slice.stop - q_slice.start)
        return BlockPair(q_slice, kv_slice, q_positions, kv_positions)


@functools.lru_cache(maxsize=64)
def get_step_distances(schedule: RingSchedule) -> list[int]:
    """Return the distances at which any rank has a block to compute, in ascending order from 0."""
    ranks = range(schedule.world_size)
    return [
        distance
        for distance in ranks
        if any(schedule.get_block_pairs(rank, (rank - distance) % schedule.world_size) for rank in ranks)
    ]


def get_covering_kv_slice(block_pairs: list[BlockPair]) -> slice:
    """Return the slice of its keys that the owner must send for `block_pairs`."""
    start = min(block_pair.kv_slice.start for block_pair in block_pairs)
    stop = max(block_pair.kv_slice.stop for block_pair in block_pairs)
    return slice(start, stop)
