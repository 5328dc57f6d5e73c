"""`flash_attn_with_kvcache`. `tests/attn/decode/test_errors.py` has its lengths and indices that are out of range."""

import inspect

import pytest
import torch

from backburn.interop.flash_attn import flash_attn_with_kvcache
from tests.utils.environment import DEVICE, HALF_DTYPE, mark_slow
from tests.utils.inputs import randn
from tests.utils.kv_caches import assert_cache_attention_close, make_cache, make_sequences
from tests.utils.tolerance import assert_error_within_bound


def make_indices(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def append_tokens(sequences, k, v):
    return [
        (torch.cat([old_k, k[index]]), torch.cat([old_v, v[index]])) for index, (old_k, old_v) in enumerate(sequences)
    ]


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def rotate(x, cos, sin, positions, interleaved):
    """Rotate `x`, a `[B, S, H, D]`, in float64. `positions` is `[B, S or 1]`."""
    cos, sin = (table.double()[positions][:, :, None] for table in (cos, sin))
    pair_indices = torch.arange(cos.shape[-1], device=DEVICE)
    first_channels = 2 * pair_indices if interleaved else pair_indices
    second_channels = first_channels + (1 if interleaved else cos.shape[-1])
    y = x.double()
    first, second = y[..., first_channels], y[..., second_channels]
    y[..., first_channels] = first * cos - second * sin
    y[..., second_channels] = second * cos + first * sin
    return y


def make_rotary_tables():
    angles = 6 * torch.rand(64, 16, device=DEVICE)
    return angles.cos(), angles.sin()


def test_signature_is_that_of_flash_attn_2():
    assert " ".join(inspect.signature(flash_attn_with_kvcache).parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    )


@pytest.mark.parametrize("page_size", [None, 16])
def test_append_writes_only_new_slots(page_size, layer_backend):
    """The three sequences start empty, cross a page boundary and fill the cache."""
    sequences = make_sequences([0, 15, 45], num_kv_heads=2)
    cache = make_cache(sequences, 48, page_size, reserved_count=3)
    q, k, v = randn(3, 3, 8, 64).split([4, 2, 2], dim=2)
    version = cache.k._version
    results = flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, cache_seqlens=cache.seqlens, block_table=cache.block_table, softmax_scale=0.2,
        causal=True, window_size=(20, -1), return_softmax_lse=True,
    )  # fmt: skip
    sequences = append_tokens(sequences, k, v)
    assert_cache_attention_close(results, q, sequences, scale=0.2, causal=True, window=(20, None))
    assert_same_values(cache[:2], make_cache(sequences, 48, page_size)[:2])
    assert cache.seqlens.tolist() == [0, 15, 45]
    assert cache.k._version > version


def test_batch_indices_and_left_padding(layer_backend):
    sequences = make_sequences([30, 9, 20], num_kv_heads=9)
    cache = make_cache(sequences, 32)
    cache.k[2, :7] = cache.v[2, :7] = torch.nan
    q, k, v = randn(3, 2, 1, 9, 64)
    slopes = randn(9).abs()
    results = flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, cache_seqlens=make_indices(20, 30), cache_batch_idx=make_indices(2, 0),
        cache_leftpad=make_indices(7, 0), alibi_slopes=slopes, return_softmax_lse=True,
    )  # fmt: skip
    selected_sequences = append_tokens([[x[7:] for x in sequences[2]], sequences[0]], k, v)
    assert_cache_attention_close(results, q, selected_sequences, alibi_slopes=slopes)
    assert_same_values(cache.k[1], make_cache(sequences, 32).k[1])


@pytest.mark.parametrize(("cache_seqlens", "num_splits"), [(None, 0), (530, 1), (530, 2)])
def test_scalar_length_and_num_splits(cache_seqlens, num_splits, layer_backend):
    sequences = make_sequences([cache_seqlens or 544])
    cache = make_cache(sequences, 544)
    q = randn(1, 1, 2, 64)
    results = flash_attn_with_kvcache(
        q, cache.k, cache.v, cache_seqlens=cache_seqlens, num_splits=num_splits, return_softmax_lse=True
    )
    assert_cache_attention_close(results, q, sequences)


@pytest.mark.parametrize(
    ("seqlen_q", "new_count", "causal", "interleaved"),
    [(1, 1, False, True), (3, 3, True, False), (3, 3, False, False), (2, 4, True, True)],
)
def test_rotary(seqlen_q, new_count, causal, interleaved, layer_backend):
    sequences = make_sequences([5, 40])
    cache = make_cache(sequences, 64)
    q = randn(2, seqlen_q, 2, 64)
    k, v = randn(2, 2, new_count, 1, 64)
    cos, sin = make_rotary_tables()
    results = flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, cos, sin, cache.seqlens, causal=causal, rotary_interleaved=interleaved,
        return_softmax_lse=True,
    )  # fmt: skip
    q_positions = cache.seqlens[:, None] + torch.arange(seqlen_q if causal else 1, device=DEVICE)
    k_positions = cache.seqlens[:, None] + torch.arange(new_count, device=DEVICE)
    exact_k = rotate(k, cos, sin, k_positions, interleaved)
    actual_k = cache.k[make_indices(0, 1)[:, None], k_positions]
    assert_error_within_bound("k", actual_k, exact_k, exact_k.to(HALF_DTYPE), exact_k, HALF_DTYPE)
    rotated_q = rotate(q, cos, sin, q_positions, interleaved).to(HALF_DTYPE)
    assert_cache_attention_close(results, rotated_q, append_tokens(sequences, actual_k, v), causal=causal)


