"""Device functions for GELU, its tanh approximation and SiLU, with their derivatives, and for the softcap's tanh.

Each activation is `x * cdf(x)`, where `cdf` rises from 0 to 1. Its derivative is therefore `cdf(x) + x * pdf(x)`.
"""

import math

import triton
import triton.language as tl

from backburn.runtime.launch import has_ptx

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_INV_SQRT_2PI = tl.constexpr(1 / math.sqrt(2 * math.pi))
_LOG2_E = tl.constexpr(math.log2(math.e))
_GELU_CUBIC_COEFFICIENT = tl.constexpr(0.044715)


@triton.jit
def _compute_reciprocal(x: tl.tensor) -> tl.tensor:
    """Return `1 / x` within one ULP for `x >= 1`. Division would add instructions for denormal operands."""
    if has_ptx():
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return 1 / x


@triton.jit
def compute_tanh(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return `tanh(x)`, with enough accuracy for inputs of `dtype`."""
    if dtype != tl.float32 and has_ptx():
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        exponential = tl.exp(-2 * tl.abs(x))
        exponential_form = tl.where(x < 0, exponential - 1, 1 - exponential) / (1 + exponential)
        # Near zero, `1 - exponential` suffers from cancellation, so a Pade approximant replaces it.
        x_squared = x * x
        pade_form = x - x * x_squared * (315 + x_squared * 14) / (945 + x_squared * (420 + x_squared * 15))
        return tl.where(x_squared < 0.36, pade_form, exponential_form)


@triton.jit
def _compute_normal_cdf_pdf(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Return the standard normal CDF and PDF, with the accuracy that inputs of `dtype` require."""
    pdf = tl.exp2(x * (-0.5 * _LOG2_E) * x) * _INV_SQRT_2PI
    if dtype == tl.float32:
        return 0.5 + 0.5 * tl.erf(x * _SQRT_HALF), pdf
    else:
        # Abramowitz and Stegun's formula 26.2.17 has an error below 1e-7, and needs a third of the instructions.
        t = _compute_reciprocal(1 + 0.2316419 * tl.abs(x))
        tail = pdf * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
        return tl.where(x < 0, tail, 1 - tail), pdf


@triton.jit
def _compute_logistic_cdf_pdf(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Return the sigmoid and its derivative, with the accuracy that inputs of `dtype` require."""
    if dtype == tl.float32:  # this avoids `1 - sigmoid(x)`, which cancels for large `x`
        odds = tl.exp2(tl.abs(x) * -_LOG2_E)
        sigmoid_of_abs = _compute_reciprocal(1 + odds)
        complement = odds * sigmoid_of_abs
        return tl.where(x < 0, complement, sigmoid_of_abs), complement * sigmoid_of_abs
    else:
        sigmoid = _compute_reciprocal(1 + tl.exp2(x * -_LOG2_E))
        return sigmoid, sigmoid - sigmoid * sigmoid


@triton.jit
def evaluate_activation(x: tl.tensor, function: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """Return the value and the derivative of `function` at the float32 `x`, which was loaded from `dtype`.

    `function` is "gelu", "gelu_tanh" or "silu".
    """
    if function == "gelu":
        cdf, pdf = _compute_normal_cdf_pdf(x, dtype)
    elif function == "gelu_tanh":
        # (1 + tanh(u)) / 2 equals sigmoid(2 * u). The tensor is the left operand of each product, because the
        # interpreter of Triton 3.9 treats `constant * tensor` as a constant.
        cdf, pdf = _compute_logistic_cdf_pdf(x * (4 * _INV_SQRT_2PI) * (1 + x * _GELU_CUBIC_COEFFICIENT * x), dtype)
        # The clamp prevents `0 * inf` where `x * x` overflows.
        pdf *= (1 + tl.minimum(x * x, 1e4) * (3 * _GELU_CUBIC_COEFFICIENT)) * (4 * _INV_SQRT_2PI)
    else:
        cdf, pdf = _compute_logistic_cdf_pdf(x, dtype)
    return x * cdf, cdf + x * pdf
