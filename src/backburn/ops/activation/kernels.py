"""The Triton kernels for `activation(gate + bias) * up` and its gradients."""

import functools
from dataclasses import asdict, dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.activation.args import ActivationArgs, ActivationBackwardArgs, ActivationGradients, split_gate_up
from backburn.primitives.activation import evaluate_activation
from backburn.primitives.column_reduce import (
    allocate_partials,
    get_partition_coord,
    get_partition_count,
    reduce_partials,
    store_partials,
)
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    MAX_COLUMN_COUNT,
    Matrix,
    MatrixShape,
    RowTileConfig,
    Tile,
    TileHeuristic,
    get_vector_size,
    load_per_column,
    load_tile,
    make_contiguous_arg,
    make_matrix_args,
    make_matrix_shape,
    make_tile,
    reshape_to_matrix,
    select_tile_config,
    store_tile,
)
from backburn.runtime.launch import StridedTensor, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_HEURISTIC = TileHeuristic(
    min_tile_elements=1024, elements_per_thread=8, max_covered_columns=1024, split_block_columns=1024
)


@dataclass(frozen=True)
class ActivationConfig(RowTileConfig):
    function: str = ""


class ActivationOperands(NamedTuple):
    gate: Matrix
    up: Matrix | None
    dy: Matrix | None  # None in the forward pass
    bias: StridedTensor | None


@triton.jit
def compute_activation_tiles(
    operands: ActivationOperands, tile: Tile, shape: MatrixShape, config: tl.constexpr
) -> tl.tuple:
    """Return `(y,)` if `operands.dy` is None, and otherwise `(d_gate,)` or `(d_gate, d_up)`.

    Out-of-bounds elements are 0.
    """
    gate = load_tile(operands.gate, tile, config)
    up = 1.0 if operands.up is None else load_tile(operands.up, tile, config)
    dy = 1.0 if operands.dy is None else load_tile(operands.dy, tile, config)
    if operands.bias is not None:
        gate = tl.where(tile.in_bounds, gate + load_per_column(operands.bias, tile, shape, config), 0.0)
    function: tl.constexpr = config.function  # the compiler cannot pass a plain str
    activation, derivative = evaluate_activation(gate, function, operands.gate.base.pointer.dtype.element_ty)
    if operands.dy is None:
        return (activation * up,)
    elif operands.up is None:
        return (dy * derivative,)
    else:
        return dy * up * derivative, dy * activation


@triton.jit
def activation_kernel(operands: ActivationOperands, y: Matrix, shape: MatrixShape, config: tl.constexpr) -> None:
    wait_for_grid_dependency()
    row_block, _, column_start = get_partition_coord(shape, config)
    tile = make_tile(row_block, column_start, shape, config)
    (y_tile,) = compute_activation_tiles(operands, tile, shape, config)
    store_tile(y, tile, y_tile, config)


