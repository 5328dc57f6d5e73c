"""Argument validation and backend selection."""

import inspect
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import backburn as bb
from backburn.attn.args import AttentionOptionsWithLse
from backburn.attn.validation import normalize_attention_call
from backburn.interop.flash_attn import flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from backburn.runtime.backends import get_forced_backend
from tests.utils.environment import DEVICE, get_skip_reason, run_python
from tests.utils.inputs import make_qkv

X = torch.zeros(2, 5, 4, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": X.numpy()}, TypeError, "q must be a .* tensor, got ndarray"),
        ({"q": X[0]}, ValueError, r"q must be \[batch, seqlen, heads, head_dim\], got shape \(5, 4, 8\)"),
        ({"v": X.long()}, TypeError, "v must be a float16.*got a torch.int64"),
        ({"k": X.to_sparse()}, TypeError, "k must be a dense tensor"),
        ({"k": X.half()}, TypeError, "same dtype, got torch.float32, torch.float16 and torch.float32"),
        ({"v": X.to("meta")}, ValueError, "same device, got cpu, cpu and meta"),
        ({"k": X[..., :4]}, ValueError, "k must have q's batch size and head_dim"),
        ({"k": X[:1], "v": X[:1]}, ValueError, "k must have q's batch size"),
        ({"v": X[:, :3]}, ValueError, "v must have k's batch size, seqlen and head count"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "k's head count must divide q's, got 3 and 4"),
        ({"k": X[:, :, :0], "v": X[:, :, :0]}, ValueError, "k's head count must divide q's, got 0 and 4"),
        ({"v": X[..., :0]}, ValueError, "v's head_dim must be from 1 to 512, got 0"),
        ({"v": torch.zeros(2, 5, 4, 513)}, ValueError, "v's head_dim must be from 1 to 512, got 513"),
        ({"q": X[:, :1].expand(-1, 2**29 + 1, -1, -1)}, ValueError, "q is too large"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"window": 3}, TypeError, "window must be a pair"),
        ({"window": (-1, -1)}, ValueError, "window bounds must be at least 0, or None for no bound"),
        ({"window": (2.5, 0)}, TypeError, "window must be ints or None, got float"),
        ({"mask": torch.ones(5, 5)}, TypeError, "mask must be a `bb.masks.Mask` or a bool tensor"),
        ({"mask": torch.ones(2, 5, 5).bool()}, ValueError, "mask must be .batch, heads, queries, keys. or have"),
        (
            {"mask": torch.ones(5, 6).bool()},
            ValueError,
            r"broadcastable to \[2, 4, 5, 5\], got shape \[1, 1, 5, 6\]",
        ),
        ({"mask": bb.masks.documents(torch.ones(3, 5).int())}, ValueError, "mask must be broadcastable"),
        ({"mask": bb.masks.documents(torch.ones(2, 1).int())}, ValueError, "mask must be broadcastable"),
        ({"mask": bb.masks.from_dense(torch.ones(1, 2, 5, 5).bool())}, ValueError, "mask must be broadcastable"),
        ({"mask": bb.masks.global_window(1, 1).to("meta")}, ValueError, "mask must be on cpu, got meta"),
        (
            {"bias": torch.ones(5, 5).bool()},
            TypeError,
            "bias must be a floating-point tensor .pass a bool tensor as `mask`",
        ),
        ({"bias": torch.ones(5, 5).half()}, TypeError, "bias must be float32 or have q's dtype"),
        ({"bias": torch.ones(4, 5, 5)}, ValueError, "bias must be .batch, heads, queries, keys. or have"),
        ({"bias": torch.ones(4, 1, 5, 5)}, ValueError, "bias must be broadcastable"),
        ({"bias": torch.ones(5, device="meta")}, ValueError, "bias must be on cpu, got meta"),
        ({"alibi_slopes": [0.5] * 4}, TypeError, "alibi_slopes must be a floating-point tensor, got list"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"alibi_slopes must have shape \(4,\) or \(2, 4\), got \(2,\)"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "alibi_slopes must not require a gradient"),
        ({"softcap": 0.0}, ValueError, "softcap must be from .* or None, got 0.0"),
        ({"sinks": torch.ones(4).to_sparse()}, TypeError, "sinks must be a dense tensor"),
        ({"sinks": torch.ones(4).long()}, TypeError, "sinks must be a floating-point tensor"),
        ({"sinks": torch.ones(2, 4)}, ValueError, r"sinks must have shape \(4,\), got \(2, 4\)"),
        ({"sinks": torch.ones(4, device="meta")}, ValueError, "sinks must be on cpu, got meta"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number, got Tensor"),
        ({"scale": float("inf")}, ValueError, "scale must be from"),
        ({"q_offset": 1.0}, TypeError, "q_offset must be an int or an integer tensor"),
        ({"q_offset": torch.zeros(2)}, TypeError, "q_offset must be .* got a torch.float32 tensor"),
        ({"q_offset": torch.zeros(3).int()}, ValueError, r"q_offset must have shape \(\) or \(2,\), got \(3,\)"),
        ({"q_offset": torch.zeros(2).int().to("meta")}, ValueError, "q_offset must be on cpu"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be from 0 to 1, got -0.1"),
        ({"dropout_p": 1.1}, ValueError, "dropout_p must be from 0 to 1"),
        ({"dropout_p": float("nan")}, ValueError, "dropout_p must be from 0 to 1"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a number"),
        ({"seed": 1.5}, TypeError, "seed must be an int or an int64 tensor, got float"),
        ({"seed": torch.tensor(1).int()}, TypeError, "seed must be an int or an int64 tensor"),
        ({"seed": torch.tensor([1, 2])}, ValueError, "seed must have one element"),
        ({"seed": torch.tensor(1).to("meta")}, ValueError, "seed must be on cpu"),
        ({"seed": 2**64}, ValueError, "seed must fit in 64 bits"),
        ({"deterministic": "yes"}, TypeError, "deterministic must be True or False"),
        ({"return_lse": None}, TypeError, "return_lse must be True or False"),
        ({"is_causal": True}, TypeError, "is_causal"),
    ],
)
@pytest.mark.parametrize("function", [bb.attention, bb.explain])
def test_invalid_arguments_raise(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"q": X, "k": X, "v": X, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seed": None}, TypeError, "seed must be an int"),
        ({"shape": (4, 4)}, ValueError, "shape must be four ints"),
        ({"shape": (1, 1, -4, 4)}, ValueError, "shape must be from 0"),
        ({"offsets": (0, 0, 0.5, 0)}, TypeError, "offsets must be four ints"),
        ({"dropout_p": 2}, ValueError, "dropout_p must be from 0 to 1"),
    ],
)
def test_invalid_dropout_mask_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        bb.attention_dropout_mask(**{"seed": 1, "shape": (1, 1, 4, 4), "dropout_p": 0.5, **arguments})


