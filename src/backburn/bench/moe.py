"""The suites of the mixture of experts: forward plus backward with the routing, against `torch._grouped_mm`.

A case is named tokens x hidden size x intermediate size, then top_k of the expert count. The baselines always run in
bfloat16.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.bench.case import (
    BACKBURN,
    COMPILED,
    EAGER,
    FACTORY_KWARGS,
    Case,
    Implementation,
    Workload,
    assert_relative_error,
    compile_with_empty_cache,
    format_shape,
)
from backburn.experts.interface import moe

_RESULT_NAMES = "y", "dx", "d_gate_up_weight", "d_down_weight", "d_expert_weights"
_BFLOAT16_TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps  # the baseline has as many roundings as backburn
_FP8_TOLERANCE = 0.15  # a gradient passes through two casts to E5M2 and three to E4M3


class MoeShape(NamedTuple):
    token_count: int
    hidden_size: int
    intermediate_size: int
    top_k: int
    expert_count: int
    is_skewed: bool = False  # whether half of the tokens select the first expert


def _run_grouped_mm_moe(
    x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, expert_indices: Tensor, expert_weights: Tensor
) -> Tensor:
    """The algorithm of transformers' `grouped_mm` experts."""
    sorted_experts, order = expert_indices.flatten().sort()
    experts = torch.arange(len(gate_up_weight), device=x.device)
    offsets = torch.searchsorted(sorted_experts, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // expert_indices.shape[1]], gate_up_weight.mT, offsets).chunk(2, 1)
    outputs = torch._grouped_mm(F.silu(gate) * up, down_weight.mT, offsets)
    inverse_order = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (outputs[inverse_order].unflatten(0, expert_indices.shape) * expert_weights[..., None]).sum(1)


def _compute_results(forward: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    y = forward(*inputs)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)


def _verify_moe(forward: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor, tolerance: float) -> None:
    results = _compute_results(forward, inputs, dy), _compute_results(_run_grouped_mm_moe, inputs, dy)
    for name, actual, expected in zip(_RESULT_NAMES, *results, strict=True):
        assert_relative_error(name, actual.float(), expected.float(), tolerance)


def _make_weight(expert_count: int, output_size: int, input_size: int) -> Tensor:
    return (torch.randn(expert_count, output_size, input_size, **FACTORY_KWARGS) * input_size**-0.5).requires_grad_()


def _prepare_moe(shape: MoeShape, fp8: Literal[True] | None) -> Workload:
    token_count, hidden_size, intermediate_size, top_k, expert_count, is_skewed = shape
    x = torch.randn(token_count, hidden_size, **FACTORY_KWARGS).requires_grad_()
    dy = torch.randn_like(x)
    router_logits = torch.randn(token_count, expert_count, device=x.device)
    if is_skewed:
        router_logits[::2, 0] = router_logits[::2].amax(1) + 1
    top_logits, expert_indices = router_logits.topk(top_k)
    inputs = (
        x,
        _make_weight(expert_count, 2 * intermediate_size, hidden_size),
        _make_weight(expert_count, hidden_size, intermediate_size),
        expert_indices,
        top_logits.softmax(1).to(x.dtype).requires_grad_(),
    )
    forwards: dict[str, Callable[..., Tensor]] = {
        BACKBURN: functools.partial(moe, fp8=fp8),
        COMPILED: compile_with_empty_cache(_run_grouped_mm_moe),
        EAGER: _run_grouped_mm_moe,
    }
    implementations = {
        name: Implementation(functools.partial(_compute_results, forward, inputs, dy))
        for name, forward in forwards.items()
    }
    tolerance = _FP8_TOLERANCE if fp8 else _BFLOAT16_TOLERANCE
    gemm_count = 9  # each of the three projections has one in the forward and two in the backward
    flop_count = gemm_count * 2 * token_count * top_k * hidden_size * intermediate_size
    return Workload(
        implementations, functools.partial(_verify_moe, forwards[BACKBURN], inputs, dy, tolerance), flop_count
    )


def _make_case(suite: str, shape: MoeShape, fp8: Literal[True] | None = None) -> Case:
    name = f"{format_shape(shape[:3])}-{shape.top_k}of{shape.expert_count}{'-skewed' if shape.is_skewed else ''}"
    return Case(suite, name, functools.partial(_prepare_moe, shape, fp8), "gpu_only")


_TUNED_SHAPES = [
    MoeShape(16384, 2048, 768, 8, 128),
    MoeShape(16384, 2048, 1024, 8, 64),
    MoeShape(8192, 4096, 14336, 2, 8),
]
_UNTUNED_SHAPES = [
    MoeShape(16384, 2048, 768, 8, 128, is_skewed=True),
    MoeShape(8192, 4096, 14336, 2, 8, is_skewed=True),
    MoeShape(64, 2048, 768, 8, 128),
    MoeShape(64, 4096, 14336, 2, 8),
    # No size is a multiple of a tile. `torch._grouped_mm` requires multiples of 8.
    MoeShape(8191, 2040, 1400, 6, 60),
    MoeShape(4099, 1000, 328, 4, 33),
    MoeShape(8192, 2880, 2880, 4, 32),
    MoeShape(16384, 1024, 256, 8, 1000),  # `torch._grouped_mm` rejects 1,024 experts
]

CASES = [
    *(_make_case("moe", shape) for shape in _TUNED_SHAPES),
    *(_make_case("moe-fp8", shape, fp8=True) for shape in _TUNED_SHAPES),
    *(_make_case("moe-untuned", shape) for shape in _UNTUNED_SHAPES),
]
