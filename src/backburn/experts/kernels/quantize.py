"""Cast grouped rows and stacked weights to FP8 operands."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from backburn.experts.kernels.cast import (
    SUBTILE_COUNT,
    Amaxes,
    CastSource,
    GroupCastConfig,
    RowwiseOutput,
    TransposedOutput,
    group_amax_kernel,
    group_cast_kernel,
    recast_weight_kernel,
)
from backburn.experts.kernels.operands import Operand, OperandPair
from backburn.experts.kernels.tiles import count_column_tiles
from backburn.fp8.recipes import GRAD_OUTPUT, WEIGHT, get_fp8_dtype, get_tensor_granularity
from backburn.matmul.groups import GROUP_BLOCK_ROWS, RowGroups
from backburn.matmul.layout import allocate_aligned, is_column_major
from backburn.primitives.row_tile import get_vector_size, make_matrix_arg, make_matrix_shape, reshape_to_matrix
from backburn.quantization.formats import BLOCKWISE_GRANULARITIES, E4M3, FP8_MAX, SCALE_BLOCK_SIZE, Granularity
from backburn.runtime.launch import StridedTensor, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_SAMPLE_STRIDE = 32  # a weight's amax is predicted from one in this many rows
_RECAST_GRID_SIZE = 2048
_GATHER_STRIP_SIZE = 2  # a CTA finds its tokens with four dependent loads, so it uses them for two tiles
_TILE = 64, 4  # columns and warps
_BLOCKWISE_TILE = SCALE_BLOCK_SIZE, 8


class GroupedRows(NamedTuple):
    """The host's view of a `CastSource`."""

    matrix: Tensor
    groups: RowGroups | None
    group_size: int = 0
    row_tokens: Tensor | None = None
    row_weights: Tensor | None = None

    @property
    def row_count(self) -> int:
        return len(self.matrix if self.row_tokens is None else self.row_tokens)

    @property
    def group_count(self) -> int:
        return len(self.matrix) // self.group_size if self.groups is None else self.groups.group_count

    @property
    def block_count(self) -> int:
        if self.groups is None:
            return self.group_count * cdiv(self.group_size, GROUP_BLOCK_ROWS.value)
        return len(self.groups.block_groups)

    @property
    def vector_size(self) -> int:
        return get_vector_size(self.matrix.shape[1], self.matrix)

    def allocate_zeros(self, *shape: int) -> Tensor:
        return self.matrix.new_zeros(shape, dtype=torch.float32)


def _launch_over_tiles(
    kernel: KernelInterface,
    source: GroupedRows,
    *arguments: object,
    granularity: Granularity = "tensor",
    grid_size: int | None = None,
) -> None:
    """The default is one CTA for each strip."""
    row_count, column_count = source.matrix.shape
    tile = _BLOCKWISE_TILE if granularity in BLOCKWISE_GRANULARITIES else _TILE
    block_columns, num_warps = (1, 1) if column_count == 1 else tile
    config = GroupCastConfig(
        GROUP_BLOCK_ROWS.value, block_columns, source.vector_size, covers_row=False, num_warps=num_warps,
        granularity=granularity, strip_size=1 if source.row_tokens is None or column_count == 1 else _GATHER_STRIP_SIZE,
    )  # fmt: skip
    shape = make_matrix_shape(row_count, column_count, config.vector_size)
    matrix = make_matrix_arg(config.vector_size, source.matrix)
    source_arg = CastSource(matrix, source.groups, source.group_size, source.row_tokens, source.row_weights)
    grid_size = grid_size or source.block_count * cdiv(count_column_tiles(shape, config), config.strip_size)
    launch_kernel(kernel, grid_size, config, source_arg, *arguments, shape)


def compute_group_amaxes(source: GroupedRows, out: Tensor | None = None) -> Tensor:
    """`out` must hold zeros."""
    amaxes = source.allocate_zeros(source.group_count) if out is None else out
    _launch_over_tiles(group_amax_kernel, source, Amaxes(amaxes, None, None))
    return amaxes


