"""The Hopper backend with head dimensions over 128."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.mask_patterns import PATTERNS, get_flashmask_pattern

pytestmark = pytest.mark.usefixtures("hopper_backend")
# The backward has two passes for the first pair, and three for the second.
parametrize_head_dims = pytest.mark.parametrize(("head_dim", "head_dim_v"), [(192, 128), (256, 256)])
VARLEN_TOKEN_COUNT = 1105


def make_cu_seqlens():
    """Return offsets with an empty sequence, a sequence of one token, and unused tokens at the end."""
    return torch.tensor([0, 700, 701, 829, 829, 1100], dtype=torch.int32, device=DEVICE)


def make_varlen_qkv(**options):
    return [x[0] for x in make_qkv(VARLEN_TOKEN_COUNT, batch_size=1, num_heads=4, num_kv_heads=2, **options)]


@pytest.mark.parametrize(
    ("head_dim", "head_dim_v"), [(136, 8), (192, 192), (200, 128), (248, 256), (64, 256), (128, 136)]
)
def test_head_dims(head_dim, head_dim_v):
    assert_attention_close(make_qkv(300, 450, head_dim=head_dim, head_dim_v=head_dim_v), causal=True, dropout_p=0.2)


@parametrize_head_dims
@settings(max_examples=25)
@given(data=st.data())
def test_random_seqlens_heads_and_windows(head_dim, head_dim_v, data):
    seqlens = st.integers(1, 700) | st.sampled_from([1, 63, 64, 65, 128, 129])
    window_bounds = st.none() | st.integers(0, 700)
    window_options = {
        "causal": st.booleans(),
        "window": st.tuples(window_bounds, window_bounds),
        "q_offset": st.none() | st.integers(-700, 700),
    }
    num_kv_heads = data.draw(st.integers(1, 2))
    gqa_group_size = data.draw(st.integers(1, 3))
    torch.manual_seed(0)
    qkv = make_qkv(
        seqlen_q=data.draw(seqlens),
        seqlen_k=data.draw(seqlens),
        num_heads=num_kv_heads * gqa_group_size,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
    )
    dropout_p = data.draw(st.sampled_from([0.0, 0.3]))
    assert_attention_close(qkv, dropout_p=dropout_p, **data.draw(st.fixed_dictionaries(window_options)))


@parametrize_head_dims
@pytest.mark.parametrize("pattern_name", ["documents", "every_rule"])
def test_masks(pattern_name, head_dim, head_dim_v):
    mask, dense_mask = PATTERNS[pattern_name](2, 1, 900, 900)
    qkv = make_qkv(900, head_dim=head_dim, head_dim_v=head_dim_v)
    assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, dropout_p=0.2)


@pytest.mark.parametrize("mask_head_count", [2, 4])
def test_mask_per_kv_head_or_query_head(mask_head_count):
    mask, dense_mask = get_flashmask_pattern(causal=False, bound_count=4)(80, mask_head_count, 300, 300)
    qkv = make_qkv(300, batch_size=80, num_heads=4, num_kv_heads=2, head_dim=256)
    assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, dropout_p=0.2)


@pytest.mark.parametrize("softcap", [None, 2.5])
def test_alibi_with_shared_and_separate_dk_dv_passes(softcap):
    """dK and dV share a pass only without a softcap."""
    qkv = make_qkv(300, 450, num_heads=4, num_kv_heads=2, head_dim=192, head_dim_v=128, dtype=torch.float16)
    assert_attention_close(qkv, softcap=softcap, alibi_slopes=randn(4).abs() / 16, causal=True)


def test_misaligned_inputs():
    qkv = [x[..., 1:] for x in make_qkv(300, head_dim=193, head_dim_v=129)]
    d_out = randn(2, 300, 2, 129)[..., 1:]
    assert_same_bits(run_attention(qkv, d_out), run_attention([x.contiguous() for x in qkv], d_out.contiguous()))


def test_varlen_with_every_option():
    cu_seqlens = make_cu_seqlens()
    qkv = make_varlen_qkv(head_dim=256, dtype=torch.float16)
    sinks = randn(4)
    options = {"softcap": 2.5, "alibi_slopes": randn(4).abs() / 16, "causal": True, "dropout_p": 0.2}
    d_out = make_output_gradient(*qkv)
    d_lse = randn(4, VARLEN_TOKEN_COUNT, dtype=torch.float32)
    assert_attention_close([*qkv, sinks], d_out, d_lse, cu_seqlens=(cu_seqlens, cu_seqlens), **options)


def test_varlen_with_shared_dk_dv_pass():
    cu_seqlens = make_cu_seqlens()
    qkv = make_varlen_qkv(head_dim=192, head_dim_v=128)
    assert_attention_close(qkv, cu_seqlens=(cu_seqlens, cu_seqlens), causal=True)


def test_very_large_scores_with_shared_dk_dv_pass():
    """With a one-hot dO, dV holds the probabilities that the backward recomputed, which must sum to 1."""
    q, k, v = make_qkv(128, 300, batch_size=1, head_dim=192, head_dim_v=128)
    d_out = torch.eye(128, dtype=q.dtype, device=DEVICE)[None, :, None].expand(1, 128, 2, 128)
    actual = run_attention((q * 1e3, k * 1e3, v), d_out)
    assert all(x.isfinite().all() for x in actual.values())
    assert (actual["dv"].float().sum(1) - 1).abs().max() <= torch.finfo(q.dtype).eps


@parametrize_head_dims
@pytest.mark.large
def test_deterministic_with_many_work_tiles_per_cta(head_dim, head_dim_v):
    qkv = make_qkv(600, batch_size=24, num_heads=16, num_kv_heads=4, head_dim=head_dim, head_dim_v=head_dim_v)
    d_out = make_output_gradient(*qkv)
    options = {"window": (200, 70), "dropout_p": 0.1, "seed": 1}
    expected = assert_attention_close(qkv, d_out, **options)
    for _ in range(10):
        assert_same_bits(expected, run_attention(qkv, d_out, **options))


@pytest.mark.large
def test_gqa_group_spans_several_multi_head_work_tiles():
    assert_attention_close(make_qkv(600, batch_size=12, num_heads=16, num_kv_heads=4, head_dim=256), dropout_p=0.1)


def test_qkv_packed_gradient_matches_unpacked():
    qkv = randn(2, 300, 3, 2, 256).requires_grad_()
    d_out = randn(2, 300, 2, 256)
    (actual,) = torch.autograd.grad(bb.interop.flash_attn.flash_attn_qkvpacked_func(qkv), qkv, d_out)
    (expected,) = torch.autograd.grad(bb.attention(*qkv.unbind(2)), qkv, d_out)
    assert torch.equal(actual, expected)


def test_bias_is_rejected():
    with pytest.raises(ValueError, match="bias requires head_dim <= 128"):
        bb.attention(*make_qkv(8, head_dim=192), bias=randn(8, 8))
