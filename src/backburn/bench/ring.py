"""The ring attention suites: every rank's computation on one GPU, with no communication, against a single call."""

import functools
from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from backburn.attn.args import AttentionOptions
from backburn.attn.interface import attention
from backburn.bench.attention_config import AttentionConfig, count_flops, make_inputs
from backburn.bench.case import BACKBURN, Case, Implementation, Workload
from backburn.parallel.ring_schedule import BlockPair, get_step_distances
from backburn.parallel.ring_step import RingBackward, RingForward
from backburn.parallel.validation import normalize_ring_call
from backburn.parallel.zigzag import concat_zigzag_shards, get_zigzag_shard
from backburn.random.seeds import resolve_seed

WORLD_SIZE = 8
SEQLEN = 131072
_CAUSAL_DENSITY = 0.5


class LocalRing:
    """Runs all ranks of `context_attention` in one process. `qkv` and `d_out` cover the whole sequence."""

    def __init__(
        self, world_size: int, qkv: Sequence[Tensor], d_out: Tensor, **options: Unpack[AttentionOptions]
    ) -> None:
        self.world_size = world_size
        self.q_shards, self.k_shards, self.v_shards, self.d_out_shards = (
            [get_zigzag_shard(x.detach(), world_size, rank) for rank in range(world_size)] for x in (*qkv, d_out)
        )
        call = normalize_ring_call(self.q_shards[0], self.k_shards[0], self.v_shards[0], world_size, options).call
        seed = resolve_seed(options.get("seed"), call.args.dropout_p, d_out.device)
        self.call = call._replace(args=call.args._replace(seed=seed))

    def _get_blocks(self, q_rank: int, distance: int) -> list[tuple[BlockPair, Tensor, Tensor]]:
        """Return the block pairs of `q_rank` at the ring step `distance`, each with its K and V."""
        kv_rank = (q_rank - distance) % self.world_size
        k, v = self.k_shards[kv_rank], self.v_shards[kv_rank]
        block_pairs = self.call.schedule.get_block_pairs(q_rank, kv_rank)
        return [(block_pair, k[:, block_pair.kv_slice], v[:, block_pair.kv_slice]) for block_pair in block_pairs]

    def _run_forward(self, rank: int) -> RingBackward:
        """Run the forward pass of `rank`, and return the initial state of its backward pass."""
        q, k, v = self.q_shards[rank], self.k_shards[rank], self.v_shards[rank]
        forward = RingForward(self.call, q, head_dim_v=v.shape[3])
        for distance in get_step_distances(self.call.schedule):
            for block_pair, k_block, v_block in self._get_blocks(rank, distance):
                forward.compute_block(block_pair, k_block, v_block)
        out = forward.out.to(q.dtype)
        return RingBackward(self.call, (q, k, v), out, forward.stats, self.d_out_shards[rank], d_lse=None)

    @torch.no_grad()
    def run_all_ranks(self) -> list[tuple[Tensor, ...]]:
        """Return each rank's shards of the output, dQ, dK and dV."""
        backwards = [self._run_forward(rank) for rank in range(self.world_size)]
        for distance in get_step_distances(self.call.schedule):
            for q_rank, backward in enumerate(backwards):
                kv_backward = backwards[(q_rank - distance) % self.world_size]
                for block_pair, k, v in self._get_blocks(q_rank, distance):
                    kv_backward.accumulate_kv_gradients(block_pair, *backward.compute_block(block_pair, k, v))
        return [(backward.out, *backward.get_gradients()) for backward in backwards]

    def compute_results(self) -> dict[str, Tensor]:
        """Return the output and the gradients of the whole sequence."""
        results = [concat_zigzag_shards(list(shards)) for shards in zip(*self.run_all_ranks(), strict=True)]
        return dict(zip(("out", "dq", "dk", "dv"), results, strict=True))

    @torch.no_grad()
    def run_one_rank(self, rank: int) -> tuple[Tensor, ...]:
        """Run all the computation of `rank`, and return dQ, dK and dV, of which only dQ is correct.

        In place of the partial dK and dV that other ranks would send, the rank accumulates its own K and V.
        """
        backward = self._run_forward(rank)
        for distance in get_step_distances(self.call.schedule):
            for block_pair, k, v in self._get_blocks(rank, distance):
                backward.compute_block(block_pair, k, v)
            sender_rank = (rank + distance) % self.world_size
            for block_pair, k, v in self._get_blocks(sender_rank, distance):
                backward.accumulate_kv_gradients(block_pair, k, v)
        return backward.get_gradients()


