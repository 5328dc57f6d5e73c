"""Calls give the same bits with replay as without, whichever dispatch modes are active in either pass."""

import collections
import contextlib
import functools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import backburn as bb
from backburn.interop.flash_attn import flash_attn_qkvpacked_func
from backburn.runtime.replay import cache
from tests.utils import replay_checks
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.inputs import randn

pytestmark = pytest.mark.manual_replay

SHAPE = 1, 8, 1, 16


def make_fp8_mlp():
    mlp = bb.nn.NormMLP(16, 16, device=DEVICE, dtype=randn(1).dtype)
    # `forward` skips the module hooks of `FlopCounterMode`, whose extra operators a selective checkpoint rejects.
    return lambda x, flag: mlp.forward(x) * (1 + flag)


def run_varlen_attention(x, flag):
    cu_seqlens = torch.arange(3, device=DEVICE) * 4
    return bb.varlen_attention(x[0], x[0] * 2, x[0] * 3, cu_seqlens, causal=flag)[None]


def run_masked_attention(x, flag):
    return bb.attention(x * 1, x * 2, x * 3, causal=flag, mask=torch.arange(8, device=DEVICE) != 1)


# Each factory returns a function of `x` that keeps its shape. The two values of `flag` give two cache keys.
OPERATOR_FACTORIES = {
    "attention": lambda: lambda x, flag: bb.attention(x * 1, x * 2, x * 3, causal=flag, dropout_p=0.1),
    "varlen_attention": lambda: run_varlen_attention,
    "masked_attention": lambda: run_masked_attention,
    "qkv_packed": lambda: lambda x, flag: flash_attn_qkvpacked_func(torch.stack([x, x * 2, x * 3], 2), causal=flag),
    "dropout": lambda: lambda x, flag: bb.dropout(x, 0.25 if flag else 0.5),
    "norm": lambda: lambda x, flag: bb.add_layer_norm(x, x * 2, eps=1e-5 if flag else 1.0)[0],
    "activation": lambda: lambda x, flag: bb.swiglu(x, x * 2) if flag else bb.gelu(x),
    "softmax": lambda: lambda x, flag: bb.softmax(x, causal=flag),
    "transpose": lambda: lambda x, flag: bb.transpose(x.flatten(1, 2) if flag else x).view(SHAPE),
    "fp8_mlp": make_fp8_mlp,
}


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "backburn":
            self.counts[op] += 1
        return op(*args, **(kwargs or {}))


MODE_FACTORIES = {
    "plain": contextlib.nullcontext,
    "flop_counter": functools.partial(FlopCounterMode, display=False),
    "user_mode": OperatorCounter,
}
# A training step is described by its forward mode, its backward mode and whether it uses a selective checkpoint.
STEPS = st.tuples(st.sampled_from(list(MODE_FACTORIES)), st.sampled_from(list(MODE_FACTORIES)), st.booleans())
PLAIN_STEP = "plain", "plain", False
CHECKPOINTED_STEP = "plain", "plain", True


def run_step(function, x, forward_mode_name, backward_mode_name, uses_checkpoint):
    """Return the output, the gradient, and the backburn operators that the modes and the checkpoint policy saw."""
    policy_counts = collections.Counter()

    def save_backburn_results(context, op, *args, **kwargs):
        if op.namespace != "backburn":
            return CheckpointPolicy.PREFER_RECOMPUTE
        policy_counts[op] += 1
        return CheckpointPolicy.MUST_SAVE

    def run_block(x):
        return function(x + function(x, True), False).square()

    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    with MODE_FACTORIES[forward_mode_name]() as forward_mode:
        if uses_checkpoint:
            context_fn = functools.partial(create_selective_checkpoint_contexts, save_backburn_results)
            hidden = checkpoint(run_block, x, use_reentrant=False, context_fn=context_fn)
        else:
            hidden = run_block(x)
        y = function(hidden, True)
    with MODE_FACTORIES[backward_mode_name]() as backward_mode:
        y.backward(y.detach().cos())
    mode_counts = [mode.counts for mode in (forward_mode, backward_mode) if isinstance(mode, OperatorCounter)]
    return y, x.grad, [policy_counts, *mode_counts]


@pytest.mark.parametrize(
    "name",
    [name if index % 3 == 0 else mark_slow(name) for index, name in enumerate(OPERATOR_FACTORIES)],
)
@settings(max_examples=25 if DEVICE == "cuda" else 2)
@given(steps=st.lists(STEPS, min_size=4, max_size=12 if DEVICE == "cuda" else 5), warmup_call_count=st.integers(1, 4))
@example(steps=[PLAIN_STEP, CHECKPOINTED_STEP, ("plain", "user_mode", False)], warmup_call_count=1)
@example(steps=[CHECKPOINTED_STEP] * 3, warmup_call_count=2)
def test_interleaved_modes_match_disabled_replay(name, steps, warmup_call_count):
    function = OPERATOR_FACTORIES[name]()
    x = 0.3 * randn(*SHAPE)
    with pytest.MonkeyPatch.context() as patch, bb.backend("hopper" if DEVICE == "cuda" else "portable"):
        replay_checks.isolate_replay_cache(patch)
        patch.setattr(cache, "IS_ENABLED", False)
        expected = {step: run_step(function, x, *step) for step in dict.fromkeys(steps)}
        replay_checks.isolate_replay_cache(patch)
        patch.setattr(cache, "IS_ENABLED", True)
        replay_checks.enable_replay_on_any_device(patch, warmup_call_count)
        for step in steps:
            *tensors, operator_counts = run_step(function, x, *step)
            torch.testing.assert_close(tensors, expected[step][:2], atol=0, rtol=0)
            assert operator_counts == expected[step][2]
