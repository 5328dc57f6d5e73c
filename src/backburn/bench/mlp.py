"""The gated MLP's suites: forward plus backward, against cuBLAS with a separate SwiGLU kernel and compiled PyTorch.

A case is named tokens x hidden size x intermediate size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.bench.case import (
    BACKBURN,
    COMPILED,
    FACTORY_KWARGS,
    Case,
    Implementation,
    Workload,
    assert_relative_error,
    compile_with_empty_cache,
    format_shape,
    import_optional_module,
)
from backburn.blocks.gated_mlp import gated_mlp
from backburn.ops.activation.interface import swiglu

_RESULT_NAMES = "y", "dx", "d_gate_weight", "d_up_weight", "d_down_weight"


class MlpShape(NamedTuple):
    token_count: int
    hidden_size: int
    intermediate_size: int


def _run_pytorch_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight), down_weight)


def _run_packed_mlp(x: Tensor, gate_up_weight: Tensor, down_weight: Tensor) -> Tensor:
    return F.linear(swiglu(F.linear(x, gate_up_weight)), down_weight)


def _run_liger_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    liger = import_optional_module("liger_kernel.transformers.functional")
    return F.linear(liger.liger_swiglu(F.linear(x, gate_weight), F.linear(x, up_weight)), down_weight)


def _compute_results(forward: Callable[..., Tensor], leaves: Sequence[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    y = forward(*leaves)
    return y, *torch.autograd.grad(y, leaves, dy)


def _verify_mlp(leaves: Sequence[Tensor], dy: Tensor) -> None:
    """Compare backburn's results with PyTorch's in float32. Each has passed through up to four 16-bit roundings."""
    actual_results = _compute_results(gated_mlp, leaves, dy)
    float32_leaves = [x.detach().float().requires_grad_() for x in leaves]
    expected_results = _compute_results(_run_pytorch_mlp, float32_leaves, dy.float())
    for name, actual, expected in zip(_RESULT_NAMES, actual_results, expected_results, strict=True):
        assert_relative_error(name, actual, expected, tolerance=torch.finfo(actual.dtype).eps)


def _make_weight(output_size: int, input_size: int) -> Tensor:
    return (torch.randn(output_size, input_size, **FACTORY_KWARGS) * input_size**-0.5).requires_grad_()


def _prepare_mlp(shape: MlpShape) -> Workload:
    token_count, hidden_size, intermediate_size = shape
    x = torch.randn(token_count, hidden_size, **FACTORY_KWARGS).requires_grad_()
    dy = torch.randn_like(x)
    gate_weight = _make_weight(intermediate_size, hidden_size)
    up_weight = _make_weight(intermediate_size, hidden_size)
    down_weight = _make_weight(hidden_size, intermediate_size)
    gate_up_weight = torch.cat([gate_weight, up_weight]).detach().requires_grad_()
    leaves = x, gate_weight, up_weight, down_weight

    def make_implementation(forward: Callable[..., Tensor], leaves: Sequence[Tensor]) -> Implementation:
        return Implementation(functools.partial(_compute_results, forward, leaves, dy))

    implementations = {
        BACKBURN: make_implementation(gated_mlp, leaves),
        "cuBLAS + swiglu": make_implementation(_run_packed_mlp, (x, gate_up_weight, down_weight)),
        COMPILED: make_implementation(compile_with_empty_cache(_run_pytorch_mlp), leaves),
        "Liger": make_implementation(_run_liger_mlp, leaves),
    }
    gemm_count = 9  # each of the three projections has one in the forward and two in the backward
    flop_count = gemm_count * 2 * token_count * hidden_size * intermediate_size
    return Workload(implementations, functools.partial(_verify_mlp, leaves, dy), flop_count)


def _make_case(suite: str, shape: MlpShape) -> Case:
    return Case(suite, format_shape(shape), functools.partial(_prepare_mlp, shape), "gpu_only")


_TUNED_SHAPES = [MlpShape(16384, 1024, 3072), MlpShape(16384, 2048, 8192)]
_UNTUNED_SHAPES = [
    MlpShape(1, 4096, 14336),
    MlpShape(300, 2048, 5632),
    MlpShape(2048, 896, 4864),
    MlpShape(4099, 1000, 2730),  # no size is a multiple of a tile, and the rows of the down weight are misaligned
    MlpShape(8192, 4096, 14336),
    MlpShape(16383, 1152, 6912),
    MlpShape(32768, 576, 1536),
    MlpShape(131072, 768, 2048),
]

CASES = [
    *(_make_case("gated-mlp", shape) for shape in _TUNED_SHAPES),
    *(_make_case("gated-mlp-untuned", shape) for shape in _UNTUNED_SHAPES),
]
