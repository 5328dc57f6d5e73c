"""The gate's formula, and its separate kernels for the cases that the Hopper GEMM's epilogues do not cover."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.experts.args import GateOptions
from backburn.experts.kernels.operands import GateGradients
from backburn.experts.kernels.tiles import (
    count_column_tiles,
    get_grid_size,
    make_program_tile,
    select_elementwise_config,
)
from backburn.matmul.groups import RowGroups, load_grouped_row_count
from backburn.ops.activation.args import ActivationFunction
from backburn.primitives.activation import evaluate_activation
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    Matrix,
    MatrixShape,
    RowTileConfig,
    Tile,
    load_per_row,
    load_tile,
    make_matrix_args,
    make_matrix_shape,
    store_per_row,
    store_tile,
    sum_rows,
)
from backburn.runtime.launch import launch_kernel


@dataclass(frozen=True)
class GateConfig(RowTileConfig):
    activation: ActivationFunction = "silu"
    interleaved: bool = False


class GateConstants(NamedTuple):
    alpha: float
    inverse_alpha: float
    limit: float  # infinite for no clamp
    up_offset: float


def make_gate_constants(options: GateOptions) -> GateConstants:
    limit = float("inf") if options.limit is None else options.limit
    return GateConstants(options.alpha, 1 / options.alpha, limit, options.up_offset)


@triton.jit
def _make_up_tile(tile: Tile, shape: MatrixShape, config: tl.constexpr) -> Tile:
    intermediate_size = shape.vectors_per_row * config.vector_size
    return Tile(tile.rows, tile.columns + intermediate_size, tile.in_bounds, tile.column_start + intermediate_size)


@triton.jit
def _make_interleaved_tile(tile: Tile, shape: MatrixShape, config: tl.constexpr) -> Tile:
    columns = 2 * tile.column_start + tl.arange(0, 2 * config.block_columns)[None, :]
    in_bounds = (tile.rows < shape.row_count) & (columns < 2 * shape.vectors_per_row * config.vector_size)
    return Tile(tile.rows, columns, in_bounds, 2 * tile.column_start)


@triton.jit
def _load_gate_and_up(preactivation: Matrix, tile: Tile, shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    if config.interleaved:
        pairs = load_tile(preactivation, _make_interleaved_tile(tile, shape, config), config)
        return pairs.reshape(config.block_rows, config.block_columns, 2).split()
    else:
        return load_tile(preactivation, tile, config), load_tile(
            preactivation, _make_up_tile(tile, shape, config), config
        )


@triton.jit
def _store_gate_and_up(
    matrix: Matrix, tile: Tile, gate: tl.tensor, up: tl.tensor, shape: MatrixShape, config: tl.constexpr
) -> None:
    if config.interleaved:
        pairs = tl.join(gate, up).reshape(config.block_rows, 2 * config.block_columns)
        store_tile(matrix, _make_interleaved_tile(tile, shape, config), pairs, config)
    else:
        store_tile(matrix, tile, gate, config)
        store_tile(matrix, _make_up_tile(tile, shape, config), up, config)


@triton.jit
def evaluate_gate(
    gate: tl.tensor, up: tl.tensor, constants: GateConstants, activation: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """Return the hidden state, and its derivatives by `gate` and by `up`. `constants` is None for the plain gate."""
    if constants is None:
        value, derivative = evaluate_activation(gate, activation, dtype)
        return value * up, derivative * up, value
    else:
        limit = constants.limit
        clamped_gate = tl.where(gate > limit, limit, gate)  # unlike `tl.minimum`, this propagates NaN
        up_factor = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + constants.up_offset
        value, derivative = evaluate_activation(clamped_gate * constants.alpha, activation, dtype)
        value *= constants.inverse_alpha
        gate_derivative = tl.where(gate > limit, 0.0, derivative * up_factor)
        return value * up_factor, gate_derivative, tl.where(tl.abs(up) > limit, 0.0, value)


@triton.jit
def gate_forward_kernel(
    preactivation: Matrix,
    hidden: Matrix,
    groups: RowGroups,
    constants: GateConstants,
    full_shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    shape = MatrixShape(load_grouped_row_count(groups), full_shape.vectors_per_row)
    tile = make_program_tile(shape, config)
    gate, up = _load_gate_and_up(preactivation, tile, shape, config)
    dtype: tl.constexpr = hidden.base.pointer.dtype.element_ty
    store_tile(hidden, tile, evaluate_gate(gate, up, constants, tl.constexpr(config.activation), dtype)[0], config)


@triton.jit
def gate_backward_kernel(
    preactivation: Matrix,
    d_hidden: Matrix,
    d_preactivation: Matrix,
    weighted_hidden: Matrix,
    row_weights: tl.tensor,
    d_row_weight_partials: tl.tensor,
    groups: RowGroups,
    constants: GateConstants,
    full_shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    shape = MatrixShape(load_grouped_row_count(groups), full_shape.vectors_per_row)
    tile = make_program_tile(shape, config)
    gate, up = _load_gate_and_up(preactivation, tile, shape, config)
    dtype: tl.constexpr = preactivation.base.pointer.dtype.element_ty
    hidden, gate_derivative, up_derivative = evaluate_gate(gate, up, constants, tl.constexpr(config.activation), dtype)
    gradient = load_tile(d_hidden, tile, config)
    partials = d_row_weight_partials + tile.column_start // config.block_columns * full_shape.row_count
    store_per_row(partials, tile, sum_rows(gradient * hidden), shape)
    weights = load_per_row(row_weights, tile, shape).to(tl.float32)
    gradient *= weights
    _store_gate_and_up(d_preactivation, tile, gradient * gate_derivative, gradient * up_derivative, shape, config)
    if weighted_hidden is not None:
        store_tile(weighted_hidden, tile, hidden * weights, config)


def _plan_launch(options: GateOptions, *matrices: Tensor | None) -> tuple[GateConfig, GateConstants, MatrixShape]:
    """The first of `matrices` is the pre-activation."""
    assert matrices[0] is not None
    row_count, gate_up_width = matrices[0].shape
    tile_config = select_elementwise_config(gate_up_width // 2, *matrices)
    config = GateConfig(**vars(tile_config), activation=options.activation, interleaved=options.interleaved)
    return config, make_gate_constants(options), make_matrix_shape(row_count, gate_up_width // 2, config.vector_size)


def apply_gate(hidden: Tensor, preactivation: Tensor, groups: RowGroups, options: GateOptions) -> None:
    config, constants, shape = _plan_launch(options, preactivation, hidden)
    matrices = make_matrix_args(config.vector_size, preactivation, hidden)
    launch_kernel(gate_forward_kernel, get_grid_size(shape, config), config, *matrices, groups, constants, shape)


def compute_gate_gradients(
    gradients: GateGradients,
    d_hidden: Tensor,
    preactivation: Tensor,
    row_weights: Tensor,
    groups: RowGroups,
    options: GateOptions,
) -> Tensor:
    """Fill `gradients`, and return partial sums of the gradient of `row_weights` as float32 `[column tiles, rows]`."""
    tensors = preactivation, d_hidden, gradients.d_preactivation, gradients.weighted_hidden
    config, constants, shape = _plan_launch(options, *tensors)
    partials = d_hidden.new_empty(count_column_tiles(shape, config), len(d_hidden), dtype=torch.float32)
    arguments = *make_matrix_args(config.vector_size, *tensors), row_weights, partials, groups, constants, shape
    launch_kernel(gate_backward_kernel, get_grid_size(shape, config), config, *arguments)
    return partials
