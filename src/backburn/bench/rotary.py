"""The rotary embedding's suites: forward plus backward, against eager and compiled PyTorch and Liger."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
    import_optional_module,
)
from backburn.ops.rotary.interface import apply_rotary
from backburn.runtime.backends import backend

EPS = 1e-6

# Takes q and k, and then their weights if the case has a norm.
type ForwardFunction = Callable[..., Sequence[Tensor]]


class RotaryBenchmark(NamedTuple):
    batch_size: int
    seqlen: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    has_norm: bool = False
    rotary_dim: int | None = None  # None rotates every channel
    interleaved: bool = False

    @property
    def name(self) -> str:
        operator_name = "qk_norm_rope" if self.has_norm else "rope"
        shape = f"{self.batch_size}x{self.seqlen}x{self.num_heads}:{self.num_kv_heads}x{self.head_dim}"
        partial_suffix = f" rotary_dim={self.rotary_dim}" if self.rotary_dim else ""
        return f"{operator_name} {shape}{partial_suffix}{' interleaved' if self.interleaved else ''}"


def _make_backburn_forward(cos: Tensor, sin: Tensor, interleaved: bool) -> ForwardFunction:
    return lambda q, k, q_weight=None, k_weight=None: apply_rotary(
        q, k, cos, sin, interleaved=interleaved, q_weight=q_weight, k_weight=k_weight, eps=EPS
    )


def _make_pytorch_forward(cos: Tensor, sin: Tensor, interleaved: bool) -> ForwardFunction:
    """Return the formula of transformers, whose tables hold each angle twice."""
    rotary_dim = 2 * cos.shape[-1]
    cos, sin = ((x.repeat_interleave(2, -1) if interleaved else x.repeat(1, 2))[:, None] for x in (cos, sin))

    def rotate_heads(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is not None:
            x = F.rms_norm(x, weight.shape, weight, EPS)
        rotated = x[..., :rotary_dim]
        if interleaved:
            swapped = torch.stack([-rotated[..., 1::2], rotated[..., ::2]], -1).flatten(-2)
        else:
            swapped = torch.cat([-rotated[..., rotary_dim // 2 :], rotated[..., : rotary_dim // 2]], -1)
        y = rotated * cos + swapped * sin
        return y if rotary_dim == x.shape[-1] else torch.cat([y, x[..., rotary_dim:]], -1)

    return lambda q, k, q_weight=None, k_weight=None: (rotate_heads(q, q_weight), rotate_heads(k, k_weight))


def _make_liger_forward(cos: Tensor, sin: Tensor) -> ForwardFunction:
    cos, sin = (x.repeat(1, 1, 2) for x in (cos, sin))

    def forward(q: Tensor, k: Tensor, q_weight: Tensor | None = None, k_weight: Tensor | None = None) -> list[Tensor]:
        liger = import_optional_module("liger_kernel.transformers.functional")
        if q_weight is not None:
            q = liger.liger_rms_norm(q, q_weight, EPS)
            k = liger.liger_rms_norm(k, k_weight, EPS)
        return [y.transpose(1, 2) for y in liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)]

    return forward


def _make_out_of_place(forward: ForwardFunction) -> ForwardFunction:
    """Return an equivalent of the in-place `forward` that modifies neither `q`, `k` nor their incoming gradients."""

    def forward_on_copies(q: Tensor, k: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        outputs = forward(q.clone(), k.clone(), *weights)
        for y in outputs:
            y.register_hook(torch.clone)
        return outputs

    return forward_on_copies


def _make_forward_backward(forward: ForwardFunction, inputs: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Return a function that computes the outputs and the gradients of `forward`.

    It uses copies of `inputs`, because Liger overwrites its inputs and its output gradients.
    """
    leaves = [x.clone().requires_grad_() for x in inputs]
    grad_outputs = [x.flip(-1) for x in inputs[:2]]

    def run_forward_backward() -> tuple[Tensor, ...]:
        outputs = forward(*leaves)
        return *outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)

    return run_forward_backward


def _verify_results(forward: ForwardFunction, inputs: Sequence[Tensor]) -> None:
    """Compare the results of backburn's `forward` with those of the reference backend in float32."""
    actual_results = _make_forward_backward(forward, inputs)()
    with backend("reference"):
        expected_results = _make_forward_backward(forward, [x.float() for x in inputs])()
    names = "q", "k", "dq", "dk", "d_q_weight", "d_k_weight"
    for index, (actual, expected) in enumerate(zip(actual_results, expected_results, strict=True)):
        assert_relative_error(names[index], actual, expected, tolerance=torch.finfo(actual.dtype).eps)


def _prepare_workload(benchmark: RotaryBenchmark) -> Workload:
    head_dim = benchmark.head_dim
    inputs = [
        torch.randn(benchmark.batch_size, benchmark.seqlen, head_count, head_dim, **FACTORY_KWARGS)
        for head_count in (benchmark.num_heads, benchmark.num_kv_heads)
    ]
    if benchmark.has_norm:
        inputs += [torch.randn(head_dim, **FACTORY_KWARGS) for _ in range(2)]
    angles = torch.randn(benchmark.seqlen, (benchmark.rotary_dim or head_dim) // 2, **FACTORY_KWARGS)
    tables = angles.cos(), angles.sin()
    pytorch_forward = _make_pytorch_forward(*tables, benchmark.interleaved)
    forward_by_name = {
        BACKBURN: _make_backburn_forward(*tables, benchmark.interleaved),
        EAGER: pytorch_forward,
        COMPILED: compile_with_empty_cache(pytorch_forward),
    }
    if not benchmark.interleaved:  # Liger has only the half-split pairing
        liger_forward = _make_liger_forward(*tables)
        # In place, Liger moves as many bytes as a copy only if all channels are rotated. Otherwise it skips the rest,
        # which no function that leaves its inputs unchanged can do.
        if benchmark.rotary_dim is None:
            forward_by_name["Liger"] = liger_forward
        else:
            forward_by_name["Liger on copies"] = _make_out_of_place(liger_forward)
    implementations = {
        name: Implementation(_make_forward_backward(forward, inputs)) for name, forward in forward_by_name.items()
    }
    return Workload(implementations, functools.partial(_verify_results, forward_by_name[BACKBURN], inputs))


_BENCHMARKS_BY_SUITE = {
    "rotary": [RotaryBenchmark(4, 4096, 32, 8, 128), RotaryBenchmark(4, 4096, 32, 8, 128, has_norm=True)],
    "rotary-untuned": [
        RotaryBenchmark(1, 1, 32, 8, 128, has_norm=True),
        RotaryBenchmark(1, 1000, 28, 4, 128),
        RotaryBenchmark(8, 1024, 12, 12, 64),
        RotaryBenchmark(4, 2048, 32, 32, 80, rotary_dim=32),
        RotaryBenchmark(3, 3001, 32, 32, 96),
        RotaryBenchmark(2, 4096, 16, 16, 256, rotary_dim=64, interleaved=True),
        RotaryBenchmark(2, 8192, 8, 1, 256, has_norm=True),
        RotaryBenchmark(1, 131072, 16, 8, 128, has_norm=True),
    ],
}

CASES = [
    Case(suite, benchmark.name, functools.partial(_prepare_workload, benchmark), "gpu_only")
    for suite, benchmarks in _BENCHMARKS_BY_SUITE.items()
    for benchmark in benchmarks
]
