"""Tile sizes, pipeline depths and scheduler parameters, as pure functions of the shapes.

The constants were tuned on an H100. `block_m` counts queries and `block_n` counts keys in every kernel.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from backburn.masks.block_layout import MASK_BLOCK_SIZE
from backburn.runtime.launch import KernelConfig
from backburn.runtime.tensor_utils import cdiv

# Out of the 50 MB of L2, the budgets for the Q, dO and dQ accumulator that the backward reads repeatedly.
_SWIZZLE_GROUP_BYTES = 13e6  # the target for one swizzle group
_MAX_CACHED_BYTES = 18e6  # above this size, the tensors that stream through L2 evict them
# With a mask or varlen, work tiles can be short. A swizzle group then grows to about this many batch-heads, ...
SPARSE_SWIZZLE_SIZE = 8
# ... as long as one work tile from each of them adds up to at most this many main-loop iterations.
MAX_ITERATIONS_IN_L2 = 360
_MIN_KEYS_PER_SPLIT = 2048  # a shorter KV split saves less time than the combine kernel takes
_MAX_SMALL_HEAD_DIM = 128


@dataclass(frozen=True)
class ForwardStages:
    """The stage counts of the forward's pipelines."""

    q: int
    k: int
    v: int
    bias: int = 0


@dataclass(frozen=True)
class BackwardStages:
    """The stage counts of the backward's pipelines."""

    v: int  # with two stages, the next work tile's V loads while the epilogue stages dK and dV in the other one
    d_out: int = 2
    d_scores: int = 2


class _WarpSpecializedConfig(KernelConfig):
    def get_compiler_options(self) -> dict[str, int]:
        # Each of three warpgroups starts with a third of the registers. `gl.warp_specialize` then reallocates them.
        return {"num_warps": 4, "maxnreg": 168}


@dataclass(frozen=True)
class HopperConfig(_WarpSpecializedConfig):
    """The head dimensions themselves are run-time values, because TMA zero-fills every row to the padded size."""

    head_dim_padded: int
    head_dim_v_padded: int
    mma_k: int  # the K extent of the QK GEMM, which can skip a part of the padding
    forward_block_n: int
    forward_stages: ForwardStages
    backward_block_m: int = 64
    backward_stages: BackwardStages | None = None  # None for a large head dimension, which uses `BackwardPassConfig`
    forward_prefetches: bool = False  # see `run_forward_mainloop`; it needs free registers and four stages of K and V

    @property
    def is_large_head_dim(self) -> bool:
        return self.backward_stages is None


@dataclass(frozen=True)
class BackwardPassConfig(_WarpSpecializedConfig):
    """One launch of `large_head_dim_backward_kernel`."""

    is_transposed: bool  # whether K and V are resident and the tile holds S^T; otherwise Q and dO are resident
    computes_dq_or_dk: bool  # dK if `is_transposed`, otherwise dQ
    computes_dv: bool
    mma_k: int
    qk_operand_stages: int  # of the streamed Q or K
    dp_operand_stages: int  # of the streamed dO or V


# The key is (head_dim_padded, bytes per bias element). Bias tiles take shared memory from the other pipelines.
_STAGES = {
    (64, 0): (ForwardStages(q=2, k=4, v=4), BackwardStages(v=2)),
    (64, 2): (ForwardStages(q=2, k=3, v=3, bias=2), BackwardStages(v=2, d_scores=1)),
    (64, 4): (ForwardStages(q=2, k=3, v=3, bias=1), BackwardStages(v=1, d_out=1, d_scores=1)),
    (128, 0): (ForwardStages(q=2, k=2, v=2), BackwardStages(v=1)),
    (128, 2): (ForwardStages(q=1, k=2, v=2, bias=1), BackwardStages(v=1)),
    (128, 4): (ForwardStages(q=1, k=2, v=1, bias=1), BackwardStages(v=1, d_scores=1)),
}
# The key is (head_dim_padded, head_dim_v_padded).
_LARGE_HEAD_DIM_STAGES = {
    (256, 128): ForwardStages(q=1, k=3, v=3),
    (256, 256): ForwardStages(q=1, k=3, v=2),
    (128, 256): ForwardStages(q=2, k=3, v=3),
}


