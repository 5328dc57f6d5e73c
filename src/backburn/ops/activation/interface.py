"""GELU with a fused bias, SwiGLU and GeGLU. Each is `activation(gate + bias) * up` without `bias` or without `up`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from backburn.ops.activation import reference
from backburn.ops.activation.args import (
    ActivationArgs,
    ActivationBackwardArgs,
    ActivationFunction,
    ActivationGradients,
    GeluApproximation,
)
from backburn.ops.define import define_rowwise_op, make_sharding_rule
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.tensor_utils import allocate_like
from backburn.runtime.validation import validate_float_tensor, validate_matching_tensor

_KERNEL_MODULE = "backburn.ops.activation.kernels"
_GELU_BY_APPROXIMATION: dict[str, ActivationFunction] = {"none": "gelu", "tanh": "gelu_tanh"}


def gelu(x: Tensor, bias: Tensor | None = None, approximate: GeluApproximation = "none") -> Tensor:
    """Return `gelu(x + bias)`, where `bias` has the size of the last dimension of `x`.

    `approximate` is "none" or "tanh", as in `torch.nn.functional.gelu`.
    """
    return _run_biased_activation(x, bias, normalize_gelu_approximation(approximate))


def swiglu(x: Tensor, up: Tensor | None = None) -> Tensor:
    """Return `silu(x) * up`. If `up` is None, the last dimension of `x` holds the gate followed by `up`."""
    return run_gated_activation(x, up, "silu")


def geglu(x: Tensor, up: Tensor | None = None, approximate: GeluApproximation = "none") -> Tensor:
    """Return `gelu(x) * up`. If `up` is None, the last dimension of `x` holds the gate followed by `up`."""
    return run_gated_activation(x, up, normalize_gelu_approximation(approximate))


def normalize_gelu_approximation(approximate: object) -> ActivationFunction:
    if not isinstance(approximate, str) or approximate not in _GELU_BY_APPROXIMATION:
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return _GELU_BY_APPROXIMATION[approximate]


def validate_biased_inputs(x: Tensor, bias: Tensor | None) -> None:
    validate_float_tensor("x", x, min_dims=0 if bias is None else 1)
    if bias is not None:
        validate_matching_tensor("bias", bias, x.shape[-1:], x, allow_float32=True)


def validate_gated_inputs(x: Tensor, up: Tensor | None) -> None:
    validate_float_tensor("x", x, min_dims=1 if up is None else 0)
    if up is not None:
        validate_matching_tensor("up", up, x.shape, x, allow_float32=False)
    elif x.shape[-1] % 2:
        raise ValueError(
            f"x's last dimension must be even when up is None, since it holds the gate and up, got shape "
            f"{tuple(x.shape)}"
        )


def _make_biased_args(x: Tensor, bias: Tensor | None, function: ActivationFunction) -> ActivationArgs:
    validate_biased_inputs(x, bias)
    backend = get_forced_backend()
    return ActivationArgs(x, up=None, bias=bias, function=function, is_gate_up_packed=False, backend=backend)


def _make_gated_args(x: Tensor, up: Tensor | None, function: ActivationFunction) -> ActivationArgs:
    validate_gated_inputs(x, up)
    backend = get_forced_backend()
    return ActivationArgs(x, up=up, bias=None, function=function, is_gate_up_packed=up is None, backend=backend)


def _allocate_output(args: ActivationArgs) -> Tensor:
    x = args.x
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2) if args.is_gate_up_packed else allocate_like(x)


def _allocate_gradients(args: ActivationBackwardArgs) -> ActivationGradients:
    y = allocate_like(args.dy) if args.recomputes_output else None
    return ActivationGradients(allocate_like(args.x), allocate_like(args.up), allocate_like(args.bias), y)


def _make_saved_state(args: ActivationArgs, y: Tensor) -> ActivationArgs:
    return args


def _compute_gradients(saved: ActivationArgs, dy: Tensor | None) -> GradientsByName:
    if dy is None:
        return {}
    gradients = call_backward_op(activation_backward_op, ActivationBackwardArgs(dy, *saved))
    return {"x": gradients.dx, "up": gradients.d_up, "bias": gradients.d_bias}


def _is_gate_up_packed(arguments: Mapping[str, Any]) -> bool:
    return arguments["is_gate_up_packed"]


activation_op = define_rowwise_op(
    "activation",
    ActivationArgs,
    Tensor,
    _allocate_output,
    reference=reference.run_activation,
    kernel_module=_KERNEL_MODULE,
    sharding_rule=make_sharding_rule("x", needs_whole_rows=_is_gate_up_packed),
)
activation_backward_op = define_rowwise_op(
    "activation_backward",
    ActivationBackwardArgs,
    ActivationGradients,
    _allocate_gradients,
    reference=reference.run_activation_backward,
    kernel_module=_KERNEL_MODULE,
    sharding_rule=make_sharding_rule("x", "x", "bias", "dy", needs_whole_rows=_is_gate_up_packed),
)
_activation_function = register_autograd(activation_op, _make_saved_state, _compute_gradients)
_run_biased_activation = make_fast_path(activation_op, _activation_function, _make_biased_args)
run_gated_activation = make_fast_path(activation_op, _activation_function, _make_gated_args)
