"""The Triton kernel for the backward pass of the rotary embedding with QK-norm.

It applies the transposed rotation to the output gradient, and then the backward of RMSNorm, for which it recomputes
`rstd`. Each CTA is one partition of `primitives.column_reduce`, and accumulates the weights' gradients in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.rotary.args import RotaryBackwardArgs, RotaryGradients
from backburn.ops.rotary.config import RotaryHeuristic, get_head_layout, select_rotary_config
from backburn.ops.rotary.kernels import OperandTensors, launch_rotary_kernel, rotate_heads
from backburn.ops.rotary.tile import (
    HeadTensor,
    NormParams,
    Pairs,
    Rotation,
    Rows,
    Tables,
    TokenShape,
    advance_heads,
    apply_weight,
    compute_mean_product,
    load_head_blocks,
    load_rotation,
    load_weight,
    make_head_tensor,
    make_norm_params,
    make_row_amaxes,
    make_rows,
    make_tables,
    make_token_shape,
    normalize_rows,
    rotate_pairs,
    store_amax,
    store_head_block,
    store_pairs,
    upcast_pairs,
    update_row_amaxes,
)
from backburn.primitives.column_reduce import allocate_partials, get_partition_count, reduce_partials
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.runtime.launch import StridedTensor, launch_kernel

# The register limit lets all `_WARPS_PER_SM` warps be resident, so that the partitions run in one wave. The
# accumulators leave no registers for more loads, so the next head blocks are prefetched into shared memory.
_HEURISTIC = RotaryHeuristic(num_warps=4, bytes_in_flight=32, max_registers=168, num_stages=4)
_WARPS_PER_SM = 12


class BackwardOperand(NamedTuple):
    dx: HeadTensor | None  # None if the operand is frozen
    d_weight_partials: StridedTensor | None  # None if the weight is frozen or absent
    dy: HeadTensor
    x: HeadTensor | None  # None without a norm
    norm: NormParams | None


@triton.jit
def _backpropagate_norm(
    operand: BackwardOperand,
    x: HeadTensor,
    norm: NormParams,
    d_weight: Pairs,
    rows: Rows,
    transposed_rotation: Rotation,
    head_count: tl.constexpr,
    config: tl.constexpr,
) -> tl.tuple:
    """Store `dx` for every head of the tokens in `rows`. Return `d_weight` plus their terms, and each row's amax."""
    block_count: tl.constexpr = (head_count + config.block_heads - 1) // config.block_heads
    unroll_factor: tl.constexpr = min(config.unroll_factor, block_count)
    dtype: tl.constexpr = x.base.pointer.dtype.element_ty
    weight = load_weight(norm, rows, config)
    row_amaxes = make_row_amaxes(config)
    for first_block in tl.range(0, block_count, unroll_factor, num_stages=config.num_stages):
        x_blocks = load_head_blocks(x, rows, first_block, unroll_factor, head_count, config)
        dy_blocks = load_head_blocks(operand.dy, rows, first_block, unroll_factor, head_count, config)
        for index in tl.static_range(unroll_factor):
            block_rows = advance_heads(rows, first_block + index, head_count, config)
            x_hat, rstd = normalize_rows(upcast_pairs(x_blocks[index]), block_rows, norm.eps, dtype, config)
            d_normalized = rotate_pairs(upcast_pairs(dy_blocks[index]), transposed_rotation, config)
            if operand.d_weight_partials is not None:
                d_weight_first = d_weight.first + d_normalized.first * x_hat.first
                d_weight_second = d_weight.second + d_normalized.second * x_hat.second
                d_weight = Pairs(d_weight_first, d_weight_second)
            if operand.dx is not None:
                dx_hat = apply_weight(d_normalized, weight, norm.weight_offset)
                projection = compute_mean_product(dx_hat, x_hat, config)
                dx_first = (dx_hat.first - x_hat.first * projection) * rstd
                dx_second = (dx_hat.second - x_hat.second * projection) * rstd
                store_head_block(operand.dx, block_rows, Pairs(dx_first, dx_second), config)
                row_amaxes = update_row_amaxes(row_amaxes, Pairs(dx_first, dx_second))
    return d_weight, row_amaxes


@triton.jit
def _backpropagate_operand(
    operand: BackwardOperand,
    d_weight: Pairs,
    rows: Rows,
    transposed_rotation: Rotation,
    head_count: tl.constexpr,
    config: tl.constexpr,
) -> tl.tuple:
    row_amaxes = make_row_amaxes(config)
    if head_count > 0:
        if operand.norm is None:
            row_amaxes = rotate_heads(operand.dx, operand.dy, None, rows, transposed_rotation, 0, head_count, config)
        else:
            d_weight, row_amaxes = _backpropagate_norm(
                operand, operand.x, operand.norm, d_weight, rows, transposed_rotation, head_count, config
            )
    return d_weight, row_amaxes


