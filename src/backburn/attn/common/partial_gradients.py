"""Partial gradients, which several work tiles store as heads of their own, and the kernel that sums them."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.common.memory import get_padded_head_dim, store_tile
from backburn.attn.common.seqlen_info import RowIndices, SeqlenInfo
from backburn.runtime.launch import KernelConfig, StridedTensor, launch_kernel, make_strided_tensor
from backburn.runtime.tensor_utils import cdiv

_BLOCK_ROWS = tl.constexpr(16)


@dataclass(frozen=True)
class _SumConfig(KernelConfig):
    head_dims: tuple[int, ...]  # one for each gradient


@triton.jit
def _sum_tile(
    partial: tl.tensor, rows: RowIndices, num_heads: tl.tensor, part_count: tl.tensor, head_dim: tl.constexpr
) -> tl.tensor:
    """Return the float32 sum of the parts of `rows`. `partial` is contiguous: [B, S, num_heads, part_count, D]."""
    tokens = rows.sequence.batch.to(tl.int64) * rows.sequence.seqlen + rows.indices
    columns = tl.arange(0, get_padded_head_dim(head_dim))
    pointers = partial + ((tokens * num_heads + rows.head) * part_count * head_dim)[:, None] + columns[None, :]
    in_bounds = (rows.indices < rows.sequence.seqlen)[:, None] & (columns < head_dim)[None, :]
    total = tl.zeros(pointers.shape, tl.float32)
    for part_index in tl.range(part_count, loop_unroll_factor=2):
        total += tl.load(pointers + part_index * head_dim, mask=in_bounds).to(tl.float32)
    return total


@triton.jit
def sum_partial_gradients_kernel(
    partials: tl.tuple,
    gradients: tl.tuple,
    seqlen: tl.tensor,
    num_heads: tl.tensor,
    part_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    block_count = tl.cdiv(seqlen, _BLOCK_ROWS)
    batch_block_index = tl.program_id(0) // num_heads
    sequence = SeqlenInfo(batch_block_index // block_count, 0, seqlen, 0)
    row_indices = batch_block_index % block_count * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)
    rows = RowIndices(sequence, tl.program_id(0) % num_heads, row_indices)
    for index in tl.static_range(len(gradients)):
        total = _sum_tile(partials[index].pointer, rows, num_heads, part_count, config.head_dims[index])
        store_tile(gradients[index], rows, config.head_dims[index], total)


def allocate_partial_gradient(gradient: Tensor, part_count: int) -> Tensor:
    """Return a tensor with `part_count` consecutive heads for each head of `gradient`, or `gradient` itself for 1."""
    if part_count == 1:
        return gradient
    batch_size, seqlen, num_heads, head_dim = gradient.shape
    return gradient.new_empty(batch_size, seqlen, num_heads * part_count, head_dim)


def sum_partial_gradients(partials: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Sum the results of `allocate_partial_gradient` into `gradients`, in a fixed order and with one launch.

    The shapes of `gradients` may differ only in the head dimension, and all must have the same `part_count`.
    """
    if partials[0] is gradients[0]:
        return
    batch_size, seqlen, num_heads, _ = gradients[0].shape
    launch_kernel(
        sum_partial_gradients_kernel,
        batch_size * cdiv(seqlen, _BLOCK_ROWS.value) * num_heads,
        _SumConfig(head_dims=tuple(gradient.shape[3] for gradient in gradients)),
        tuple(StridedTensor(partial, ()) for partial in partials),
        tuple(make_strided_tensor(gradient) for gradient in gradients),
        seqlen,
        num_heads,
        partials[0].shape[2] // num_heads,
    )
