"""Move the tokens that are not ignored to the first rows, so that the GEMMs can skip the rest.

The number of such tokens stays on the GPU, where the GEMMs read it as their M or K. Nothing synchronizes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.runtime.launch import (
    DeviceAssertConfig,
    Int64,
    KernelConfig,
    StridedTensor,
    launch_kernel,
    make_strided_tensor,
)
from backburn.runtime.tensor_utils import cdiv

_TOKEN_BLOCK = tl.constexpr(4096)
_COLUMN_BLOCK = tl.constexpr(1024)
_ZERO_STRIDE = Int64(0)


class TokenOrder(NamedTuple):
    """A permutation of the tokens into rows, and the int32 GEMM sizes of each chunk of rows."""

    token_indices: Tensor  # int32, for each row
    targets: Tensor  # int64, for each row
    valid_token_count: Tensor  # the number of tokens that are not ignored
    valid_row_counts: Tensor  # the number of those in each chunk
    weight_row_counts: Tensor  # the vocabulary size, or 0 if the chunk adds nothing to dW
    retry_row_counts: Tensor  # 0, until `exponentials` finds an overflow in the chunk


class ChunkRows(NamedTuple):
    """The part of a `TokenOrder` for one chunk."""

    token_indices: Tensor
    targets: Tensor
    valid_row_count: Tensor


class RowFactors(NamedTuple):
    """Row `r` is multiplied by `stats[r, 0] * d_loss[token_indices[r]]`. A tensor that is None counts as 1."""

    stats: Tensor | None = None
    stats_stride: int = 0
    d_loss: Tensor | None = None
    d_loss_stride: Int64 = _ZERO_STRIDE


UNIT_FACTORS = RowFactors()


class TargetTerm(NamedTuple):
    """The part of dX that an FP8 GEMM omits: each row's entry of `gradients` times its target's row of `weight`."""

    gradients: Tensor
    weight: StridedTensor  # before its cast
    weight_scale_inv: Tensor  # which the GEMM's result needs too


@dataclass(frozen=True)
class _ScanConfig(DeviceAssertConfig):
    def get_compiler_options(self) -> dict[str, int]:
        return super().get_compiler_options() | {"num_warps": 32}


@triton.jit
def order_tokens_kernel(
    target: tl.tensor,
    target_stride: tl.tensor,
    order: TokenOrder,
    token_count: tl.tensor,
    chunk_size: tl.tensor,
    vocabulary_size: tl.tensor,
    ignore_index: tl.tensor,
    config: tl.constexpr,
) -> None:
    """One CTA scans the tokens. Valid tokens fill the rows from the front in order, and ignored ones from the back."""
    valid_count = 0
    for start in range(0, token_count, _TOKEN_BLOCK):
        tokens = start + tl.arange(0, _TOKEN_BLOCK)
        in_bounds = tokens < token_count
        targets = tl.load(target + tokens * target_stride, mask=in_bounds, other=ignore_index)
        is_valid = targets != ignore_index
        is_in_range = (targets >= 0) & (targets < vocabulary_size)
        tl.device_assert(is_in_range | ~is_valid, "target must be ignore_index or from 0 to the vocabulary size - 1")
        increments = is_valid.to(tl.int32)
        valid_before = valid_count + tl.cumsum(increments, 0) - increments
        rows = tl.where(is_valid, valid_before, token_count - 1 - (tokens - valid_before))
        tl.store(order.token_indices + rows, tokens, mask=in_bounds)
        tl.store(order.targets + rows, targets, mask=in_bounds)
        valid_count += tl.sum(increments, 0)
    tl.store(order.valid_token_count, valid_count)
    for chunk_index in range(tl.cdiv(token_count, chunk_size)):
        valid_row_count = tl.minimum(tl.maximum(valid_count - chunk_index * chunk_size, 0), chunk_size)
        writes_d_weight = (valid_row_count > 0) | (chunk_index == 0)
        tl.store(order.valid_row_counts + chunk_index, valid_row_count)
        tl.store(order.weight_row_counts + chunk_index, tl.where(writes_d_weight, vocabulary_size, 0))
        tl.store(order.retry_row_counts + chunk_index, 0)


def order_tokens(target: Tensor, ignore_index: int, vocabulary_size: int, chunk_size: int) -> TokenOrder:
    token_count = len(target)
    chunk_sizes = target.new_empty(3, cdiv(token_count, chunk_size), dtype=torch.int32)
    token_indices = chunk_sizes.new_empty(token_count)
    order = TokenOrder(token_indices, target.new_empty(token_count), chunk_sizes.new_empty(()), *chunk_sizes.unbind())
    sizes = token_count, chunk_size, vocabulary_size, Int64(ignore_index)
    launch_kernel(order_tokens_kernel, 1, _ScanConfig(), target, Int64(target.stride(0)), order, *sizes)
    return order


@dataclass(frozen=True)
class _RowConfig(KernelConfig):
    hidden_size: int  # as a constant, it lets the compiler vectorize the masked accesses


@triton.jit
def _get_row_pointers(matrix: StridedTensor, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix.pointer + row.to(tl.int64) * matrix.strides[0] + columns.to(tl.int64) * matrix.strides[1]


@triton.jit
def load_row_factor(factors: RowFactors, row: tl.tensor, token: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    factor = 1.0
    if factors.stats is not None:
        factor *= tl.load(factors.stats + row * factors.stats_stride, mask=is_valid, other=0.0)
    if factors.d_loss is not None:
        factor *= tl.load(factors.d_loss + token * factors.d_loss_stride, mask=is_valid, other=0.0)
    return factor


@triton.jit
def gather_rows_kernel(
    out: StridedTensor,
    x: StridedTensor,
    rows: ChunkRows,
    factors: RowFactors,
    weight: StridedTensor,
    target_products: tl.tensor,
    config: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token = tl.load(rows.token_indices + row)
    is_valid = row < tl.load(rows.valid_row_count)
    factor = load_row_factor(factors, row, token, is_valid)
    target = tl.load(rows.targets + row)
    products = tl.zeros([_COLUMN_BLOCK], tl.float32)
    for start in range(0, config.hidden_size, _COLUMN_BLOCK):
        columns = start + tl.arange(0, _COLUMN_BLOCK)
        in_bounds = columns < config.hidden_size
        elements = tl.load(_get_row_pointers(x, token, columns), mask=in_bounds & is_valid, other=0.0).to(tl.float32)
        tl.store(_get_row_pointers(out, row, columns), elements * factor, mask=in_bounds)
        if weight is not None:
            products += elements * tl.load(_get_row_pointers(weight, target, columns), in_bounds & is_valid, other=0.0)
    if weight is not None:
        tl.store(target_products + row, tl.sum(products, 0))


def gather_rows(
    out: Tensor,
    x: Tensor,
    rows: ChunkRows,
    factors: RowFactors = UNIT_FACTORS,
    weight: Tensor | None = None,
    target_products: Tensor | None = None,
) -> None:
    """Copy each row's token from `x` to `out`, multiplied by `factors`. Ignored rows become zero.

    With `weight`, also store the dot product of each row and its target's row of `weight` in `target_products`.
    """
    strided_weight = None if weight is None else make_strided_tensor(weight)
    arguments = make_strided_tensor(out), make_strided_tensor(x), rows, factors, strided_weight, target_products
    launch_kernel(gather_rows_kernel, len(out), _RowConfig(x.shape[1]), *arguments)


@triton.jit
def _add_target_term(
    total: tl.tensor,
    term: TargetTerm,
    rows: ChunkRows,
    row: tl.tensor,
    columns: tl.tensor,
    in_bounds: tl.tensor,
    is_valid: tl.tensor,
) -> tl.tensor:
    """The weight is rounded as for the GEMM, so that a component that all of its rows share cancels."""
    scale_inv = tl.load(term.weight_scale_inv)
    pointers = _get_row_pointers(term.weight, tl.load(rows.targets + row), columns)
    weights = tl.load(pointers, mask=in_bounds & is_valid, other=0.0).to(tl.float32)
    fp8_weights = (weights * tl.div_rn(1.0, scale_inv)).to(tl.float8e4nv)
    return (total + tl.load(term.gradients + row, mask=is_valid, other=0.0) * fp8_weights.to(tl.float32)) * scale_inv


@triton.jit
def scatter_rows_kernel(
    dx: StridedTensor,
    partials: StridedTensor,
    split_stride: tl.tensor,
    split_count: tl.tensor,
    first_row: tl.tensor,
    rows: ChunkRows,
    factors: RowFactors,
    target_term: TargetTerm,
    config: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0)
    token = tl.load(rows.token_indices + row)
    is_valid = row < tl.load(rows.valid_row_count)
    factor = load_row_factor(factors, row, token, is_valid)
    for start in range(0, config.hidden_size, _COLUMN_BLOCK):
        columns = start + tl.arange(0, _COLUMN_BLOCK)
        in_bounds = columns < config.hidden_size
        total = tl.zeros([_COLUMN_BLOCK], tl.float32)
        for split_index in tl.range(split_count, loop_unroll_factor=4):
            pointers = _get_row_pointers(partials, split_index * split_stride + tl.program_id(0), columns)
            total += tl.load(pointers, mask=in_bounds & is_valid, other=0.0)
        if target_term is not None:
            total = _add_target_term(total, target_term, rows, row, columns, in_bounds, is_valid)
        tl.store(_get_row_pointers(dx, token, columns), total * factor, mask=in_bounds)


def scatter_rows(
    dx: Tensor, partials: Tensor, first_row: int, rows: ChunkRows, factors: RowFactors, target_term: TargetTerm | None
) -> None:
    """Sum `partials` over the splits, multiply by `factors`, and store each row at its token in `dx`.

    `partials` has the chunk's rows from `first_row`.
    """
    split_count, row_count, hidden_size = partials.shape
    rows_per_split = partials.stride(0) // partials.stride(1)
    arguments = make_strided_tensor(dx), make_strided_tensor(partials[0]), rows_per_split, split_count, first_row
    launch_kernel(scatter_rows_kernel, row_count, _RowConfig(hidden_size), *arguments, rows, factors, target_term)