@functools.cache
def select_config(head_dim: int, head_dim_v: int, bias_itemsize: int = 0) -> HopperConfig:
    """Return the compile-time configuration. `bias_itemsize` is 0 without a bias."""
    if max(head_dim, head_dim_v) > _MAX_SMALL_HEAD_DIM:
        head_dim_padded = 128 if head_dim <= 128 else 256
        head_dim_v_padded = 128 if head_dim_v <= 128 else 256
        return HopperConfig(
            head_dim_padded,
            head_dim_v_padded,
            mma_k=192 if 128 < head_dim <= 192 else head_dim_padded,
            forward_block_n=MASK_BLOCK_SIZE // 2,
            forward_stages=_LARGE_HEAD_DIM_STAGES[head_dim_padded, head_dim_v_padded],
        )
    head_dim_padded = 64 if max(head_dim, head_dim_v) <= 64 else 128
    forward_stages, backward_stages = _STAGES[head_dim_padded, bias_itemsize]
    return HopperConfig(
        head_dim_padded,
        head_dim_v_padded=head_dim_padded,
        mma_k=head_dim_padded,
        forward_block_n=MASK_BLOCK_SIZE,
        forward_stages=forward_stages,
        backward_block_m=2 * 64 * 64 // head_dim_padded,  # a dQ tile is one 64 x 64 subtile for each MMA warpgroup
        backward_stages=backward_stages,
        forward_prefetches=min(forward_stages.k, forward_stages.v) >= 4,
    )


@functools.cache
def select_backward_passes(config: HopperConfig, has_softcap: bool) -> tuple[BackwardPassConfig, ...]:
    """Return the passes of the backward for a large head dimension: dQ, then dK and dV.

    dK and dV share a pass, and so compute the scores once, if both fit in a warpgroup's registers. A softcap needs
    registers for one more tile.
    """
    # If all four operands have 256 columns, a second stage of the dP operand does not fit in shared memory.
    dp_operand_stages = 1 if config.head_dim_padded == config.head_dim_v_padded == 256 else 2
    dq_pass = BackwardPassConfig(
        is_transposed=False,
        computes_dq_or_dk=True,
        computes_dv=False,
        mma_k=config.mma_k,
        qk_operand_stages=2,
        dp_operand_stages=dp_operand_stages,
    )
    dk_pass = replace(dq_pass, is_transposed=True)
    if config.mma_k == 192 and config.head_dim_v_padded == 128 and not has_softcap:
        return dq_pass, replace(dk_pass, computes_dv=True)
    dv_pass = replace(dk_pass, computes_dq_or_dk=False, computes_dv=True, dp_operand_stages=2)
    return dq_pass, dk_pass, dv_pass


def _balance_swizzle_size(batch_head_count: int, min_swizzle_size: float) -> int:
    """Return a swizzle size near `min_swizzle_size` that divides `batch_head_count` into groups of similar size."""
    group_count = max(1, int(batch_head_count / min_swizzle_size))
    return cdiv(batch_head_count, group_count)


def select_l2_swizzle_size(batch_head_count: int, block_count: int, sm_count: int, is_sparse: bool = False) -> int:
    """Return the batch-heads per swizzle group for a kernel with no dQ reduction.

    A larger group would not fit in L2. In a smaller one, the short work tiles could not balance the long ones.
    """
    min_swizzle_size = 1.5 * sm_count / block_count
    if is_sparse:
        min_swizzle_size = max(min_swizzle_size, SPARSE_SWIZZLE_SIZE)
    return _balance_swizzle_size(batch_head_count, min_swizzle_size)


def select_last_group_size(batch_head_count: int, block_count: int, sm_count: int, l2_swizzle_size: int) -> int:
    """Return the batch-heads of the last swizzle group, for a kernel with no dQ reduction.

    The kernel is balanced if that group has as much work for each SM as its longest causal work tile.
    """
    return min(batch_head_count, max(l2_swizzle_size, round(2 * sm_count / block_count)))