def get_keyword_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def test_keyword_options_are_declared_consistently():
    expected_defaults = get_keyword_defaults(bb.attention)
    assert get_keyword_defaults(bb.varlen_attention) == expected_defaults
    assert get_keyword_defaults(normalize_attention_call) == expected_defaults
    assert AttentionOptionsWithLse.__optional_keys__ == expected_defaults.keys()


class NoCastMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._to_copy.default
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: bb.attention(x, x[:, :5], x[:, :5]),
        lambda x: bb.attention(x[:, :5], x, x),
        lambda x: bb.explain(x, x, x),
        lambda x: bb.attention_forward(x, x, x),
        lambda x: bb.varlen_attention(x[0], x[0], x[0], torch.tensor([0, 5])),
        lambda x: flash_attn_qkvpacked_func(x[:, :, None].expand(-1, -1, 3, -1, -1)),
        lambda x: flash_attn_kvpacked_func(x, x[:, :5, None].expand(-1, -1, 2, -1, -1)),
    ],
    ids=["q", "k", "explain", "shard", "varlen", "qkv_packed", "kv_packed"],
)
def test_length_limit_is_checked_before_autocast(call):
    x = torch.zeros(1, 1, 4, 8, device=DEVICE).expand(-1, 2**29 + 1, -1, -1)
    with torch.autocast(DEVICE, torch.bfloat16), NoCastMode(), pytest.raises(ValueError, match="is too large"):
        call(x)


