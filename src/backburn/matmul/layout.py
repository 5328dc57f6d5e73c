"""Matrices whose rows are aligned for TMA and for cuBLAS's fastest kernels."""

import torch
from torch import Tensor

from backburn.primitives.alignment import is_aligned
from backburn.runtime.tensor_utils import cdiv

_PREFERRED_ALIGNMENT_BYTES = 128  # a cache line


def get_padded_width(column_count: int, dtype: torch.dtype) -> int:
    """Return the row stride, in elements, at which rows of `column_count` elements start on cache lines."""
    alignment = _PREFERRED_ALIGNMENT_BYTES // dtype.itemsize
    return cdiv(column_count, alignment) * alignment


def allocate_aligned(row_count: int, column_count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized row-major matrix whose rows start on cache lines."""
    padded = torch.empty(row_count, get_padded_width(column_count, dtype), dtype=dtype, device=device)
    return padded[:, :column_count]


def allocate_aligned_like(matrix: Tensor) -> Tensor:
    """Like the functions below, this also takes a stack of matrices."""
    *outer_shape, column_count = matrix.shape
    return matrix.new_empty(*outer_shape, get_padded_width(column_count, matrix.dtype))[..., :column_count]


def has_aligned_rows(matrix: Tensor) -> bool:
    """Return whether `matrix` is row-major and each of its rows starts on a 16-byte boundary."""
    *outer_strides, column_stride = matrix.stride()
    return column_stride == 1 and min(outer_strides) >= matrix.shape[-1] and is_aligned(matrix, outer_strides)


def is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def align_rows(matrix: Tensor) -> Tensor:
    """Return `matrix` if `has_aligned_rows` holds for it, and otherwise an aligned copy."""
    return matrix if has_aligned_rows(matrix) else allocate_aligned_like(matrix).copy_(matrix)
