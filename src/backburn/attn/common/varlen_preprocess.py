"""The preprocessing kernel of a varlen forward or backward, which both kernel backends run.

One launch validates `cu_seqlens`, maps each padded block to its sequence, and fills the output rows that belong to no
sequence. It needs no device synchronization.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionGradients, AttentionTensors
from backburn.attn.common.params import KernelParams, VarlenInfo, make_kernel_params
from backburn.attn.common.seqlen_info import VARLEN_BLOCK
from backburn.attn.varlen import VarlenOperand, get_varlen_operands, normalize_cu_seqlens_on_host
from backburn.masks.kernels.evaluate import MAX_POSITION
from backburn.runtime.launch import DeviceAssertConfig, Int64, launch_kernel
from backburn.runtime.tensor_utils import cdiv
from backburn.runtime.transfer import snapshot_to_device


class _OutputView(NamedTuple):
    """An output of the forward or backward, viewed as [tokens, column_count]."""

    pointer: Tensor
    token_stride: Int64
    column_stride: Int64
    column_count: int
    fill_value: float  # for the tokens that belong to no sequence


class VarlenPreprocessArgs(NamedTuple):
    """The kernel's arguments for the queries or for the keys."""

    cu_seqlens: Tensor  # as the caller provided them
    token_count: int
    max_seqlen: int  # the longest sequence that the mask and the bias cover
    varlen: VarlenInfo  # which the kernel fills
    outputs: tuple[_OutputView, ...]


def _make_token_major_view(x: Tensor) -> _OutputView:
    """Return the view of a [1, tokens, H, D] tensor in which each token is contiguous."""
    return _OutputView(x, Int64(x.stride(1)), Int64(1), column_count=x.shape[2] * x.shape[3], fill_value=0.0)


