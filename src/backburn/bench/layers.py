"""The layer operators' suites: forward plus backward, against eager and compiled PyTorch, Liger and FlagGems."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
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
    TimingMode,
    Workload,
    assert_relative_error,
    compile_with_empty_cache,
    format_shape,
    import_optional_module,
)
from backburn.ops.activation.interface import gelu, swiglu
from backburn.ops.dropout.interface import dropout
from backburn.ops.norm.interface import add_layer_norm, layer_norm, rms_norm
from backburn.ops.softmax.interface import softmax
from backburn.runtime.backends import backend

DROPOUT_P = 0.1
EPS = 1e-5
_MAX_OUTPUT_COUNT = 2
# The ATen operators in the eager implementations that FlagGems overrides.
_FLAG_GEMS_OPERATORS = [
    "add",
    *(name + suffix for name in ("dropout", "layer_norm", "softmax", "gelu") for suffix in ("", "_backward")),
]

ForwardFunction = Callable[..., Tensor | tuple[Tensor, ...]]


class OperatorBenchmark(NamedTuple):
    """The implementations of one operator.

    Each takes `activation_count` tensors of the case's shape, and then `parameter_count` vectors of its last dimension.
    `liger` and `flag_gems` take the library's module before those.
    """

    backburn: ForwardFunction
    eager: ForwardFunction
    activation_count: int = 1
    parameter_count: int = 0
    liger: ForwardFunction | None = None
    flag_gems: ForwardFunction | None = None  # None runs `eager` with FlagGems' overrides


def _add_and_normalize(x: Tensor, residual: Tensor, normalize: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    hidden_states = F.dropout(x, DROPOUT_P) + residual
    return normalize(hidden_states), hidden_states


def _apply_causal_mask(scores: Tensor) -> Tensor:
    seqlen_q, seqlen_k = scores.shape[-2:]
    kv_idx = torch.arange(seqlen_k, device=scores.device)
    q_idx = torch.arange(seqlen_k - seqlen_q, seqlen_k, device=scores.device)
    return scores.masked_fill(kv_idx > q_idx[:, None], -torch.inf)


OPERATORS = {
    "dropout": OperatorBenchmark(backburn=lambda x: dropout(x, DROPOUT_P), eager=lambda x: F.dropout(x, DROPOUT_P)),
    "rms_norm": OperatorBenchmark(
        backburn=lambda x, weight: rms_norm(x, weight, EPS),
        eager=lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
        parameter_count=1,
        liger=lambda liger, x, weight: liger.liger_rms_norm(x, weight, EPS),
        flag_gems=lambda flag_gems, x, weight: flag_gems.rms_norm(x, weight.shape, weight, EPS),
    ),
    "layer_norm": OperatorBenchmark(
        backburn=layer_norm,
        eager=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        parameter_count=2,
        liger=lambda liger, x, weight, bias: liger.liger_layer_norm(x, weight, bias, EPS),
    ),
    "add_layer_norm": OperatorBenchmark(
        backburn=functools.partial(add_layer_norm, dropout_p=DROPOUT_P),
        eager=lambda x, residual, weight, bias: _add_and_normalize(
            x, residual, lambda hidden_states: F.layer_norm(hidden_states, weight.shape, weight, bias)
        ),
        activation_count=2,
        parameter_count=2,
        liger=lambda liger, x, residual, weight, bias: _add_and_normalize(
            x, residual, lambda hidden_states: liger.liger_layer_norm(hidden_states, weight, bias, EPS)
        ),
    ),
    "swiglu": OperatorBenchmark(
        backburn=swiglu,
        eager=lambda gate, up: F.silu(gate) * up,
        activation_count=2,
        liger=lambda liger, gate, up: liger.liger_swiglu(gate, up),
        flag_gems=lambda flag_gems, gate, up: flag_gems.silu_and_mul(gate, up),
    ),
    "causal_softmax": OperatorBenchmark(
        backburn=lambda x: softmax(x, causal=True),
        eager=lambda x: _apply_causal_mask(x).softmax(-1),
        liger=lambda liger, x: liger.liger_softmax(_apply_causal_mask(x)),
    ),
    "bias_gelu": OperatorBenchmark(backburn=gelu, eager=lambda x, bias: F.gelu(x + bias), parameter_count=1),
}


def _make_forward_backward(forward: ForwardFunction, inputs: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Return a function that computes the outputs and the gradients of `forward`.

    It uses copies of `inputs`, because Liger overwrites its inputs and its output gradients.
    """
    leaves = [x.clone().requires_grad_() for x in inputs]
    grad_outputs = [inputs[0].flip(-1) for _ in range(_MAX_OUTPUT_COUNT)]

    def run_forward_backward() -> tuple[Tensor, ...]:
        result = forward(*leaves)
        outputs = result if isinstance(result, tuple) else (result,)
        return *outputs, *torch.autograd.grad(outputs, leaves, grad_outputs[: len(outputs)])

    return run_forward_backward