def _make_options(config: AttentionConfig) -> AttentionOptions:
    return {"causal": True, "dropout_p": config.dropout_p, "seed": 1}


def _run_single_call(qkv: Sequence[Tensor], d_out: Tensor, options: AttentionOptions) -> tuple[Tensor, ...]:
    q, k, v = qkv
    out = attention(q, k, v, **options)
    return out, *torch.autograd.grad(out, qkv, d_out)


def _assert_matches_single_call(name: str, actual: Tensor, expected: Tensor) -> None:
    """Compare one sequence chunk by chunk, because a causal mask makes its first rows far larger than the others."""
    chunk_count = 2 * WORLD_SIZE
    error_norms = (actual - expected).reshape(chunk_count, -1).float().norm(dim=1)
    expected_norms = expected.reshape(chunk_count, -1).float().norm(dim=1)
    error = (error_norms / expected_norms).max().item()
    if not error <= torch.finfo(actual.dtype).eps:
        raise AssertionError(f"{name} of ring attention differs from the single call: relative error {error:.2g}")


def prepare_ring(config: AttentionConfig) -> Workload:
    """Return all ranks of the ring, with one call on the whole sequence as the baseline."""
    inputs = make_inputs(config)
    options = _make_options(config)
    ring = LocalRing(WORLD_SIZE, inputs.qkv, inputs.d_out, **options)
    run_single_call = functools.partial(_run_single_call, inputs.qkv, inputs.d_out, options)

    def verify_results() -> None:
        for (name, actual), expected in zip(ring.compute_results().items(), run_single_call(), strict=True):
            _assert_matches_single_call(name, actual, expected.detach())

    implementations = {BACKBURN: Implementation(ring.run_all_ranks), "single call": Implementation(run_single_call)}
    return Workload(implementations, verify_results, count_flops(config, _CAUSAL_DENSITY))


def prepare_rank(config: AttentionConfig, rank: int) -> Workload:
    """Return one rank of the ring. The baseline is one call on `1 / WORLD_SIZE` of the heads, which has equal FLOPs.

    Those query heads must all belong to the first KV head.
    """
    inputs = make_inputs(config)
    options = _make_options(config)
    ring = LocalRing(WORLD_SIZE, inputs.qkv, inputs.d_out, **options)

    def copy_first_heads(x: Tensor, num_heads: int) -> Tensor:
        return x.detach()[:, :, :num_heads].contiguous()

    baseline_num_heads = config.num_heads // WORLD_SIZE
    q = copy_first_heads(inputs.q, baseline_num_heads).requires_grad_()
    k = copy_first_heads(inputs.k, num_heads=1).requires_grad_()
    v = copy_first_heads(inputs.v, num_heads=1).requires_grad_()
    d_out = copy_first_heads(inputs.d_out, baseline_num_heads)
    run_single_call = functools.partial(_run_single_call, (q, k, v), d_out, options)

    def verify_dq() -> None:
        actual_dq, _, _ = ring.run_one_rank(rank)
        _, expected_dq, _, _ = run_single_call()
        expected_shard = get_zigzag_shard(expected_dq, WORLD_SIZE, rank)
        _assert_matches_single_call("dq", actual_dq[:, :, :baseline_num_heads], expected_shard)

    implementations = {
        BACKBURN: Implementation(functools.partial(ring.run_one_rank, rank)),
        "an eighth": Implementation(run_single_call),
    }
    return Workload(implementations, verify_dq, count_flops(config, _CAUSAL_DENSITY) / WORLD_SIZE)


_CONFIG_WITHOUT_DROPOUT = AttentionConfig(1, SEQLEN, 16, 128, causal=True, dropout_p=0, num_kv_heads=4)
_CONFIG_WITH_DROPOUT = AttentionConfig(1, SEQLEN, 12, 128, causal=True, dropout_p=0.1, num_kv_heads=3)
CASES = [
    *(
        Case("ring", str(config), functools.partial(prepare_ring, config))
        for config in (_CONFIG_WITHOUT_DROPOUT, _CONFIG_WITH_DROPOUT)
    ),
    *(
        Case("ring-ranks", f"rank {rank}", functools.partial(prepare_rank, _CONFIG_WITHOUT_DROPOUT, rank))
        for rank in range(WORLD_SIZE)
    ),
]
