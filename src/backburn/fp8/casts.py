"""Cast a tensor to FP8, or the output of a norm or activation in the same pass. No function here records a gradient."""

from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from backburn.fp8.cast_args import CastConfig, CastInputs, CastOutputs, allocate_outputs
from backburn.fp8.cast_op import CastArgs, CastIntoArgs, MutatedCastOutputs, cast_into_op, cast_op
from backburn.ops.activation.args import GeluApproximation
from backburn.ops.activation.interface import (
    normalize_gelu_approximation,
    validate_biased_inputs,
    validate_gated_inputs,
)
from backburn.ops.norm.interface import normalize_eps, validate_norm_inputs
from backburn.quantization.formats import (
    E4M3,
    Granularity,
    Quantized,
    get_matrix_shape,
    validate_fp8_dtype,
    validate_granularity,
    validate_high_precision_tensor,
)
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.validation import (
    normalize_float,
    validate_bool,
    validate_device,
    validate_matching_tensor,
    validate_min_dims,
    validate_output,
    validate_tensor,
)


class CastOptions(TypedDict, total=False):
    """The options of `quantize`, which every fused cast also takes."""

    dtype: torch.dtype
    scale: Tensor | float | None
    granularity: Granularity
    transpose: bool
    amax: Tensor | None
    column_sum: bool
    out: Tensor | None
    out_t: Tensor | None


def quantize(
    x: Tensor,
    dtype: torch.dtype = E4M3,
    *,
    scale: Tensor | float | None = None,
    granularity: Granularity = "tensor",
    transpose: bool = False,
    amax: Tensor | None = None,
    column_sum: bool = False,
    out: Tensor | None = None,
    out_t: Tensor | None = None,
) -> Quantized:
    """Return `fp8(x * scale)`, rounded to nearest even. Finite overflow saturates, and inf and NaN become NaN.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale: A number or a one-element float32 tensor. None maps the amax of each group to the maximum of `dtype`.
        granularity: The group of elements that share a scale: the "tensor", a "row", a "block" of 1 x 128, or a
            "square" of 128 x 128.
        transpose: Also produce `data_t`, the transpose of `x` as a matrix of `x.shape[-1]` columns.
        amax: A one-element float32 tensor, which is updated in place to `max(amax, x.abs().max())`.
        column_sum: Also sum `x` over all but its last dimension, in float32. For an output gradient, this sum is the
            bias gradient.
        out: The tensor to write `data` to.
        out_t: The tensor to write `data_t` to. It implies `transpose=True`.
    """
    quantized, _ = _cast(CastInputs(x), dtype, scale, granularity, transpose, amax, column_sum, out, out_t)
    return quantized


