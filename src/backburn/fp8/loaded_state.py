"""Validation of delayed-scaling state that comes from a state dict or a pickle, possibly cast to another dtype.

Each function returns a new contiguous float32 tensor. Invalid elements become 0, which means unknown.
"""

import torch
from torch import Tensor

from backburn.quantization.formats import HIGH_PRECISION_DTYPES

# A cast to an integer or an 8-bit dtype truncates or saturates, so none of its results is valid.
_VALID_DTYPES = (*HIGH_PRECISION_DTYPES, torch.float64)


def sanitize_scale(scale: Tensor) -> Tensor:
    """Keep the scales that are positive normal numbers, both in `scale.dtype` and in float32."""
    result = _convert_to_float32(scale)
    smallest_normal = torch.finfo(torch.float16 if scale.dtype == torch.float16 else torch.float32).smallest_normal
    return result.where(result.isfinite() & (result >= smallest_normal), 0)


def sanitize_history(history: Tensor) -> Tensor:
    """Keep each amax that is positive and finite. A non-finite one would freeze its scale until it left the history."""
    result = _convert_to_float32(history)
    is_valid = result.isfinite() & (result > 0)
    if history.dtype == torch.float32 and history.dim():
        # Row 0 is the running amax, which is inf or NaN after a step that GradScaler skipped. The update discards it.
        is_valid[:1] |= ~result[:1].isfinite()
    return result.where(is_valid, 0)


def _convert_to_float32(state: Tensor) -> Tensor:
    result = state.detach().float().contiguous()
    return result if state.dtype in _VALID_DTYPES else torch.zeros_like(result)