def _make_head_major_view(x: Tensor, fill_value: float = 0.0) -> _OutputView:
    """Return the view of a contiguous tensor whose last dimension is the tokens."""
    token_count = x.shape[-1]
    return _OutputView(x, Int64(1), Int64(token_count), column_count=x.numel() // token_count, fill_value=fill_value)


@triton.jit
def _validate_and_copy_cu_seqlens(operand: VarlenPreprocessArgs, sequence_count: tl.tensor, indices: tl.tensor) -> None:
    start = tl.load(operand.cu_seqlens + indices, mask=indices <= sequence_count, other=0)
    stop = tl.load(operand.cu_seqlens + indices + 1, mask=indices < sequence_count, other=start)
    tl.device_assert(
        (start >= 0) & (start <= stop) & (stop <= operand.token_count),
        "cu_seqlens must not decrease, and must stay from 0 to the number of tokens",
    )
    tl.device_assert(stop - start <= operand.max_seqlen, "mask and bias must cover the longest sequence")
    tl.store(operand.varlen.cu_seqlens + indices, start, mask=indices <= sequence_count)


@triton.jit
def _fill_block_to_sequence(
    operand: VarlenPreprocessArgs, sequence_count: tl.tensor, search_depth: tl.tensor, block_indices: tl.tensor
) -> None:
    """Assign each padded block to the last sequence that starts at or before it, with a binary search."""
    sequences = tl.zeros_like(block_indices)
    for bit in tl.range(search_depth - 1, -1, -1, num_stages=1):
        candidates = tl.minimum(sequences + (1 << bit), sequence_count - 1)
        first_blocks = tl.load(operand.cu_seqlens + candidates) // VARLEN_BLOCK + candidates
        sequences = tl.where(first_blocks <= block_indices, candidates, sequences)
    row_starts = (block_indices - tl.load(operand.cu_seqlens + sequences) // VARLEN_BLOCK - sequences) * VARLEN_BLOCK
    in_bounds = block_indices < operand.varlen.padded_block_count
    pointers = operand.varlen.block_to_sequence + 2 * block_indices
    tl.store(pointers, sequences, mask=in_bounds)
    # A block before the first sequence is marked as empty by a start past the end of any sequence.
    tl.store(pointers + 1, tl.where(row_starts < 0, MAX_POSITION, row_starts), mask=in_bounds)


@triton.jit
def _fill_unused_tokens(operand: VarlenPreprocessArgs, sequence_count: tl.tensor, tokens: tl.tensor) -> None:
    is_unused = (tokens < tl.load(operand.cu_seqlens)) | (tokens >= tl.load(operand.cu_seqlens + sequence_count))
    is_unused &= tokens < operand.token_count
    if tl.max(is_unused.to(tl.int32)) != 0:
        for output_index in tl.static_range(len(operand.outputs)):
            output = operand.outputs[output_index]
            for column_start in range(0, output.column_count, 64):
                columns = column_start + tl.arange(0, 64)[None, :]
                pointers = output.pointer + tokens[:, None] * output.token_stride + columns * output.column_stride
                tl.store(pointers, output.fill_value, mask=is_unused[:, None] & (columns < output.column_count))


@triton.jit
def varlen_preprocess_kernel(
    operands: tl.tuple, sequence_count: tl.tensor, search_depth: tl.tensor, config: tl.constexpr
) -> None:
    """Each program processes the same range of indices in `cu_seqlens`, in the padded blocks and in the tokens."""
    indices = tl.program_id(0) * VARLEN_BLOCK + tl.arange(0, VARLEN_BLOCK)
    for operand_index in tl.static_range(2):
        if tl.program_id(0) * VARLEN_BLOCK <= operands[operand_index].varlen.padded_block_count:
            _validate_and_copy_cu_seqlens(operands[operand_index], sequence_count, indices)
            _fill_block_to_sequence(operands[operand_index], sequence_count, search_depth, indices)
        _fill_unused_tokens(operands[operand_index], sequence_count, indices)


def _count_padded_blocks(token_count: int, sequence_count: int) -> int:
    return token_count // VARLEN_BLOCK.value + sequence_count


def count_row_blocks(seqlen: int, args: AttentionArgs, block_size: int) -> int:
    """Return the number of blocks of `block_size` rows per batch index, as `count_blocks` does on the device."""
    if args.cu_seqlens_q is None:
        return cdiv(seqlen, block_size)
    assert VARLEN_BLOCK.value % block_size == 0, f"block_size={block_size} must divide VARLEN_BLOCK"
    return _count_padded_blocks(seqlen, args.varlen_batch_size) * (VARLEN_BLOCK.value // block_size)


def _make_preprocess_args(
    operand: VarlenOperand, sequence_count: int, outputs: Sequence[_OutputView], device: torch.device
) -> VarlenPreprocessArgs:
    cu_seqlens = operand.cu_seqlens
    if cu_seqlens.is_cpu:
        cu_seqlens = snapshot_to_device(normalize_cu_seqlens_on_host(operand), device)
    padded_block_count = _count_padded_blocks(operand.token_count, sequence_count)
    sizes = [len(cu_seqlens), 2 * padded_block_count]
    workspace = cu_seqlens.new_empty(sum(sizes), dtype=torch.int32)
    validated_cu_seqlens, block_to_sequence = workspace.split_with_sizes(sizes)
    varlen = VarlenInfo(validated_cu_seqlens, block_to_sequence, padded_block_count)
    return VarlenPreprocessArgs(cu_seqlens, operand.token_count, operand.max_seqlen, varlen, tuple(outputs))


def _preprocess_varlen(
    tensors: AttentionTensors, args: AttentionArgs, q_outputs: Sequence[_OutputView], kv_outputs: Sequence[_OutputView]
) -> KernelParams:
    """Launch the kernel. A failed device assertion stops the stream, so no later kernel reads an invalid offset."""
    q_operand, kv_operand = get_varlen_operands(tensors, args)
    sequence_count = args.varlen_batch_size
    device = tensors.q.device
    q_args = _make_preprocess_args(q_operand, sequence_count, q_outputs, device)
    kv_args = _make_preprocess_args(kv_operand, sequence_count, kv_outputs, device)
    index_count = max(max(x.token_count, x.varlen.padded_block_count + 1) for x in (q_args, kv_args))
    search_depth = (sequence_count - 1).bit_length()
    launch_kernel(
        varlen_preprocess_kernel,
        cdiv(index_count, VARLEN_BLOCK.value),
        DeviceAssertConfig(),
        (q_args, kv_args),
        sequence_count,
        search_depth,
    )
    return make_kernel_params(tensors, args, q_args.varlen, kv_args.varlen)


def make_forward_params(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs) -> KernelParams:
    """Return the parameters of the forward. For a varlen call, this launches the preprocessing kernel."""
    if args.cu_seqlens_q is None:
        return make_kernel_params(tensors, args)
    q_outputs = [
        _make_token_major_view(tensors.out),
        _make_head_major_view(tensors.stats),
        _make_head_major_view(lse, fill_value=-torch.inf),
    ]
    return _preprocess_varlen(tensors, args, q_outputs, kv_outputs=[])


def make_backward_params(tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs) -> KernelParams:
    """Return the parameters of the backward. For a varlen call, this launches the preprocessing kernel."""
    if args.cu_seqlens_q is None:
        return make_kernel_params(tensors, args)
    q_outputs = [_make_token_major_view(gradients.q)]
    if gradients.sinks is not None:
        q_outputs.append(_make_head_major_view(gradients.sinks))
    kv_outputs = [_make_token_major_view(gradients.k), _make_token_major_view(gradients.v)]
    return _preprocess_varlen(tensors, args, q_outputs, kv_outputs)