@pytest.mark.parametrize("batch_stride", [2**12, pytest.param(2**30, marks=pytest.mark.large)])
def test_append_with_large_batch_stride_keeps_other_sequences(batch_stride, layer_backend):
    """With a stride of 2**30, a 32-bit offset of the last sequence would wrap around to the first."""
    storage = torch.empty(4 * batch_stride + 2**12, dtype=HALF_DTYPE, device=DEVICE)
    k_cache, v_cache = storage.as_strided((2, 5, 32, 1, 64), (2**11, batch_stride, 64, 64, 1))
    expected_k, expected_v = randn(2, 5, 32, 1, 64)
    k_cache.copy_(expected_k)
    v_cache.copy_(expected_v)
    q, k, v = randn(3, 1, 1, 1, 64)
    results = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=10, cache_batch_idx=make_indices(4), return_softmax_lse=True
    )
    expected_k[4, 10] = k[0, 0]
    expected_v[4, 10] = v[0, 0]
    assert_same_values((k_cache, v_cache), (expected_k, expected_v))
    assert_cache_attention_close(results, q, [(expected_k[4, :11], expected_v[4, :11])])


def run_decoding_step(qkv, cache, tables):
    q, k, v = qkv
    out = flash_attn_with_kvcache(q, cache.k, cache.v, k, v, *tables, cache.seqlens, block_table=cache.block_table)
    cache.seqlens.add_(1)
    return out


def assert_steps_match_eager(make_step):
    sequences = make_sequences([14, 3])
    cache, eager_cache = (make_cache(sequences, 32, page_size=16, reserved_count=4) for _ in range(2))
    tables = make_rotary_tables()
    qkv = randn(3, 2, 1, 1, 64)
    run_step = make_step(qkv, cache, tables)
    for _ in range(3):
        qkv.normal_()
        assert_same_values(run_step(), run_decoding_step(qkv, eager_cache, tables))
    assert_same_values(cache, eager_cache)


@pytest.mark.parametrize("compiler_backend", ["aot_eager", mark_slow("inductor")])
def test_compiled_steps_update_cache(compiler_backend):
    torch.compiler.reset()
    compiled = torch.compile(run_decoding_step, fullgraph=True, backend=compiler_backend)
    assert_steps_match_eager(lambda *arguments: lambda: compiled(*arguments))


@pytest.mark.gpu
def test_cuda_graph_steps_update_cache():
    def capture_step(qkv, cache, tables):
        run_decoding_step(qkv, type(cache)(*(x.clone() for x in cache)), tables)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = run_decoding_step(qkv, cache, tables)
        return lambda: graph.replay() or out

    assert_steps_match_eager(capture_step)


@pytest.mark.parametrize(
    ("make_changes", "message"),
    [
        (lambda: {"cache_seqlens": 32}, "cache_seqlens must be at most the capacity 32 minus the 1 new keys"),
        (lambda: {"cache_seqlens": None}, "cache_seqlens must not be None"),
        (lambda: {"v": None}, "k and v must both"),
        (lambda: {"v": randn(2, 2, 1, 64)}, "v must have shape"),
        (lambda: {"k": randn(2, 1, 1, 64).requires_grad_()}, "k requires a gradient"),
        (lambda: {"rotary_cos": randn(32, 8)}, "rotary_cos and rotary_sin must both"),
        (lambda: {"rotary_cos": randn(32, 64), "rotary_sin": randn(32, 64)}, "rotary_cos must be"),
        (lambda: {"k": None, "v": None, "rotary_cos": randn(32, 8), "rotary_sin": randn(32, 8)}, "k and v must not"),
        (lambda: {"block_table": make_indices([0], [1]), "cache_leftpad": make_indices(0, 0)}, "cache_leftpad must"),
        (lambda: {"num_splits": -1}, "num_splits must be"),
        (lambda: {"alibi_slopes": randn(5)}, "alibi_slopes must"),
    ],
)
def test_invalid_argument_raises_before_any_write(make_changes, message):
    q = randn(2, 1, 1, 64)
    cache = q.new_zeros(2, 32, 1, 64)
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(q, cache, cache, **{"k": q, "v": q, "cache_seqlens": 3} | make_changes())
    assert not cache.any()


def test_invalid_return_softmax_lse_raises_before_any_write():
    q = randn(2, 1, 1, 64)
    cache = q.new_zeros(2, 32, 1, 64)
    with pytest.raises(TypeError, match="return_softmax_lse must be"):
        flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=3, return_softmax_lse="no")
    assert not cache.any()


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_append_to_expanded_cache_raises(name):
    """The sequences would overwrite each other's new tokens."""
    q = randn(2, 1, 1, 64)
    caches = {"k_cache": q.new_zeros(2, 32, 1, 64), "v_cache": q.new_zeros(2, 32, 1, 64)}
    caches[name] = caches[name][:1].expand(2, -1, -1, -1)
    with pytest.raises(ValueError, match=f"{name} must not be an expanded tensor"):
        flash_attn_with_kvcache(q, **caches, k=q, v=q, cache_seqlens=3)
    assert not any(cache.any() for cache in caches.values())