@triton.jit
def _store_weight_partials(operand: BackwardOperand, d_weight: Pairs, config: tl.constexpr) -> None:
    if operand.d_weight_partials is not None:
        row_pointer = operand.d_weight_partials.pointer + tl.program_id(0) * config.head_dim
        column_sums = Pairs(tl.sum(d_weight.first, 0, keep_dims=True), tl.sum(d_weight.second, 0, keep_dims=True))
        store_pairs(row_pointer, column_sums, tl.full((1, 1), True, tl.int1), config)


@triton.jit
def rotary_backward_kernel(
    q: BackwardOperand,
    k: BackwardOperand,
    tables: Tables,
    amax_pointer: tl.tensor,
    shape: TokenShape,
    config: tl.constexpr,
) -> None:
    """An operand whose head count in `config` is 0 is None, and is skipped."""
    wait_for_grid_dependency()
    zeros = tl.full((config.block_rows, config.block_columns), 0.0, tl.float32)
    d_q_weight = Pairs(zeros, zeros)
    d_k_weight = Pairs(zeros, zeros)
    row_amaxes = make_row_amaxes(config)
    token_block_count = tl.cdiv(shape.token_count, config.block_tokens).to(tl.int32)
    for token_block in range(tl.program_id(0), token_block_count, tl.num_programs(0)):
        rows = make_rows(token_block, shape, config)
        transposed_rotation = load_rotation(tables, rows, config)
        d_q_weight, q_amaxes = _backpropagate_operand(
            q, d_q_weight, rows, transposed_rotation, config.q_head_count, config
        )
        d_k_weight, k_amaxes = _backpropagate_operand(
            k, d_k_weight, rows, transposed_rotation, config.k_head_count, config
        )
        row_amaxes = tl.maximum(row_amaxes, tl.maximum(q_amaxes, k_amaxes))
    store_amax(amax_pointer, row_amaxes)
    if config.q_head_count > 0:
        _store_weight_partials(q, d_q_weight, config)
    if config.k_head_count > 0:
        _store_weight_partials(k, d_k_weight, config)


def _run_backward_with_norm(gradients: RotaryGradients, args: RotaryBackwardArgs, amax: Tensor | None) -> None:
    dy_q, dy_k, saved = args
    layout = get_head_layout(dy_q, dy_k, saved.cos, saved.sin, saved.options, saved.q, saved.k)
    config = select_rotary_config(layout, _HEURISTIC)
    shape = make_token_shape(next(dy for dy in (dy_q, dy_k) if dy is not None))
    row_count = shape.token_count * config.block_heads
    partition_count = get_partition_count(row_count, config.block_columns, config, _WARPS_PER_SM)
    q_partials = allocate_partials(gradients.d_q_weight, partition_count)
    k_partials = allocate_partials(gradients.d_k_weight, partition_count)

    def make_operand(
        dx: Tensor | None, partials: StridedTensor | None, dy: Tensor | None, x: Tensor | None, weight: Tensor | None
    ) -> BackwardOperand | None:
        if dy is None:
            return None
        return BackwardOperand(
            dx=None if dx is None else make_head_tensor(dx, config.vector_size),
            d_weight_partials=partials,
            dy=make_head_tensor(dy, config.vector_size),
            x=None if x is None else make_head_tensor(x, config.vector_size),
            norm=make_norm_params(weight, saved.options),
        )

    q = make_operand(gradients.dq, q_partials, dy_q, saved.q, saved.q_weight)
    k = make_operand(gradients.dk, k_partials, dy_k, saved.k, saved.k_weight)
    tables = make_tables(saved.cos, saved.sin, config, is_transposed=True)
    launch_kernel(rotary_backward_kernel, partition_count, config, q, k, tables, amax, shape)
    reduce_partials(partition_count, (q_partials, gradients.d_q_weight), (k_partials, gradients.d_k_weight))


def run_rotary_backward(gradients: RotaryGradients, args: RotaryBackwardArgs, amax: Tensor | None) -> None:
    dy_q, dy_k, saved = args
    if (dy_q is not None and saved.q is not None) or (dy_k is not None and saved.k is not None):
        _run_backward_with_norm(gradients, args, amax)
        return
    q = None if gradients.dq is None or dy_q is None else OperandTensors(gradients.dq, dy_q)
    k = None if gradients.dk is None or dy_k is None else OperandTensors(gradients.dk, dy_k)
    launch_rotary_kernel(q, k, saved.cos, saved.sin, saved.options, is_transposed=True, amax=amax)
