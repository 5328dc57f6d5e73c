"""The kernel that casts the hidden again if `mlp.fp8_forward` predicted an unsuitable scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.fp8.kernels.cast import replace_inf_with_nan
from backburn.ops.activation.args import ActivationFunction
from backburn.ops.activation.kernels import ActivationConfig, ActivationOperands, compute_activation_tiles
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    MAX_VECTOR_SIZE,
    Matrix,
    MatrixShape,
    make_matrix_args,
    make_matrix_shape,
    make_tile,
    store_tile,
)
from backburn.quantization.formats import E4M3, FP8_MAX, Quantized
from backburn.quantization.scale_kernels import compute_scale, is_positive_finite
from backburn.runtime.launch import get_device_limits, launch_kernel

E4M3_MAX = tl.constexpr(FP8_MAX[E4M3])
HIDDEN_HEADROOM = tl.constexpr(4.0)  # a prediction that holds leaves at most 2 of E4M3's 18 binades unused
_E4M3_MIN_NORMAL = tl.constexpr(torch.finfo(E4M3).smallest_normal)
# Gaussian inputs leave a few percent of the hidden subnormal. With a massive outlier most of it is, and then the unused
# binades would increase its error several times.
_MAX_SUBNORMAL_FRACTION = tl.constexpr(0.25)
_CTAS_PER_SM = 6


@triton.jit
def _has_excess_subnormals(
    operands: ActivationOperands, scale: tl.tensor, shape: MatrixShape, config: tl.constexpr
) -> tl.tensor:
    """Estimate from the middle tile, which every CTA reads, whether `scale` makes too many elements subnormal."""
    tile = make_tile(shape.row_count // (2 * config.block_rows), 0, shape, config)
    (elements,) = compute_activation_tiles(operands, tile, shape, config)
    is_nonzero = elements != 0
    subnormal_count = tl.sum((is_nonzero & (tl.abs(elements) * scale < _E4M3_MIN_NORMAL)).to(tl.int32))
    return subnormal_count > tl.sum(is_nonzero.to(tl.int32)) * _MAX_SUBNORMAL_FRACTION


@triton.jit
def recast_hidden_kernel(
    operands: ActivationOperands,
    hidden: Matrix,
    scale_inv_pointer: tl.tensor,
    amax_pointer: tl.tensor,
    sample_amax_pointer: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """The kernel is persistent, so that it has few CTAs to launch when there is nothing to do."""
    wait_for_grid_dependency()
    amax = tl.load(amax_pointer)
    predicted_amax = tl.load(sample_amax_pointer) * HIDDEN_HEADROOM
    loses_precision = _has_excess_subnormals(operands, compute_scale(predicted_amax, E4M3_MAX), shape, config)
    is_prediction_valid = is_positive_finite(predicted_amax) & (amax <= predicted_amax) & ~loses_precision
    scale = compute_scale(tl.where(is_prediction_valid, predicted_amax, amax), E4M3_MAX)
    if tl.program_id(0) == 0:
        tl.store(scale_inv_pointer, tl.div_rn(1.0, scale))
    tiles_per_row = tl.cdiv(shape.vectors_per_row * config.vector_size, config.block_columns)
    tile_count = tl.cdiv(shape.row_count, config.block_rows).to(tl.int32) * tiles_per_row
    for tile_index in range(tl.program_id(0), tl.where(is_prediction_valid, 0, tile_count), tl.num_programs(0)):
        tile = make_tile(tile_index // tiles_per_row, tile_index % tiles_per_row * config.block_columns, shape, config)
        (elements,) = compute_activation_tiles(operands, tile, shape, config)
        store_tile(hidden, tile, (replace_inf_with_nan(elements) * scale).to(tl.float8e4nv), config)


def recast_hidden(
    hidden: Quantized, preactivation: Tensor, amax: Tensor, sample_amax: Tensor, activation: ActivationFunction
) -> None:
    """Write the inverse scale of `hidden`. If the prediction is unsuitable, also its data with an exact scale."""
    gate, up, data = make_matrix_args(MAX_VECTOR_SIZE, *preactivation.chunk(2, 1), hidden.data)
    operands = ActivationOperands(gate, up, dy=None, bias=None)
    shape = make_matrix_shape(len(preactivation), hidden.data.shape[1], MAX_VECTOR_SIZE)
    config = ActivationConfig(
        block_rows=8, block_columns=512, vector_size=MAX_VECTOR_SIZE, covers_row=False, num_warps=4, function=activation
    )
    grid_size = _CTAS_PER_SM * get_device_limits().sm_count
    launch_kernel(recast_hidden_kernel, grid_size, config, operands, data, hidden.scale_inv, amax, sample_amax, shape)
