"""The scheduling heuristics, and whether the shapes in the GPU tests still reach each of their code paths."""

import itertools

import pytest

pytest.importorskip("triton")

from backburn.attn.hopper.config import (
    SPARSE_SWIZZLE_SIZE,
    select_backward_passes,
    select_backward_schedule,
    select_config,
    select_dkv_part_stride,
    select_num_splits,
)
from backburn.masks.block_layout import MASK_BLOCK_SIZE
from backburn.runtime.tensor_utils import cdiv

H100_SM_COUNT = 132


def get_schedule(head_dim, *, batch_size, seqlen_q, seqlen_k, num_heads, num_kv_heads, **options):
    config = select_config(head_dim, head_dim)
    return select_backward_schedule(
        config,
        total_heads=batch_size * num_heads,
        gqa_group_size=num_heads // num_kv_heads,
        m_block_count=cdiv(seqlen_q, config.backward_block_m),
        n_block_count=cdiv(seqlen_k, MASK_BLOCK_SIZE),
        sm_count=H100_SM_COUNT,
        **options,
    )


@pytest.mark.parametrize("head_dim", [64, 128])
def test_large_batch_reuses_dq_accum_buffers(head_dim):
    schedule = get_schedule(head_dim, batch_size=64, seqlen_q=300, seqlen_k=300, num_heads=16, num_kv_heads=16)
    assert schedule.l2_swizzle_size <= schedule.dq_accum_buffer_count < schedule.batch_head_count


@pytest.mark.parametrize("head_dim", [64, 128])
def test_gqa_group_spans_several_multi_head_work_tiles(head_dim):
    schedule = get_schedule(head_dim, batch_size=48, seqlen_q=300, seqlen_k=300, num_heads=16, num_kv_heads=2)
    assert 1 < schedule.heads_per_work_tile < 8


@pytest.mark.parametrize("head_dim", [64, 128])
def test_short_queries_and_long_keys_split_the_dq_reduction(head_dim):
    schedule = get_schedule(head_dim, batch_size=2, seqlen_q=200, seqlen_k=9000, num_heads=4, num_kv_heads=2)
    assert schedule.log2_dq_splits > 0


@pytest.mark.parametrize("head_dim", [64, 128])
def test_causal_gqa_sweeps_twice_and_sums_parts_in_the_kernel(head_dim):
    shape = {"batch_size": 5, "seqlen_q": 1700, "seqlen_k": 1700, "num_heads": 16, "num_kv_heads": 2}
    schedule = get_schedule(head_dim, is_triangular=True, **shape)
    assert schedule.sweep_count == 2
    assert schedule.heads_per_work_tile < 8
    assert schedule.last_group_size < schedule.batch_head_count
    assert select_dkv_part_stride(5 * 2, cdiv(1700, MASK_BLOCK_SIZE), H100_SM_COUNT) == 10


@pytest.mark.parametrize(
    ("total_kv_heads", "n_block_count", "expected_stride"), [(4, 3, None), (12, 11, 12), (48, 16, 12), (8, 256, 1)]
)
def test_dkv_parts_are_a_work_tile_per_sm_apart(total_kv_heads, n_block_count, expected_stride):
    assert select_dkv_part_stride(total_kv_heads, n_block_count, H100_SM_COUNT) == expected_stride


@pytest.mark.parametrize(("is_sparse", "is_triangular"), [(False, False), (True, False), (False, True)])
def test_dq_accum_has_a_buffer_for_each_batch_head_of_a_swizzle_group(is_sparse, is_triangular):
    """With fewer buffers, the backward would deadlock."""
    for batch_size, seqlen, num_kv_heads in itertools.product([1, 3, 64], [100, 2048, 65536], [1, 5, 30]):
        shape = {"batch_size": batch_size, "seqlen_q": seqlen, "seqlen_k": seqlen, "num_kv_heads": num_kv_heads}
        schedule = get_schedule(128, num_heads=30, is_sparse=is_sparse, is_triangular=is_triangular, **shape)
        assert 1 <= schedule.last_group_size <= schedule.batch_head_count, shape
        max_swizzle_size = max(schedule.l2_swizzle_size, schedule.last_group_size)
        if is_sparse:  # the kernel can enlarge the groups
            max_swizzle_size = max(max_swizzle_size, min(2 * SPARSE_SWIZZLE_SIZE - 1, schedule.batch_head_count))
        assert schedule.dq_accum_buffer_count >= max_swizzle_size, shape


@pytest.mark.parametrize(
    ("work_tile_count", "seqlen_q", "seqlen_k", "expected_num_splits"),
    [(16, 200, 9000, 4), (16, 64, 65536, 8), (128, 128, 16384, 1), (64, 8192, 8192, 1)],
)
def test_split_kv_needs_short_queries_long_keys_and_idle_sms(work_tile_count, seqlen_q, seqlen_k, expected_num_splits):
    assert select_num_splits(work_tile_count, seqlen_q, seqlen_k, H100_SM_COUNT) == expected_num_splits


@pytest.mark.parametrize(
    ("head_dim", "head_dim_v", "has_softcap", "expected_pass_count"),
    [(192, 128, False, 2), (192, 128, True, 3), (256, 256, False, 3)],
)
def test_large_head_dim_passes_compute_each_gradient_once(head_dim, head_dim_v, has_softcap, expected_pass_count):
    passes = select_backward_passes(select_config(head_dim, head_dim_v), has_softcap)
    assert len(passes) == expected_pass_count
    assert [x.is_transposed for x in passes if x.computes_dq_or_dk] == [False, True]
    assert [x.is_transposed for x in passes if x.computes_dv] == [True]
