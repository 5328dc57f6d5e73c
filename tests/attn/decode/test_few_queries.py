"""The calls of `attention` that run the decoding kernel. The backward passes read that kernel's statistics."""

import pytest
import torch

import backburn as bb
from tests.utils.attention_checks import assert_attention_close
from tests.utils.environment import DEVICE, HALF_DTYPE, get_skip_reason
from tests.utils.inputs import make_qkv, randn
from tests.utils.references.attention import attention_reference
from tests.utils.tolerance import assert_error_within_bound

pytestmark = pytest.mark.skipif(bool(get_skip_reason("portable")), reason="needs the portable kernels")


@pytest.fixture(autouse=True)
def decode_calls(monkeypatch):
    """Force the portable backend, and return a list that grows with each call of the decoding kernel's host code."""
    from backburn.attn.decode import host

    calls = []
    forward = host.forward
    monkeypatch.setattr(host, "forward", lambda *args: calls.append(forward(*args)))
    with bb.backend("portable"):
        yield calls


def check_forward(qkv, dense_mask=None, bias=None, **options):
    actual_results = bb.attention(*qkv, bias=bias, return_lse=True, **options)
    options["mask"] = dense_mask
    exact_results = attention_reference(*(x.double() for x in qkv), bias=bias, **options)
    low_precision_results = attention_reference(*qkv, bias=bias, **options)
    for name, actual, exact, low_precision in zip(
        ("out", "lse"), actual_results, exact_results, low_precision_results, strict=True
    ):
        assert_error_within_bound(name, actual, exact, low_precision, exact, qkv[0].dtype)


def test_gradients_with_sinks_and_splits(decode_calls):
    qkv = make_qkv(3, 200, batch_size=1, num_heads=2, num_kv_heads=1)
    assert_attention_close((*qkv, randn(2) + 3), causal=True)
    assert decode_calls


@pytest.mark.parametrize("q_offset", [None, -1, 140, 10**12])
def test_window_at_any_offset(q_offset, decode_calls):
    check_forward(make_qkv(4, 400, batch_size=1, num_heads=3, num_kv_heads=1), window=(260, 1), q_offset=q_offset)
    assert decode_calls


def test_static_cache_with_left_padding(decode_calls):
    """This is transformers' call. The second row's padding covers a whole mask block, and the third's all keys."""
    is_valid = torch.arange(520, device=DEVICE) >= torch.tensor([[0], [150], [520]], device=DEVICE)
    qkv = make_qkv(1, 520, batch_size=3, num_heads=4, num_kv_heads=2)
    options = {"causal": True, "q_offset": torch.tensor(300, device=DEVICE)}
    check_forward(qkv, is_valid[:, None, None], mask=bb.masks.key_padding(is_valid), **options)
    assert decode_calls


@pytest.mark.parametrize(("mask_head_count", "is_decoding"), [(1, True), (2, True), (4, False)])
def test_dense_mask_is_decoded_unless_it_differs_within_group(mask_head_count, is_decoding, decode_calls):
    dense_mask = torch.rand(1, mask_head_count, 16, 200, device=DEVICE) < 0.5
    qkv = make_qkv(16, 200, batch_size=1, num_heads=4, num_kv_heads=2)
    check_forward(qkv, dense_mask, mask=bb.masks.from_dense(dense_mask))
    assert bool(decode_calls) == is_decoding


@pytest.mark.parametrize("bias_shape", [(2, 4, 2, 150), (1, 4, 1, 150), (2, 1, 2, 1)])
def test_bias_with_alibi_and_offset_per_batch_entry(bias_shape, decode_calls):
    options = {"alibi_slopes": randn(4).abs() / 64, "q_offset": torch.tensor([148, 20], device=DEVICE)}
    check_forward(make_qkv(2, 150, num_heads=4, num_kv_heads=2), bias=randn(*bias_shape), causal=True, **options)
    assert decode_calls


def test_shard_output_keeps_float32_precision(decode_calls):
    qkv = make_qkv(1, 200, batch_size=1, num_kv_heads=1)
    shard_out, _ = bb.attention_forward(*qkv)
    assert not torch.equal(shard_out, shard_out.to(HALF_DTYPE).float())
    assert torch.equal(shard_out.to(HALF_DTYPE), bb.attention(*qkv))
    assert decode_calls


@pytest.mark.parametrize(("seqlen_q", "seqlen_k", "dropout_p"), [(17, 40, 0.0), (8, 8, 0.0), (1, 40, 0.5)])
def test_other_calls_use_training_kernel(seqlen_q, seqlen_k, dropout_p, decode_calls):
    bb.attention(*make_qkv(seqlen_q, seqlen_k, batch_size=1, num_heads=1), dropout_p=dropout_p)
    assert not decode_calls
