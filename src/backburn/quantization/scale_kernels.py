"""Device functions that compute an amax (the largest absolute value) and derive a scale from it.

Absolute values are compared by their bits, as int32. That order equals the order of the floats, except that NaN is the
largest value, so a maximum propagates it.
"""

import triton
import triton.language as tl

from backburn.quantization.formats import MAX_SCALE

INFINITY_BITS = tl.constexpr(0x7F800000)
_MAX_SCALE = tl.constexpr(MAX_SCALE)


@triton.jit
def get_abs_bits(elements: tl.tensor) -> tl.tensor:
    """Return the absolute values of the float32 `elements`, bitcast to int32."""
    return elements.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def bitcast_to_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def update_amax(amax_pointers: tl.tensor, abs_bits: tl.tensor, mask: tl.tensor = None) -> None:
    """Atomically store the maximum of each float32 at `amax_pointers` and its element of `abs_bits`."""
    tl.atomic_max(amax_pointers.to(tl.pointer_type(tl.int32)), abs_bits, mask=mask, sem="relaxed")


@triton.jit
def is_positive_finite(x: tl.tensor) -> tl.tensor:
    # This takes one unsigned comparison. Comparing the floats would compile to a long test of their class.
    return x.to(tl.uint32, bitcast=True) - 1 < INFINITY_BITS - 1


@triton.jit
def compute_scale(
    amax: tl.tensor, fp8_max: tl.tensor, margin_factor: tl.tensor = 1.0, fallback: tl.tensor = 1.0
) -> tl.tensor:
    """Return `fp8_max / amax * margin_factor`, clamped to be finite, or `fallback` if `amax` is 0, inf or NaN."""
    return tl.where(
        is_positive_finite(amax), tl.minimum(tl.div_rn(fp8_max, amax) * margin_factor, _MAX_SCALE), fallback
    )
