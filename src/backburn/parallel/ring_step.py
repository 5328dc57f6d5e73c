"""The computation of one rank in ring attention. The caller supplies each step's keys and values."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs
from backburn.attn.combine import CombineStats, accumulate_partial
from backburn.attn.shards import Shard, make_shard
from backburn.masks.slicing import MaskSlicer
from backburn.parallel.ring_schedule import BlockPair, RingSchedule
from backburn.runtime.backends import BackendName
from backburn.runtime.tensor_utils import get_accumulation_dtype


class RingCall(NamedTuple):
    """The validated arguments of `context_attention`, which are the same on all ranks."""

    schedule: RingSchedule
    args: AttentionArgs
    mask_slicer: MaskSlicer
    backend: BackendName | None
    batch_head_offset: tuple[int, int]  # the global indices of the first batch entry and the first head

    def make_block_shard(self, block_pair: BlockPair) -> Shard:
        """Return the attention call for `block_pair`. Only diagonal blocks get the sinks, so that they count once."""
        args = self.args if block_pair.is_diagonal else self.args._replace(sinks=None)
        positions = block_pair.q_positions, block_pair.kv_positions
        slice_mask = functools.partial(self.mask_slicer.slice_mask, *positions, forced_backend=self.backend)
        return make_shard(args, *positions, slice_mask, self.backend, self.batch_head_offset)


class RingForward:
    """Combines the blocks' partial outputs and softmax statistics in float32."""

    def __init__(self, call: RingCall, q: Tensor, head_dim_v: int) -> None:
        batch_size, seqlen, num_heads, _ = q.shape
        self.call = call
        self.q = q
        self.out = q.new_empty(batch_size, seqlen, num_heads, head_dim_v, dtype=get_accumulation_dtype(q))
        self.stats = self.out.new_empty(batch_size, num_heads, 2, seqlen)

    def compute_block(self, block_pair: BlockPair, k: Tensor, v: Tensor) -> None:
        q_slice = block_pair.q_slice
        partial_out, _, partial_stats = self.call.make_block_shard(block_pair).forward(self.q[:, q_slice], k, v)
        out = self.out[:, q_slice]
        stats = self.stats[..., q_slice]
        if block_pair.is_diagonal:
            # The accumulators are copies, because selective checkpointing may reuse the operator's outputs.
            out.copy_(partial_out)
            stats.copy_(partial_stats)
        else:
            combine_stats = CombineStats(stats, partial_stats, self.call.args.scale_log2)
            accumulate_partial(out, partial_out, self.call.backend, combine_stats)


class RingBackward:
    """Accumulates the gradients in float32. The partial gradients have the input dtype, which halves the transfers."""

    def __init__(
        self, call: RingCall, qkv: tuple[Tensor, ...], out: Tensor, stats: Tensor, d_out: Tensor, d_lse: Tensor | None
    ) -> None:
        self.call = call
        self.q, _, _ = qkv
        self.out = out
        self.stats = stats
        self.d_out = d_out
        self.d_lse = d_lse
        self.dq, self.dk, self.dv = (x.new_empty(x.shape, dtype=get_accumulation_dtype(x)) for x in qkv)
        self.d_sinks = None if call.args.sinks is None else torch.zeros_like(call.args.sinks)

    def compute_block(self, block_pair: BlockPair, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Accumulate the block's dQ, and return its dK and dV for the owner's `accumulate_kv_gradients`."""
        q_slice = block_pair.q_slice
        q, out, d_out = (x[:, q_slice] for x in (self.q, self.out, self.d_out))
        stats = self.stats[..., q_slice]
        d_lse = None if self.d_lse is None else self.d_lse[..., q_slice]
        partials = self.call.make_block_shard(block_pair).backward(q, k, v, out, stats, d_out, d_lse)
        self._accumulate_gradient(self.dq[:, q_slice], partials.q, block_pair)
        if self.d_sinks is not None and partials.sinks is not None:
            self.d_sinks += partials.sinks
        return partials.k, partials.v

    def accumulate_kv_gradients(self, block_pair: BlockPair, dk: Tensor, dv: Tensor) -> None:
        self._accumulate_gradient(self.dk[:, block_pair.kv_slice], dk, block_pair)
        self._accumulate_gradient(self.dv[:, block_pair.kv_slice], dv, block_pair)

    def get_gradients(self) -> tuple[Tensor, ...]:
        """Return dQ, dK and dV in the input dtype."""
        return tuple(x.to(self.q.dtype) for x in (self.dq, self.dk, self.dv))

    def _accumulate_gradient(self, accumulator: Tensor, partial: Tensor, block_pair: BlockPair) -> None:
        if block_pair.is_diagonal:  # the first write to these rows
            accumulator.copy_(partial)
        else:
            accumulate_partial(accumulator, partial, self.call.backend)
