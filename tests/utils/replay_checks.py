"""Patches that make tests exercise replay."""

import torch
from torch.utils._pytree import tree_leaves

from backburn.runtime import torch_private
from backburn.runtime.replay import cache, cache_key


def isolate_replay_cache(monkeypatch):
    """Give the following calls cache keys that no earlier call had."""
    get_global_state = cache_key.get_global_state
    scope = object()
    monkeypatch.setattr(cache_key, "get_global_state", lambda: (scope, get_global_state()))


def enable_replay_on_any_device(monkeypatch, warmup_call_count):
    monkeypatch.setattr(cache, "is_replay_supported", lambda x: True)
    monkeypatch.setattr(cache, "WARMUP_CALL_COUNT", warmup_call_count)


def _get_bits(x):
    return x.detach().resolve_neg().view(getattr(torch, f"int{8 * x.itemsize}"))


def assert_same_results(actual, expected):
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(expected_leaf, torch.Tensor):
            assert actual_leaf == expected_leaf
        elif actual_leaf is not expected_leaf:
            assert (actual_leaf.dtype, actual_leaf.shape) == (expected_leaf.dtype, expected_leaf.shape)
            assert torch.equal(_get_bits(actual_leaf), _get_bits(expected_leaf)), "the replay differs from eager"


def verify_every_replay(monkeypatch, compares_results):
    """Trace each call the first time and replay it at once. With `compares_results`, both must have the same bits."""
    trace_call = cache.trace_call

    def trace_and_replay(function, values, **options):
        if torch.cuda.is_current_stream_capturing():
            return trace_call(function, values, **options)
        rng_state = torch.cuda.get_rng_state()
        eager_results, replay = trace_call(function, values, **options)
        if replay is None:
            return eager_results, None
        torch.cuda.set_rng_state(rng_state)
        if not compares_results:
            del eager_results
            return replay(*values), replay
        replayed_results = replay(*values)
        # The comparison synchronizes, which some tests forbid for the code under test.
        sync_debug_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(0)
        assert_same_results(replayed_results, eager_results)
        torch.cuda.set_sync_debug_mode(sync_debug_mode)
        return replayed_results, replay

    def allocate_nan_filled(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    monkeypatch.setattr(cache, "trace_call", trace_and_replay)
    monkeypatch.setattr(torch_private, "is_graph_retained", lambda: True)  # a traced backward pass runs twice
    monkeypatch.setattr(cache, "WARMUP_CALL_COUNT", 1)
    monkeypatch.setitem(torch_private.EMPTY_STRIDED_BY_DEVICE_TYPE, "cuda", allocate_nan_filled)