def _cast_groups(
    source: GroupedRows,
    granularity: Granularity,
    dtype: torch.dtype,
    rowwise: Tensor | None,
    transposed: Tensor | None,
    group_amaxes: Tensor | None = None,
    bounds: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Fill `rowwise` and `transposed`, and return the inverse scales of each. Those of an empty group are 0."""
    column_count = source.matrix.shape[1]
    amaxes = Amaxes(group_amaxes, None, None)
    if granularity == "tensor":
        scale_inv = scale_inv_t = source.allocate_zeros(source.group_count)
    else:
        is_blockwise = granularity in BLOCKWISE_GRANULARITIES
        scale_inv = source.allocate_zeros(source.row_count, cdiv(column_count, SCALE_BLOCK_SIZE) if is_blockwise else 1)
        scale_inv_t = source.allocate_zeros(source.block_count if is_blockwise else source.group_count, column_count)
    if granularity == "row":
        row_amaxes = None if rowwise is None else torch.zeros_like(scale_inv)
        amaxes = Amaxes(None, row_amaxes, None if transposed is None else torch.zeros_like(scale_inv_t))
        _launch_over_tiles(group_amax_kernel, source, amaxes)
    rowwise_output = None if rowwise is None else RowwiseOutput(make_matrix_arg(source.vector_size, rowwise), scale_inv)
    transposed_output = None
    if transposed is not None:
        word_strides = tuple(stride // SUBTILE_COUNT.value for stride in transposed.stride()[:2])
        transposed_output = TransposedOutput(StridedTensor(transposed, word_strides), scale_inv_t)
    arguments = amaxes, bounds, rowwise_output, transposed_output, FP8_MAX[dtype]
    _launch_over_tiles(group_cast_kernel, source, *arguments, granularity=granularity)
    if bounds is not None:
        tiles_per_group = source.block_count // source.group_count * cdiv(column_count, _TILE[0])
        ctas_per_group = min(tiles_per_group, cdiv(_RECAST_GRID_SIZE, source.group_count))
        grid_size = ctas_per_group * source.group_count
        _launch_over_tiles(recast_weight_kernel, source, ctas_per_group, *arguments, grid_size=grid_size)
    return scale_inv, scale_inv_t


def quantize_rows(
    source: GroupedRows,
    granularity: Granularity,
    tensor_role: int,
    needs_rowwise: bool,
    needs_transposed: bool,
    group_amaxes: Tensor | None = None,
) -> OperandPair:
    """With the granularity "tensor", the amax of each group is computed unless `group_amaxes` has it."""
    source = source._replace(matrix=reshape_to_matrix(source.matrix))
    if granularity == "tensor" and group_amaxes is None:
        group_amaxes = compute_group_amaxes(source)
    dtype = get_fp8_dtype(granularity, tensor_role)
    column_count = source.matrix.shape[1]
    rowwise = allocate_aligned(source.row_count, column_count, dtype, source.matrix.device) if needs_rowwise else None
    transposed_shape = source.block_count, column_count, GROUP_BLOCK_ROWS.value
    transposed = source.matrix.new_empty(transposed_shape, dtype=dtype) if needs_transposed else None
    scale_inv, scale_inv_t = _cast_groups(source, granularity, dtype, rowwise, transposed, group_amaxes)
    is_gradient = tensor_role == GRAD_OUTPUT
    return OperandPair(
        None if rowwise is None else Operand(rowwise, scale_inv, granularity, is_gradient),
        None if transposed is None else Operand(transposed, scale_inv_t, granularity, is_gradient),
    )


def quantize_weight(weight: Tensor, granularity: Granularity, bounds: Tensor | None, are_bounds_known: bool) -> Operand:
    """Return `weight` in E4M3 with a contiguous last dimension, as FP8 GEMMs require.

    With the granularity "tensor", `bounds` is the amax for which each group is cast. Unless `are_bounds_known`, it is
    an output that holds zeros, or None.
    """
    group_count, n, k = weight.shape
    is_transposed = is_column_major(weight)
    source = GroupedRows(reshape_to_matrix(weight.mT if is_transposed else weight), None, k if is_transposed else n)
    amaxes = bounds
    new_bounds = None
    if granularity == "tensor" and not are_bounds_known:
        stride = math.gcd(source.group_size, _SAMPLE_STRIDE)
        sample = GroupedRows(source.matrix[::stride], None, source.group_size // stride)
        amaxes = compute_group_amaxes(sample)
        new_bounds = source.allocate_zeros(group_count) if bounds is None else bounds
    matrix = allocate_aligned(group_count * n, k, E4M3, weight.device)  # this pads the rows to whole row blocks
    data = matrix.unflatten(0, (group_count, n))
    rowwise, transposed = (None, data) if is_transposed else (matrix, None)
    weight_granularity = get_tensor_granularity(granularity, WEIGHT)
    scale_inv, scale_inv_t = _cast_groups(source, weight_granularity, E4M3, rowwise, transposed, amaxes, new_bounds)
    if granularity != "tensor":
        scale_inv = scale_inv_t.view(group_count, -1, n).mT if is_transposed else scale_inv.view(group_count, n, -1)
    return Operand(data, scale_inv, granularity)
