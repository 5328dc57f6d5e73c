"""Invalid arguments of `attention_with_kv_cache`, and lengths and indices that are out of range."""

import re

import pytest
import torch

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE, run_python
from tests.utils.inputs import randn

# Each case is the changed arguments of `flash_attn_with_kvcache`, and the parameter that the error names.
OUT_OF_RANGE_CASES = [
    ("cache_seqlens=tensor([1, 33])", "cache_seqlens"),
    ("cache_seqlens=tensor([-1, 3])", "cache_seqlens"),
    ("cache_seqlens=tensor([2**32 + 1, 3])", "cache_seqlens"),
    ("cache_seqlens=tensor([1, 33]), block_table=tensor([[0, 2], [1, 2]])", "block_table"),
    ("cache_seqlens=tensor([1, 3]), block_table=tensor([[-1], [1]])", "block_table"),
    ("cache_batch_idx=tensor([0, 2])", "cache_batch_idx"),
    ("cache_seqlens=tensor([1, 3]), cache_leftpad=tensor([2, 0])", "cache_leftpad"),
    ("k=q, v=q, cache_seqlens=tensor([1, 32])", "cache_seqlens"),
    ("k=q, v=q, cache_seqlens=tensor([1, 32]), block_table=tensor([[0, 0], [1, 2]])", "block_table"),
]
OUT_OF_RANGE_SCRIPT = """
import functools, os, torch
from backburn.interop.flash_attn import flash_attn_with_kvcache

tensor = functools.partial(torch.tensor, device="cuda")
q = torch.ones(2, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
cache = q.new_zeros(2, 32, 1, 64)
os.dup2(1, 2)
try:
    flash_attn_with_kvcache(q, cache, cache.clone(), {arguments})
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(("arguments", "name"), OUT_OF_RANGE_CASES)
def test_value_out_of_range_raises_on_cpu_before_any_write(arguments, name):
    q = torch.ones(2, 1, 1, 64)
    cache = torch.zeros(2, 32, 1, 64)
    options = eval(f"dict({arguments})", {"tensor": torch.tensor, "q": q})
    with pytest.raises(ValueError, match=f"^{name} must be"):
        bb.interop.flash_attn.flash_attn_with_kvcache(q, cache, cache, **options)
    assert not cache.any()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "name"), OUT_OF_RANGE_CASES)
def test_value_out_of_range_fails_device_assertion(arguments, name):
    output = run_python("-c", OUT_OF_RANGE_SCRIPT.format(arguments=arguments))
    assert f"Assertion `{name} must" in output
    assert "device-side assert triggered" in output


def make_indices(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("make_changes", "error_type", "message"),
    [
        (lambda: {"q": randn(2, 4, 64)}, ValueError, "q must be [batch, seqlen, heads, head_dim]"),
        (lambda: {"k_cache": {}}, TypeError, "k_cache must be a float16"),
        (lambda: {"k_cache": randn(2, 32, 64)}, ValueError, "k_cache must be [batch, capacity, heads, head_dim]"),
        (lambda: {"k_cache": randn(2, 32, 2, 32)}, ValueError, "k_cache must have q's head_dim"),
        (lambda: {"k_cache": randn(2, 32, 3, 64)}, ValueError, "k_cache's head count must divide q's"),
        (lambda: {"v_cache": randn(2, 16, 2, 64)}, ValueError, "v_cache must have shape"),
        (lambda: {"v_cache": randn(2, 32, 2, 513)}, ValueError, "v_cache's head_dim must be from 1 to 512"),
        (lambda: {"v_cache": randn(2, 32, 2, 64).float()}, TypeError, f"v_cache must have q's dtype, {HALF_DTYPE}"),
        (lambda: {"v_cache": randn(2, 32, 2, 64).to("meta")}, ValueError, "v_cache must be on"),
        (lambda: dict.fromkeys(["k_cache", "v_cache"], randn(3, 32, 2, 64)), ValueError, "q's batch size, 2, got 3"),
        (lambda: {"cache_seqlens": 5}, TypeError, "cache_seqlens must be an int32 or int64 tensor"),
        (lambda: {"cache_seqlens": make_indices(3)}, ValueError, "cache_seqlens must be [2]"),
        (lambda: {"cache_seqlens": make_indices(2).to("meta")}, ValueError, "cache_seqlens must be on"),
        (lambda: {"block_table": make_indices(2)}, ValueError, "block_table must be [2, max_pages]"),
        (lambda: {"block_table": make_indices(2, 1, dtype=torch.int16)}, TypeError, "block_table must be an int32"),
        (
            lambda: {"block_table": make_indices(2, 1), **dict.fromkeys(["k_cache", "v_cache"], randn(2, 24, 2, 64))},
            ValueError,
            "positive multiple of 16, got 24",
        ),
        (lambda: {"window": (-1, 0)}, ValueError, "window bounds must be at least 0"),
        (lambda: {"return_lse": 1}, TypeError, "return_lse must be"),
        (lambda: {"q": randn(2, 1, 4, 64).requires_grad_()}, ValueError, "q requires a gradient"),
        (lambda: {"sinks": randn(4).requires_grad_()}, ValueError, "sinks requires a gradient"),
    ],
)
def test_invalid_argument(make_changes, error_type, message):
    cache = randn(2, 32, 2, 64)
    arguments = {"q": randn(2, 1, 4, 64), "k_cache": cache, "v_cache": cache, "cache_seqlens": make_indices(2)}
    with pytest.raises(error_type, match=re.escape(message)):
        bb.attention_with_kv_cache(**arguments | make_changes())


@pytest.mark.parametrize("make_context", [torch.no_grad, torch.inference_mode])
def test_inputs_may_require_gradients_while_gradients_are_disabled(make_context):
    q = randn(1, 1, 1, 64).requires_grad_()
    cache = randn(1, 32, 1, 64).requires_grad_()
    with make_context():
        for _ in range(3):  # the third call is replayed on a GPU
            assert torch.equal(bb.attention_with_kv_cache(q, cache, cache, make_indices(1) + 1), cache[:, :1])
