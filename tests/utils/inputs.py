"""Random test inputs."""

import torch

from tests.utils.environment import DEVICE, HALF_DTYPE


def randn(*shape, dtype=HALF_DTYPE):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def make_qkv(
    seqlen_q=150, seqlen_k=None, *, batch_size=2, num_heads=2, num_kv_heads=None, head_dim=64, head_dim_v=None,
    dtype=HALF_DTYPE,
):  # fmt: skip
    seqlen_k = seqlen_q if seqlen_k is None else seqlen_k
    num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    return (
        randn(batch_size, seqlen_q, num_heads, head_dim, dtype=dtype),
        randn(batch_size, seqlen_k, num_kv_heads, head_dim, dtype=dtype),
        randn(batch_size, seqlen_k, num_kv_heads, head_dim_v or head_dim, dtype=dtype),
    )


def make_output_gradient(q, k, v):
    return randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype)
