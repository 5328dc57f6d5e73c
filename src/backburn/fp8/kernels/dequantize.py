"""Convert a contiguous FP8 matrix back to high precision in one pass, where PyTorch takes two."""

import triton
import triton.language as tl
from torch import Tensor

from backburn.quantization.formats import SCALE_BLOCK_SIZE, Quantized
from backburn.runtime.launch import Int64, KernelConfig, StridedTensor, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_SEGMENT_SIZE = tl.constexpr(SCALE_BLOCK_SIZE)  # these consecutive elements share a scale
_SEGMENT_COUNT = tl.constexpr(32)
_BLOCK_SIZE = tl.constexpr(_SEGMENT_SIZE.value * _SEGMENT_COUNT.value)


@triton.jit
def dequantize_kernel(
    out: StridedTensor,
    data: StridedTensor,
    scale_inv: tl.tensor,
    segments_per_row: tl.tensor,
    element_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    """`segments_per_row` is None if the matrix has a single scale."""
    segments = tl.program_id(0) * _SEGMENT_COUNT + tl.arange(0, _SEGMENT_COUNT)[:, None]
    offsets = segments.to(tl.int64) * _SEGMENT_SIZE + tl.arange(0, _SEGMENT_SIZE)[None, :]
    if segments_per_row is None:
        factors = tl.load(scale_inv)
    else:  # a square has a multiple of `_SEGMENT_COUNT` segments, so all of these are in bounds
        square_rows = segments // (segments_per_row * _SEGMENT_SIZE)
        factors = tl.load(scale_inv + square_rows * segments_per_row + segments % segments_per_row)
    if (tl.program_id(0) + 1).to(tl.int64) * _BLOCK_SIZE <= element_count:  # only unmasked accesses are vectorized
        tl.store(out.pointer + offsets, tl.load(data.pointer + offsets).to(tl.float32) * factors)
    else:
        in_bounds = offsets < element_count
        tl.store(out.pointer + offsets, tl.load(data.pointer + offsets, in_bounds).to(tl.float32) * factors, in_bounds)


def write_dequantized(out: Tensor, x: Quantized) -> None:
    """All tensors are contiguous. `x` has a single scale, or one for each square and only whole squares."""
    segments_per_row = None if x.granularity == "tensor" else x.scale_inv.shape[1]
    arguments = StridedTensor(out, ()), StridedTensor(x.data, ()), x.scale_inv, segments_per_row, Int64(out.numel())
    launch_kernel(dequantize_kernel, cdiv(out.numel(), _BLOCK_SIZE.value), KernelConfig(), *arguments)