@triton.jit
def activation_backward_kernel(
    operands: ActivationOperands,
    d_gate: Matrix,
    d_up: Matrix,
    y: Matrix,
    d_bias_partials: StridedTensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    """With a bias, each CTA loops over the row blocks of one partition. Otherwise each CTA has one tile."""
    wait_for_grid_dependency()
    partition_index, partition_count, column_start = get_partition_coord(shape, config)
    first_tile = make_tile(partition_index, column_start, shape, config)
    acc_d_bias = tl.zeros(first_tile.in_bounds.shape, tl.float32)
    if d_bias_partials is None:
        row_block_stop = partition_index + 1
    else:
        row_block_stop = tl.cdiv(shape.row_count, config.block_rows).to(tl.int32)
    for row_block in tl.range(partition_index, row_block_stop, partition_count, num_stages=config.num_stages):
        tile = make_tile(row_block, column_start, shape, config)
        gradient_tiles = compute_activation_tiles(operands, tile, shape, config)
        if y is not None:  # this precedes every store, so the compiler shares its loads and arithmetic with the above
            forward_operands = ActivationOperands(operands.gate, operands.up, None, operands.bias)
            store_tile(y, tile, compute_activation_tiles(forward_operands, tile, shape, config)[0], config)
        d_gate_tile = gradient_tiles[0]
        store_tile(d_gate, tile, d_gate_tile, config)
        if d_up is not None:
            store_tile(d_up, tile, gradient_tiles[1], config)
        acc_d_bias += d_gate_tile
    if d_bias_partials is not None:
        store_partials(d_bias_partials, partition_index, first_tile, acc_d_bias, shape, config)


@functools.lru_cache(maxsize=1024)
def _select_config(column_count: int, vector_size: int, function: str, num_stages: int) -> ActivationConfig:
    tile_config = select_tile_config(column_count, vector_size, _HEURISTIC, num_stages)
    return ActivationConfig(**asdict(tile_config), function=function)


def _make_launch_matrices(tensors: list[Tensor | None], has_bias: bool) -> list[list]:
    """Return `tensors` as matrices, in one list for each kernel launch. The first tensor must not be None.

    Without a bias the operator is elementwise, so contiguous tensors are flattened to one row, whose vector size does
    not depend on their last dimension. A row longer than `MAX_COLUMN_COUNT` is split across several launches.
    """
    matrices: list = [reshape_to_matrix(x) for x in tensors]
    if has_bias or not all(x is None or x.is_contiguous() for x in matrices):
        return [matrices]
    flat_rows = [None if x is None else x.view(1, -1) for x in matrices]
    element_count = matrices[0].numel()
    if element_count <= MAX_COLUMN_COUNT:
        return [flat_rows]
    return [
        [None if x is None else x[:, start : start + MAX_COLUMN_COUNT] for x in flat_rows]
        for start in range(0, element_count, MAX_COLUMN_COUNT)
    ]


def run_activation(y: Tensor, args: ActivationArgs) -> None:
    tensors = [*split_gate_up(args.x, args.up, args.is_gate_up_packed), y]
    for matrices in _make_launch_matrices(tensors, has_bias=args.bias is not None):
        row_count, column_count = matrices[0].shape
        vector_size = get_vector_size(column_count, *matrices)
        config = _select_config(column_count, vector_size, args.function, num_stages=1)
        gate, up, y_matrix = make_matrix_args(vector_size, *matrices)
        operands = ActivationOperands(gate, up, dy=None, bias=make_contiguous_arg(args.bias))
        shape = make_matrix_shape(row_count, column_count, vector_size)
        grid_size = cdiv(row_count, config.block_rows) * cdiv(column_count, config.block_columns)
        launch_kernel(activation_kernel, grid_size, config, operands, y_matrix, shape)


def run_activation_backward(gradients: ActivationGradients, args: ActivationBackwardArgs) -> None:
    has_bias = args.bias is not None
    tensors = [
        *split_gate_up(args.x, args.up, args.is_gate_up_packed),
        args.dy,
        *split_gate_up(gradients.dx, gradients.d_up, args.is_gate_up_packed),
        gradients.y,
    ]
    for matrices in _make_launch_matrices(tensors, has_bias):
        row_count, column_count = matrices[0].shape
        vector_size = get_vector_size(column_count, *matrices)
        config = _select_config(column_count, vector_size, args.function, num_stages=3 if has_bias else 1)
        if has_bias:
            partition_count = get_partition_count(row_count, column_count, config, warps_per_sm=32)
        else:
            partition_count = cdiv(row_count, config.block_rows)
        d_bias_partials = allocate_partials(gradients.d_bias, partition_count)
        gate, up, dy, d_gate, d_up, y = make_matrix_args(vector_size, *matrices)
        operands = ActivationOperands(gate, up, dy, make_contiguous_arg(args.bias))
        shape = make_matrix_shape(row_count, column_count, vector_size)
        grid_size = partition_count * cdiv(column_count, config.block_columns)
        launch_kernel(activation_backward_kernel, grid_size, config, operands, d_gate, d_up, y, d_bias_partials, shape)
        reduce_partials(partition_count, (d_bias_partials, gradients.d_bias))
