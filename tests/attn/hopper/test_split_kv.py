"""The Hopper backend's split-KV forward, which runs for few queries and many keys."""

import pytest
import torch

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.mask_patterns import PATTERNS

pytestmark = pytest.mark.usefixtures("hopper_backend")
SEQLEN_K = 9000  # gives four splits


@pytest.mark.parametrize(("head_dim", "head_dim_v"), [(128, 128), (192, 128)])
@pytest.mark.parametrize(
    "window_options", [{}, {"causal": True, "q_offset": -30}, {"window": (6500, 0), "q_offset": 7000}], ids=str
)
def test_windows_and_dropout(head_dim, head_dim_v, window_options):
    """The negative `q_offset` masks whole rows and whole splits."""
    qkv = make_qkv(150, SEQLEN_K, num_heads=4, num_kv_heads=2, head_dim=head_dim, head_dim_v=head_dim_v)
    d_out = make_output_gradient(*qkv)
    options = {"dropout_p": 0.1, "seed": 1, **window_options}
    assert_same_bits(assert_attention_close(qkv, d_out, **options), run_attention(qkv, d_out, **options))


@pytest.mark.parametrize("dropout_p", [0.3, 1.0])
def test_per_batch_q_offsets_and_alibi_in_float16(dropout_p):
    options = {"q_offset": torch.tensor([100, 8000], device=DEVICE), "alibi_slopes": randn(2).abs() / 1024}
    assert_attention_close(make_qkv(70, SEQLEN_K, dtype=torch.float16), causal=True, dropout_p=dropout_p, **options)


def test_mask_sinks_and_broadcast_bias():
    mask, dense_mask = PATTERNS["flashmask_4"](2, 1, 70, SEQLEN_K)
    qkv = make_qkv(70, SEQLEN_K)
    sinks = randn(2) + 8
    bias = randn(1, 2, 70, SEQLEN_K)
    d_out = make_output_gradient(*qkv)
    d_lse = randn(2, 2, 70, dtype=torch.float32)
    assert_attention_close((*qkv, sinks, bias), d_out, d_lse, mask=mask, dense_mask=dense_mask)


def test_row_sum_is_preserved_with_very_large_equal_scores():
    """Every probability is 1 / SEQLEN_K, which a single float32 log-sum-exp could not represent at this magnitude."""
    q, k, v = make_qkv(64, SEQLEN_K, batch_size=1, head_dim=128)
    for tensor in (q, k):
        tensor.zero_()
        tensor[..., 0] = 2**15
    actual = run_attention((q, k, v), torch.ones_like(q))
    assert (actual["dv"].float() / (64 / SEQLEN_K) - 1).abs().max() <= torch.finfo(HALF_DTYPE).eps


def test_shard_output_keeps_float32_precision():
    qkv = make_qkv(70, SEQLEN_K)
    shard_out, shard_lse = bb.attention_forward(*qkv)
    out, lse = bb.attention(*qkv, return_lse=True)
    assert not torch.equal(shard_out, shard_out.to(HALF_DTYPE).float())
    assert (shard_out - out).norm() <= torch.finfo(HALF_DTYPE).eps * shard_out.norm()
    torch.testing.assert_close(shard_lse, lse)
