"""The attention bias and its gradient, on every backend."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE, is_supported, mark_slow
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.mask_patterns import PATTERNS, get_flashmask_pattern
from tests.utils.references.attention import compute_results

ON_GPU = DEVICE == "cuda"
HEAD_DIMS = [64, 128] if ON_GPU else [16]


def append_bias(qkv, bias):
    """Return the `tensors` argument of `run_attention`, without sinks."""
    return *qkv, None, bias


@pytest.mark.parametrize(
    "varies_along",
    # The shapes of even parity include every combination of any three dimensions.
    [mark_slow(flags) if sum(flags) % 2 else flags for flags in itertools.product([0, 1], repeat=4)],
    ids=lambda flags: "".join(map(str, flags)),
)
def test_every_broadcast_shape(backend, varies_along):
    score_shape = (3, 4, 300, 432) if ON_GPU else (2, 2, 20, 135)
    batch_size, num_heads, seqlen_q, seqlen_k = score_shape
    qkv = make_qkv(
        seqlen_q, seqlen_k, batch_size=batch_size, num_heads=num_heads, num_kv_heads=num_heads // 2,
        head_dim=HEAD_DIMS[0],
    )  # fmt: skip
    bias = randn(*(size if varies else 1 for size, varies in zip(score_shape, varies_along, strict=True)))
    d_out = make_output_gradient(*qkv)
    d_lse = randn(batch_size, num_heads, seqlen_q, dtype=torch.float32)
    assert_attention_close(append_bias(qkv, bias), d_out, d_lse, causal=True, dropout_p=0.2)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize(
    ("dtype", "bias_dtype"),
    [(HALF_DTYPE, HALF_DTYPE), (HALF_DTYPE, torch.float32), (torch.float32, torch.float32)],
    ids=str,
)
def test_dtypes(backend, head_dim, dtype, bias_dtype):
    if not is_supported(backend, dtype, head_dim):
        pytest.skip(f"{backend} does not support {dtype}")
    seqlen = 777 if ON_GPU else 140
    bias = 2 * randn(1, 2, seqlen, seqlen, dtype=bias_dtype)
    qkv = make_qkv(seqlen, batch_size=2 if ON_GPU else 1, head_dim=head_dim, dtype=dtype)
    actual = assert_attention_close(append_bias(qkv, bias), dropout_p=0.2)
    assert actual["dbias"].dtype == bias_dtype


@pytest.mark.parametrize("head_dim", [256, 512])
def test_large_head_dims(backend, head_dim):
    if not is_supported(backend, HALF_DTYPE, head_dim, has_bias=True):
        pytest.skip(f"{backend} does not support a bias with head_dim={head_dim}")
    qkv = make_qkv(40, 70, batch_size=1, head_dim=head_dim)
    assert_attention_close(append_bias(qkv, randn(40, 70, dtype=torch.float32)), dropout_p=0.2)


LAYOUTS = {
    "heads innermost": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "queries innermost": lambda x: x.mT.contiguous().mT,
    "padded with NaN": lambda x: torch.nn.functional.pad(x, (8, 8, 1, 1), value=torch.nan)[..., 1:-1, 8:-8],
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 7), value=torch.nan)[..., 1:-7],
    "expanded": lambda x: x[:, :1, :1].expand(2, 2, 50, 144),
    "expanded along the keys": lambda x: x[..., :1].expand_as(x),
    "two dimensions": lambda x: x[0, 0],
    "one dimension": lambda x: x[0, 0, 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layouts(backend, layout):
    batch_size = 2 if ON_GPU or layout == "expanded" else 1
    qkv = make_qkv(50, 144, batch_size=batch_size, head_dim=HEAD_DIMS[0])
    bias = LAYOUTS[layout](randn(1, 2, 50, 144))
    assert_attention_close(append_bias(qkv, bias), dropout_p=0.2)


@pytest.mark.parametrize("dtype", [HALF_DTYPE, torch.float32], ids=str)
@pytest.mark.parametrize("softcap", [None, 0.5])
def test_finfo_min_as_a_mask(backend, dtype, softcap):
    """A row whose bias is all `finfo.min` averages V, and the backward recomputes the same uniform probabilities."""
    q, k, v = make_qkv(64, 300, batch_size=1)
    if dtype == torch.float16:  # its minimum is too small in magnitude to absorb `q @ k.T` by rounding
        q.zero_()
    bias = torch.zeros(64, 300, dtype=dtype, device=DEVICE)
    bias[3] = torch.finfo(dtype).min
    bias[4, 100:] = torch.finfo(dtype).min
    bias[5, :200] = torch.finfo(dtype).min
    one_hot_d_out = torch.eye(64, dtype=HALF_DTYPE, device=DEVICE)[None, :, None].expand_as(q)
    actual = run_attention(append_bias((q, k, v), bias), one_hot_d_out, softcap=softcap, dropout_p=1e-9, seed=1)
    assert all(result.isfinite().all() for result in actual.values())
    tolerance = torch.finfo(HALF_DTYPE).eps
    probs = actual["dv"][0].float()  # with a one-hot dO, dV holds P as [key, head, query]
    assert (actual["out"][0, 3] - v[0].float().mean(0)).abs().max() <= tolerance
    assert (300 * probs[..., 3] - 1).abs().max() <= tolerance
    assert not probs[100:, :, 4].any()
    assert not probs[:200, :, 5].any()
    assert (probs.sum(0) - 1).abs().max() <= tolerance


def test_negative_infinity_masks_and_nan_at_masked_scores_is_ignored(backend):
    qkv = make_qkv(140, batch_size=1, head_dim=HEAD_DIMS[0])
    bias = randn(140, 140)
    bias[5] = -torch.inf
    bias[130:, 100:] = -torch.inf
    bias[60:70, :50] = -torch.inf
    d_out = make_output_gradient(*qkv)
    options = {"causal": True, "dropout_p": 0.1, "seed": 1}
    without_nan = assert_attention_close(append_bias(qkv, bias), d_out, **options)
    assert not without_nan["out"][:, 5].any()
    bias_with_nan = bias + torch.full_like(bias, torch.nan).triu(1)
    assert_same_bits(without_nan, run_attention(append_bias(qkv, bias_with_nan), d_out, **options))


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("varies_by_query", [False, mark_slow(True)])
@settings(max_examples=20 if ON_GPU else 2)
@given(data=st.data())
def test_random_option_combinations(backend, head_dim, varies_by_query, data):
    max_seqlen = 600 if ON_GPU else 150
    window_bounds = st.none() | st.integers(0, max_seqlen)
    batch_size = data.draw(st.integers(1, 2))
    num_heads = 4
    seqlen_q = data.draw(st.integers(8, max_seqlen))
    seqlen_k = data.draw(st.integers(8, max_seqlen))
    options = {
        "causal": data.draw(st.booleans()),
        "window": data.draw(st.tuples(window_bounds, window_bounds)),
        "q_offset": torch.tensor([data.draw(st.integers(-max_seqlen, max_seqlen)) for _ in range(batch_size)]),
        "scale": data.draw(st.sampled_from([None, 0, -0.2])),
        "softcap": data.draw(st.sampled_from([1.0, 30.0])),
        "dropout_p": data.draw(st.sampled_from([0.1, 0.6])),
    }
    torch.manual_seed(data.draw(st.integers(0, 1000)))

    def draw_broadcast_size(size):
        return data.draw(st.sampled_from([1, size]))

    make_mask = get_flashmask_pattern(causal=False, bound_count=4)
    mask, dense_mask = make_mask(batch_size, draw_broadcast_size(num_heads), seqlen_q, seqlen_k)
    bias_row_count = seqlen_q if varies_by_query else 1
    bias = randn(draw_broadcast_size(batch_size), draw_broadcast_size(num_heads), bias_row_count, seqlen_k)
    num_kv_heads = draw_broadcast_size(num_heads)
    qkv = make_qkv(
        seqlen_q, seqlen_k, batch_size=batch_size, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim
    )
    sinks = randn(num_heads)
    alibi_slopes = torch.rand(num_heads, device=DEVICE) / 8
    assert_attention_close((*qkv, sinks, bias), mask=mask, dense_mask=dense_mask, alibi_slopes=alibi_slopes, **options)


@pytest.mark.parametrize(("batch_size", "num_heads"), [(4, 4), mark_slow(3000, 8) if ON_GPU else mark_slow(35, 2)])
def test_small_bias_with_a_large_broadcast(backend, batch_size, num_heads):
    """The gradient's reduction is split among programs. The larger case also has many heads per program."""
    mask, dense_mask = PATTERNS["shared_prompt"](batch_size, 1, 20, 20)
    qkv = make_qkv(20, batch_size=batch_size, num_heads=num_heads, head_dim=HEAD_DIMS[0])
    assert_attention_close(append_bias(qkv, randn(20, 20)), mask=mask, dense_mask=dense_mask, dropout_p=0.1)


