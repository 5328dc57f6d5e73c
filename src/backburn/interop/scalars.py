"""Scalar arguments, which the C++ bindings of PyTorch and flash-attn also accept as tensors."""

from typing import cast

from torch import Tensor


def unwrap_scalar[T](value: T | Tensor) -> T:
    """Convert a 0-D tensor that requires no gradient to a number. Return any other `value` unchanged."""
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        return cast("T", value.item())
    return cast("T", value)
