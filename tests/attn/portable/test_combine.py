"""Combining the reference's results over subsets of the keys must give its result over all keys."""

import pytest
import torch

from backburn.attn.args import UNBOUNDED, AttentionArgs, AttentionTensors, ForwardOutputs, convert_stats_to_lse
from backburn.attn.combine import CombineStats, accumulate_partial
from backburn.attn.reference import host as reference
from tests.utils.environment import get_skip_reason
from tests.utils.inputs import make_qkv, randn

NUM_SPLITS = 3
KEYS_PER_SPLIT = 6
# The first queries are fully masked, and the next ones attend only to the first split.
CAUSAL_ARGS = AttentionArgs(window_left=UNBOUNDED, window_right=0, q_offset=-2, scale=0.5)


def make_integer_qkv(magnitude):
    """Return inputs whose QK matmul is exact, so that every split computes the same scores as the whole."""
    q, k, v = make_qkv(20, NUM_SPLITS * KEYS_PER_SPLIT, head_dim=8, dtype=torch.float32)
    return q.round() * magnitude, k.round() * magnitude, v


def allocate_outputs(q):
    batch_size, seqlen_q, num_heads, _ = q.shape
    lse = q.new_empty(batch_size, num_heads, seqlen_q)
    return ForwardOutputs(out=torch.empty_like(q), lse=lse, stats=q.new_empty(batch_size, num_heads, 2, seqlen_q))


def run_reference(q, k, v, args):
    outputs = allocate_outputs(q)
    reference.forward(AttentionTensors(q, k, v, outputs.out, outputs.stats), outputs.lse, args)
    return outputs


def run_reference_split(q, k, v, args, split_index):
    kv_start = split_index * KEYS_PER_SPLIT
    keys = slice(kv_start, kv_start + KEYS_PER_SPLIT)
    return run_reference(q, k[:, keys], v[:, keys], args._replace(q_offset=args.q_offset - kv_start))


@pytest.mark.skipif(get_skip_reason("portable") is not None, reason="needs Triton")
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("magnitude", [1, 2**12])
def test_split_kv_combine_matches_reference(has_sinks, magnitude):
    from backburn.attn.common.combine import SplitKVParams, allocate_partial_outputs, combine_partials
    from backburn.attn.common.params import make_kernel_params

    q, k, v = make_integer_qkv(magnitude)
    args = CAUSAL_ARGS._replace(sinks=randn(2, dtype=torch.float32) if has_sinks else None)
    actual = allocate_outputs(q)
    params = make_kernel_params(AttentionTensors(q, k, v, actual.out, actual.stats), args)
    split_kv = SplitKVParams(NUM_SPLITS, batch_size=len(q))
    partials, partial_params = allocate_partial_outputs(actual, params, split_kv)
    for split_index in range(NUM_SPLITS):
        split_outputs = run_reference_split(q, k, v, args._replace(sinks=partial_params.sinks), split_index)
        for partial, split_output in zip(partials, split_outputs, strict=True):
            partial.chunk(NUM_SPLITS)[split_index].copy_(split_output)
    combine_partials(partials, actual, params, split_kv)
    torch.testing.assert_close(actual, run_reference(q, k, v, args))


@pytest.mark.parametrize("split_order", [(0, 1, 2), (2, 1, 0)], ids=["ascending", "descending"])
@pytest.mark.parametrize("magnitude", [1, 2**12])
def test_accumulate_partial_matches_reference(layer_backend, split_order, magnitude):
    """In ascending order some rows are empty only in the partial result, and in descending order only in the sum."""
    q, k, v = make_integer_qkv(magnitude)
    actual, *partials = (run_reference_split(q, k, v, CAUSAL_ARGS, split_index) for split_index in split_order)
    for partial in partials:
        stats = CombineStats(actual.stats, partial.stats, CAUSAL_ARGS.scale_log2)
        accumulate_partial(actual.out, partial.out, layer_backend, stats)
    expected = run_reference(q, k, v, CAUSAL_ARGS)
    torch.testing.assert_close(actual.out, expected.out)
    torch.testing.assert_close(actual.stats, expected.stats)
    torch.testing.assert_close(convert_stats_to_lse(actual.stats, CAUSAL_ARGS), expected.lse)


def test_accumulate_partial_adds_into_a_view(layer_backend):
    accumulator = randn(2, 20, 3, 12, dtype=torch.float32)
    partial = randn(2, 7, 3, 12)
    expected = accumulator.clone()
    expected[:, 5:12] += partial
    accumulate_partial(accumulator[:, 5:12], partial, layer_backend)
    assert torch.equal(accumulator, expected)
