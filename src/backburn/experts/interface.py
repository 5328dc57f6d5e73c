"""The public grouped GEMM and mixture of experts."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from backburn.experts.args import GateOptions, GroupedGemmArgs, MoeArgs
from backburn.experts.grouped_gemm_op import grouped_gemm_function, grouped_gemm_op
from backburn.experts.moe_op import moe_function, moe_op
from backburn.fp8.recipes import Recipe, resolve_fp8_argument
from backburn.ops.activation.args import ActivationFunction
from backburn.quantization.formats import Granularity, validate_high_precision_tensor
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.sharding import has_dtensor
from backburn.runtime.tensor_utils import apply_autocast, get_autocast_dtype
from backburn.runtime.validation import (
    INTEGER_DTYPES,
    normalize_count,
    normalize_float,
    validate_bool,
    validate_device,
    validate_float_tensor,
    validate_shape,
    validate_tensor,
)

_ACTIVATIONS = get_args(ActivationFunction)
_FLOAT32_MAX = torch.finfo(torch.float32).max


def grouped_gemm(x: Tensor, weight: Tensor, offsets: Tensor, *, fp8: Recipe | bool | None = None) -> Tensor:
    """Multiply each consecutive group of rows of `x` by the transpose of its own matrix in `weight`.

    Args:
        x: `[rows, input features]`.
        weight: `[groups, output features, input features]`. A transposed view is read in place.
        offsets: The end of each group, as integers on the device of `x`. Rows after the last group give 0.
        fp8: True or a recipe of `bb.fp8` runs the GEMMs of both passes in FP8. No scale spans two groups.
    """
    if has_dtensor(x, weight, offsets):
        from backburn.experts.sharding import apply_sharded_grouped_gemm  # deferred, since DTensor is slow to import

        return apply_sharded_grouped_gemm(_run_grouped_gemm, x, weight, offsets, _resolve_granularity(fp8))
    return _run_grouped_gemm(x, weight, offsets, _resolve_granularity(fp8))


def moe(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: ActivationFunction = "silu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    fp8: Recipe | bool | None = None,
) -> Tensor:
    """Return, for each token, the sum over its experts of `expert_weight * gated_mlp(x)`. No token is dropped.

    Besides its arguments and the routing, the backward pass needs only the pre-activation.

    Args:
        x: `[tokens, hidden size]`.
        gate_up_weight: `[experts, 2 * intermediate size, hidden size]`, with the gate's rows first. Transposed views of
            both weights are read in place.
        down_weight: `[experts, hidden size, intermediate size]`.
        expert_indices: Integers of shape `[tokens, top_k]`. An index of `experts` or more contributes nothing.
        expert_weights: `[tokens, top_k]`, in any floating-point dtype.
        gate_up_bias: `[experts, 2 * intermediate size]`.
        down_bias: `[experts, hidden size]`.
        activation: "silu", "gelu" or "gelu_tanh".
        interleaved: The even rows of `gate_up_weight` are the gate's, and the odd rows are those of `up`.
        limit: The gate is clamped to at most `limit`, and `up` to the range from `-limit` to `limit`.
        alpha: The activation becomes `activation(alpha * gate) / alpha`. gpt-oss uses 1.702.
        up_offset: Added to `up` after the clamp.
        fp8: True or a recipe of `bb.fp8` runs the GEMMs of both passes in FP8. No scale spans two experts.
    """
    tensors = x, gate_up_weight, down_weight, expert_indices, expert_weights, gate_up_bias, down_bias
    options = activation, interleaved, limit, alpha, up_offset, _resolve_granularity(fp8)
    if has_dtensor(*tensors):
        from backburn.experts.sharding import apply_sharded_moe

        return apply_sharded_moe(_run_moe, *tensors, *options)
    return _run_moe(*tensors, *options).y


def _resolve_granularity(fp8: object) -> Granularity | None:
    recipe = resolve_fp8_argument(fp8)
    return None if recipe is None else recipe.granularity


def _validate_dims(name: str, tensor: Tensor, dim_names: Sequence[str]) -> None:
    if tensor.dim() != len(dim_names):
        raise ValueError(f"{name} must be [{', '.join(dim_names)}], got shape {tuple(tensor.shape)}")


def _validate_input(x: Any, fp8_granularity: Granularity | None) -> None:
    validate_float_tensor("x", x)
    _validate_dims("x", x, ["tokens", "features"])
    if fp8_granularity is not None:
        validate_high_precision_tensor("x", x)


def _validate_parameter(name: str, parameter: Any, dim_names: Sequence[str], x: Tensor) -> None:
    validate_float_tensor(name, parameter)
    _validate_dims(name, parameter, dim_names)
    validate_device(name, parameter.device, x.device)
    if get_autocast_dtype(parameter) != get_autocast_dtype(x):
        raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {parameter.dtype}")


def _validate_integers(name: str, tensor: Any, x: Tensor) -> None:
    validate_tensor(name, tensor, INTEGER_DTYPES, "an integer tensor")
    validate_device(name, tensor.device, x.device)


def _make_grouped_gemm_args(
    x: Tensor, weight: Tensor, offsets: Tensor, fp8_granularity: Granularity | None
) -> GroupedGemmArgs:
    _validate_input(x, fp8_granularity)
    normalize_count("the row count of x", x.shape[0])
    _validate_parameter("weight", weight, ["groups", "output features", "input features"], x)
    validate_shape("weight", weight, (*weight.shape[:2], x.shape[1]))
    _validate_integers("offsets", offsets, x)
    validate_shape("offsets", offsets, weight.shape[:1])
    return GroupedGemmArgs(apply_autocast(x), apply_autocast(weight), offsets, fp8_granularity, get_forced_backend())


def _make_gate_options(
    activation: Any, interleaved: bool, limit: object, alpha: object, up_offset: object
) -> GateOptions:
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'silu', 'gelu' or 'gelu_tanh', got {activation!r}")
    validate_bool("interleaved", interleaved)
    return GateOptions(
        activation,  # type: ignore[arg-type]
        normalize_float("alpha", alpha, 1e-6, 1e6),
        None if limit is None else normalize_float("limit", limit, 0, _FLOAT32_MAX, " or None"),
        normalize_float("up_offset", up_offset, -_FLOAT32_MAX, _FLOAT32_MAX),
        interleaved,
    )


def _make_moe_args(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: ActivationFunction,
    interleaved: bool,
    limit: float | None,
    alpha: float,
    up_offset: float,
    fp8_granularity: Granularity | None,
) -> MoeArgs:
    gate = _make_gate_options(activation, interleaved, limit, alpha, up_offset)
    _validate_input(x, fp8_granularity)
    _validate_parameter("gate_up_weight", gate_up_weight, ["experts", "2 * intermediate size", "hidden size"], x)
    _validate_parameter("down_weight", down_weight, ["experts", "hidden size", "intermediate size"], x)
    expert_count, gate_up_width, _ = gate_up_weight.shape
    if gate_up_width % 2:
        raise ValueError(f"gate_up_weight must have an even number of rows for each expert, got {gate_up_width}")
    validate_shape("gate_up_weight", gate_up_weight, (expert_count, gate_up_width, x.shape[1]))
    validate_shape("down_weight", down_weight, (expert_count, x.shape[1], gate_up_width // 2))
    for name, bias, weight in ("gate_up_bias", gate_up_bias, gate_up_weight), ("down_bias", down_bias, down_weight):
        if bias is not None:
            _validate_parameter(name, bias, ["experts", "output features"], x)
            validate_shape(name, bias, weight.shape[:2])
    _validate_integers("expert_indices", expert_indices, x)
    _validate_dims("expert_indices", expert_indices, ["tokens", "top_k"])
    validate_shape("expert_indices", expert_indices, (x.shape[0], expert_indices.shape[1]))
    normalize_count("the element count of expert_indices", expert_indices.numel())
    validate_float_tensor("expert_weights", expert_weights)
    validate_shape("expert_weights", expert_weights, expert_indices.shape)
    validate_device("expert_weights", expert_weights.device, x.device)
    inputs = x, gate_up_weight, down_weight, expert_weights, gate_up_bias, down_bias
    return MoeArgs(
        apply_autocast(x),
        apply_autocast(gate_up_weight),
        apply_autocast(down_weight),
        expert_indices,
        expert_weights,
        None if gate_up_bias is None else apply_autocast(gate_up_bias),
        None if down_bias is None else apply_autocast(down_bias),
        gate,
        fp8_granularity,
        saves_preactivation=torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs),
        backend=get_forced_backend(),
    )


_run_grouped_gemm = make_fast_path(grouped_gemm_op, grouped_gemm_function, _make_grouped_gemm_args)
_run_moe = make_fast_path(moe_op, moe_function, _make_moe_args)
