"""The `adapters` suite: attention through backburn's other interfaces, against PyTorch on the same tensors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.attn.interface import attention
from backburn.bench.case import (
    BACKBURN,
    FACTORY_KWARGS,
    Case,
    Implementation,
    Workload,
    assert_relative_error,
    compile_with_empty_cache,
)
from backburn.interop.flash_attn import flash_attn_qkvpacked_func
from backburn.interop.sdpa import scaled_dot_product_attention
from backburn.nn import MultiheadAttention

DROPOUT_P = 0.1
BATCH_SIZE, SEQLEN, NUM_HEADS, HEAD_DIM = 12, 1500, 12, 64

ForwardFunction = Callable[[Tensor, float], Tensor]  # takes the input tensor and `dropout_p`


class _ForwardPair(NamedTuple):
    backburn: ForwardFunction
    pytorch: ForwardFunction


def _prepare_adapter(make_pair: Callable[[], _ForwardPair], input_shape: tuple[int, ...]) -> Workload:
    x = torch.randn(input_shape, requires_grad=True, **FACTORY_KWARGS)
    pair = make_pair()
    d_out = torch.randn_like(pair.pytorch(x, 0.0))

    def run_forward_backward(forward: ForwardFunction, dropout_p: float) -> tuple[Tensor, ...]:
        out = forward(x, dropout_p)
        return out, *torch.autograd.grad(out, x, d_out)

    def verify_results() -> None:
        # The two libraries generate different dropout masks, so they are compared without dropout.
        actual_results = run_forward_backward(pair.backburn, dropout_p=0.0)
        expected_results = run_forward_backward(pair.pytorch, dropout_p=0.0)
        for name, actual, expected in zip(("out", "dx"), actual_results, expected_results, strict=True):
            assert_relative_error(name, actual, expected, tolerance=2 * torch.finfo(x.dtype).eps)

    implementations = {
        BACKBURN: Implementation(functools.partial(run_forward_backward, pair.backburn, DROPOUT_P)),
        "PyTorch": Implementation(functools.partial(run_forward_backward, pair.pytorch, DROPOUT_P)),
    }
    return Workload(implementations, verify_results)


def _make_sdpa_pair() -> _ForwardPair:
    def forward(sdpa: Callable[..., Tensor], qkv: Tensor, dropout_p: float) -> Tensor:
        return sdpa(*qkv.unbind(), dropout_p=dropout_p, is_causal=True)

    return _ForwardPair(
        backburn=functools.partial(forward, scaled_dot_product_attention),
        pytorch=functools.partial(forward, F.scaled_dot_product_attention),
    )


def _run_sdpa_qkv_packed(qkv: Tensor, dropout_p: float) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p, is_causal=True).transpose(1, 2)


def _make_qkv_packed_pair() -> _ForwardPair:
    def forward(qkv: Tensor, dropout_p: float) -> Tensor:
        return flash_attn_qkvpacked_func(qkv, dropout_p, causal=True)

    return _ForwardPair(backburn=forward, pytorch=_run_sdpa_qkv_packed)


def _make_compiled_pair() -> _ForwardPair:
    def forward(qkv: Tensor, dropout_p: float) -> Tensor:
        q, k, v = qkv.unbind(2)
        return attention(q, k, v, causal=True, dropout_p=dropout_p)

    return _ForwardPair(
        backburn=compile_with_empty_cache(forward),
        pytorch=torch.compile(_run_sdpa_qkv_packed, dynamic=False, fullgraph=True),
    )


def _make_multihead_pair() -> _ForwardPair:
    embed_dim = NUM_HEADS * HEAD_DIM
    backburn_module = MultiheadAttention(embed_dim, NUM_HEADS, batch_first=True, **FACTORY_KWARGS)
    pytorch_module = torch.nn.MultiheadAttention(embed_dim, NUM_HEADS, batch_first=True, **FACTORY_KWARGS)
    backburn_module.load_state_dict(pytorch_module.state_dict())
    valid_lengths = torch.linspace(SEQLEN, SEQLEN // 2, BATCH_SIZE).cuda()
    is_padding = torch.arange(SEQLEN).cuda() >= valid_lengths[:, None]

    def forward(module: torch.nn.MultiheadAttention, x: Tensor, dropout_p: float) -> Tensor:
        module.dropout = dropout_p
        out, _ = module(x, x, x, key_padding_mask=is_padding, need_weights=False)
        return out

    return _ForwardPair(
        backburn=functools.partial(forward, backburn_module), pytorch=functools.partial(forward, pytorch_module)
    )


def _make_case(name: str, make_pair: Callable[[], _ForwardPair], input_shape: tuple[int, ...]) -> Case:
    return Case("adapters", name, functools.partial(_prepare_adapter, make_pair, input_shape), timing_mode="gpu_only")


_QKV_PACKED_SHAPE = (BATCH_SIZE, SEQLEN, 3, NUM_HEADS, HEAD_DIM)
CASES = [
    _make_case("scaled_dot_product_attention, causal", _make_sdpa_pair, (3, BATCH_SIZE, NUM_HEADS, SEQLEN, HEAD_DIM)),
    _make_case("flash_attn_qkvpacked_func, causal", _make_qkv_packed_pair, _QKV_PACKED_SHAPE),
    _make_case("attention under torch.compile, causal", _make_compiled_pair, _QKV_PACKED_SHAPE),
    _make_case("MultiheadAttention, padded", _make_multihead_pair, (BATCH_SIZE, SEQLEN, NUM_HEADS * HEAD_DIM)),
]
