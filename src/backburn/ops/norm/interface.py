"""LayerNorm and RMSNorm over the last dimension, optionally fused with dropout and a residual add."""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from backburn.ops.define import define_rowwise_op, make_sharding_rule
from backburn.ops.dropout.interface import normalize_dropout_args
from backburn.ops.norm import reference
from backburn.ops.norm.args import NormArgs, NormBackwardArgs, NormGradients, NormOutputs
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import BackendName, get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.tensor_utils import allocate_like, get_accumulation_dtype
from backburn.runtime.validation import normalize_float, validate_bool, validate_float_tensor, validate_matching_tensor


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    return_stats: Literal[False] = False,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    return_stats: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    return_stats: bool,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Return `(x - mean) / sqrt(var + eps) * weight + bias` in the dtype of `x`. The parameters may be float32.

    Args:
        zero_centered: Multiply by `1 + weight` instead of `weight`.
        return_stats: Return `(y, mean, rstd)`, where `rstd = 1 / sqrt(var + eps)`. Both statistics are float32 and
            differentiable.
    """
    y, _, mean, rstd = _run_layer_norm(x, weight, bias, eps, zero_centered, return_stats)
    assert mean is not None
    return (y, mean, rstd) if return_stats else y


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    return_stats: Literal[False] = False,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    return_stats: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, zero_centered: bool = False, return_stats: bool
) -> Tensor | tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `x / sqrt(mean(x ** 2) + eps) * weight` in the dtype of `x`. `weight` may be float32.

    Args:
        zero_centered: Multiply by `1 + weight` instead of `weight`.
        return_stats: Return `(y, rstd)`, where `rstd = 1 / sqrt(mean(x ** 2) + eps)` is float32 and differentiable.
    """
    y, _, _, rstd = _run_rms_norm(x, weight, eps, zero_centered, return_stats)
    return (y, rstd) if return_stats else y


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: Literal[False] = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: Literal[True],
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: bool,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor, Tensor]: ...
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: bool = False,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `(layer_norm(h), h)`, where `h = dropout(x) + residual`, from one fused kernel.

    `h` has the dtype of `residual`, which may be float32, and the normalized output has the dtype of `x`. The backward
    pass reads `h`, so do not modify it in place.

    Args:
        dropout_p: The dropout probability. There is no `training` flag, so pass 0 for evaluation.
        seed: As for `dropout`.
        zero_centered: Multiply by `1 + weight` instead of `weight`.
        return_stats: Return `(y, h, mean, rstd)`.
    """
    validate_float_tensor("residual", residual)
    y, h, mean, rstd = _run_add_layer_norm(x, weight, bias, eps, zero_centered, return_stats, residual, dropout_p, seed)
    assert h is not None
    assert mean is not None
    return (y, h, mean, rstd) if return_stats else (y, h)


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: Literal[False] = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: bool,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]: ...
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    zero_centered: bool = False,
    return_stats: bool = False,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]:
    """Return `(rms_norm(h), h)`, where `h = dropout(x) + residual`, from one fused kernel.

    `add_layer_norm` describes the dtypes and the options. With `return_stats`, the result is `(y, h, rstd)`.
    """
    validate_float_tensor("residual", residual)
    y, h, _, rstd = _run_add_rms_norm(x, weight, eps, zero_centered, return_stats, residual, dropout_p, seed)
    assert h is not None
    return (y, h, rstd) if return_stats else (y, h)


def validate_norm_inputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    zero_centered: bool,
    return_stats: bool,
) -> None:
    validate_float_tensor("x", x, min_dims=1)
    if residual is not None:
        validate_matching_tensor("residual", residual, x.shape, x, allow_float32=True)
    if weight is not None:
        validate_matching_tensor("weight", weight, x.shape[-1:], x, allow_float32=True)
    if bias is not None:
        validate_matching_tensor("bias", bias, x.shape[-1:], x, allow_float32=True)
    validate_bool("zero_centered", zero_centered)
    validate_bool("return_stats", return_stats)
    if zero_centered and weight is None:
        raise ValueError("zero_centered=True multiplies by 1 + weight, so weight must not be None")


def normalize_eps(eps: object) -> float:
    return normalize_float("eps", eps, 0, 1e38)


def _make_layer_norm_args(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    zero_centered: bool,
    return_stats: bool,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    *,
    is_layer_norm: bool = True,
) -> NormArgs:
    validate_norm_inputs(x, residual, weight, bias, zero_centered, return_stats)
    eps = normalize_eps(eps)
    dropout_p, seed_tensor = normalize_dropout_args("dropout_p", dropout_p, seed, x.device)
    backend = get_forced_backend()
    return NormArgs(x, residual, weight, bias, seed_tensor, dropout_p, eps, is_layer_norm, zero_centered, backend)


def _make_rms_norm_args(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    zero_centered: bool,
    return_stats: bool,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
) -> NormArgs:
    bias = None
    return _make_layer_norm_args(
        x, weight, bias, eps, zero_centered, return_stats, residual, dropout_p, seed, is_layer_norm=False
    )


def _allocate_outputs(args: NormArgs) -> NormOutputs:
    rstd = args.x.new_empty(args.x.shape[:-1], dtype=get_accumulation_dtype(args.x))
    mean = allocate_like(rstd) if args.is_layer_norm else None
    return NormOutputs(allocate_like(args.x), allocate_like(args.residual), mean, rstd)


def _allocate_gradients(args: NormBackwardArgs) -> NormGradients:
    is_dx_distinct = args.seed is not None or args.dy.dtype != args.h.dtype
    dx = allocate_like(args.dy) if is_dx_distinct else None
    return NormGradients(allocate_like(args.h), dx, allocate_like(args.weight), allocate_like(args.bias))


class _SavedState(NamedTuple):
    h: Tensor
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    mean: Tensor | None
    rstd: Tensor
    dropout_p: float
    zero_centered: bool
    x_dtype: torch.dtype
    backend: BackendName | None


def _make_saved_state(args: NormArgs, outputs: NormOutputs) -> _SavedState:
    return _SavedState(
        h=args.x if outputs.h is None else outputs.h,
        weight=args.weight,
        bias=args.bias,
        seed=args.seed,
        mean=outputs.mean,
        rstd=outputs.rstd,
        dropout_p=args.dropout_p,
        zero_centered=args.zero_centered,
        x_dtype=args.x.dtype,
        backend=args.backend,
    )


def _compute_gradients(
    saved: _SavedState, dy: Tensor | None, dh: Tensor | None, d_mean: Tensor | None, d_rstd: Tensor | None
) -> GradientsByName:
    args = NormBackwardArgs(
        dy=torch.zeros_like(saved.h, dtype=saved.x_dtype) if dy is None else dy,
        h=saved.h,
        weight=saved.weight,
        bias=saved.bias,
        seed=saved.seed,
        mean=saved.mean,
        rstd=saved.rstd,
        dh=dh,
        d_mean=d_mean,
        d_rstd=d_rstd,
        dropout_p=saved.dropout_p,
        zero_centered=saved.zero_centered,
        backend=saved.backend,
    )
    gradients = call_backward_op(norm_backward_op, args)
    dx = gradients.dh if gradients.dx is None else gradients.dx
    return {"x": dx, "residual": gradients.dh, "weight": gradients.d_weight, "bias": gradients.d_bias}


_norm_op = define_rowwise_op(
    "norm",
    NormArgs,
    NormOutputs,
    _allocate_outputs,
    reference=reference.run_norm,
    kernel_module="backburn.ops.norm.kernels",
    sharding_rule=make_sharding_rule("x", "x", "x", "x", needs_whole_rows=lambda arguments: True),
)
norm_backward_op = define_rowwise_op(
    "norm_backward",
    NormBackwardArgs,
    NormGradients,
    _allocate_gradients,
    reference=reference.run_norm_backward,
    kernel_module="backburn.ops.norm.backward_kernels",
    sharding_rule=make_sharding_rule("h", "h", "weight", "bias", needs_whole_rows=lambda arguments: True),
)
_norm_function = register_autograd(_norm_op, _make_saved_state, _compute_gradients)
_run_layer_norm = make_fast_path(_norm_op, _norm_function, _make_layer_norm_args)
_run_add_layer_norm = make_fast_path(_norm_op, _norm_function, _make_layer_norm_args)
_run_rms_norm = make_fast_path(_norm_op, _norm_function, _make_rms_norm_args)
_run_add_rms_norm = make_fast_path(_norm_op, _norm_function, _make_rms_norm_args)
