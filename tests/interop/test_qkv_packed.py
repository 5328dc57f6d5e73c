"""Packed QKV and KV inputs, whose gradient the kernels write as one tensor."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import backburn as bb
from backburn.attn.qkv_packed import qkv_packed_attention
from backburn.interop.flash_attn import flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from tests.interop.operator_log import OperatorLog
from tests.utils.attention_checks import assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import make_output_gradient, make_qkv, randn

each_packed_count = pytest.mark.parametrize("packed_count", [2, 3], ids=["kv", "qkv"])


def compute_packed_results(function, qkv, packed_count, d_out, d_lse=None):
    """Return the results of `function(q, packed)` under the names that `run_attention` uses."""
    q = qkv[0].detach().requires_grad_() if packed_count == 2 else None
    packed = torch.stack(qkv[-packed_count:], -3).detach().requires_grad_()
    out, lse = function(q, packed)
    if d_lse is None:
        out.backward(d_out)
    else:
        torch.autograd.backward([out, lse], [d_out, d_lse])
    dq, dk, dv = packed.grad.unbind(-3) if q is None else (q.grad, *packed.grad.unbind(-3))
    return {"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk, "dv": dv}


@pytest.mark.parametrize("is_varlen", [False, True], ids=["dense", "varlen"])
@each_packed_count
def test_packed_inputs_match_separate_inputs_bitwise(backend, packed_count, is_varlen):
    seqlen = 1500 if DEVICE == "cuda" else 20  # on a GPU, long enough for split reductions
    qkv = make_qkv(seqlen, batch_size=1, num_kv_heads=packed_count - 1)
    cu_seqlens = None
    if is_varlen:
        qkv = [x[0] for x in qkv]
        # The rows before and after the sequences must be zeroed.
        cu_seqlens = (torch.tensor([2, 7, seqlen - 5], dtype=torch.int32, device=DEVICE), None)
    d_out = make_output_gradient(*qkv)
    function = functools.partial(qkv_packed_attention, cu_seqlens=cu_seqlens, causal=True, return_lse=True)
    actual = compute_packed_results(function, qkv, packed_count, d_out)
    assert_same_bits(actual, run_attention(qkv, d_out, cu_seqlens=cu_seqlens or (), causal=True))


@each_packed_count
def test_all_gradients_match_in_eager_and_compiled_mode(packed_count):
    def call_attention(q, packed):
        return qkv_packed_attention(q, packed, sinks=sinks, bias=bias, dropout_p=0.2, seed=3, return_lse=True)

    for seqlen in (9, 12):
        qkv = make_qkv(seqlen, head_dim=4, dtype=torch.float64)
        sinks = randn(2, dtype=torch.float64).requires_grad_()
        bias = randn(seqlen, seqlen, dtype=torch.float64).requires_grad_()
        d_out = make_output_gradient(*qkv)
        d_lse = randn(2, 2, seqlen, dtype=torch.float64)
        expected = run_attention((*qkv, sinks, bias), d_out, d_lse, dropout_p=0.2, seed=3)
        for function in (call_attention, torch.compile(call_attention, fullgraph=True, backend="aot_eager")):
            sinks.grad = bias.grad = None
            actual = compute_packed_results(function, qkv, packed_count, d_out, d_lse)
            torch.testing.assert_close(actual | {"dsinks": sinks.grad, "dbias": bias.grad}, expected)


def test_both_passes_run_without_copies_and_backward_passes_opcheck():
    def record_operators(graph_module, _):
        targets = [node.target for node in graph_module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        compiled_operators.extend(op for op in targets if not op.is_view)
        return make_boxed_func(graph_module)

    qkv = randn(2, 9, 3, 2, 64).requires_grad_()
    d_out = randn(2, 9, 2, 64)
    with OperatorLog() as eager_log:
        torch.autograd.grad(flash_attn_qkvpacked_func(qkv), qkv, d_out)
    compiled_operators = []
    compiler = aot_autograd(fw_compiler=record_operators)
    torch.autograd.grad(torch.compile(flash_attn_qkvpacked_func, fullgraph=True, backend=compiler)(qkv), qkv, d_out)

    backward_op = torch.ops.backburn.attention_qkv_backward.default
    assert eager_log.operators == compiled_operators == [torch.ops.backburn.attention.default, backward_op]
    _, backward_args = eager_log.arguments
    torch.library.opcheck(backward_op, tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in backward_args))


def test_autocast_and_inference_mode():
    qkv = randn(2, 9, 3, 2, 64, dtype=torch.float32).requires_grad_()
    expected = bb.attention(*qkv.to(HALF_DTYPE).unbind(2))
    with torch.autocast(DEVICE, HALF_DTYPE):
        assert torch.equal(flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:]), expected)
    with torch.inference_mode():
        assert torch.equal(flash_attn_qkvpacked_func(qkv.to(HALF_DTYPE)), expected)


def test_double_backward_raises():
    qkv = randn(2, 9, 3, 2, 64, dtype=torch.float32).requires_grad_()
    (gradient,) = torch.autograd.grad(flash_attn_qkvpacked_func(qkv.to(HALF_DTYPE)).sum(), qkv, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


def test_backward_raises_after_input_is_modified_in_place():
    qkv = randn(2, 9, 3, 2, 64).requires_grad_().clone()
    out = flash_attn_qkvpacked_func(qkv)
    qkv.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
