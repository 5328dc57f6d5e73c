"""A checkpoint recomputes with the SDPA implementation of its forward, whether or not the backward is patched."""

import contextlib
import functools
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.utils.checkpoint import _CheckpointFrame, checkpoint

from backburn.interop.sdpa import patch, scaled_dot_product_attention
from tests.utils.environment import DEVICE, mark_slow

TIMEOUT_SECONDS = 30


class CustomCheckpoint(torch.autograd.Function):
    """A reentrant checkpoint that does not use `torch.utils.checkpoint`, as in distributed training libraries."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.rng_state = get_rng_module().get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad_output):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []), torch.enable_grad():
            get_rng_module().set_rng_state(ctx.rng_state)
            out = ctx.function(x)
        out.backward(grad_output)
        return None, x.grad


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non_reentrant": functools.partial(checkpoint, use_reentrant=False),
    "custom": CustomCheckpoint.apply,
}
each_checkpoint = pytest.mark.parametrize("run_checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
each_direction = pytest.mark.parametrize(
    ("forward_context", "backward_context"),
    [(patch, contextlib.nullcontext), (contextlib.nullcontext, patch)],
    ids=["patched_forward", "patched_backward"],
)


def get_rng_module():
    return torch.cuda if DEVICE == "cuda" else torch


def get_patched_attributes():
    owners = CausalBias, _CheckpointFrame, torch.autograd.function.BackwardCFunction
    return F.scaled_dot_product_attention, [dict(vars(owner)) for owner in owners]


def wait_until(predicate):
    """After a failed backward pass, the hooks are removed when an autograd thread frees the graph task."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def assert_pytorch_is_restored():
    expected = get_patched_attributes()
    yield
    wait_until(lambda: get_patched_attributes() == expected)


def make_input():
    torch.manual_seed(1)
    return torch.randn(2, 2, 6, 8, dtype=torch.float64, device=DEVICE, requires_grad=True)


def run_attention(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).sin()


def assert_checkpoint_matches(function, checkpointed_function, forward_context, backward_context):
    results = []
    for variant in (function, checkpointed_function):
        x = make_input()
        with forward_context():
            out = variant(x)
        with backward_context(), ThreadPoolExecutor(1) as executor:  # a GPU backward runs on another thread
            executor.submit(out.square().sum().backward).result(TIMEOUT_SECONDS)
        results.append((out, x.grad))
    expected, actual = results
    torch.testing.assert_close(actual, expected)


@each_direction
@each_checkpoint
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("run_inner_checkpoint", [None, *CHECKPOINTS.values()], ids=["single", *CHECKPOINTS])
def test_recomputation_uses_forward_implementation(
    run_checkpoint, run_inner_checkpoint, forward_context, backward_context
):
    def run_block(x, run_inner=None):
        x = run_attention(x)
        return run_attention(run_inner(run_attention, x) if run_inner else run_attention(x))

    checkpointed = functools.partial(run_checkpoint, functools.partial(run_block, run_inner=run_inner_checkpoint))
    assert_checkpoint_matches(run_block, checkpointed, forward_context, backward_context)


@each_direction
@each_checkpoint
@pytest.mark.parametrize("caller", ["multihead", "causal_bias", "direct_call", "inner_patch", mark_slow("compiled")])
def test_recomputation_covers_each_caller(caller, run_checkpoint, forward_context, backward_context):
    module = torch.nn.MultiheadAttention(8, 2, dropout=0.5, dtype=torch.float64, device=DEVICE)

    def run_with_inner_patch(x):
        x = run_attention(x)
        with patch():
            x = run_attention(x)
        return run_attention(x)

    def run_with_causal_bias(x):
        return F.scaled_dot_product_attention(x[:, :, 2:], x, x, causal_lower_right(4, 6), dropout_p=0.5)

    if caller == "compiled":
        torch.compiler.reset()  # all cases share the recompile limit of `run_attention`
    function = {
        "multihead": lambda x: module(x[0], x[1], x[1], need_weights=False)[0],
        "causal_bias": run_with_causal_bias,
        "direct_call": lambda x: run_attention(scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
        "inner_patch": run_with_inner_patch,
        "compiled": torch.compile(run_attention, fullgraph=True, backend="aot_eager") if caller == "compiled" else None,
    }[caller]
    assert_checkpoint_matches(function, functools.partial(run_checkpoint, function), forward_context, backward_context)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.slow
def test_compiled_function_follows_alternating_selections(use_reentrant):
    torch.compiler.reset()
    compiled = torch.compile(run_attention, fullgraph=True, backend="aot_eager")
    checkpointed = functools.partial(checkpoint, compiled, use_reentrant=use_reentrant)
    for contexts in [(patch, contextlib.nullcontext), (contextlib.nullcontext, patch)] * 2:
        assert_checkpoint_matches(run_attention, checkpointed, *contexts)


@each_checkpoint
@pytest.mark.parametrize("is_math_in_forward", [True, False])
def test_recomputation_restores_math_backend_selection(run_checkpoint, is_math_in_forward):
    contexts = functools.partial(sdpa_kernel, SDPBackend.MATH), contextlib.nullcontext
    with patch():
        checkpointed = functools.partial(run_checkpoint, run_attention)
        assert_checkpoint_matches(run_attention, checkpointed, *(contexts if is_math_in_forward else contexts[::-1]))


@each_direction
@each_checkpoint
def test_recomputation_does_not_affect_other_threads(run_checkpoint, forward_context, backward_context):
    def is_backburn_selected():
        with torch.enable_grad():
            x = torch.ones(1, 1, 2, 8, dtype=torch.float64, requires_grad=True)
            # backburn raises ValueError for a mask with an incompatible shape, and PyTorch raises RuntimeError.
            with pytest.raises((ValueError, RuntimeError)) as error:
                F.scaled_dot_product_attention(x, x, x, torch.ones(3, 3, 3, dtype=torch.bool))
        return error.type is ValueError

    def run_block(x):
        thread = threading.Thread(target=lambda: other_thread_selections.append(is_backburn_selected()))
        thread.start()
        thread.join(TIMEOUT_SECONDS)
        local_selections.append(is_backburn_selected())
        return x.sin()

    local_selections = []
    other_thread_selections = []
    with forward_context():
        out = run_checkpoint(run_block, make_input())
    with backward_context():
        out.sum().backward()
    assert local_selections == [forward_context is patch] * 2
    assert other_thread_selections == [forward_context is patch, backward_context is patch]


@each_checkpoint
def test_failed_recomputation_restores_pytorch(run_checkpoint):
    def run_block(x):
        if should_fail:
            raise KeyError("recomputation")
        return run_attention(x)

    should_fail = False
    expected = F.scaled_dot_product_attention
    with patch():
        out = run_checkpoint(run_block, make_input())
    should_fail = True
    with pytest.raises(KeyError, match="recomputation"):
        out.sum().backward()
    assert F.scaled_dot_product_attention is expected


def test_patched_graph_is_freed_without_garbage_collection():
    gc.disable()
    try:
        with patch():
            node = weakref.ref(checkpoint(run_attention, make_input(), use_reentrant=True).grad_fn)
        assert node() is None
    finally:
        gc.enable()
