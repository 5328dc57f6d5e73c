"""Select the fastest attention that the baselines can run on this machine."""

import warnings
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from backburn.bench.case import import_optional_module
from backburn.bench.steps.workloads import StepWorkload


class Attention(NamedTuple):
    label: str  # a part of the baseline's name in the result files
    attn_implementation: str


FLASH_ATTENTION_4 = Attention("FlashAttention 4", "baseline_fa4")
CUDNN = Attention("cuDNN", "sdpa")

_SDPA_PRIORITY = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def prefer_cudnn() -> AbstractContextManager[object]:
    return sdpa_kernel(_SDPA_PRIORITY, set_priority=True)


def select_attention(workload: StepWorkload, device: str) -> Attention:
    """Return FlashAttention 4 if it runs the heads of `workload` in both directions, and otherwise cuDNN."""
    config = workload.make_config()
    head_counts = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    try:
        compute_attention = import_optional_module("backburn.bench.steps.flash_attention").compute_attention
        for sliding_window in {None, getattr(config, "sliding_window", None)}:
            shapes = [(1, workload.seqlen, head_count, config.head_dim) for head_count in head_counts]
            qkv = [torch.randn(shape, device=device, dtype=torch.bfloat16).requires_grad_() for shape in shapes]
            heads_first = [x.transpose(1, 2) for x in qkv]
            out, _ = compute_attention(None, *heads_first, None, scaling=1.0, sliding_window=sliding_window)
            out.backward(torch.ones_like(out))
    except Exception as error:  # the errors of its compiler have no common base class
        warnings.warn(f"the baselines use cuDNN, because FlashAttention 4 failed: {error!r}", stacklevel=2)
        return CUDNN
    registry = import_optional_module("transformers").AttentionInterface
    registry.register(FLASH_ATTENTION_4.attn_implementation, compute_attention)
    return FLASH_ATTENTION_4
