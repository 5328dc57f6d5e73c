"""The functions with flash-attn's signatures, against the float64 reference."""

import functools

import pytest
import torch
import torch.nn.functional as F

from backburn.interop import flash_attn
from tests.interop.operator_log import OperatorLog
from tests.utils.environment import DEVICE
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.references.attention import attention_reference, compute_results, varlen_attention_reference

NUM_HEADS = 4

each_variant = pytest.mark.parametrize("variant", ["func", "kvpacked_func", "qkvpacked_func"])
each_layout = pytest.mark.parametrize("is_varlen", [False, True], ids=["dense", "varlen"])


def call_variant(variant, qkv, cu_seqlens, *args, **kwargs):
    """Call `flash_attn_{variant}`, or its varlen form if `cu_seqlens` is not empty, with q, k and v packed for it."""
    q, k, v = qkv
    tensors = qkv
    if variant == "kvpacked_func":
        tensors = (q, torch.stack([k, v], -3))
    elif variant == "qkvpacked_func":
        tensors = (torch.stack(qkv, -3),)
        cu_seqlens = cu_seqlens[:1]
    name = f"flash_attn_varlen_{variant}" if cu_seqlens else f"flash_attn_{variant}"
    return getattr(flash_attn, name)(*tensors, *cu_seqlens, *get_max_seqlens(cu_seqlens), *args, **kwargs)


def get_max_seqlens(cu_seqlens):
    return [int(offsets.diff().max()) for offsets in cu_seqlens]


def make_inputs(variant, is_varlen):
    """Return float64 q, k and v, and `cu_seqlens`. Unless QKV is packed, k differs from q in length and head count."""
    is_qkv_packed = variant == "qkvpacked_func"
    seqlen_k, num_kv_heads = (9, NUM_HEADS) if is_qkv_packed else (11, 2)
    qkv = make_qkv(9, seqlen_k, num_heads=NUM_HEADS, num_kv_heads=num_kv_heads, head_dim=4, dtype=torch.float64)
    if not is_varlen:
        return qkv, ()
    q_offsets = [0, 7, 7, 16]
    kv_offsets = q_offsets if is_qkv_packed else [0, 10, 13, 21]
    cu_seqlens = [torch.tensor(offsets, dtype=torch.int32, device=DEVICE) for offsets in (q_offsets, kv_offsets)]
    return [x.flatten(0, 1) for x in qkv], cu_seqlens


def compute_reference(q, k, v, cu_seqlens, **options):
    if cu_seqlens:
        return varlen_attention_reference(q, k, v, cu_seqlens=cu_seqlens, **options)
    return attention_reference(q, k, v, **options)


@each_layout
@each_variant
def test_default_and_positional_arguments(variant, is_varlen):
    def call_with_arguments(args, *qkv):
        out = call_variant(variant, qkv, cu_seqlens, *args)
        return out, out  # the second takes the position of the log-sum-exp

    qkv, cu_seqlens = make_inputs(variant, is_varlen)
    slopes = torch.rand(NUM_HEADS, device=DEVICE)
    score_options = {"softcap": 2.0, "alibi_slopes": slopes}
    d_out = make_output_gradient(*qkv)
    for args, options in [
        ((), {}),
        (
            (0.0, 0.3, True, (3, -1), 2.0, slopes, True),
            {"scale": 0.3, "causal": True, "window": (3, None), **score_options},
        ),
        ((0.0, None, False, (-1, 0), 2.0, slopes), {"window": (None, 0), **score_options}),
    ]:
        actual = compute_results(functools.partial(call_with_arguments, args), qkv, d_out)
        expected = compute_results(functools.partial(compute_reference, cu_seqlens=cu_seqlens, **options), qkv, d_out)
        torch.testing.assert_close(actual, expected | {"lse": expected["out"]})