def dequantize(x: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `x.data * x.scale_inv` in `dtype`."""
    if not isinstance(x, Quantized):
        raise TypeError(f"x must be a Quantized, got {type(x).__name__}")
    return x.dequantize(dtype)


@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., eps: float = ..., *,
    zero_centered: bool = ..., return_stats: Literal[False] = ..., **options: Unpack[CastOptions],
) -> Quantized: ...  # fmt: skip
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., eps: float = ..., *,
    zero_centered: bool = ..., return_stats: Literal[True], **options: Unpack[CastOptions],
) -> tuple[Quantized, Tensor, Tensor]: ...  # fmt: skip
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., eps: float = ..., *,
    zero_centered: bool = ..., return_stats: bool, **options: Unpack[CastOptions],
) -> Quantized | tuple[Quantized, Tensor, Tensor]: ...  # fmt: skip
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    return_stats: bool = False,
    **options: Unpack[CastOptions],
) -> Quantized | tuple[Quantized, Tensor, Tensor]:
    """Return the output of `bb.layer_norm`, cast with the options of `quantize`."""
    validate_norm_inputs(x, None, weight, bias, zero_centered, return_stats)
    inputs = CastInputs(x, "layer_norm", weight=weight, bias=bias, eps=normalize_eps(eps), zero_centered=zero_centered)
    y, outputs = _cast(inputs, **options)
    assert outputs.mean is not None
    assert outputs.rstd is not None
    return (y, outputs.mean, outputs.rstd) if return_stats else y


@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    zero_centered: bool = ..., return_stats: Literal[False] = ..., **options: Unpack[CastOptions],
) -> Quantized: ...  # fmt: skip
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    zero_centered: bool = ..., return_stats: Literal[True], **options: Unpack[CastOptions],
) -> tuple[Quantized, Tensor]: ...  # fmt: skip
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *,
    zero_centered: bool = ..., return_stats: bool, **options: Unpack[CastOptions],
) -> Quantized | tuple[Quantized, Tensor]: ...  # fmt: skip
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    return_stats: bool = False,
    **options: Unpack[CastOptions],
) -> Quantized | tuple[Quantized, Tensor]:
    """Return the output of `bb.rms_norm`, cast with the options of `quantize`."""
    validate_norm_inputs(x, None, weight, None, zero_centered, return_stats)
    inputs = CastInputs(x, "rms_norm", weight=weight, eps=normalize_eps(eps), zero_centered=zero_centered)
    y, outputs = _cast(inputs, **options)
    assert outputs.rstd is not None
    return (y, outputs.rstd) if return_stats else y


def gelu(
    x: Tensor, bias: Tensor | None = None, approximate: GeluApproximation = "none", **options: Unpack[CastOptions]
) -> Quantized:
    """Return the output of `bb.gelu`, cast with the options of `quantize`."""
    validate_biased_inputs(x, bias)
    y, _ = _cast(CastInputs(x, activation=normalize_gelu_approximation(approximate), bias=bias), **options)
    return y


def swiglu(x: Tensor, up: Tensor | None = None, **options: Unpack[CastOptions]) -> Quantized:
    """Return the output of `bb.swiglu`, cast with the options of `quantize`."""
    validate_gated_inputs(x, up)
    y, _ = _cast(CastInputs(x, activation="silu", up=up, is_gate_up_packed=up is None), **options)
    return y


def gelu_backward(
    dy: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    approximate: GeluApproximation = "none",
    **options: Unpack[CastOptions],
) -> Quantized:
    """Return the input gradient of `bb.gelu`, cast with the options of `quantize`. `column_sum` is its `d_bias`."""
    validate_biased_inputs(x, bias)
    validate_matching_tensor("dy", dy, x.shape, x, allow_float32=True)
    dx, _ = _cast(CastInputs(x, activation=normalize_gelu_approximation(approximate), bias=bias, dy=dy), **options)
    return dx


def swiglu_backward(dy: Tensor, x: Tensor, up: Tensor | None = None, **options: Unpack[CastOptions]) -> Quantized:
    """Return the gradients of `bb.swiglu`'s gate and `up`, concatenated and cast with the options of `quantize`."""
    validate_gated_inputs(x, up)
    validate_min_dims("x", x, 1)
    forward_inputs = CastInputs(x, activation="silu", up=up, is_gate_up_packed=up is None)
    validate_matching_tensor("dy", dy, torch.Size(forward_inputs.shape), x, allow_float32=True)
    gradients, _ = _cast(forward_inputs._replace(dy=dy), **options)
    return gradients


def _cast(
    inputs: CastInputs,
    dtype: torch.dtype = E4M3,
    scale: Tensor | float | None = None,
    granularity: Granularity = "tensor",
    transpose: bool = False,
    amax: Tensor | None = None,
    column_sum: bool = False,
    out: Tensor | None = None,
    out_t: Tensor | None = None,
) -> tuple[Quantized, CastOutputs]:
    """Validate the options and cast `inputs`. The second result also has the statistics of a norm."""
    x = inputs.x
    validate_high_precision_tensor("x", x)
    validate_fp8_dtype(dtype)
    validate_granularity("granularity", granularity)
    validate_bool("transpose", transpose)
    validate_bool("column_sum", column_sum)
    if scale is not None and granularity != "tensor":
        raise ValueError(f"scale requires granularity='tensor', got granularity={granularity!r}")
    if scale is not None and not isinstance(scale, Tensor):
        scale = x.new_full((), normalize_float("scale", scale, 1e-38, 3e38), dtype=torch.float32)
    for name, scalar in (("scale", scale), ("amax", amax)):
        if scalar is not None:
            _validate_float32_scalar(name, scalar, x.device)
    if out is not None:
        validate_output("out", out, (dtype,), inputs.shape, x.device)
    if out_t is not None:
        validate_output("out_t", out_t, (dtype,), get_matrix_shape(inputs.shape)[::-1], x.device)

    config = CastConfig(
        dtype,
        granularity,
        needs_transposed=transpose or out_t is not None,
        column_sum_dtype=torch.float32 if column_sum else None,
        scale=scale,
    )
    with torch.no_grad():
        if out is None and out_t is None and amax is None:
            outputs = cast_op(CastArgs(inputs, config, running_amax=None, backend=get_forced_backend()))
        else:
            outputs = allocate_outputs(inputs, config, CastOutputs(data=out, data_t=out_t))
            cast_into_op(CastIntoArgs(MutatedCastOutputs(*outputs), inputs, config, amax, get_forced_backend()))
    assert outputs.data is not None
    assert outputs.scale_inv is not None
    data = outputs.data.view(inputs.shape) if out is None else out
    quantized = Quantized(data, outputs.scale_inv, granularity, outputs.data_t, outputs.scale_inv_t, outputs.column_sum)
    return quantized, outputs


def _validate_float32_scalar(name: str, scalar: Tensor, device: torch.device) -> None:
    validate_tensor(name, scalar, (torch.float32,), "a float32 tensor")
    if scalar.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(scalar.shape)}")
    validate_device(name, scalar.device, device)