def _verify_operator(operator: OperatorBenchmark, inputs: list[Tensor]) -> None:
    """Compare backburn's results with the reference backend in float32, with the same dropout seed."""
    torch.manual_seed(0)
    actual_results = _make_forward_backward(operator.backburn, inputs)()
    torch.manual_seed(0)
    with backend("reference"):
        expected_results = _make_forward_backward(operator.backburn, [x.float() for x in inputs])()
    for index, (actual, expected) in enumerate(zip(actual_results, expected_results, strict=True)):
        name = f"result {index} of shape {tuple(actual.shape)}"
        assert_relative_error(name, actual, expected, tolerance=torch.finfo(actual.dtype).eps)


def _bind_module(forward: ForwardFunction, module_name: str) -> ForwardFunction:
    """Pass a module to `forward`. It is imported during the call, so that the runner skips a missing library."""
    return lambda *inputs: forward(import_optional_module(module_name), *inputs)


def _enable_flag_gems() -> AbstractContextManager[object]:
    return import_optional_module("flag_gems").use_gems(include=_FLAG_GEMS_OPERATORS)


def _prepare_operator(operator: OperatorBenchmark, shape: tuple[int, ...], *, eager_only: bool) -> Workload:
    """Return the workload of `operator`. With `eager_only`, its only baseline is eager PyTorch."""
    input_shapes = [shape] * operator.activation_count + [shape[-1:]] * operator.parameter_count
    inputs = [torch.randn(input_shape, **FACTORY_KWARGS) for input_shape in input_shapes]

    def make_implementation(forward: ForwardFunction) -> Implementation:
        return Implementation(_make_forward_backward(forward, inputs))

    implementations = {BACKBURN: make_implementation(operator.backburn), EAGER: make_implementation(operator.eager)}
    if not eager_only:
        implementations[COMPILED] = make_implementation(compile_with_empty_cache(operator.eager))
        if operator.liger:
            liger_forward = _bind_module(operator.liger, "liger_kernel.transformers.functional")
            implementations["Liger"] = make_implementation(liger_forward)
        flag_gems_forward = _bind_module(operator.flag_gems, "flag_gems") if operator.flag_gems else operator.eager
        implementations["FlagGems"] = make_implementation(flag_gems_forward)._replace(make_context=_enable_flag_gems)
    return Workload(implementations, functools.partial(_verify_operator, operator, inputs))


def _make_case(suite: str, operator_name: str, row_count: int, column_count: int) -> Case:
    shape: tuple[int, ...] = (row_count, column_count)
    if operator_name == "causal_softmax":
        # The rows form a batch of square score matrices, or one rectangular matrix if there are too few of them.
        seqlen_q = min(row_count, column_count)
        shape = (row_count // seqlen_q, seqlen_q, column_count)
    measures_cpu_overhead = suite == "layers-host"
    timing_mode: TimingMode = "wall_clock" if measures_cpu_overhead else "gpu_only"
    prepare = functools.partial(_prepare_operator, OPERATORS[operator_name], shape, eager_only=measures_cpu_overhead)
    return Case(suite, f"{operator_name} {format_shape(shape)}", prepare, timing_mode)


_SWEPT_OPERATOR_NAMES = [name for name in OPERATORS if name != "bias_gelu"]
_WIDTH_SWEEP = list(itertools.product(_SWEPT_OPERATOR_NAMES, (64, 768, 1000, 5120, 16384, 65536)))

CASES = [
    *(
        _make_case("layers", name, 65536, 2048) if name == "causal_softmax" else _make_case("layers", name, 16384, 4096)
        for name in OPERATORS
    ),
    *(_make_case("many-rows", name, 2**26 // column_count, column_count) for name, column_count in _WIDTH_SWEEP),
    *(_make_case("few-rows", name, 128, column_count) for name, column_count in _WIDTH_SWEEP),
    *(_make_case("layers-host", name, 8, 64) for name in OPERATORS),
]
