"""The PyTorch backend of dropout."""

import torch
from torch import Tensor

from backburn.ops.dropout.args import DropoutArgs, DropoutOutputs
from backburn.ops.reference_utils import upcast_for_accumulation, write_output
from backburn.random.reference import fill_element_keep_mask
from backburn.random.spec import get_dropout_scale


def _compute_keep_mask(x: Tensor, seed: Tensor, dropout_p: float) -> Tensor:
    return fill_element_keep_mask(seed, dropout_p, x.new_empty(x.shape, dtype=torch.bool))


def apply_dropout(x: Tensor, seed: Tensor | None, dropout_p: float) -> Tensor:
    """Return `x` after dropout, or `x` itself if `seed` is None."""
    if seed is None:
        return x
    return torch.where(_compute_keep_mask(x, seed, dropout_p), x * get_dropout_scale(dropout_p), 0)


def run_dropout(outputs: DropoutOutputs, args: DropoutArgs) -> None:
    keep_mask = args.mask if args.seed is None else _compute_keep_mask(args.x, args.seed, args.dropout_p)
    assert keep_mask is not None, "dropout requires a seed or a mask"
    outputs.y.copy_(torch.where(keep_mask, upcast_for_accumulation(args.x) * args.scale, 0))
    write_output(outputs.mask, keep_mask)
