"""The drop-in for `scaled_dot_product_attention`, against PyTorch's. Argument conversion is tested in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import backburn as bb
from backburn.interop.sdpa import patch, scaled_dot_product_attention
from tests.utils.environment import DEVICE
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.references.attention import assert_within_tolerance, compute_results

native_sdpa = F.scaled_dot_product_attention


def randn_float64(*shape):
    return randn(*shape, dtype=torch.float64)


def runs_backburn(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return torch.ops.backburn.attention in counter.get_flop_counts().get("Global", {})


def assert_matches_pytorch(*tensors, function=scaled_dot_product_attention, **options):
    """Compare the output and all gradients, and return the output."""
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    actual = function(*tensors, **options)
    expected = native_sdpa(*tensors, **options)
    d_out = torch.randn_like(expected)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, leaves, d_out)] for out in (actual, expected)))
    return actual


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q_leading_shape", "k_leading_shape", "v_leading_shape", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 4), (2, 4), (2, 4), False),
        ((3, 2, 4), (3, 2, 4), (3, 2, 4), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 4), (1, 4), (2, 1), False),
        ((1, 1), (2, 4), (2, 4), False),
        ((2, 4), (), (), False),
        ((), (2, 4), (4,), False),
        ((3, 1, 4), (2, 4), (3, 2, 1), False),
        ((2, 4), (2, 2), (2, 2), True),
        ((2, 6), (2, 2), (2, 3), True),
        ((3, 2, 4), (1, 2), (3, 1, 2), True),
        ((4,), (2,), (2,), True),
        ((0, 4), (0, 4), (0, 4), False),
        ((3, 0, 4), (1, 4), (1, 4), False),
    ],
    ids=str,
)
def test_batch_broadcasting_and_gqa(q_leading_shape, k_leading_shape, v_leading_shape, enable_gqa, is_causal):
    for seqlen_q, seqlen_k in [(5, 7), (7, 5)]:
        q = randn_float64(*q_leading_shape, seqlen_q, 8)
        k = randn_float64(*k_leading_shape, seqlen_k, 8)
        v = randn_float64(*v_leading_shape, seqlen_k, 6)
        out = assert_matches_pytorch(q, k, v, is_causal=is_causal, enable_gqa=enable_gqa, scale=0.7)
        assert out.is_contiguous()
    assert runs_backburn(scaled_dot_product_attention, q, k, v, enable_gqa=enable_gqa)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("leading_shape", "mask_shape"),
    [
        ((), (5, 7)),
        ((4,), (4, 5, 7)),
        ((4,), (4, 1, 7)),
        ((4, 4), (5, 7)),
        ((4, 4), (4, 5, 7)),
        ((4, 4), (4, 1, 1, 7)),
        ((4, 4), (4, 4, 5, 1)),
        ((3, 2, 4), (5, 7)),
        ((3, 2, 4), (1, 1, 4, 5, 7)),
        ((3, 2, 4), (2, 1, 5, 7)),
        ((3, 2, 4), (3, 1, 4, 5, 7)),
    ],
    ids=str,
)
def test_mask_broadcasting(leading_shape, mask_shape, mask_dtype):
    mask = randn_float64(*mask_shape)
    if mask_dtype == torch.bool:
        mask = mask > -0.3
    q, k, v = (randn_float64(*leading_shape, seqlen, 8) for seqlen in (5, 7, 7))
    assert_matches_pytorch(q, k, v, mask)


def test_mask_and_is_causal_both_apply():
    qkv = randn_float64(3, 2, 2, 5, 8)
    mask = randn_float64(5, 5) > -1
    torch.testing.assert_close(scaled_dot_product_attention(*qkv, mask, is_causal=True), native_sdpa(*qkv, mask.tril()))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_output_and_gradients_keep_input_strides(backend, layout):
    def call_sdpa(*qkv):
        out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2)
        return out, out  # the second takes the position of the log-sum-exp

    qkv = make_qkv(20, 30)
    if layout == "bhsd":
        qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv]
    d_out = make_output_gradient(*qkv)
    actual = compute_results(call_sdpa, qkv, d_out)
    del actual["lse"]
    assert_within_tolerance(actual, qkv, d_out, causal=True, q_offset=0)
    q, k, v = qkv
    assert [actual[name].stride() for name in ("out", "dq", "dk", "dv")] == [x.stride() for x in (q, q, k, v)]


def test_dropout_p_and_scale_accept_tensors():
    eye = torch.eye(64, dtype=torch.float64, device=DEVICE)
    out = scaled_dot_product_attention(eye, eye, eye, dropout_p=torch.tensor(0.25), scale=torch.tensor(0.0))
    assert (out == 0).double().mean().item() == pytest.approx(0.25, abs=0.03)
    assert out.max().item() == pytest.approx(1 / 64 / 0.75)


@pytest.mark.parametrize(("make_bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias_objects(make_bias, diagonal):
    qkv = [randn_float64(2, 2, seqlen, 8) for seqlen in (5, 7, 7)]
    expected = native_sdpa(*qkv, torch.ones(5, 7, dtype=torch.bool, device=DEVICE).tril(diagonal))
    torch.testing.assert_close(scaled_dot_product_attention(*qkv, make_bias(5, 7)), expected)
    with patch():
        torch.testing.assert_close(F.scaled_dot_product_attention(*qkv, make_bias(5, 7)), expected)
        torch.testing.assert_close(native_sdpa(*qkv, make_bias(5, 7)), expected)  # a reference from before the patch
        with sdpa_kernel(SDPBackend.MATH):
            torch.testing.assert_close(F.scaled_dot_product_attention(*qkv, make_bias(5, 7)), expected)
    torch.testing.assert_close(native_sdpa(*qkv, make_bias(5, 7)), expected)


@pytest.mark.parametrize(
    ("num_kv_heads", "options", "message"),
    [
        (2, {}, "GQA requires enable_gqa"),
        (3, {"enable_gqa": True}, "must divide query's"),
        (4, {"attn_mask": torch.ones(2, 5, 5)}, r"attn_mask must be broadcastable to \(2, 4, 5, 5\)"),
        (4, {"attn_mask": torch.ones(1, 2, 4, 5, 5)}, "attn_mask must be broadcastable"),
        (4, {"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, "attn_mask must be a bool or floating-point"),
        (4, {"attn_mask": causal_upper_left(5, 5), "is_causal": True}, "is_causal must be False"),
        (4, {"attn_mask": causal_lower_right(3, 5)}, r"for the lengths \(5, 5\)"),
        (4, {"is_causal": 1}, "is_causal must be True or False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_arguments_raise(num_kv_heads, options, message):
    q = randn_float64(2, 4, 5, 8)
    k, v = randn_float64(2, 2, num_kv_heads, 5, 8)
    with pytest.raises((ValueError, TypeError), match=message):
        scaled_dot_product_attention(q, k, v, **options)


def test_patches_apply_immediately_and_can_be_undone_in_any_order():
    first_patch = patch()
    second_patch = patch()
    try:
        assert F.scaled_dot_product_attention is bb.interop.sdpa.scaled_dot_product_attention
        first_patch.undo()
        first_patch.undo()
        assert F.scaled_dot_product_attention is not native_sdpa
    finally:
        first_patch.undo()
        second_patch.undo()
    assert F.scaled_dot_product_attention is native_sdpa
    with pytest.raises(KeyError), patch():
        raise KeyError
    assert F.scaled_dot_product_attention is native_sdpa


def test_patch_applies_to_pytorch_modules_and_compiled_code():
    def record_graph(graph_module, _):
        graph_sources.append(graph_module.code)
        return graph_module

    @torch.compile(fullgraph=True, backend=record_graph)
    def run_compiled(x):
        return F.scaled_dot_product_attention(x, x, x, x[0, 0, :2] > 0, is_causal=False)

    graph_sources = []
    layer = torch.nn.TransformerDecoderLayer(16, 2, 16, dropout=0.0, device=DEVICE, dtype=torch.float64)
    x = randn_float64(5, 2, 16)
    expected = layer(x, x)
    with patch():
        assert runs_backburn(layer, x, x)
        torch.testing.assert_close(layer(x, x), expected)
        patched_out = run_compiled(x)
    assert not runs_backburn(layer, x, x)
    torch.testing.assert_close(patched_out, run_compiled(x))
    assert ["backburn" in source for source in graph_sources] == [True, False]


def test_dynamic_shapes_do_not_recompile():
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seqlen_q, seqlen_k in [(9, 11), (13, 15)]:
            q = randn_float64(3, 4, seqlen_q, 8)
            k, v = (randn_float64(3, 2, seqlen_k, 8) for _ in range(2))
            mask = randn_float64(4, seqlen_q, seqlen_k)
            assert_matches_pytorch(q, k, v, mask, function=compiled, enable_gqa=True)


def test_unsupported_calls_fall_back_to_pytorch():
    def run_self_attention(x):
        return F.scaled_dot_product_attention(x, x, x)

    def compute_second_derivative(x):
        with sdpa_kernel(SDPBackend.MATH):
            (gradient,) = torch.autograd.grad(run_self_attention(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    x = randn_float64(2, 5, 8).requires_grad_()
    large_head_dim_input = randn_float64(1, 2, 5, 520)
    sequences = [randn(seqlen, 2, 8, dtype=torch.float32) for seqlen in (3, 5)]
    nested_input = torch.nested.nested_tensor(sequences, layout=torch.jagged)
    calls = [
        lambda: run_self_attention(large_head_dim_input),
        lambda: run_self_attention(nested_input.transpose(1, 2)).values(),
        lambda: torch.func.grad(lambda x: run_self_attention(x).sum())(x),
        lambda: compute_second_derivative(x),
    ]
    expected = [call() for call in calls]
    with patch():
        torch.testing.assert_close([call() for call in calls], expected)
