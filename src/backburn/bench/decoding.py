"""The decoding suites: a forward with few queries, against PyTorch's attention and against a copy.

A case is named batch x queries x keys x query heads:KV heads x head dimension. `models` has the `generation` suite.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backburn.attn.interface import attention
from backburn.attn.kv_cache.interface import attention_with_kv_cache
from backburn.bench.attention_config import CUDNN, FLASH_ATTENTION_2
from backburn.bench.case import BACKBURN, FACTORY_KWARGS, Case, Implementation, Workload, assert_relative_error

_COPY = "copy"
_SDPA_BACKENDS = {CUDNN: SDPBackend.CUDNN_ATTENTION, FLASH_ATTENTION_2: SDPBackend.FLASH_ATTENTION}


class DecodingShape(NamedTuple):
    batch_size: int
    seqlen_q: int
    seqlen_k: int
    num_heads: int
    num_kv_heads: int
    head_dim: int

    def __str__(self) -> str:
        return "{}x{}x{}x{}:{}x{}".format(*self)


def _make_inputs(shape: DecodingShape) -> tuple[Tensor, Tensor, Tensor]:
    batch_size, seqlen_q, seqlen_k, num_heads, num_kv_heads, head_dim = shape
    k, v = torch.randn(2, batch_size, seqlen_k, num_kv_heads, head_dim, **FACTORY_KWARGS)
    return torch.randn(batch_size, seqlen_q, num_heads, head_dim, **FACTORY_KWARGS), k, v


def _verify_output(run: Callable[[], Tensor], q: Tensor, k: Tensor, v: Tensor, seqlens: list[int]) -> None:
    """Compare the output with causal attention in float32, one sequence at a time."""
    expected_outputs = []
    for batch_index, seqlen in enumerate(seqlens):
        sequence = q[batch_index], k[batch_index, :seqlen], v[batch_index, :seqlen]
        mask = q.new_ones(q.shape[1], seqlen, dtype=torch.bool).tril(seqlen - q.shape[1])
        query, key, value = (x.float().transpose(0, 1) for x in sequence)
        out = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        expected_outputs.append(out.transpose(0, 1))
    assert_relative_error("out", run(), torch.stack(expected_outputs), tolerance=torch.finfo(q.dtype).eps)


def _prepare_against_sdpa(shape: DecodingShape) -> Workload:
    qkv = _make_inputs(shape)
    run = functools.partial(attention, *qkv, causal=True)
    query, key, value = (x.transpose(1, 2) for x in qkv)
    run_sdpa = functools.partial(F.scaled_dot_product_attention, query, key, value, enable_gqa=True)
    implementations = {BACKBURN: Implementation(run)}
    for name, sdpa_backend in _SDPA_BACKENDS.items():
        implementations[name] = Implementation(run_sdpa, functools.partial(sdpa_kernel, sdpa_backend))
    return Workload(implementations, functools.partial(_verify_output, run, *qkv, [shape.seqlen_k] * shape.batch_size))


def _prepare_against_copy(shape: DecodingShape, page_size: int | None, has_skewed_lengths: bool) -> Workload:
    q, k, v = _make_inputs(shape)
    seqlens = [shape.seqlen_k // (index + 1 if has_skewed_lengths else 1) for index in range(shape.batch_size)]
    k_cache, v_cache, block_table = k, v, None
    if page_size is not None:
        permutation = torch.randperm(shape.batch_size * shape.seqlen_k // page_size, device=q.device)
        k_cache, v_cache = (x.view(-1, page_size, *x.shape[2:])[permutation] for x in (k, v))
        block_table = permutation.argsort().view(shape.batch_size, -1).int()
    cache_seqlens = torch.tensor(seqlens, dtype=torch.int32, device=q.device)
    run = functools.partial(
        attention_with_kv_cache, q, k_cache, v_cache, cache_seqlens, block_table=block_table, causal=True
    )
    # Reading and writing the used keys moves as many bytes as reading the used keys and values.
    used_keys = k.flatten(0, 1)[: sum(seqlens)]
    implementations = {BACKBURN: Implementation(run), _COPY: Implementation(used_keys.clone)}
    return Workload(implementations, functools.partial(_verify_output, run, q, k, v, seqlens))


def _make_sdpa_case(suite: str, shape: DecodingShape) -> Case:
    return Case(suite, str(shape), functools.partial(_prepare_against_sdpa, shape), "gpu_only")


def _make_copy_case(shape: DecodingShape, page_size: int | None = None, has_skewed_lengths: bool = False) -> Case:
    name = str(shape) + (f" pages of {page_size}" if page_size else "") + (" skewed" if has_skewed_lengths else "")
    prepare = functools.partial(_prepare_against_copy, shape, page_size, has_skewed_lengths)
    return Case("decoding-copy", name, prepare, "gpu_only")


_TUNED_SHAPES = [
    DecodingShape(64, 1, 4096, 32, 8, 128),
    DecodingShape(4, 1, 32768, 32, 8, 128),
    DecodingShape(128, 1, 2048, 32, 4, 64),
]
_UNTUNED_SHAPES = [
    DecodingShape(1, 1, 1000, 32, 8, 128),
    DecodingShape(1, 1, 131072, 28, 4, 128),
    DecodingShape(1, 1, 20000, 14, 2, 64),
    DecodingShape(7, 1, 5000, 16, 8, 256),
    DecodingShape(24, 1, 3000, 32, 32, 128),
    DecodingShape(48, 1, 1000, 12, 12, 64),
    DecodingShape(37, 1, 6000, 48, 1, 128),
]
_LONG_CACHE = DecodingShape(16, 1, 16384, 32, 8, 128)

CASES = [
    *(_make_sdpa_case("decoding", shape) for shape in _TUNED_SHAPES),
    *(_make_sdpa_case("decoding-untuned", shape) for shape in _UNTUNED_SHAPES),
    *(_make_copy_case(_LONG_CACHE._replace(seqlen_q=seqlen_q)) for seqlen_q in (1, 2, 4, 8)),
    *(_make_copy_case(_LONG_CACHE, page_size) for page_size in (16, 256)),
    _make_copy_case(_LONG_CACHE._replace(seqlen_q=8), page_size=16),
    _make_copy_case(_LONG_CACHE._replace(batch_size=64), page_size=16, has_skewed_lengths=True),
]
