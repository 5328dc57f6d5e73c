"""ALiBi, the softcap and attention sinks, alone and combined with the other options."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE, is_supported, mark_slow
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.references.attention import compute_results

ON_GPU = DEVICE == "cuda"
SCORE_MODS = ["alibi_slopes", "softcap", "sinks"]


def make_alibi_slopes(*shape):
    return 2 ** -(8 * torch.rand(shape, device=DEVICE))


def make_score_mod_inputs(names, qkv):
    """Return the tensors to differentiate and the keyword options that enable the score modifications `names`."""
    q = qkv[0]
    num_heads = q.shape[2]
    tensors = list(qkv)
    if "sinks" in names:
        tensors.append(3 * randn(num_heads, dtype=q.dtype))
    options = {"alibi_slopes": make_alibi_slopes(num_heads), "softcap": 2.5}
    return tensors, {name: value for name, value in options.items() if name in names}


@pytest.mark.parametrize("name", SCORE_MODS)
@pytest.mark.parametrize(("head_dim", "causal"), [mark_slow(64, False), (128, True)])
def test_each_score_mod(backend, head_dim, causal, name):
    seqlen_q, seqlen_k = (500, 700) if ON_GPU else (70, 150)
    qkv = make_qkv(seqlen_q, seqlen_k, batch_size=1, num_heads=4, num_kv_heads=2, head_dim=head_dim)
    tensors, options = make_score_mod_inputs([name], qkv)
    assert_attention_close(tensors, causal=causal, dropout_p=0.2, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_all_score_mods_with_an_lse_gradient(backend, dtype, softcap):
    if not is_supported(backend, dtype, 64):
        pytest.skip(f"{backend} does not support {dtype}")
    qkv = make_qkv(40, 30, batch_size=1, num_heads=16, dtype=dtype)
    tensors, options = make_score_mod_inputs(["alibi_slopes", "sinks"], qkv)
    d_lse = randn(1, 16, 40, dtype=torch.float32)
    assert_attention_close(tensors, make_output_gradient(*qkv), d_lse, causal=True, softcap=softcap, **options)


@pytest.mark.slow
@settings(max_examples=50 if ON_GPU else 6)
@given(data=st.data())
def test_random_option_combinations(backend, data):
    max_seqlen = 600 if ON_GPU else 140
    window_bounds = st.none() | st.integers(0, max_seqlen)
    q_offsets = st.integers(-max_seqlen, max_seqlen)
    seqlen_q = data.draw(st.integers(8, max_seqlen))
    seqlen_k = data.draw(st.integers(8, max_seqlen))
    head_dim = data.draw(st.sampled_from([64, 128]))
    options = {
        "causal": data.draw(st.booleans()),
        "window": data.draw(st.tuples(window_bounds, window_bounds)),
        "q_offset": torch.tensor(data.draw(st.tuples(q_offsets, q_offsets))),
        "scale": data.draw(st.sampled_from([None, 0, -0.2])),
        "softcap": data.draw(st.sampled_from([1.0, 30.0, 100.0])),
        "dropout_p": data.draw(st.sampled_from([0.1, 0.6])),
    }
    num_kv_heads = data.draw(st.sampled_from([1, 4]))
    torch.manual_seed(0)
    qkv = make_qkv(seqlen_q, seqlen_k, num_heads=4, num_kv_heads=num_kv_heads, head_dim=head_dim)
    tensors, _ = make_score_mod_inputs(["sinks"], qkv)
    assert_attention_close(tensors, alibi_slopes=make_alibi_slopes(2, 4), **options)


@pytest.mark.gpu
def test_gqa_heads_of_one_work_tile_use_their_own_slopes_deterministically(kernel_backend):
    qkv = make_qkv(200, batch_size=24, num_heads=16, num_kv_heads=2)
    tensors, options = make_score_mod_inputs(SCORE_MODS, qkv)
    options |= {"causal": True, "dropout_p": 0.1, "seed": 1}
    d_out = make_output_gradient(*qkv)
    first_results = assert_attention_close(tensors, d_out, **options)
    for _ in range(10):
        assert_same_bits(first_results, run_attention(tensors, d_out, **options))


def test_gradcheck():
    tensors, options = make_score_mod_inputs(SCORE_MODS, make_qkv(6, 4, head_dim=3, dtype=torch.float64))

    def call_attention(q, k, v, sinks):
        return bb.attention(q, k, v, sinks=sinks, causal=True, dropout_p=0.3, seed=5, return_lse=True, **options)

    assert torch.autograd.gradcheck(call_attention, [x.requires_grad_() for x in tensors])


@pytest.mark.parametrize("seqlen_k", [0, 30])
def test_lse_of_a_fully_masked_row_equals_its_sink(backend, seqlen_k):
    qkv = make_qkv(20, seqlen_k, batch_size=1)
    sinks = torch.tensor([1.5, -torch.inf], device=DEVICE)
    d_lse = torch.ones(1, 2, 20, device=DEVICE)
    actual = run_attention((*qkv, sinks), make_output_gradient(*qkv), d_lse, causal=True, q_offset=-50, dropout_p=0.1)
    torch.testing.assert_close(actual.pop("lse"), sinks[None, :, None].expand(1, 2, 20))
    assert actual.pop("dsinks").tolist() == [20, 0]
    assert not any(result.any() for result in actual.values())


def test_negative_infinite_and_very_large_sinks(backend):
    qkv = make_qkv(40, 30, batch_size=1)
    sinks = torch.tensor([-torch.inf, 1e9], device=DEVICE)
    d_out = make_output_gradient(*qkv)
    options = {"causal": True, "dropout_p": 0.1, "seed": 1}
    with_sinks = run_attention((*qkv, sinks), d_out, **options)
    without_sinks = run_attention(qkv, d_out, **options)
    assert not with_sinks["dsinks"].any()
    for name in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(with_sinks[name][:, :, 0], without_sinks[name][:, :, 0])
        assert not with_sinks[name][:, :, 1].any()


@pytest.mark.parametrize("scale", [None, 0])
def test_alibi_with_a_query_far_past_the_last_key(backend, scale):
    """All scores are then very negative, but their differences equal those of a query at the last key."""
    qkv = make_qkv(1, 150, batch_size=1)
    d_out = make_output_gradient(*qkv)
    alibi_slopes = torch.tensor([0.25, 0.125], device=DEVICE)
    options = {"alibi_slopes": alibi_slopes, "scale": scale, "dropout_p": 0.1, "seed": 1}
    expected = run_attention(qkv, d_out, q_offset=149, **options)
    actual = run_attention(qkv, d_out, q_offset=10_000, **options)
    for name in ("out", "dv"):
        tolerance = 4 * torch.finfo(HALF_DTYPE).eps * expected[name].abs().max()
        assert (actual[name] - expected[name]).abs().max() <= tolerance


def test_softcap_bounds_very_large_scores(backend):
    q, k, v = make_qkv(70, batch_size=1)
    d_out = make_output_gradient(q, k, v)
    actual = run_attention((q * 1e3, k * 1e3, v), d_out, causal=True, softcap=30.0, dropout_p=0.1)
    assert all(result.isfinite().all() for result in actual.values())
    assert actual["lse"].max() <= 30 + torch.tensor(70).log()


def test_half_precision_slopes_and_sinks_match_float32(backend):
    qkv = make_qkv(40, batch_size=1)
    per_head = torch.tensor([0.5, 0.125], dtype=HALF_DTYPE, device=DEVICE)
    d_out = make_output_gradient(*qkv)
    options = {"softcap": 2.5, "dropout_p": 0.1, "seed": 1}
    actual = run_attention((*qkv, per_head), d_out, alibi_slopes=per_head, **options)
    expected = run_attention((*qkv, per_head.float()), d_out, alibi_slopes=per_head.float(), **options)
    expected["dsinks"] = expected["dsinks"].to(HALF_DTYPE)
    assert_same_bits(actual, expected)


@pytest.mark.slow
def test_torch_compile_with_dynamic_seqlen():
    alibi_slopes = make_alibi_slopes(4)

    def call_attention(q, k, v, sinks):
        options = {"alibi_slopes": alibi_slopes, "softcap": 2.5, "dropout_p": 0.1, "seed": 1}
        return bb.attention(q, k, v, sinks=sinks, return_lse=True, **options)

    compiled = torch.compile(call_attention, fullgraph=True, dynamic=True)
    for seqlen in (20, 45):
        qkv = make_qkv(seqlen, batch_size=3, num_heads=4)
        tensors = *qkv, torch.randn(4, device=DEVICE)
        d_out = make_output_gradient(*qkv)
        actual = compute_results(compiled, tensors, d_out)
        torch.testing.assert_close(actual, compute_results(call_attention, tensors, d_out))
