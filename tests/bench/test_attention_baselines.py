"""Attention's baselines compute the same gradients as backburn. FlashAttention 4 is a mock with its signatures."""

import dataclasses
import itertools
import sys
import types

import pytest
import torch

from backburn.bench import attention, patterns
from backburn.bench.attention_config import FLASH_ATTENTION_4, AttentionConfig, AttentionInputs
from backburn.bench.baselines import make_baselines
from backburn.bench.case import assert_relative_error
from backburn.bench.patterns import MaskPattern

CONFIG = AttentionConfig(2, 12, 2, 8, dropout_p=0.0, baselines=())
PACKED_PATTERN = MaskPattern(None, lambda: None, causal=True, cu_seqlens=torch.tensor([0, 5, 12], dtype=torch.int32))


def make_cpu_inputs(config, pattern=None):
    q_shape = config.batch_size, config.seqlen_q, config.num_heads, config.head_dim
    kv_shape = config.batch_size, config.seqlen_k or config.seqlen_q, config.num_kv_heads or config.num_heads, 8
    qkv = [torch.randn(shape, requires_grad=True) for shape in (q_shape, kv_shape, kv_shape)]
    return AttentionInputs(*qkv, d_out=torch.randn(q_shape), pattern=pattern)


def mock_flash_attn_func(q, k, v, causal=False, window_size=(None, None), num_splits=1, deterministic=False):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    distances = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1] - torch.arange(k.shape[1])
    left, right = (torch.inf if bound is None else bound for bound in window_size)
    is_masked = (distances > left) | (-distances > (0 if causal else right))
    scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5).masked_fill(is_masked, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), None


def mock_flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    outputs = [
        mock_flash_attn_func(*(x[None, start:stop] for x in (q, k, v)), **options)[0][0]
        for start, stop in itertools.pairwise(cu_seqlens_q)
    ]
    return torch.cat(outputs), None


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        pytest.param({"causal": True, "num_kv_heads": 1}, None, id="causal_gqa"),
        pytest.param({"seqlen_k": 20}, None, id="cross_attention"),
        pytest.param({}, MaskPattern(None, window=(3, 0)), id="window"),
        pytest.param({"batch_size": 1, "varlen": True}, PACKED_PATTERN, id="packed"),
    ],
)
def test_flash_attention_4_matches_backburn(overrides, pattern, monkeypatch):
    module = types.SimpleNamespace(
        flash_attn_func=mock_flash_attn_func, flash_attn_varlen_func=mock_flash_attn_varlen_func
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute", module)
    config = dataclasses.replace(CONFIG, **overrides)
    inputs = make_cpu_inputs(config, pattern)
    actual_gradients = make_baselines(config, inputs)[FLASH_ATTENTION_4].run()
    _, *expected_gradients = attention._make_forward_backward(config, inputs)()
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_relative_error("gradient", actual, expected, tolerance=1e-5)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        pytest.param({"dropout_p": 0.1}, None, id="dropout"),
        pytest.param({"dtype": torch.float32}, None, id="float32"),
        pytest.param({"bias_shape": (1, 2, 12, 12)}, None, id="bias"),
        pytest.param({"backend": "portable"}, None, id="forced_backend"),
        pytest.param({}, PACKED_PATTERN._replace(cu_seqlens=None), id="mask_object"),
    ],
)
def test_flash_attention_4_is_no_baseline_of_unsupported_case(overrides, pattern):
    config = dataclasses.replace(CONFIG, **overrides)
    assert make_baselines(config, make_cpu_inputs(config, pattern)) == {}


def test_missing_flash_attention_4_raises_only_when_it_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    implementation = make_baselines(CONFIG, make_cpu_inputs(CONFIG))[FLASH_ATTENTION_4]
    with pytest.raises(RuntimeError, match=r"flash_attn\.cute is not installed"):
        implementation.run()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pattern_name", "min_length", "max_length"), [("short_causal_documents", 400, 800), ("vision_windows", 64, 64)]
)
def test_packed_pattern_has_documented_lengths(pattern_name, min_length, max_length):
    lengths = patterns.PATTERN_FACTORIES[pattern_name](1, 16384).cu_seqlens.diff().tolist()
    assert sum(lengths) == 16384
    assert min_length <= min(lengths[:-1]) <= max(lengths) <= max_length
