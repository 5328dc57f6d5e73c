"""The FP8 formats, the granularities of scales, and `Quantized`, which holds FP8 data with its scales.

For its scales and its transpose, a tensor of any shape is a matrix whose rows are all but the last dimension.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from backburn.runtime.tensor_utils import cdiv
from backburn.runtime.validation import validate_tensor

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
FP8_MAX = {E4M3: 448.0, E5M2: 57344.0}
MAX_SCALE = torch.finfo(torch.float32).max
HIGH_PRECISION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

Granularity = Literal["tensor", "row", "block", "square"]
SCALE_BLOCK_SIZE = 128
BLOCKWISE_GRANULARITIES = ("block", "square")
# The numbers of rows and columns in a group of elements that share a scale. None means all of them.
SCALE_GROUP_SHAPES: dict[Granularity, tuple[int | None, int | None]] = {
    "tensor": (None, None),
    "row": (1, None),
    "block": (1, SCALE_BLOCK_SIZE),
    "square": (SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE),
}


class Quantized(NamedTuple):
    """An FP8 tensor with its scales. The original tensor is approximately `data * scale_inv`.

    Attributes:
        scale_inv: The float32 inverse scales. It is a scalar for the granularity "tensor", and otherwise a matrix with
            one element for each group that shares a scale.
        data_t: The transpose of the original tensor as a matrix, quantized with its own groups.
        scale_inv_t: The inverse scales of `data_t`.
        column_sum: The sum of the original tensor over all but its last dimension.
    """

    data: Tensor
    scale_inv: Tensor
    granularity: Granularity = "tensor"
    data_t: Tensor | None = None
    scale_inv_t: Tensor | None = None
    column_sum: Tensor | None = None

    @property
    def T(self) -> "Quantized":
        """The transpose, as an operand for `bb.gemm`."""
        if self.data_t is None or self.scale_inv_t is None:
            raise ValueError("this tensor has no transposed copy: quantize it with transpose=True")
        return Quantized(self.data_t, self.scale_inv_t, self.granularity, flatten_to_matrix(self.data), self.scale_inv)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `data * scale_inv` in `dtype`."""
        matrix = flatten_to_matrix(self.data)
        dequantized = matrix.float() * expand_scales_to_elements(self.scale_inv, self.granularity, *matrix.shape)
        return dequantized.to(dtype).view(self.data.shape)


def get_matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return the row count and the column count of a tensor of `shape`. A scalar is a 1 x 1 matrix."""
    row_count = 1
    for size in shape[:-1]:
        row_count *= size
    return row_count, shape[-1] if len(shape) else 1


def flatten_to_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(get_matrix_shape(x.shape))


def get_scale_shape(granularity: Granularity, row_count: int, column_count: int) -> tuple[int, ...]:
    group_rows, group_columns = SCALE_GROUP_SHAPES[granularity]
    if group_rows is None:
        return ()
    return cdiv(row_count, group_rows), 1 if group_columns is None else cdiv(column_count, group_columns)


def expand_scales_to_rows(scales: Tensor, granularity: Granularity, row_count: int) -> Tensor:
    """Return `scales` as a matrix with one row for each row of the data."""
    if granularity == "square":
        return scales.repeat_interleave(SCALE_BLOCK_SIZE, 0)[:row_count]
    return scales.expand(row_count, 1) if granularity == "tensor" else scales


def expand_scales_to_elements(scales: Tensor, granularity: Granularity, row_count: int, column_count: int) -> Tensor:
    """Return `scales` in a shape that broadcasts to `[row_count, column_count]`."""
    scales = expand_scales_to_rows(scales, granularity, row_count)
    if granularity in BLOCKWISE_GRANULARITIES:
        return scales.repeat_interleave(SCALE_BLOCK_SIZE, 1)[:, :column_count]
    return scales


def validate_high_precision_tensor(name: str, x: object) -> None:
    validate_tensor(name, x, HIGH_PRECISION_DTYPES, "a float16, bfloat16 or float32 tensor")


def validate_fp8_dtype(dtype: object) -> None:
    if dtype not in (E4M3, E5M2):
        raise ValueError(f"dtype must be torch.float8_e4m3fn or torch.float8_e5m2, got {dtype!r}")


def validate_granularity(name: str, granularity: object) -> None:
    if not isinstance(granularity, str) or granularity not in SCALE_GROUP_SHAPES:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, SCALE_GROUP_SHAPES))}, got {granularity!r}")


@functools.cache
def validate_fp8_support(device: torch.device) -> None:
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9)):
        raise RuntimeError(
            f"FP8 requires an NVIDIA GPU of compute capability 8.9 or later, and {device} is "
            f"{torch.cuda.get_device_name(device)}"
        )
