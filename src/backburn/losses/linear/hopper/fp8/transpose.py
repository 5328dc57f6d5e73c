"""Transpose a `BlockScaledGradient` to the K-major operand of the weight gradient's GEMM.

That GEMM sums over the rows, so it cannot apply the block scales. They are multiplied in here, and the result is E5M2,
whose range covers probabilities down to 2**-31 with a single scale. E5M2 would round the targets' entries, which
dominate dW, by up to 12%. So each row is divided by the significand of its target's entry, which leaves a power of two,
and that row of `x` is multiplied by it before it is cast.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.losses.linear.hopper.compaction import ChunkRows, RowFactors, load_row_factor
from backburn.losses.linear.hopper.fp8.gradient import BLOCK_AMAX, BlockScaledGradient
from backburn.matmul.hopper.config import A_SCALE_BLOCK_SIZE
from backburn.primitives.hopper.compat import barrier
from backburn.primitives.pdl import PdlConfig, wait_for_grid_dependency
from backburn.quantization.scale_kernels import bitcast_to_float
from backburn.runtime.launch import KernelConfig, StridedTensor, launch_kernel, make_strided_tensor
from backburn.runtime.tensor_utils import cdiv

TILE_SIZE = gl.constexpr(128)
_ROW_BLOCK = tl.constexpr(4096)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_SIGNIFICAND_BITS = tl.constexpr(0x007FFFFF)
_ONE_BITS = tl.constexpr(0x3F800000)
_MIN_AMAX = tl.constexpr(2.0**-90)  # keeps the scale and its inverse normal
_SCALED_AMAX = tl.constexpr(2.0**14)  # of the amax's power of two, so the amax stays below the maximum of E5M2


class RowScales(NamedTuple):
    """Float32 `[rows]`. The transposed gradient times `input_factors` is the gradient, including that of the loss."""

    gradient_factors: Tensor
    target_entries: Tensor
    input_factors: Tensor


@dataclass(frozen=True)
class _ScanConfig(KernelConfig):
    def get_compiler_options(self) -> dict[str, int]:
        return {"num_warps": 32}


@triton.jit
def _load_d_loss(factors: RowFactors, chunk_rows: ChunkRows, rows: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    return load_row_factor(factors, rows, tl.load(chunk_rows.token_indices + rows, mask=is_valid), is_valid)


@triton.jit
def compute_row_scales_kernel(
    outputs: RowScales,
    max_block_scales: tl.tensor,
    target_gradients: tl.tensor,
    factors: RowFactors,
    chunk_rows: ChunkRows,
    config: tl.constexpr,
) -> None:
    """One CTA finds the amax of the gradient, and then stores the scales of the valid rows."""
    valid_row_count = tl.load(chunk_rows.valid_row_count)
    amaxes = tl.full([_ROW_BLOCK], _MIN_AMAX, tl.float32)
    for start in range(0, valid_row_count, _ROW_BLOCK):
        rows = start + tl.arange(0, _ROW_BLOCK)
        is_valid = rows < valid_row_count
        other_amaxes = tl.load(max_block_scales + rows, mask=is_valid, other=0.0) * BLOCK_AMAX
        row_amaxes = tl.maximum(other_amaxes, tl.abs(tl.load(target_gradients + rows, mask=is_valid, other=0.0)))
        amaxes = tl.maximum(amaxes, tl.abs(row_amaxes * _load_d_loss(factors, chunk_rows, rows, is_valid)))
    scale_inv = bitcast_to_float(tl.max(amaxes, 0).to(tl.int32, bitcast=True) & _EXPONENT_BITS) / _SCALED_AMAX
    for start in range(0, valid_row_count, _ROW_BLOCK):
        rows = start + tl.arange(0, _ROW_BLOCK)
        is_valid = rows < valid_row_count
        d_loss = _load_d_loss(factors, chunk_rows, rows, is_valid)
        entries = tl.load(target_gradients + rows, mask=is_valid) * d_loss
        significands = bitcast_to_float(entries.to(tl.int32, bitcast=True) & _SIGNIFICAND_BITS | _ONE_BITS)
        # The conversion to E5M2 would saturate an inf, so it becomes a NaN in `x`.
        input_factors = significands * scale_inv + entries * 0.0
        tl.store(outputs.gradient_factors + rows, d_loss / input_factors, mask=is_valid)
        tl.store(outputs.target_entries + rows, entries / input_factors, mask=is_valid)
        tl.store(outputs.input_factors + rows, input_factors, mask=is_valid)


def compute_row_scales(gradient: BlockScaledGradient, factors: RowFactors, rows: ChunkRows) -> RowScales:
    outputs = RowScales(*gradient.target_gradients.new_empty(3, len(gradient.data)).unbind())
    max_block_scales = torch.linalg.vector_norm(gradient.block_scales, torch.inf, dim=0)
    arguments = outputs, max_block_scales, gradient.target_gradients, factors, rows
    launch_kernel(compute_row_scales_kernel, 1, _ScanConfig(), *arguments)
    return outputs


@gluon.jit
def transpose_gradient_kernel(
    out: StridedTensor,
    data: StridedTensor,
    block_scales: StridedTensor,
    row_scales: RowScales,
    chunk_rows: ChunkRows,
    first_column: gl.tensor,
    row_tile_count: gl.tensor,
    config: gl.constexpr,
) -> None:
    """Each thread holds 16 rows of 8 columns, so both its loads and its stores are vectors, with no shared memory."""
    out_layout: gl.constexpr = gl.BlockedLayout([8, 16], [8, 4], [2, 2], [1, 0])
    layout: gl.constexpr = gl.DistributedLinearLayout(  # the transpose of `out_layout`, with adjacent columns first
        reg_bases=[[0, 1], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [8, 0]],
        lane_bases=[[16, 0], [32, 0], [0, 8], [0, 16], [0, 32]],
        warp_bases=[[64, 0], [0, 64]],
        block_bases=[],
        shape=[TILE_SIZE, TILE_SIZE],
    )
    row_start = gl.program_id(0) % row_tile_count * TILE_SIZE
    out_row_start = gl.program_id(0) // row_tile_count * TILE_SIZE
    column_start = gl.multiple_of(first_column + out_row_start, TILE_SIZE)
    wait_for_grid_dependency()
    valid_row_count = gl.load(chunk_rows.valid_row_count)
    if row_start < valid_row_count:
        rows = row_start + gl.arange(0, TILE_SIZE, gl.SliceLayout(1, layout))
        columns = gl.arange(0, TILE_SIZE, gl.SliceLayout(0, layout))
        is_valid = rows < valid_row_count
        tile_pointers = data.pointer + rows.to(gl.int64)[:, None] * data.strides[0] + (column_start + columns)[None, :]
        tile = gl.load(tile_pointers, mask=is_valid[:, None], other=0.0)

        # Here each thread has one row.
        own_rows = row_start + gl.arange(0, TILE_SIZE, gl.BlockedLayout([1], [32], [4], [0]))
        is_own_valid = own_rows < valid_row_count
        scale_pointers = block_scales.pointer + column_start // A_SCALE_BLOCK_SIZE * block_scales.strides[0] + own_rows
        factors = gl.load(scale_pointers, mask=is_own_valid, other=0.0)
        factors *= gl.load(row_scales.gradient_factors + own_rows, mask=is_own_valid, other=0.0)
        target_columns = gl.load(chunk_rows.targets + own_rows, mask=is_own_valid, other=-1).to(gl.int32) - column_start
        has_target = target_columns.to(gl.uint32) < TILE_SIZE
        target_entries = gl.load(row_scales.target_entries + own_rows, mask=is_own_valid)

        scaled = tile.to(gl.float32) * gl.convert_layout(factors, rows.type.layout)[:, None]
        transposed = gl.convert_layout(scaled.permute([1, 0]), out_layout, assert_trivial=True).to(gl.float8e5)
        out_rows = out_row_start + gl.arange(0, TILE_SIZE, gl.SliceLayout(1, out_layout))
        out_columns = row_start + gl.arange(0, TILE_SIZE, gl.SliceLayout(0, out_layout))
        gl.store(out.pointer + out_rows.to(gl.int64)[:, None] * out.strides[0] + out_columns[None, :], transposed)
        barrier()  # orders the targets' entries after the zeros that other threads stored there
        target_offsets = (out_row_start + target_columns).to(gl.int64) * out.strides[0] + own_rows
        gl.store(out.pointer + target_offsets, target_entries.to(gl.float8e5), mask=has_target)


def transpose_gradient(
    out: Tensor, gradient: BlockScaledGradient, row_scales: RowScales, rows: ChunkRows, first_column: int
) -> None:
    """Write the columns of `gradient` from `first_column`, a multiple of 128, to the rows of the E5M2 `out`.

    The memory of `out` must extend to whole tiles. Ignored rows become 0 up to the end of the last valid row's tile.
    """
    column_tile_count, row_tile_count = (cdiv(size, TILE_SIZE.value) for size in out.shape)
    matrices = map(make_strided_tensor, (out, gradient.data, gradient.block_scales))
    arguments = *matrices, row_scales, rows, first_column, row_tile_count
    launch_kernel(transpose_gradient_kernel, column_tile_count * row_tile_count, PdlConfig(), *arguments)
