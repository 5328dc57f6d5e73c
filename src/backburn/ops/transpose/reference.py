"""The PyTorch backend of transpose."""

from torch import Tensor

from backburn.ops.transpose.args import TransposeArgs


def run_transpose(y: Tensor, args: TransposeArgs) -> None:
    y.copy_(args.x.mT)
