"""A call on the eager fast path behaves as it does through the dispatcher."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import backburn as bb
from backburn.runtime.replay import cache, codegen
from tests.utils import replay_checks
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import make_qkv, randn


@pytest.fixture(autouse=True)
def early_replay(monkeypatch, verified_replay):
    replay_checks.enable_replay_on_any_device(monkeypatch, warmup_call_count=2)
    with bb.backend("portable"):
        yield


def warm_up_replay(function, *arguments, **options):
    for _ in range(5):
        result = function(*arguments, **options)
        torch.autograd.backward(result, torch.ones_like(result))
    assert result.grad_fn.call.backward_replay is not None


def make_leaves(*shapes):
    return [randn(*shape).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"zero_centered": 1}, TypeError, "zero_centered must be True or False"),
        ({"eps": {}}, TypeError, "eps must be a number"),
        ({"weight": torch.ones(16, dtype=HALF_DTYPE, device="meta")}, ValueError, "weight must be on"),
        ({"weight": torch.ones(16, dtype=HALF_DTYPE, device=DEVICE).to_sparse()}, TypeError, "weight must be a dense"),
    ],
)
def test_invalid_arguments_raise_after_replay(options, error, message):
    x, weight = make_leaves((3, 16), (16,))
    valid_options = {"weight": weight.detach(), "zero_centered": True}
    warm_up_replay(bb.rms_norm, x, **valid_options)
    for _ in range(3):
        with pytest.raises(error, match=message):
            bb.rms_norm(x, **valid_options | options)


def test_alibi_slopes_requiring_grad_raise_in_every_call():
    for _ in range(3):
        with pytest.raises(ValueError, match="alibi_slopes must not require a gradient"):
            bb.attention(*make_qkv(5, num_heads=1), alibi_slopes=torch.ones(1, device=DEVICE, requires_grad=True))


def compute_dispatched_gradient(function, x):
    with FlopCounterMode(display=False):  # any dispatch mode disables the fast path
        return torch.autograd.grad(function().sum(), x)[0]


def test_bias_gets_gradient_after_replays_with_constant_bias():
    q, bias = make_leaves((1, 9, 1, 16), (9, 9))
    k, v = randn(2, 1, 9, 1, 16)
    expected = compute_dispatched_gradient(lambda: bb.attention(q, k, v, bias=bias), bias)
    warm_up_replay(bb.attention, q, k, v, bias=bias.detach())
    for _ in range(4):
        assert torch.equal(torch.autograd.grad(bb.attention(q, k, v, bias=bias).sum(), bias)[0], expected)


def test_cast_bias_gets_gradient_after_replays_without_grad():
    """Under `no_grad`, the cast bias does not require a gradient, although the argument does."""
    q = randn(1, 9, 1, 16, dtype=torch.float16)
    bias = randn(9, 9, dtype=torch.bfloat16).requires_grad_()

    def run_attention():
        with torch.autocast(DEVICE, torch.float16):
            return bb.attention(q, q, q, bias=bias)

    expected = compute_dispatched_gradient(run_attention, bias)
    with torch.no_grad():
        for _ in range(3):
            run_attention()
    assert torch.equal(torch.autograd.grad(run_attention().sum(), bias)[0], expected)


def test_forced_backend_applies_after_replay():
    (x,) = make_leaves((3, 10))
    warm_up_replay(bb.softmax, x)
    with bb.backend("reference"):
        warm_up_replay(bb.softmax, x.double())
    with pytest.raises(ValueError, match="does not support these arguments"):
        bb.softmax(x.double())


def save_transposed():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().t().contiguous(), torch.t)


@pytest.mark.parametrize("context", [contextlib.nullcontext, save_transposed, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize(
    "change_layout", [torch.clone, lambda dy: dy.T.contiguous().T, lambda dy: torch._neg_view(-dy), lambda dy: dy[:1]]
)
def test_backward_accepts_any_layout(context, change_layout):
    x, weight = make_leaves((4, 24), (24,))
    warm_up_replay(bb.layer_norm, x, weight)
    dy = change_layout(randn(4, 24)).expand(4, 24)
    with FlopCounterMode(display=False):
        expected = torch.autograd.grad(bb.layer_norm(x, weight), (x, weight), dy)
    with context():
        y = bb.layer_norm(x, weight)
    torch.testing.assert_close(torch.autograd.grad(y, (x, weight), dy), expected)


def test_zero_tensor_and_negative_view_have_different_keys():
    x, dy = make_leaves((2, 12), (2, 6))
    expected = torch.autograd.grad(bb.swiglu(x), x, dy)[0]
    for _ in range(4):
        assert not torch.autograd.grad(bb.swiglu(x).sgn().sum(), x)[0].any()
        assert torch.equal(torch.autograd.grad(bb.swiglu(x), x, torch._neg_view(-dy.detach()))[0], expected)


def test_batched_gradients_and_inference_mode_bypass_replay():
    (x,) = make_leaves((2, 26))
    warm_up_replay(bb.softmax, x)
    batched_dy = randn(2, 2, 26)
    expected = torch.stack([torch.autograd.grad(bb.softmax(x), x, dy)[0] for dy in batched_dy])
    assert torch.equal(torch.autograd.grad(bb.softmax(x), x, batched_dy, is_grads_batched=True)[0], expected)
    with torch.inference_mode(), torch.enable_grad():
        assert not bb.softmax(x).requires_grad


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_replay_recomputes_checkpoint(is_reentrant):
    (x,) = make_leaves((2, 30 + is_reentrant))
    for _ in range(2):
        x.grad = None
        y = checkpoint(bb.dropout, x, use_reentrant=is_reentrant)
        y.sum().backward()
        assert torch.equal(x.grad != 0, y != 0)


def test_modified_saved_input_raises():
    cu_seqlens = torch.tensor([0, 7], device=DEVICE)
    qkv = make_leaves(*[(7, 1, 16)] * 3)
    warm_up_replay(lambda: bb.varlen_attention(*qkv, cu_seqlens)._base)
    y = bb.varlen_attention(*qkv, cu_seqlens)
    qkv[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_dropout_keeps_its_second_derivative():
    x, dy = make_leaves((2, 18), (2, 18))
    warm_up_replay(bb.dropout, x, seed=1)
    (dx,) = torch.autograd.grad(bb.dropout(x, seed=1), x, dy, create_graph=True)
    assert torch.equal(
        torch.autograd.grad(dx.sum(), dy)[0], 2.0 * bb.dropout_mask(1, x.shape, 0.5, DEVICE).to(HALF_DTYPE)
    )


def test_forward_mode_tangent_raises():
    (x,) = make_leaves((2, 20))
    warm_up_replay(bb.gelu, x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        bb.gelu(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
    warm_up_replay(bb.dropout, x)
    y = bb.dropout(x)
    dy = torch.ones_like(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        torch.autograd.grad(y, x, torch.autograd.forward_ad.make_dual(dy, dy))


def test_dispatch_mode_sees_each_pass():
    qkv = make_leaves(*[(1, 8, 1, 16)] * 3)
    warm_up_replay(bb.attention, *qkv)
    out = bb.attention(*qkv)
    with FlopCounterMode(display=False) as counter:
        bb.attention(*qkv)
        out.sum().backward()
    assert set(counter.get_flop_counts()["Global"]) == {
        torch.ops.backburn.attention,
        torch.ops.backburn.attention_backward,
    }


@pytest.mark.parametrize("is_replayed", [False, True])
def test_compiled_autograd_traces_the_node(is_replayed):
    x, weight = make_leaves((2, 22), (22,))
    if is_replayed:
        warm_up_replay(bb.rms_norm, x, weight)
    expected = compute_dispatched_gradient(lambda: bb.rms_norm(x, weight), x)
    y = bb.rms_norm(x, weight)
    x.grad = None
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        y.sum().backward()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize("function", [bb.gelu, bb.rms_norm, lambda x: bb.attention(*x.view(1, 1, 1, 3, -1).unbind(3))])
def test_missing_second_derivative_raises_in_every_call(function):
    (x,) = make_leaves((1, 48))
    for _ in range(4):
        y = function(x)
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad((x + dx).sum(), x)


def test_list_argument_is_copied_and_validated():
    qkv = [x[0] for x in make_qkv(9, batch_size=1, num_heads=1, head_dim=16)]
    cu_seqlens = torch.tensor([0, 9])
    window = [1, 0]
    first, *_ = (bb.varlen_attention(*qkv, cu_seqlens, window=window) for _ in range(4))
    window[0] = 5
    assert torch.equal(bb.varlen_attention(*qkv, cu_seqlens, window=[1, 0]), first)
    assert not torch.equal(bb.varlen_attention(*qkv, cu_seqlens, window=window), first)
    with pytest.raises(TypeError, match="window must be ints"):
        bb.varlen_attention(*qkv, cu_seqlens, window=[1.0, 0])


def test_inference_tensor_parameters_are_replayed():
    with torch.inference_mode():
        norm = bb.nn.RMSNorm(8, device=DEVICE)
    with torch.no_grad():
        first, *later = (norm(torch.ones(2, 8, device=DEVICE)) for _ in range(4))
    assert all(torch.equal(y, first) for y in later)


def test_repeated_tensor_keeps_gradient_bits():
    (x,) = make_leaves((9, 1, 16))
    cu_seqlens = torch.tensor([0, 9], device=DEVICE)
    dy = randn(9, 1, 16)
    with FlopCounterMode(display=False):
        expected = torch.autograd.grad(bb.varlen_attention(x, x, x, cu_seqlens), x, dy)[0]
    for _ in range(4):
        assert torch.equal(torch.autograd.grad(bb.varlen_attention(x, x, x, cu_seqlens), x, dy)[0], expected)


def get_profiled_operators(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events() if event.name.startswith("backburn::")}


def test_first_call_bypasses_the_dispatcher_unless_replay_is_disabled(monkeypatch):
    (x,) = make_leaves((2, 16))
    assert not get_profiled_operators(lambda: bb.rms_norm(x).sum().backward())
    monkeypatch.setattr(cache, "IS_ENABLED", False)
    expected_names = {"backburn::norm", "backburn::norm_backward"}
    assert get_profiled_operators(lambda: bb.rms_norm(x[:1]).sum().backward()) == expected_names


def test_first_call_materializes_negative_views():
    x, dy = make_leaves((2, 16), (2, 16))
    with FlopCounterMode(display=False):
        expected_y = bb.gelu(x)
        expected_dx = torch.autograd.grad(expected_y, x, dy)[0]
    assert torch.equal(bb.gelu(torch._neg_view(-x)), expected_y)
    assert torch.equal(torch.autograd.grad(bb.gelu(x), x, torch._neg_view(-dy.detach()))[0], expected_dx)


def test_dispatch_mode_sees_the_backward_of_a_first_call():
    out = bb.attention(*make_leaves(*[(1, 8, 1, 16)] * 3))
    with FlopCounterMode(display=False) as counter:
        out.sum().backward()
    assert set(counter.get_flop_counts()["Global"]) == {torch.ops.backburn.attention_backward}


def test_new_sizes_reuse_the_compiled_replay():
    warm_up_replay(bb.softmax, *make_leaves((3, 16)))
    compilation_count = codegen._compile_function.cache_info().misses
    (x,) = make_leaves((5, 16))
    warm_up_replay(bb.softmax, x)
    assert codegen._compile_function.cache_info().misses == compilation_count
    with FlopCounterMode(display=False):
        expected = bb.softmax(x)
    assert torch.equal(bb.softmax(x), expected)
