"""Host-side helpers for tensor shapes and dtypes."""

from typing import overload

import torch
from torch import Tensor


def cdiv(dividend: int, divisor: int) -> int:
    """Divide and round up. `triton.cdiv` takes microseconds when it is called from host code."""
    return (dividend + divisor - 1) // divisor


def remove_broadcast_dims(x: Tensor) -> Tensor:
    """Return a view of `x` in which each dimension with stride 0 has size 1."""
    for dim in range(x.dim()):
        if x.stride(dim) == 0 and x.shape[dim] > 1:
            x = x.narrow(dim, 0, 1)
    return x


@overload
def allocate_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor: ...
@overload
def allocate_like(x: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None: ...
def allocate_like(x: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    """Return an uninitialized contiguous tensor with the shape of `x`, or None if `x` is None."""
    return None if x is None else torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def get_accumulation_dtype(x: Tensor) -> torch.dtype:
    """Return the accumulation dtype for `x`: float64 for float64, otherwise float32."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def get_autocast_state(device_type: str) -> torch.dtype | None:
    """Return autocast's dtype for `device_type`, or None if it is disabled."""
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


def get_matmul_dtype(dtype: torch.dtype, autocast_dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype of a matmul on inputs of `dtype`, where `autocast_dtype` comes from `get_autocast_state`."""
    return dtype if autocast_dtype is None or dtype == torch.float64 else autocast_dtype


def get_autocast_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype to which autocast would convert `x` as the input of a matmul."""
    device_type = "cuda" if x.is_cuda else x.device.type  # `is_cuda` is faster than constructing a device
    if not x.is_meta and torch.is_autocast_enabled(device_type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def apply_autocast(x: Tensor) -> Tensor:
    """Return `x` in `get_autocast_dtype(x)`."""
    dtype = get_autocast_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)