def test_frozen_bias_gives_the_same_results(backend):
    qkv = make_qkv(20, head_dim=HEAD_DIMS[0])
    bias = randn(20, 20)
    d_out = make_output_gradient(*qkv)
    options = {"dropout_p": 0.1, "seed": 1}
    frozen = compute_results(lambda q, k, v: bb.attention(q, k, v, bias=bias, return_lse=True, **options), qkv, d_out)
    assert_same_bits(frozen, run_attention(append_bias(qkv, bias), d_out, **options))


@pytest.mark.parametrize("bias_shape", [(1, 2, 5, 7), mark_slow((2, 1, 1, 7)), mark_slow((5, 1))], ids=str)
def test_gradcheck(bias_shape):
    def call_attention(q, k, v, sinks, bias):
        return bb.attention(q, k, v, sinks=sinks, bias=bias, softcap=2.0, dropout_p=0.3, seed=5, return_lse=True)

    qkv = make_qkv(5, 7, head_dim=3, dtype=torch.float64)
    sinks = randn(2, dtype=torch.float64)
    bias = randn(*bias_shape, dtype=torch.float64)
    assert torch.autograd.gradcheck(call_attention, [x.requires_grad_() for x in (*qkv, sinks, bias)])


@pytest.mark.parametrize("bias_dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_autocast_accepts_every_bias_dtype(bias_dtype):
    qkv = make_qkv(20, dtype=torch.float32)
    bias = randn(20, 20, dtype=bias_dtype)
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = run_attention(append_bias(qkv, bias), make_output_gradient(*qkv), dropout_p=0.1)
    assert actual["out"].dtype == HALF_DTYPE
    assert actual["dbias"].dtype == bias_dtype


@pytest.mark.slow
def test_torch_compile_with_dynamic_seqlen():
    def call_attention(q, k, v, sinks, bias):
        return bb.attention(q, k, v, bias=bias.permute(2, 0, 1)[None], dropout_p=0.1, seed=1, return_lse=True)

    compiled = torch.compile(call_attention, fullgraph=True, dynamic=True)
    for seqlen in (20, 45):
        qkv = make_qkv(seqlen, batch_size=3, num_heads=4)
        tensors = append_bias(qkv, randn(seqlen, seqlen, 4))
        d_out = make_output_gradient(*qkv)
        assert_same_bits(compute_results(compiled, tensors, d_out), compute_results(call_attention, tensors, d_out))


@pytest.mark.gpu
@pytest.mark.parametrize("bias_shape", [(1, 8, 2048, 2048), (16, 1, 1, 2048)], ids=str)
@pytest.mark.measures_memory
def test_scores_are_never_materialized(kernel_backend, bias_shape):
    qkv = make_qkv(2048, batch_size=16, num_heads=8)
    bias = randn(*bias_shape)
    d_out = make_output_gradient(*qkv)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    run_attention(append_bias(qkv, bias), d_out, dropout_p=0.1)
    assert torch.cuda.max_memory_allocated() - initial_bytes < 6 * d_out.nbytes + bias.nbytes


@pytest.mark.large
def test_bias_offsets_beyond_int32(kernel_backend):
    qkv = make_qkv(8192, batch_size=1, num_heads=33)
    bias = randn(1, 33, 8192, 8192)
    d_out = make_output_gradient(*qkv)
    all_heads = run_attention(append_bias(qkv, bias), d_out)
    last_head = run_attention(append_bias([x[:, :, -1:] for x in qkv], bias[:, -1:]), d_out[:, :, -1:])
    assert torch.equal(all_heads["out"][:, :, -1:], last_head["out"])
    assert torch.equal(all_heads["dbias"][:, -1:], last_head["dbias"])
