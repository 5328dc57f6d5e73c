"""Host-side logic for variable-length sequences: the validation of `cu_seqlens`, and the default query offsets."""

from typing import NamedTuple

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionTensors
from backburn.runtime.transfer import snapshot_to_device


class VarlenOperand(NamedTuple):
    """The queries or the keys of a varlen call."""

    name: str  # the name of the `cu_seqlens` parameter, for error messages
    cu_seqlens: Tensor
    token_count: int
    max_seqlen: int  # the longest sequence that the mask and the bias cover


def get_varlen_operands(tensors: AttentionTensors, args: AttentionArgs) -> tuple[VarlenOperand, VarlenOperand]:
    """Return the operands for the queries and for the keys."""

    def make_operand(
        name: str, cu_seqlens: Tensor | None, token_count: int, mask_seqlen: int | None, bias_dim: int
    ) -> VarlenOperand:
        assert cu_seqlens is not None
        max_seqlen = token_count if args.block_metadata is None or mask_seqlen is None else mask_seqlen
        if args.bias is not None and args.bias.shape[bias_dim] != 1:
            max_seqlen = min(max_seqlen, args.bias.shape[bias_dim])
        return VarlenOperand(name, cu_seqlens, token_count, max_seqlen)

    return (
        make_operand("cu_seqlens_q", args.cu_seqlens_q, tensors.q.shape[1], args.mask_seqlen_q, bias_dim=2),
        make_operand("cu_seqlens_k", args.cu_seqlens_k, tensors.k.shape[1], args.mask_seqlen_k, bias_dim=3),
    )


def resolve_q_offset(args: AttentionArgs, device: torch.device) -> int | Tensor:
    """Return the position of query 0 among the keys: an int, or an int64 `[B]` on `device`."""
    if args.batch_q_offsets is not None:
        return args.batch_q_offsets  # the validation sets `q_offset` to 0 in this case
    if args.q_offset is not None:
        return args.q_offset
    if args.cu_seqlens_k is args.cu_seqlens_q:
        return 0
    assert args.cu_seqlens_q is not None
    assert args.cu_seqlens_k is not None
    seqlens_q = snapshot_to_device(args.cu_seqlens_q.long().diff(), device)
    seqlens_k = snapshot_to_device(args.cu_seqlens_k.long().diff(), device)
    return seqlens_k - seqlens_q


def normalize_cu_seqlens_on_host(operand: VarlenOperand) -> Tensor:
    """Validate the values of `cu_seqlens`, and return them as an int64 CPU tensor. This synchronizes with a GPU."""
    cu_seqlens = operand.cu_seqlens.cpu().long()
    is_invalid = (cu_seqlens < 0) | (cu_seqlens > operand.token_count) | (cu_seqlens < cu_seqlens.cummax(0).values)
    if is_invalid.any():
        index = int(is_invalid.nonzero()[0])
        raise ValueError(
            f"{operand.name} must not decrease, and must stay from 0 to the token count {operand.token_count}, "
            f"got {operand.name}[{index}]={int(cu_seqlens[index])}"
        )
    seqlens = cu_seqlens.diff()
    if (seqlens > operand.max_seqlen).any():
        raise ValueError(
            f"mask and bias must cover the longest sequence, but they cover {operand.max_seqlen} positions "
            f"and {operand.name} has a sequence of length {int(seqlens.max())}"
        )
    return cu_seqlens
