"""The reference backend's entry points.

A varlen call is split into groups of sequences with equal lengths. Each group is gathered into one batch, and its
results are scattered back.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.attn.args import PER_BATCH_FIELD_NAMES, AttentionArgs, AttentionGradients, AttentionTensors
from backburn.attn.reference import batch
from backburn.attn.varlen import get_varlen_operands, normalize_cu_seqlens_on_host


class _SequenceGroup(NamedTuple):
    """The sequences of a varlen call that have the same `seqlen_q` and `seqlen_k`."""

    sequence_indices: Tensor
    q_token_indices: Tensor  # [sequences, seqlen_q]
    kv_token_indices: Tensor  # [sequences, seqlen_k]
    args: AttentionArgs  # sliced to these sequences


def _slice_args(args: AttentionArgs, sequence_indices: Tensor, seqlen_q: int, seqlen_k: int) -> AttentionArgs:
    """Return the arguments for a batch of the sequences `sequence_indices`."""
    args = args._replace(
        q_offset=seqlen_k - seqlen_q if args.q_offset is None else args.q_offset,
        bias=None if args.bias is None else args.bias[:, :, : max(seqlen_q, 1), : max(seqlen_k, 1)],
    )
    per_batch_fields = {name: getattr(args, name) for name in PER_BATCH_FIELD_NAMES}
    return args._replace(
        **{name: x[sequence_indices] for name, x in per_batch_fields.items() if x is not None and len(x) > 1}
    )


def _group_sequences_by_length(tensors: AttentionTensors, args: AttentionArgs) -> Iterator[_SequenceGroup]:
    device = tensors.q.device
    # The shape is [sequences + 1, 2], with one column for the queries and one for the keys.
    cu_seqlens = torch.stack([normalize_cu_seqlens_on_host(x) for x in get_varlen_operands(tensors, args)], dim=1)
    if args.varlen_batch_size == 0:
        return
    seqlens, group_indices, group_sizes = cu_seqlens.diff(dim=0).unique(dim=0, return_inverse=True, return_counts=True)
    sequence_indices_by_group = group_indices.argsort(stable=True).to(device).split(group_sizes.tolist())
    cu_seqlens = cu_seqlens.to(device)
    for (seqlen_q, seqlen_k), sequence_indices in zip(seqlens.tolist(), sequence_indices_by_group, strict=True):
        q_starts, kv_starts = cu_seqlens[sequence_indices].split(1, dim=1)
        yield _SequenceGroup(
            sequence_indices,
            q_token_indices=q_starts + torch.arange(seqlen_q, device=device),
            kv_token_indices=kv_starts + torch.arange(seqlen_k, device=device),
            args=_slice_args(args, sequence_indices, seqlen_q, seqlen_k),
        )


def _gather_row_values(x: Tensor, group: _SequenceGroup) -> Tensor:
    """Gather the group's rows of `x`, a `[1, H, ..., total_q]`, into a `[sequences, H, ..., seqlen_q]`."""
    return x[0][..., group.q_token_indices].movedim(-2, 0)


def _scatter_row_values(x: Tensor, group: _SequenceGroup, values: Tensor) -> None:
    """Write `values` to the elements of `x` that `_gather_row_values` reads."""
    x[0][..., group.q_token_indices] = values.movedim(0, -2)


def _gather_tensors(tensors: AttentionTensors, group: _SequenceGroup) -> AttentionTensors:
    return AttentionTensors(
        q=tensors.q[0, group.q_token_indices],
        k=tensors.k[0, group.kv_token_indices],
        v=tensors.v[0, group.kv_token_indices],
        out=tensors.out[0, group.q_token_indices],
        stats=_gather_row_values(tensors.stats, group),
    )


def forward(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs) -> None:
    if args.is_varlen:
        _run_varlen_forward(tensors, lse, args)
    else:
        batch.forward(tensors, lse, args, torch.arange(len(tensors.q), device=tensors.q.device))


def _run_varlen_forward(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs) -> None:
    # These values remain in the rows that belong to no sequence.
    tensors.out.fill_(0)
    tensors.stats.fill_(0)
    lse.fill_(-torch.inf)
    for group in _group_sequences_by_length(tensors, args):
        group_tensors = _gather_tensors(tensors, group)
        group_lse = _gather_row_values(lse, group)
        batch.forward(group_tensors, group_lse, group.args, group.sequence_indices)
        tensors.out[0, group.q_token_indices] = group_tensors.out
        _scatter_row_values(tensors.stats, group, group_tensors.stats)
        _scatter_row_values(lse, group, group_lse)


def backward(tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs) -> None:
    # The bias gradient is summed in the accumulation dtype and rounded once.
    acc_d_bias = None if gradients.bias is None else tensors.stats.new_zeros(gradients.bias.shape)
    if args.is_varlen:
        _run_varlen_backward(tensors, gradients._replace(bias=acc_d_bias), args)
    else:
        batch_indices = torch.arange(len(tensors.q), device=tensors.q.device)
        batch.backward(tensors, gradients._replace(bias=acc_d_bias), args, batch_indices)
    if gradients.bias is not None and acc_d_bias is not None:
        gradients.bias.copy_(acc_d_bias)


def _run_varlen_backward(tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs) -> None:
    for gradient in (gradients.q, gradients.k, gradients.v, gradients.sinks):
        if gradient is not None:
            gradient.zero_()
    for group in _group_sequences_by_length(tensors, args):
        group_tensors = _gather_tensors(tensors, group)
        bias = group.args.bias
        group_gradients = AttentionGradients(
            out=gradients.out[0, group.q_token_indices],
            lse=None if gradients.lse is None else _gather_row_values(gradients.lse, group),
            q=torch.empty_like(group_tensors.q),
            k=torch.empty_like(group_tensors.k),
            v=torch.empty_like(group_tensors.v),
            sinks=None if gradients.sinks is None else _gather_row_values(gradients.sinks, group),
            bias=None if gradients.bias is None or bias is None else gradients.bias.new_zeros(bias.shape),
        )
        batch.backward(group_tensors, group_gradients, group.args, group.sequence_indices)
        _scatter_gradients(gradients, group, group_gradients)


def _scatter_gradients(
    gradients: AttentionGradients, group: _SequenceGroup, group_gradients: AttentionGradients
) -> None:
    gradients.q[0, group.q_token_indices] = group_gradients.q
    gradients.k[0, group.kv_token_indices] = group_gradients.k
    gradients.v[0, group.kv_token_indices] = group_gradients.v
    if gradients.sinks is not None and group_gradients.sinks is not None:
        _scatter_row_values(gradients.sinks, group, group_gradients.sinks)
    if gradients.bias is not None and group_gradients.bias is not None:
        batch_index = group.sequence_indices if len(gradients.bias) > 1 else slice(None)
        _, _, row_count, column_count = group_gradients.bias.shape
        gradients.bias[batch_index, :, :row_count, :column_count] += group_gradients.bias
