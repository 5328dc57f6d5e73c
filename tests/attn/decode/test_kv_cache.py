"""`attention_with_kv_cache`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE, mark_slow
from tests.utils.inputs import randn
from tests.utils.kv_caches import assert_cache_attention_close, make_cache, make_sequences

pytestmark = pytest.mark.usefixtures("layer_backend")


def run_attention(q, cache, **options):
    return bb.attention_with_kv_cache(q, *cache[:3], block_table=cache.block_table, return_lse=True, **options)


def check_attention(q, sequences, capacity, page_size=None, **options):
    results = run_attention(q, make_cache(sequences, capacity, page_size), **options)
    assert_cache_attention_close(results, q, sequences, **options)
    return results


@pytest.mark.parametrize("page_size", [None, 16, 48, 256])
def test_short_sequences_in_large_cache_with_nan_in_unused_slots(page_size):
    sequences = make_sequences([0, 300, 1, 129], num_kv_heads=2)
    q = randn(4, 1, 8, 64)
    out, lse = check_attention(q, sequences, 3 * 2048, page_size)
    assert not out[0].any()
    assert (lse[0] == -torch.inf).all()


@settings(max_examples=8 if DEVICE == "cpu" else 40)
@given(
    seqlens=st.lists(st.integers(0, 400), min_size=1, max_size=3),
    seqlen_q=st.integers(1, 5),
    group_size=st.integers(1, 3),
    page_size=st.sampled_from([None, 16]),
    causal=st.booleans(),
    window=st.tuples(st.none() | st.integers(0, 300), st.none() | st.integers(0, 3)),
)
def test_random_lengths_and_windows(seqlens, seqlen_q, group_size, page_size, causal, window):
    q = randn(len(seqlens), seqlen_q, 2 * group_size, 64)
    check_attention(q, make_sequences(seqlens, num_kv_heads=2), 400, page_size, causal=causal, window=window)


def test_score_modifiers_with_and_without_splits():
    options = {"scale": -0.3, "softcap": 5.0, "alibi_slopes": randn(3, 4).abs() / 64, "sinks": randn(4) + 3}
    check_attention(randn(3, 3, 4, 64), make_sequences([290, 0, 2], num_kv_heads=2), 320, 16, causal=True, **options)


@pytest.mark.parametrize(("seqlen_q", "num_heads"), [(1, 71), (50, 3)])
def test_rows_of_one_kv_head_span_several_tiles(seqlen_q, num_heads):
    check_attention(randn(2, seqlen_q, num_heads, 64), make_sequences([200, 20]), 256, causal=True, window=(150, None))


@pytest.mark.parametrize(
    ("head_dim", "head_dim_v", "dtype"),
    [
        (7, 33, torch.float32),
        (192, 128, HALF_DTYPE),
        mark_slow(128, 128, torch.float16),
        mark_slow(128, 128, torch.float32),
        mark_slow(512, 512, HALF_DTYPE),
    ],
)
def test_head_dims_and_dtypes(head_dim, head_dim_v, dtype):
    sequences = make_sequences([150, 17], head_dim=head_dim, head_dim_v=head_dim_v, dtype=dtype)
    check_attention(randn(2, 2, 2, head_dim, dtype=dtype), sequences, 160, 32, causal=True)


def test_views_and_int64_indices():
    sequences = make_sequences([140, 31], num_kv_heads=2)
    cache = make_cache(sequences, 192, page_size=16)
    k, v = torch.stack([cache.k, cache.v]).transpose(2, 3).contiguous().transpose(2, 3)
    seqlens = cache.seqlens.long().repeat_interleave(2)[::2]
    block_table = cache.block_table.long().T.contiguous().T[:, :9]
    q = randn(2, 4, 2, 3, 64)[:, :, :, 1].transpose(1, 2)
    results = bb.attention_with_kv_cache(q, k, v, seqlens, block_table=block_table, return_lse=True)
    assert_cache_attention_close(results, q, sequences)


def test_very_large_equal_scores_keep_their_weights_across_splits():
    ((k, v),) = make_sequences([300])
    q = torch.zeros(1, 1, 1, 64, dtype=HALF_DTYPE, device=DEVICE)
    q[..., 0] = k[..., 0] = 2**15
    out, _ = run_attention(q, make_cache([(k, v)], 320))
    torch.testing.assert_close(out[0, 0], v.float().mean(0).to(HALF_DTYPE))


def test_repeated_calls_have_same_bits_and_leave_inputs_unchanged():
    cache = make_cache(make_sequences([300, 5]), 320, page_size=16)
    q = randn(2, 1, 4, 64)
    originals = [x.clone() for x in (q, *cache)]
    torch.testing.assert_close(run_attention(q, cache), run_attention(q, cache), rtol=0, atol=0)
    torch.testing.assert_close([q, *cache], originals, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("batch_size", "seqlen_q", "capacity"), [(0, 1, 16), (2, 0, 16), (2, 1, 0)])
def test_empty_inputs(batch_size, seqlen_q, capacity):
    k = randn(batch_size, capacity, 1, 64)
    seqlens = torch.zeros(batch_size, dtype=torch.int32, device=DEVICE)
    out, lse = bb.attention_with_kv_cache(randn(batch_size, seqlen_q, 2, 64), k, k, seqlens, return_lse=True)
    assert torch.equal(out, out.new_zeros(batch_size, seqlen_q, 2, 64))
    assert torch.equal(lse, lse.new_full((batch_size, 2, seqlen_q), -torch.inf))


def test_autocast_casts_q():
    cache = make_cache(make_sequences([40]), 64)
    q = randn(1, 1, 2, 64, dtype=torch.float32)
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = run_attention(q, cache)
    torch.testing.assert_close(actual, run_attention(q.to(HALF_DTYPE), cache), rtol=0, atol=0)


@pytest.mark.gpu
def test_large_batch_with_one_long_sequence():
    seqlens = [4000, *range(600)]
    check_attention(randn(len(seqlens), 1, 4, 64), make_sequences(seqlens, num_kv_heads=4), 4096, 16)


@pytest.mark.gpu
def test_more_splits_than_one_combine_iteration():
    check_attention(randn(1, 1, 4, 64), make_sequences([20000]), 20480, 16)


@pytest.mark.gpu
def test_back_to_back_calls_have_same_bits():
    """The kernels of a call overlap their launches, and consecutive calls reuse the memory of their workspaces."""
    caches = [make_cache(make_sequences(seqlens), 4096, page_size=16) for seqlens in ([4000, 3], [70, 2500])]
    q = randn(2, 1, 4, 64)
    expected_outputs = torch.stack([run_attention(q, cache)[0] for cache in caches])
    torch.cuda._sleep(50_000_000)  # lets the CPU queue the calls ahead of the GPU
    actual_outputs = torch.stack([run_attention(q, cache)[0] for _ in range(100) for cache in caches])
    assert torch.equal(actual_outputs, expected_outputs.repeat(100, 1, 1, 1, 1))


@pytest.mark.large
def test_pages_beyond_32_bit_offsets():
    sequences = make_sequences([300])
    cache = make_cache(sequences, 320, page_size=16)
    first_page = 2**21 + 5
    k, v = (x.new_empty(first_page + len(x), *x.shape[1:]) for x in cache[:2])
    k[first_page:] = cache.k
    v[first_page:] = cache.v
    q = randn(1, 1, 4, 64)
    results = run_attention(q, cache._replace(k=k, v=v, block_table=cache.block_table + first_page))
    assert_cache_attention_close(results, q, sequences)


@pytest.mark.parametrize("compiler_backend", ["aot_eager", mark_slow("inductor")])
def test_compiles_with_dynamic_shapes(compiler_backend):
    torch.compiler.reset()
    compiled = torch.compile(run_attention, fullgraph=True, dynamic=True, backend=compiler_backend)
    for seqlens, capacity in ([20, 3], 48), ([5, 0, 70], 80):
        cache = make_cache(make_sequences(seqlens), capacity, page_size=16)
        q = randn(len(seqlens), 2, 4, 64)
        expected = run_attention(q, cache, causal=True)
        torch.testing.assert_close(compiled(q, cache, causal=True), expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_cuda_graph_follows_new_lengths_and_pages(layer_backend):
    if layer_backend == "reference":
        pytest.skip("the reference reads the lengths on the host")
    q = randn(2, 1, 4, 64)
    cache = make_cache(make_sequences([10, 900]), 1024, page_size=16)
    run_attention(q, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_attention(q, cache)
    sequences = make_sequences([1000, 0])
    for x, new_x in zip(cache, make_cache(sequences, 1024, page_size=16), strict=True):
        x.copy_(new_x)
    graph.replay()
    assert_cache_attention_close(results, q, sequences)
