"""The grouped GEMMs in Triton, for every GPU. `hopper` has the same two functions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.experts.kernels.operands import Operand
from backburn.matmul.groups import GROUP_BLOCK_ROWS, RowGroups, load_block_count, load_group
from backburn.primitives.row_tile import get_vector_size
from backburn.quantization.formats import Granularity
from backburn.runtime.launch import KernelConfig, StridedTensor, get_device_limits, launch_kernel, make_strided_tensor
from backburn.runtime.tensor_utils import cdiv

_BLOCK_M = GROUP_BLOCK_ROWS
_BLOCK_N = tl.constexpr(128)
_STAGE_BYTES = 32 * 1024  # 128 bytes of each row of both operands


@dataclass(frozen=True)
class GroupedGemmConfig(KernelConfig):
    block_k: int
    vector_size: int  # divides both feature counts, which proves to the compiler that a mask covers whole vectors
    num_stages: int
    granularity: Granularity | None

    def get_compiler_options(self) -> dict[str, int]:
        return {"num_warps": 8, "num_stages": self.num_stages}


class Scales(NamedTuple):
    """The inverse scales of the two operands, which are None unless they are FP8."""

    a: Any
    b: Any


@triton.jit
def _accumulate_product(accumulator: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_fp8():  # the tensor cores keep about 14 bits of an FP8 sum, so each block is added in float32
        return tl.dot(a, b, accumulator, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def _apply_scales(
    product: tl.tensor, scales: Scales, a_offsets: tl.tensor, b_offsets: tl.tensor, a_mask: tl.tensor, b_mask: tl.tensor
) -> tl.tensor:
    a_scales = tl.load(scales.a.pointer + a_offsets, a_mask, other=0.0)
    return product * a_scales * tl.load(scales.b.pointer + b_offsets, b_mask, other=0.0)


@triton.jit
def multiply_rows_kernel(
    out: StridedTensor,
    a: StridedTensor,
    b: StridedTensor,
    bias: tl.tensor,
    scales: Scales,
    groups: RowGroups,
    n_vectors: tl.tensor,
    k_vectors: tl.tensor,
    config: tl.constexpr,
) -> None:
    n = n_vectors * config.vector_size
    k = k_vectors * config.vector_size
    block = tl.program_id(0) // tl.cdiv(n, _BLOCK_N)
    if block < load_block_count(groups):
        group = load_group(groups, tl.load(groups.block_groups + block))
        group_index = group.group_index.to(tl.int64)
        rows_in_group = (block - group.first_block) * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
        is_in_group = rows_in_group < group.row_count
        rows = (group.row_start + rows_in_group).to(tl.int64)
        columns = tl.program_id(0) % tl.cdiv(n, _BLOCK_N) * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :]
        a_rows = a.pointer + rows * a.strides[0]
        b_columns = b.pointer + group_index * b.strides[0] + columns * b.strides[1]
        accumulator = tl.zeros([_BLOCK_M, _BLOCK_N], tl.float32)
        if config.granularity == "row" or config.granularity == "block":
            a_scale_offsets = rows * scales.a.strides[0]
            b_scale_offsets = group_index * scales.b.strides[0] + columns * scales.b.strides[1]
        for k_start in range(0, k, config.block_k):
            ks = k_start + tl.arange(0, config.block_k)
            a_tile = tl.load(a_rows + ks[None, :] * a.strides[1], is_in_group & (ks[None, :] < k), other=0.0)
            b_tile = tl.load(b_columns + ks[:, None] * b.strides[2], (columns < n) & (ks[:, None] < k), other=0.0)
            if config.granularity == "block":
                k_block = k_start // config.block_k
                offsets = a_scale_offsets + k_block, b_scale_offsets + k_block * scales.b.strides[2]
                accumulator += _apply_scales(tl.dot(a_tile, b_tile), scales, *offsets, is_in_group, columns < n)
            else:
                accumulator = _accumulate_product(accumulator, a_tile, b_tile)
        if config.granularity == "row":
            accumulator = _apply_scales(accumulator, scales, a_scale_offsets, b_scale_offsets, is_in_group, columns < n)
        elif config.granularity == "tensor":
            accumulator = _apply_scales(accumulator, scales, group_index, group_index, True, True)
        if bias is not None:
            accumulator += tl.load(bias + group_index * n + columns, columns < n, other=0.0).to(tl.float32)
        tl.store(
            out.pointer + rows * out.strides[0] + columns * out.strides[1], accumulator, is_in_group & (columns < n)
        )


@triton.jit
def multiply_transposed_rows_kernel(
    out: StridedTensor,
    a: StridedTensor,
    b: StridedTensor,
    scales: Scales,
    groups: RowGroups,
    m_vectors: tl.tensor,
    n_vectors: tl.tensor,
    config: tl.constexpr,
) -> None:
    m = m_vectors * config.vector_size
    n = n_vectors * config.vector_size
    n_block_count = tl.cdiv(n, _BLOCK_N)
    tiles_per_group = tl.cdiv(m, _BLOCK_M) * n_block_count
    group = load_group(groups, tl.program_id(0) // tiles_per_group)
    tile_index = tl.program_id(0) % tiles_per_group
    rows = tile_index // n_block_count * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    columns = tile_index % n_block_count * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :]
    accumulator = tl.zeros([_BLOCK_M, _BLOCK_N], tl.float32)
    for k_start in range(0, group.row_count, config.block_k):
        ks = tl.arange(0, config.block_k)
        if config.granularity is not None:  # FP8 row blocks, which are padded with zeros
            block = (group.first_block + k_start // config.block_k).to(tl.int64)
            a_tile = tl.load(a.pointer + block * a.strides[0] + rows * a.strides[1] + ks[None, :], rows < m, other=0.0)
            b_pointers = b.pointer + block * b.strides[0] + columns * b.strides[1] + ks[:, None]
            b_tile = tl.load(b_pointers, columns < n, other=0.0)
        else:
            is_in_group = k_start + ks < group.row_count
            group_ks = (group.row_start + k_start + ks).to(tl.int64)
            a_pointers = a.pointer + rows * a.strides[0] + group_ks[None, :] * a.strides[1]
            a_tile = tl.load(a_pointers, (rows < m) & is_in_group[None, :], other=0.0)
            b_pointers = b.pointer + columns * b.strides[0] + group_ks[:, None] * b.strides[1]
            b_tile = tl.load(b_pointers, (columns < n) & is_in_group[:, None], other=0.0)
        if config.granularity == "block":
            offsets = block * m + rows, block * n + columns
            accumulator += _apply_scales(tl.dot(a_tile, b_tile), scales, *offsets, rows < m, columns < n)
        else:
            accumulator = _accumulate_product(accumulator, a_tile, b_tile)
    group_index = group.group_index.to(tl.int64)
    if config.granularity == "row":
        offsets = group_index * m + rows, group_index * n + columns
        accumulator = _apply_scales(accumulator, scales, *offsets, rows < m, columns < n)
    elif config.granularity == "tensor":
        accumulator = _apply_scales(accumulator, scales, group_index, group_index, True, True)
    pointers = out.pointer + group_index * out.strides[0] + rows * out.strides[1] + columns * out.strides[2]
    tl.store(pointers, accumulator, (rows < m) & (columns < n))


def _make_scales(a: Operand, b: Operand) -> Scales:
    return Scales(*(None if x.scale_inv is None else make_strided_tensor(x.scale_inv) for x in (a, b)))


def _select_config(a: Operand, *feature_counts: int) -> GroupedGemmConfig:
    num_stages = max(1, min(4, get_device_limits().shared_memory_bytes // _STAGE_BYTES))
    return GroupedGemmConfig(
        128 // a.data.itemsize, min(map(get_vector_size, feature_counts)), num_stages, a.granularity
    )


def multiply_rows(out: Tensor, a: Operand, b: Operand, groups: RowGroups, bias: Tensor | None = None) -> None:
    """Write `a[rows] @ b[group].T + bias[group]` to `out[rows]` for each group."""
    _, n, k = b.data.shape
    config = _select_config(a, n, k)
    launch_kernel(
        multiply_rows_kernel,
        len(groups.block_groups) * cdiv(n, _BLOCK_N.value),
        config,
        *map(make_strided_tensor, (out, a.data, b.data)),
        None if bias is None else bias.contiguous(),
        _make_scales(a, b),
        groups,
        n // config.vector_size,
        k // config.vector_size,
    )


def multiply_transposed_rows(out: Tensor, a: Operand, b: Operand, groups: RowGroups) -> None:
    """Write `a[:, rows] @ b[:, rows].T` to `out[group]` for each group."""
    _, m, n = out.shape
    config = _select_config(a, m, n)
    launch_kernel(
        multiply_transposed_rows_kernel,
        groups.group_count * cdiv(m, _BLOCK_M.value) * cdiv(n, _BLOCK_N.value),
        config,
        *map(make_strided_tensor, (out, a.data, b.data)),
        _make_scales(a, b),
        groups,
        m // config.vector_size,
        n // config.vector_size,
    )
