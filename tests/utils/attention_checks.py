"""Run both passes of attention, and compare the results with the reference."""

import torch

import backburn as bb
from tests.utils.inputs import make_output_gradient
from tests.utils.references.attention import assert_within_tolerance, compute_results


def run_attention(tensors, d_out, d_lse=None, cu_seqlens=(), **options):
    """Return the outputs and gradients by name.

    `tensors` are q, k, v, and optionally the sinks and a bias. With `cu_seqlens`, they hold packed sequences.
    """

    def call_attention(q, k, v, sinks=None, bias=None):
        function = bb.varlen_attention if cu_seqlens else bb.attention
        return function(q, k, v, *cu_seqlens, sinks=sinks, bias=bias, return_lse=True, **options)

    return compute_results(call_attention, tensors, d_out, d_lse)


def assert_attention_close(tensors, d_out=None, d_lse=None, dense_mask=None, **options):
    """Check every result of `run_attention` against the tolerance rule, and return the results.

    `dense_mask` is the bool tensor that the option `mask` must equal.
    """
    if d_out is None and d_lse is None:
        d_out = make_output_gradient(*tensors[:3])
    if options.get("dropout_p"):
        options.setdefault("seed", 1234)
    actual = run_attention(tensors, d_out, d_lse, **options)
    reference_options = options if dense_mask is None else options | {"mask": dense_mask}
    assert_within_tolerance(actual, tensors, d_out, d_lse, **reference_options)
    return actual


def assert_same_bits(first_results, second_results):
    for name in first_results:
        assert torch.equal(first_results[name], second_results[name]), name
