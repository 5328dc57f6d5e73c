"""The FP8 form of the logits' gradient, and the kernel that converts a 16-bit gradient to it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.losses.linear.hopper.compaction import ChunkRows
from backburn.matmul.hopper.config import A_SCALE_BLOCK_SIZE
from backburn.matmul.hopper.host import allocate_a_scales
from backburn.matmul.layout import allocate_aligned
from backburn.quantization.formats import E4M3
from backburn.quantization.scale_kernels import bitcast_to_float, compute_scale, get_abs_bits
from backburn.runtime.launch import KernelConfig, StridedTensor, launch_kernel, make_strided_tensor
from backburn.runtime.tensor_utils import cdiv

BLOCK_AMAX = tl.constexpr(256.0)  # the largest power of two in E4M3
_ROW_BLOCK = tl.constexpr(16)
_VECTOR_SIZE = tl.constexpr(16)


class BlockScaledGradient(NamedTuple):
    """Entry `[r, v]` is `data[r, v] * block_scales[v // 256, r]`, and the target's entry is `target_gradients[r]`.

    The target's entry is about as large as all others together. Keeping it apart leaves them the range of E4M3, and
    keeps it exact. The values of ignored rows are undefined.
    """

    data: Tensor  # E4M3, with rows that are padded to 128 columns; 0 at the target
    block_scales: Tensor  # as `GemmProblem.a_scales`
    target_gradients: Tensor  # float32 [rows], contiguous


@triton.jit
def quantize_gradient_kernel(
    data: StridedTensor,
    block_scales: tl.tensor,
    scales_stride: tl.tensor,
    target_gradients: tl.tensor,
    d_logits: StridedTensor,
    chunk_rows: ChunkRows,
    vocabulary_size: tl.tensor,
    config: tl.constexpr,
) -> None:
    block_count = tl.cdiv(vocabulary_size, A_SCALE_BLOCK_SIZE)
    block_index = tl.program_id(0) % block_count
    row_start = tl.program_id(0) // block_count * _ROW_BLOCK
    valid_row_count = tl.load(chunk_rows.valid_row_count)
    if row_start < valid_row_count:
        rows = row_start + tl.arange(0, _ROW_BLOCK)[:, None]
        columns = block_index * A_SCALE_BLOCK_SIZE + tl.arange(0, A_SCALE_BLOCK_SIZE)[None, :]
        is_valid = rows < valid_row_count
        # The mask covers whole vectors, which the padding of both matrices allows.
        in_bounds = is_valid & (columns < tl.cdiv(vocabulary_size, _VECTOR_SIZE) * _VECTOR_SIZE)
        row_pointers = d_logits.pointer + rows.to(tl.int64) * d_logits.strides[0]
        targets = tl.load(chunk_rows.targets + rows, mask=is_valid, other=0).to(tl.int32)
        elements = tl.load(row_pointers + columns, mask=in_bounds, other=0.0).to(tl.float32)
        elements = tl.where((columns == targets) | (columns >= vocabulary_size), 0.0, elements)
        amaxes = bitcast_to_float(tl.max(get_abs_bits(elements), 1, keep_dims=True))
        fp8_elements = (elements * compute_scale(amaxes, BLOCK_AMAX)).to(data.pointer.dtype.element_ty)
        tl.store(data.pointer + rows.to(tl.int64) * data.strides[0] + columns, fp8_elements, mask=in_bounds)
        # An inf or NaN stays in its block's scale.
        tl.store(block_scales + block_index.to(tl.int64) * scales_stride + rows, amaxes / BLOCK_AMAX, mask=is_valid)
        if block_index == 0:
            tl.store(target_gradients + rows, tl.load(row_pointers + targets, mask=is_valid), mask=is_valid)


def quantize_gradient(d_logits: Tensor, rows: ChunkRows) -> BlockScaledGradient:
    """`d_logits` must have the row padding of `allocate_aligned`."""
    row_count, vocabulary_size = d_logits.shape
    data = allocate_aligned(row_count, vocabulary_size, E4M3, d_logits.device)
    block_scales = allocate_a_scales(row_count, vocabulary_size, d_logits.device)
    target_gradients = block_scales.new_empty(row_count)
    outputs = make_strided_tensor(data), block_scales, block_scales.stride(0), target_gradients
    inputs = make_strided_tensor(d_logits), rows, vocabulary_size
    grid_size = cdiv(row_count, _ROW_BLOCK.value) * len(block_scales)
    launch_kernel(quantize_gradient_kernel, grid_size, KernelConfig(), *outputs, *inputs)
    return BlockScaledGradient(data, block_scales, target_gradients)