def test_numpy_scalars_are_accepted():
    qkv = make_qkv(20)
    numpy_options = {
        "window": (np.int32(5), None),
        "q_offset": np.int64(1),
        "scale": np.float32(0.5),
        "dropout_p": np.float32(0.5),
        "seed": np.uint64(2**63 + 5),
    }
    python_options = {"window": (5, None), "q_offset": 1, "scale": 0.5, "dropout_p": 0.5, "seed": 2**63 + 5}
    assert torch.equal(bb.attention(*qkv, **numpy_options), bb.attention(*qkv, **python_options))


def test_cpu_tensors_select_reference_backend():
    explanation = bb.explain(X, X, X, causal=True)
    assert explanation.backend == "reference"
    assert list(explanation.passed_over) == ["hopper", "portable"]
    assert str(explanation).startswith("reference\n  not hopper: ")


@pytest.mark.skipif(get_skip_reason("hopper") is not None, reason="needs an H100")
@pytest.mark.parametrize(
    ("shape", "expected_backend", "reason"),
    [
        ({"head_dim": 72, "head_dim_v": 128}, "hopper", ""),
        ({"head_dim": 60}, "portable", "multiples of 8 up to 256, got q.shape[-1]=60 and v.shape[-1]=60"),
        ({"head_dim": 192, "head_dim_v": 136}, "hopper", ""),
        ({"head_dim_v": 264}, "portable", "got q.shape[-1]=64 and v.shape[-1]=264"),
        ({"dtype": torch.float32}, "portable", "got torch.float32"),
        ({"dtype": torch.float64}, "reference", "got torch.float64"),
    ],
)
def test_fastest_supporting_backend_is_selected(shape, expected_backend, reason):
    explanation = bb.explain(*make_qkv(**shape))
    assert explanation.backend == expected_backend
    assert reason in str(explanation)


@pytest.mark.parametrize("function", [bb.attention, bb.explain])
@pytest.mark.parametrize("seqlen", [0, 5])
def test_forced_backend_rejects_unsupported_arguments(function, seqlen):
    with bb.backend("portable"), pytest.raises(ValueError, match="'portable' does not support these arguments"):
        function(*make_qkv(seqlen, dtype=torch.float64))


def test_forced_backend_nests_and_applies_to_other_threads():
    """Autograd recomputes GPU checkpoints on another thread."""
    backends_in_thread = []
    with bb.backend("portable"):
        with bb.backend("reference"):
            assert get_forced_backend() == "reference"
            assert bb.explain(*make_qkv()).backend == "reference"
        thread = threading.Thread(target=lambda: backends_in_thread.append(get_forced_backend()))
        thread.start()
        thread.join()
    assert backends_in_thread == ["portable"]
    assert get_forced_backend() is None


def test_unknown_backend_name_raises():
    with pytest.raises(ValueError, match="'hopper', 'portable', 'reference', got 'flash'"), bb.backend("flash"):
        pass


def test_backend_contexts_can_exit_out_of_order():
    first_context = bb.backend("portable")
    second_context = bb.backend("reference")
    first_context.__enter__()
    second_context.__enter__()
    first_context.__exit__(None, None, None)
    assert get_forced_backend() == "reference"
    second_context.__exit__(None, None, None)
    assert get_forced_backend() is None


@pytest.mark.skipif(get_skip_reason("portable") is not None, reason="needs Triton")
def test_backward_uses_backend_forced_in_forward(monkeypatch):
    from backburn.attn.portable import host

    calls = []
    backward = host.backward
    monkeypatch.setattr(host, "backward", lambda *arguments: calls.append(backward(*arguments)))
    with bb.backend("portable"):
        out = bb.attention(*(x.requires_grad_() for x in make_qkv(20)))
    out.sum().backward()
    assert len(calls) == 1


def test_attention_works_without_triton():
    script = f"""
import sys, torch
sys.modules["triton"] = None
import backburn as bb
x = torch.randn(1, 9, 2, 8, device="{DEVICE}", requires_grad=True)
bb.attention(x, x, x, dropout_p=0.1).sum().backward()
print(x.grad.isfinite().all().item(), bb.explain(x, x, x))
"""
    assert run_python("-c", script).startswith("True reference\n  not hopper: Triton is not installed")
