"""Outputs and gradients against the float64 reference, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE, is_supported, mark_slow
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.references.attention import attention_reference

ON_GPU = DEVICE == "cuda"


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [
        mark_slow(torch.float16, 64),  # the default of most other tests
        (torch.float16, 128),
        (torch.bfloat16, 64),
        (torch.bfloat16, 128),
        (torch.float32, 64),
        mark_slow(torch.float32, 128),
    ],
    ids=str,
)
def test_self_attention(backend, dtype, head_dim, causal, dropout_p):
    if not is_supported(backend, dtype, head_dim):
        pytest.skip(f"{backend} does not support {dtype} on this machine")
    qkv = make_qkv(777 if ON_GPU else 140, batch_size=1, head_dim=head_dim, dtype=dtype)
    assert_attention_close(qkv, causal=causal, dropout_p=dropout_p)


@pytest.mark.parametrize(
    ("head_dim", "head_dim_v"),
    [
        (7, 20),
        *(
            mark_slow(*head_dims)
            for head_dims in [(1, 1), (8, 8), (40, 128), (96, 96), (128, 24), (192, 128), (256, 256), (512, 512)]
        ),
    ],
)
def test_head_dims(backend, head_dim, head_dim_v):
    if not is_supported(backend, HALF_DTYPE, head_dim, head_dim_v):
        pytest.skip(f"{backend} does not support these head dimensions")
    qkv = make_qkv(70, 150, batch_size=1, head_dim=head_dim, head_dim_v=head_dim_v)
    assert_attention_close(qkv, causal=True, dropout_p=0.2)


def test_float32_with_max_head_dim():
    assert_attention_close(make_qkv(70, batch_size=1, head_dim=512, dtype=torch.float32), causal=True)


@pytest.mark.parametrize("head_dim", range(8, 129, 8))
def test_hopper_head_dims_up_to_128(hopper_backend, head_dim):
    assert_attention_close(make_qkv(300, head_dim=head_dim, head_dim_v=136 - head_dim), causal=True, dropout_p=0.2)
    assert_attention_close(make_qkv(300, head_dim=head_dim), dropout_p=0.2)


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(4, 1), mark_slow(6, 2)])
def test_gqa(backend, num_heads, num_kv_heads):
    qkv = make_qkv(140, batch_size=1, num_heads=num_heads, num_kv_heads=num_kv_heads)
    assert_attention_close(qkv, causal=True, dropout_p=0.2)


@pytest.mark.large
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("batch_size", "seqlen", "num_heads", "num_kv_heads", "window"),
    [(64, 300, 16, 16, None), (48, 300, 16, 2, (100, 0)), (6, 900, 12, 3, None), (1, 3000, 6, 1, (500, 70))],
)
def test_many_work_tiles_per_cta(kernel_backend, head_dim, batch_size, seqlen, num_heads, num_kv_heads, window):
    """The hopper backend reuses its pipeline stages and dQ accumulators here, and uses every split of a GQA group."""
    qkv = make_qkv(seqlen, batch_size=batch_size, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim)
    assert_attention_close(qkv, window=window, dropout_p=0.1)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 0), "q_offset": 5000}], ids=str)
def test_few_queries_and_many_keys(hopper_backend, head_dim, options):
    """Each dQ tile is accumulated in several splits, and a sliding window leaves some of them empty."""
    qkv = make_qkv(200, 9000, num_heads=4, num_kv_heads=2, head_dim=head_dim)
    assert_attention_close(qkv, dropout_p=0.1, **options)


parametrize_causal_and_window = pytest.mark.parametrize("options", [{"causal": True}, {"window": (40, 9)}], ids=str)


@pytest.mark.parametrize("q_offset", [0, -70, 1000, -1000, torch.tensor(33), torch.tensor([-5, 140]).int()], ids=str)
@parametrize_causal_and_window
def test_q_offset(backend, q_offset, options):
    assert_attention_close(make_qkv(90, 200, num_heads=1), q_offset=q_offset, dropout_p=0.2, **options)


@parametrize_causal_and_window
def test_q_offset_beyond_int64_matches_any_offset_past_last_key(backend, options):
    qkv = make_qkv(90, 200, num_heads=1)
    d_out = make_output_gradient(*qkv)
    expected = run_attention(qkv, d_out, q_offset=1000, **options)
    assert_same_bits(run_attention(qkv, d_out, q_offset=2**70, **options), expected)


@pytest.mark.parametrize("dtype", [mark_slow(torch.float16), HALF_DTYPE], ids=["float16", "default"])
@pytest.mark.parametrize("slope", [*map(mark_slow, [-6, -0.4, 0.4]), 6])
def test_monotonic_scores_rescale_every_block(backend, dtype, slope):
    """For either iteration order over the keys, one sign of `slope` keeps increasing the row maximum."""
    q, k, v = make_qkv(70, 600, batch_size=1, dtype=dtype)
    q[..., 0] = 2
    q[:, ::3, :, 0] = 0
    k[..., 0] = slope * torch.arange(600, device=DEVICE)[:, None]
    assert_attention_close((q, k, v), dropout_p=0.2)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_lse_has_float32_accuracy(backend, head_dim):
    qkv = make_qkv(70, 400, batch_size=1, head_dim=head_dim)
    _, lse = bb.attention(*qkv, causal=True, dropout_p=0.3, return_lse=True)
    _, expected_lse = attention_reference(*(x.double() for x in qkv), causal=True)
    torch.testing.assert_close(lse, expected_lse.float())


@pytest.mark.parametrize("options", [{"window": (20, 5)}, {"causal": True, "q_offset": -9}], ids=str)
def test_float32_with_lse_gradient(backend, options):
    if not is_supported(backend, torch.float32):
        pytest.skip(f"{backend} does not support float32")
    qkv = make_qkv(70, 90, batch_size=1, num_heads=4, num_kv_heads=2, dtype=torch.float32)
    d_lse = randn(1, 4, 70, dtype=torch.float32)
    assert_attention_close(qkv, make_output_gradient(*qkv), d_lse, dropout_p=0.2, **options)


def test_dropout_p_of_one_zeroes_output_but_not_lse(backend):
    qkv = make_qkv(70)
    d_out = make_output_gradient(*qkv)
    actual = assert_attention_close(qkv, d_out, d_lse=randn(2, 2, 70, dtype=torch.float32), dropout_p=1.0)
    assert not actual["out"].any()
    assert not actual["dv"].any()


def test_dropout_matches_attention_dropout_mask(backend):
    """With equal scores and one-hot values, the output is the mask. With one-hot gradients, dV is its transpose."""
    q, k, _ = make_qkv(256, batch_size=2, num_heads=2, head_dim=128)
    keep = bb.attention_dropout_mask(-99, (2, 2, 256, 256), 0.37, DEVICE)
    for identity_columns in torch.eye(256, dtype=HALF_DTYPE, device=DEVICE).chunk(2, dim=1):
        one_hot = identity_columns[None, :, None].expand(2, -1, 2, -1)
        actual = run_attention((q * 0, k, one_hot), one_hot, dropout_p=0.37, seed=-99)
        is_selected = identity_columns.any(1)
        assert torch.equal(actual["out"].transpose(1, 2) != 0, keep[..., is_selected])
        assert torch.equal(actual["dv"].transpose(1, 2) != 0, keep[:, :, is_selected].mT)


LAYOUTS = {
    "contiguous": lambda x: x,
    "head_major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sequence_major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "qkv_packed": lambda x: torch.stack([x * torch.nan, x, x * torch.nan], dim=2)[:, :, 1],
    "strided_head_dim": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.cat([x[..., :1] * torch.nan, x], dim=3)[..., 1:],
    "broadcast_heads": lambda x: x[:, :, :1].expand_as(x),
    "broadcast_batch": lambda x: x[:1].expand_as(x),
    "broadcast_tokens": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(backend, layout):
    qkv = make_qkv(70)
    views = [LAYOUTS[layout](x) for x in (*qkv, make_output_gradient(*qkv))]
    originals = [x.clone() for x in views]
    *qkv_views, d_out = views
    assert_attention_close(qkv_views, d_out, causal=True, dropout_p=0.2)
    assert all(map(torch.equal, originals, views))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["head_major", "qkv_packed", "broadcast_heads"])
@pytest.mark.measures_memory
def test_views_are_not_copied(kernel_backend, layout):
    q, k, v = (LAYOUTS[layout](x) for x in make_qkv(2048))
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    out = bb.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - initial_bytes < 1.5 * out.nbytes


@st.composite
def draw_call(draw, backend):
    """Draw the shape, the options, the layouts of q, k, v and `d_out`, and whether the log-sum-exp has a gradient."""
    max_seqlen = 700 if ON_GPU else 150
    seqlens = st.integers(1, max_seqlen) | st.sampled_from([1, 63, 64, 65, 127, 128, 129])
    window_bounds = st.none() | st.integers(0, max_seqlen)
    head_dims = st.sampled_from([8, 40, 64, 72, 128] if backend == "hopper" else [64] if ON_GPU else [3, 16, 40])
    layouts = list(LAYOUTS) if backend != "portable" or not ON_GPU else ["contiguous", "head_major", "qkv_packed"]
    batch_size = draw(st.integers(1, 2))
    num_kv_heads = draw(st.integers(1, 2))
    shape = {
        "seqlen_q": draw(seqlens),
        "seqlen_k": draw(seqlens),
        "batch_size": batch_size,
        "num_heads": num_kv_heads * draw(st.integers(1, 3)),
        "num_kv_heads": num_kv_heads,
        "head_dim": draw(head_dims),
        "head_dim_v": draw(head_dims),
    }
    q_offsets = st.integers(-max_seqlen, max_seqlen)
    batch_q_offsets = st.lists(q_offsets, min_size=batch_size, max_size=batch_size).map(torch.tensor)
    options = {
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(window_bounds, window_bounds)),
        "q_offset": draw(st.none() | q_offsets | batch_q_offsets),
        "scale": draw(st.sampled_from([None, None, 0.3, -0.2])),
        "dropout_p": draw(st.sampled_from([0.0, 0.1, 0.6])),
        "seed": draw(st.integers(-(2**63), 2**64 - 1)),
    }
    return shape, options, draw(st.tuples(*[st.sampled_from(layouts)] * 4)), draw(st.booleans())


@pytest.mark.parametrize("backend", ["hopper", mark_slow("portable"), "reference"], indirect=True)
@settings(max_examples=80 if ON_GPU else 14)
@given(data=st.data())
def test_random_option_combinations(backend, data):
    shape, options, layouts, has_lse_gradient = data.draw(draw_call(backend))
    torch.manual_seed(0)
    q, k, v = make_qkv(**shape)
    *qkv, d_out = (LAYOUTS[name](x) for name, x in zip(layouts, (q, k, v, make_output_gradient(q, k, v)), strict=True))
    d_lse = randn(*q.shape[:-1], dtype=torch.float32).mT if has_lse_gradient else None
    assert_attention_close(qkv, d_out, d_lse, **options)


@pytest.mark.parametrize(
    "options", [mark_slow({"causal": True}), {"window": (2, 1), "q_offset": 1, "scale": -0.7}], ids=str
)
def test_gradcheck(options):
    def call_attention(q, k, v):
        return bb.attention(q, k, v, dropout_p=0.3, seed=5, return_lse=True, **options)

    qkv = make_qkv(5, 7, num_heads=4, num_kv_heads=2, head_dim=3, head_dim_v=2, dtype=torch.float64)
    assert torch.autograd.gradcheck(call_attention, [x.requires_grad_() for x in qkv])


def test_reference_processes_queries_in_blocks():
    """1,500 queries are several blocks on the CPU, and neither pass allocates a tensor of the size of the scores."""
    qkv = [torch.randn(1, 1500, 2, 8) for _ in range(3)]
    assert_attention_close(qkv, torch.randn(1, 1500, 2, 8), window=(700, 3), dropout_p=0.2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run_attention([torch.randn(1, 4096, 1, 8)] * 3, torch.randn(1, 4096, 1, 8), dropout_p=0.2)
    raw_events = profile.profiler.kineto_results.events()  # `profile.events()` would take seconds to build its tree
    assert 0 < max(event.nbytes() for event in raw_events) < 4096 * 4096 / 2


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_float32_follows_allow_tf32(monkeypatch, head_dim):
    qkv = make_qkv(head_dim=head_dim, dtype=torch.float32)
    d_out = make_output_gradient(*qkv)
    float32_results = assert_attention_close(qkv, d_out)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for name, tf32_result in run_attention(qkv, d_out).items():
        relative_error = (tf32_result - float32_results[name]).norm() / float32_results[name].norm()
        assert 2**-20 < relative_error < 2**-8, name  # TF32 has 10 mantissa bits


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [16, 32, 64, 128, 256])
def test_tf32_is_as_accurate_as_cublas_on_positive_inputs(monkeypatch, head_dim):
    """Truncated operands would give every positive sum an error of the same sign."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    q, k, v, d_out = torch.rand(4, 2, 1024, 2, head_dim, device=DEVICE)
    assert_attention_close((q, k, v), d_out)
