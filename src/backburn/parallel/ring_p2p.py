"""The point-to-point (P2P) communication of ring attention.

Keys and values go directly from their owner to each rank that needs them, and their gradients return directly. No rank
forwards data, so a fully masked step sends nothing, and gradients can be sent in the dtype of the inputs.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from backburn.parallel.consistency import Group
from backburn.parallel.ring_schedule import BlockPair, RingSchedule, get_covering_kv_slice, get_step_distances

type KVPair = tuple[Tensor, Tensor]  # keys and values, or their gradients


class _KVBlock(NamedTuple):
    """The keys and values of one block pair, or their gradients."""

    block_pair: BlockPair
    k: Tensor
    v: Tensor


class _TransferBatch:
    """Sends and receives that start together. Two peers must add their common transfers in the same order."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.p2p_ops: list[dist.P2POp] = []

    def add_send(self, kv: KVPair, destination_rank: int) -> None:
        for x in kv:
            self.p2p_ops.append(dist.P2POp(dist.isend, x.contiguous(), group=self.group, group_peer=destination_rank))

    def add_receive(self, local_kv: KVPair, kv_slice: slice, source_rank: int) -> KVPair:
        """Return the receive buffers, which have the shapes of `kv_slice` of `local_kv`."""
        k, v = (x.new_empty(x[:, kv_slice].shape) for x in local_kv)
        for x in (k, v):
            self.p2p_ops.append(dist.P2POp(dist.irecv, x, group=self.group, group_peer=source_rank))
        return k, v

    @contextlib.contextmanager
    def overlap_transfers(self) -> Iterator[None]:
        """Run the transfers concurrently with the block. With NCCL, the final wait blocks the stream, not the CPU."""
        requests = dist.batch_isend_irecv(self.p2p_ops) if self.p2p_ops else []
        try:
            yield
        finally:  # unfinished transfers would deadlock the group's next call
            for request in requests:
                request.wait()


def run_ring_steps(
    schedule: RingSchedule,
    group: Group,
    local_kv: KVPair,
    compute_block: Callable[[BlockPair, Tensor, Tensor], KVPair | None],
    accumulate_kv_gradients: Callable[[BlockPair, Tensor, Tensor], None] | None = None,
) -> None:
    """Call `compute_block(block_pair, k, v)` for each block pair of this rank.

    In the backward pass, `compute_block` returns the block's dK and dV, and the rank that owns the keys passes them to
    `accumulate_kv_gradients`. Each step overlaps its computation with two transfers: the keys and values of the next
    step, and the gradients of the previous step.
    """
    rank = dist.get_rank(group)

    def get_peer_ranks(distance: int) -> tuple[int, int]:
        """Return the rank whose keys this rank attends to, and the rank that attends to this rank's keys."""
        return (rank - distance) % schedule.world_size, (rank + distance) % schedule.world_size

    def exchange_kv(transfers: _TransferBatch, distance: int) -> list[_KVBlock]:
        """Add the transfers of keys and values for `distance`, and return the blocks that will be received."""
        kv_rank, q_rank = get_peer_ranks(distance)
        if peer_block_pairs := schedule.get_block_pairs(q_rank, rank):
            transfers.add_send(_slice_kv(local_kv, get_covering_kv_slice(peer_block_pairs)), q_rank)
        block_pairs = schedule.get_block_pairs(rank, kv_rank)
        if not block_pairs:
            return []
        received_slice = get_covering_kv_slice(block_pairs)
        received_kv = transfers.add_receive(local_kv, received_slice, kv_rank)
        return [_KVBlock(pair, *_slice_kv(received_kv, pair.kv_slice, received_slice.start)) for pair in block_pairs]

    def exchange_kv_gradients(transfers: _TransferBatch, distance: int, gradients: list[KVPair]) -> list[_KVBlock]:
        """Add the transfers of `gradients` to their owner, and return the gradients that will be received."""
        if distance == 0:
            block_pairs = schedule.get_block_pairs(rank, rank)
            return [_KVBlock(pair, dk, dv) for pair, (dk, dv) in zip(block_pairs, gradients, strict=True)]
        kv_rank, q_rank = get_peer_ranks(distance)
        for block_gradients in gradients:
            transfers.add_send(block_gradients, kv_rank)
        block_pairs = schedule.get_block_pairs(q_rank, rank)
        return [_KVBlock(pair, *transfers.add_receive(local_kv, pair.kv_slice, q_rank)) for pair in block_pairs]

    distances = get_step_distances(schedule)
    blocks = [_KVBlock(pair, *_slice_kv(local_kv, pair.kv_slice)) for pair in schedule.get_block_pairs(rank, rank)]
    kv_gradients: list[KVPair] = []
    # The extra iteration computes nothing, and only returns the gradients of the last step.
    for step in range(len(distances) + 1):
        transfers = _TransferBatch(group)
        next_blocks = exchange_kv(transfers, distances[step + 1]) if step + 1 < len(distances) else []
        received_gradients = []
        if accumulate_kv_gradients is not None and step > 0:
            received_gradients = exchange_kv_gradients(transfers, distances[step - 1], kv_gradients)
        with transfers.overlap_transfers():
            kv_gradients = [gradients for block in blocks if (gradients := compute_block(*block)) is not None]
            blocks = next_blocks
        if accumulate_kv_gradients is not None:
            for block in received_gradients:
                accumulate_kv_gradients(*block)


def _slice_kv(kv: KVPair, kv_slice: slice, buffer_start: int = 0) -> KVPair:
    """Return `kv_slice` of a shard from `kv`, which holds that shard from index `buffer_start`."""
    k, v = (x[:, kv_slice.start - buffer_start : kv_slice.stop - buffer_start] for x in kv)
    return k, v