@each_layout
@each_variant
def test_probabilities_reproduce_output_and_negate_dropped_elements(variant, is_varlen):
    dropout_p = 0.25
    (q, k, v), cu_seqlens = make_inputs(variant, is_varlen)
    torch.manual_seed(1)
    out, lse, probs = call_variant(variant, (q, k, v), cu_seqlens, dropout_p, causal=True, return_attn_probs=True)
    torch.manual_seed(1)
    assert torch.equal(out, call_variant(variant, (q, k, v), cu_seqlens, dropout_p, causal=True))
    out_without_dropout, expected_lse = compute_reference(q, k, v, cu_seqlens, causal=True)
    torch.testing.assert_close(lse, expected_lse)
    assert list(probs.shape[2:]) == (get_max_seqlens(cu_seqlens) if is_varlen else [q.shape[1], k.shape[1]])

    v = v.repeat_interleave(NUM_HEADS // v.shape[-2], -2)
    for index, sequence_probs in enumerate(probs):
        q_index = kv_index = index
        if is_varlen:
            q_index, kv_index = (slice(*offsets[index : index + 2].tolist()) for offsets in cu_seqlens)
        for decoded_probs, expected in [
            (sequence_probs.clamp(min=0) / (1 - dropout_p), out[q_index]),
            (sequence_probs.abs(), out_without_dropout[q_index]),
        ]:
            actual = torch.einsum("hij,jhd->ihd", decoded_probs[..., : len(v[kv_index])], v[kv_index])
            torch.testing.assert_close(actual, F.pad(expected, (0, 0, 0, 0, 0, len(actual) - len(expected))))


@each_layout
@each_variant
def test_return_attn_probs_without_dropout_returns_lse_and_empty_probabilities(variant, is_varlen):
    qkv, cu_seqlens = make_inputs(variant, is_varlen)
    with OperatorLog() as log:
        out, lse, probs = call_variant(variant, qkv, cu_seqlens, return_attn_probs=True)
    torch.testing.assert_close((out, lse), compute_reference(*qkv, cu_seqlens))
    assert probs.shape == (0,)
    assert log.operators.count(torch.ops.backburn.attention.default) == 1


@each_layout
@each_variant
def test_arguments_are_converted_as_in_flash_attn(variant, is_varlen):
    qkv, cu_seqlens = make_inputs(variant, is_varlen)
    for provided, canonical in [
        ({"window_size": torch.tensor([3, 1])}, {"window_size": (3, 1)}),
        ({"window_size": tuple(torch.tensor([-1, 2]))}, {"window_size": (-1, 2)}),
        ({"softcap": -1}, {}),
        ({"softcap": torch.tensor(2.0), "softmax_scale": torch.tensor(0.25)}, {"softcap": 2.0, "softmax_scale": 0.25}),
        ({"causal": 1, "deterministic": 1, "return_attn_probs": 0}, {"causal": True}),
        ({"causal": 0, "return_attn_probs": 1}, {"return_attn_probs": True}),
        ({"causal": torch.tensor(True), "deterministic": None}, {"causal": True}),
    ]:
        actual, expected = (call_variant(variant, qkv, cu_seqlens, **options) for options in (provided, canonical))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_unpad_input_and_pad_input():
    x = randn(3, 4, 2, 5, dtype=torch.float64).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]], device=DEVICE)
    tokens, indices, cu_seqlens, max_seqlen, used_seqlens = flash_attn.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()])
    assert indices.tolist() == [1, 2, 8, 9, 11]
    assert (cu_seqlens.tolist(), max_seqlen, used_seqlens.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    assert cu_seqlens.dtype == used_seqlens.dtype == torch.int32

    padded = flash_attn.pad_input(tokens, indices, batch=3, seqlen=4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)

    _, _, cu_seqlens, max_seqlen, used_seqlens = flash_attn.unpad_input(x, mask, unused_mask=1 - mask)
    assert (cu_seqlens.tolist(), max_seqlen, used_seqlens.tolist()) == ([0, 4, 8, 12], 4, [2, 0, 3])


def test_index_first_axis_and_index_put_first_axis():
    x = randn(5, 2, 3, dtype=torch.float64).requires_grad_()
    indices = torch.tensor([3, 0, 4], device=DEVICE)
    rows = flash_attn.index_first_axis(x, indices)
    assert torch.equal(rows, x[indices])
    scattered = flash_attn.index_put_first_axis(rows, indices, 5)
    assert torch.equal(scattered, x * torch.tensor([1, 0, 0, 1, 1], device=DEVICE)[:, None, None])
    assert torch.equal(torch.autograd.grad(scattered, x, x)[0], scattered)


def test_invalid_arguments_raise():
    q = randn(2, 9, 2, 64)
    cu_seqlens = torch.tensor([0, 9])
    varlen_args = (cu_seqlens, cu_seqlens, 9, 9)
    for function, message in [
        (lambda: flash_attn.flash_attn_varlen_func(*[q[0]] * 3, *varlen_args, block_table=cu_seqlens), "paged"),
        (lambda: flash_attn.flash_attn_qkvpacked_func(q), r"qkv must be \[batch, seqlen, 3, heads, head_dim\]"),
        (lambda: flash_attn.flash_attn_varlen_kvpacked_func(q[0], q[:, :3, None], *varlen_args), r"\[tokens, 2,"),
        (lambda: flash_attn.flash_attn_func(q, q, q, window_size=5), "window_size must be a pair"),
        (lambda: flash_attn.flash_attn_func(q, q, q, softcap=float("nan")), "softcap must be"),
        (lambda: flash_attn.flash_attn_func(q, q, q, window_size=torch.arange(3)), "window_size must be a pair"),
        (lambda: flash_attn.flash_attn_func(q, q, q, window_size=torch.ones(2)), "window_size must be two ints"),
        (lambda: flash_attn.flash_attn_func(q, q, q, causal="False"), "causal must be True or False"),
        (lambda: flash_attn.unpad_input(q, q[:, :5, 0, 0]), "attention_mask must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            function()
