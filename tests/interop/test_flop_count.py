"""`FlopCounterMode` counts attention with PyTorch's formulas, through every entry point."""

import functools

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import backburn as bb
from backburn.interop.flash_attn import flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from tests.utils.environment import run_python
from tests.utils.inputs import make_qkv

NUM_HEADS = 4
HEAD_DIM = 8


def count_flops(function, *tensors):
    """Return the FLOP counts of the forward pass and the backward pass."""
    with FlopCounterMode(display=False) as forward_counter:
        out = function(*(x.detach().requires_grad_() for x in tensors))
    with FlopCounterMode(display=False) as backward_counter:
        out.sum().backward()
    return forward_counter.get_total_flops(), backward_counter.get_total_flops()


def count_sdpa_flops(batch_size, seqlen_q, seqlen_k, head_dim_v=HEAD_DIM):
    q_shape = (batch_size, NUM_HEADS, seqlen_q, HEAD_DIM)
    k_shape = (batch_size, NUM_HEADS, seqlen_k, HEAD_DIM)
    v_shape = (batch_size, NUM_HEADS, seqlen_k, head_dim_v)
    out_shape = (batch_size, NUM_HEADS, seqlen_q, head_dim_v)
    return sdpa_flop_count(q_shape, k_shape, v_shape), sdpa_backward_flop_count(out_shape, q_shape, k_shape, v_shape)


def make_inputs():
    return make_qkv(5, 7, num_heads=NUM_HEADS, num_kv_heads=2, head_dim=HEAD_DIM, head_dim_v=6, dtype=torch.float64)


def test_dense_flop_counts_match_sdpa():
    q, k, v = make_inputs()
    assert count_flops(functools.partial(bb.attention, causal=True), q, k, v) == count_sdpa_flops(2, 5, 7, head_dim_v=6)
    assert count_flops(flash_attn_kvpacked_func, q, torch.stack([k, k], 2)) == count_sdpa_flops(2, 5, 7)
    assert count_flops(flash_attn_qkvpacked_func, torch.stack([q] * 3, 2)) == count_sdpa_flops(2, 5, 5)


def test_varlen_flop_counts_use_sequence_lengths_unless_they_are_unknown():
    def count_varlen_flops(q, k, cu_seqlens_q, cu_seqlens_k):
        return count_flops(lambda *qkv: bb.varlen_attention(*qkv, cu_seqlens_q, cu_seqlens_k), q, k, k)

    q, k, _ = make_inputs()
    inputs = (q.flatten(0, 1), k.flatten(0, 1), torch.tensor([0, 2, 9]), torch.tensor([0, 10, 13]))
    score_count = 2 * 10 + 7 * 3
    assert count_varlen_flops(*inputs) == count_sdpa_flops(1, 1, score_count)
    assert count_varlen_flops(*(x.to("meta") for x in inputs)) == count_sdpa_flops(2, 5, 7)


def test_import_registers_flop_formulas_without_importing_transformers_or_the_compiler():
    script = """
import sys, torch, backburn as bb
bb.interop.sdpa, bb.interop.flash_attn, bb.interop.flashmask
print(sorted({"transformers", "torch._dynamo"} & set(sys.modules)))
from torch.utils.flop_counter import flop_registry
print(torch.ops.backburn.attention in flop_registry)
"""
    assert run_python("-c", script) == "[]\nTrue\n"
