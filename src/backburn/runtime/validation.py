"""Argument validation for all operators. Each error names the parameter, the allowed values and the actual value.

A `validate_*` function only raises. A `normalize_*` function also returns the canonical form of the value.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backburn.runtime.tensor_utils import get_autocast_dtype

MAX_LENGTH = 2**29  # the kernels add positions in 32 bits
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def validate_tensor(name: str, x: object, dtypes: Sequence[torch.dtype], description: str) -> None:
    """Require a dense tensor with one of `dtypes`. `description` states that requirement in the error."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be {description}, got {type(x).__name__}")
    if type(x).__name__ == "DTensor":
        # The import registers the sharding rules. It is deferred because importing DTensor is slow.
        import backburn.runtime.dtensor  # noqa: F401
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {description}, got a {x.dtype} tensor")


def validate_float_tensor(name: str, x: Any, min_dims: int = 0) -> None:
    validate_tensor(name, x, FLOAT_DTYPES, "a float16, bfloat16, float32 or float64 tensor")
    validate_min_dims(name, x, min_dims)


def validate_min_dims(name: str, x: Tensor, min_dims: int) -> None:
    if x.dim() < min_dims:
        unit = "dimension" if min_dims == 1 else "dimensions"
        raise ValueError(f"{name} must have at least {min_dims} {unit}, got shape {tuple(x.shape)}")


def validate_shape(name: str, x: Tensor, expected_shape: Sequence[int]) -> None:
    if x.shape != tuple(expected_shape):
        raise ValueError(f"{name} must have shape {tuple(expected_shape)}, got {tuple(x.shape)}")


def validate_device(name: str, device: torch.device, expected_device: torch.device, allow_cpu: bool = False) -> None:
    if device != expected_device and not (allow_cpu and device.type == "cpu"):
        alternative = " or the CPU" if allow_cpu else ""
        raise ValueError(f"{name} must be on {expected_device}{alternative}, got {device}")


def validate_matching_tensor(
    name: str, other: Any, expected_shape: Sequence[int], x: Tensor, allow_float32: bool
) -> None:
    """Require `other` to have `expected_shape` and the dtype and device of `x`.

    With `allow_float32`, either of the two may be float32 beside a 16-bit one, as happens under autocast.
    """
    validate_float_tensor(name, other)
    is_mixed_precision = other.dtype == torch.float32 or (x.dtype == torch.float32 and other.itemsize == 2)
    if other.dtype != x.dtype and not (allow_float32 and is_mixed_precision):
        alternative = " or float32" if allow_float32 else ""
        raise TypeError(f"{name} must be {x.dtype}{alternative}, got {other.dtype}")
    validate_shape(name, other, expected_shape)
    validate_device(name, other.device, x.device)


def validate_matmul_operands(x: Tensor, weights: Mapping[str, Any], bias: Any = None) -> None:
    """Require matrices `weights` and a `bias` on the device of `x`, with its dtype after any autocast."""
    for name, operand in [*weights.items(), *([] if bias is None else [("bias", bias)])]:
        validate_float_tensor(name, operand)
        if name in weights and operand.dim() != 2:
            raise ValueError(f"{name} must be [output features, input features], got shape {tuple(operand.shape)}")
        validate_device(name, operand.device, x.device)
        if get_autocast_dtype(operand) != get_autocast_dtype(x):
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {operand.dtype}")


def validate_output(
    name: str, x: Any, dtypes: Sequence[torch.dtype], expected_shape: Sequence[int], device: torch.device
) -> None:
    """Validate a tensor that the caller provides for the operator to write."""
    validate_tensor(name, x, dtypes, f"a {' or '.join(map(str, dtypes))} tensor")
    validate_shape(name, x, expected_shape)
    validate_device(name, x.device, device)
    if any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)) and x.numel():
        raise ValueError(f"{name} is written, so it must not be an expanded tensor")


def validate_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def normalize_int(name: str, value: object, description: str) -> int:
    """Return `value` as an int, or unchanged if it is symbolic. NumPy integers are accepted, and bools are not."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be {description}, got {type(value).__name__}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def normalize_count(name: str, value: object, description: str = "an int") -> int:
    """Return `value` as an int from 0 to `MAX_LENGTH`."""
    count = normalize_int(name, value, description)
    if not 0 <= count <= MAX_LENGTH:
        raise ValueError(f"{name} must be from 0 to 2**29, got {count}")
    return count


def normalize_float(name: str, value: object, minimum: float, maximum: float, alternative: str = "") -> float:
    """Return `value` as a float from `minimum` to `maximum`. `alternative` names other allowed values in the error."""
    if isinstance(value, bool) or not isinstance(value, (float, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} must be from {minimum:g} to {maximum:g}{alternative}, got {number}")
    return number


def normalize_to_4d(name: str, x: Tensor) -> Tensor:
    """Return a mask or bias as `[B, H, Sq, Sk]`.

    A 3-D tensor is rejected, because libraries disagree on whether its first dimension is the batch or the heads.
    """
    if x.dim() == 4:
        return x
    if x.dim() > 2:
        raise ValueError(
            f"{name} must be [batch, heads, queries, keys] or have only the last two dimensions, got shape "
            f"{tuple(x.shape)}; use [:, None] to add the heads or [None] to add the batch"
        )
    return x[(None,) * (4 - x.dim())]