def select_num_splits(work_tile_count: int, seqlen_q: int, seqlen_k: int, sm_count: int) -> int:
    """Return the split-KV factor that lets a forward with few work tiles occupy all SMs.

    A split has at least `seqlen_q` keys. Self-attention is therefore never split, and its output does not depend on
    the batch size.
    """
    return max(1, min(sm_count // work_tile_count, seqlen_k // max(seqlen_q, _MIN_KEYS_PER_SPLIT)))


def _get_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def select_large_head_dim_heads_per_work_tile(
    total_heads: int, gqa_group_size: int, n_block_count: int, sm_count: int
) -> int:
    """Return how many query heads of a GQA group one work tile of a dK or dV pass accumulates.

    This is the largest count that leaves each SM three work tiles for load balancing.
    """
    head_counts = _get_divisors(gqa_group_size)
    return max((count for count in head_counts if total_heads // count * n_block_count >= 3 * sm_count), default=1)


def select_dkv_part_stride(total_kv_heads: int, n_block_count: int, sm_count: int) -> int | None:
    """Return `DkvWorkspace.part_stride`, or None if a separate kernel should sum the parts of dK and dV.

    `total_kv_heads` is batch_size * num_kv_heads. With a work tile for each SM between two parts, the last part seldom
    waits for the others. If there are too few work tiles for that, the separate kernel is faster.
    """
    return next((stride for stride in _get_divisors(total_kv_heads) if stride * n_block_count >= sm_count), None)


class BackwardSchedule(NamedTuple):
    """How `backward_kernel` divides its work."""

    heads_per_work_tile: int  # the query heads of one GQA group whose dK and dV a work tile accumulates
    batch_head_count: int  # batch_size * num_heads // heads_per_work_tile
    sweep_count: int  # 2 if a work tile sweeps the query blocks once for each half of its heads, and otherwise 1
    l2_swizzle_size: int
    last_group_size: int
    dq_accum_buffer_count: int  # the batch-heads that the float32 dQ accumulator holds at a time
    log2_dq_splits: int  # each dQ tile is reduced in 2 ** log2_dq_splits independent splits


@functools.lru_cache(maxsize=256)
def select_backward_schedule(
    config: HopperConfig,
    total_heads: int,
    gqa_group_size: int,
    m_block_count: int,
    n_block_count: int,
    sm_count: int,
    is_sparse: bool = False,
    is_triangular: bool = False,
) -> BackwardSchedule:
    """`total_heads` is batch_size * num_heads. `is_sparse` is True with a block mask or varlen.

    `is_triangular` is True for causal self-attention with no other mask.
    """
    # Q and dO take 2 bytes per element, and the dQ accumulator takes 4.
    bytes_per_head = m_block_count * config.backward_block_m * config.head_dim_padded * 8
    n_blocks_per_sm = total_heads * n_block_count / sm_count

    def count_sweeps(head_count: int) -> int:
        return 2 if is_triangular and head_count % 2 == 0 else 1

    def estimate_overhead(head_count: int) -> float:
        """Return the overhead per SM, in main-loop iterations, if a work tile has `head_count` query heads."""
        epilogue_cost = 3 * n_blocks_per_sm / head_count  # storing and summing the partial dK and dV
        tail_cost = 0.6 * head_count * m_block_count  # idle SMs while the last work tiles finish
        if is_triangular:  # the last swizzle group balances the SMs, unless one work tile exceeds an SM's share
            tail_cost = max(tail_cost / 2, (head_count - n_blocks_per_sm / 2) * m_block_count)
        heads_in_flight = min(total_heads, head_count * sm_count / n_block_count)
        exceeds_l2 = head_count > count_sweeps(head_count) and heads_in_flight * bytes_per_head > _MAX_CACHED_BYTES
        l2_miss_cost = 0.3 * m_block_count * n_blocks_per_sm if exceeds_l2 else 0.0
        return epilogue_cost + tail_cost + l2_miss_cost

    heads_per_work_tile = min(_get_divisors(gqa_group_size), key=estimate_overhead)
    batch_head_count = total_heads // heads_per_work_tile

    # Groups are as large as L2 allows. That spreads the tile indices of one batch-head apart, so that its work tiles
    # wait less on each other's dQ semaphores. Causal work tiles start on different query blocks, and need that less.
    group_bytes = _SWIZZLE_GROUP_BYTES / 2 if is_triangular else _SWIZZLE_GROUP_BYTES
    swizzle_size = _balance_swizzle_size(batch_head_count, group_bytes / (heads_per_work_tile * bytes_per_head))

    last_group_size = (batch_head_count - 1) % swizzle_size + 1
    if is_triangular:
        # Two work tiles for each SM balance the load. With several heads in each, that many would not fit in L2.
        work_tile_count = (2 if heads_per_work_tile == 1 else 1.25) * sm_count
        last_group_size = min(batch_head_count, max(swizzle_size, round(work_tile_count / n_block_count)))

    # With fewer buffers, work tiles would wait for one to become free. With fewer than one for each batch-head of a
    # swizzle group, they would deadlock. `adapt_l2_swizzle` can grow a sparse group to 2 * SPARSE_SWIZZLE_SIZE - 1.
    buffer_count = max(3 * swizzle_size, 3 * cdiv(sm_count, n_block_count), last_group_size)
    if is_sparse:
        buffer_count = max(buffer_count, 2 * SPARSE_SWIZZLE_SIZE)

    # An ordered dQ update takes longer than an iteration, so all SMs stay busy only with two dQ tiles for each SM.
    # A reduction over few KV blocks is not split, because summing the splits takes two more launches.
    dq_tile_count = batch_head_count * (heads_per_work_tile * m_block_count + 1)
    max_dq_splits = max(1, min(2 * sm_count // dq_tile_count, n_block_count // 16))

    return BackwardSchedule(
        heads_per_work_tile,
        batch_head_count,
        sweep_count=count_sweeps(heads_per_work_tile),
        l2_swizzle_size=swizzle_size,
        last_group_size=last_group_size,
        dq_accum_buffer_count=min(batch_head_count, buffer_count),
        log2_dq_splits=max_dq_splits.bit_length() - 1,
    )
