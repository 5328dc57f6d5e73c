"""The PyTorch backend of softmax."""

import torch
from torch import Tensor

from backburn.ops.reference_utils import upcast_for_accumulation
from backburn.ops.softmax.args import SoftmaxArgs, SoftmaxBackwardArgs


def run_softmax(y: Tensor, args: SoftmaxArgs) -> None:
    scores = upcast_for_accumulation(args.x) * args.scale
    if args.mask is not None:
        scores.masked_fill_(~args.mask, -torch.inf)
    if args.causal:
        seqlen_q, seqlen_k = scores.shape[-2:]
        is_above_diagonal = scores.new_ones(seqlen_q, seqlen_k, dtype=torch.bool).triu(seqlen_k - seqlen_q + 1)
        scores.masked_fill_(is_above_diagonal, -torch.inf)
    is_row_masked = (scores == -torch.inf).all(-1, keepdim=True)
    y.copy_(scores.softmax(-1).masked_fill_(is_row_masked, 0))


def run_softmax_backward(dx: Tensor, args: SoftmaxBackwardArgs) -> None:
    probs = upcast_for_accumulation(args.y)
    probs_dy = (probs * args.dy).masked_fill_(probs == 0, 0)
    dx.copy_((probs_dy - probs * probs_dy.sum(-1, keepdim=True)) * args.scale)
