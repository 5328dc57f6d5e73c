"""The operands and results that the steps of a pass exchange."""

from typing import NamedTuple

from torch import Tensor

from backburn.experts.args import GateOptions
from backburn.quantization.formats import Granularity


class Operand(NamedTuple):
    """A GEMM operand whose last dimension is contracted. It has one of three forms:

    Form             16-bit data       FP8 data                "row" scales      "block" scales
    rows             [rows, K]         the same                [rows, 1]         [rows, K blocks]
    weight           [groups, N, K]    the same                [groups, N, 1]    [groups, N, K blocks]
    transposed rows  [M, rows]         [row blocks, M, 128]    [groups, M]       [row blocks, M]

    The scales of the granularity "tensor" are `[groups]`. A row block has zeros after the end of its group.
    """

    data: Tensor
    scale_inv: Tensor | None = None
    granularity: Granularity | None = None
    is_gradient: bool = False  # set in FP8, where a gradient's GEMMs periodically promote their sums to float32
    row_tokens: Tensor | None = None  # if set, `data` has tokens in place of rows, and the GEMM gathers them


class OperandPair(NamedTuple):
    """A matrix and its transpose. Each may be None unless it was requested."""

    rowwise: Operand | None
    transposed: Operand | None


class GateBackwardInputs(NamedTuple):
    dy: Operand
    down_weight_t: Operand
    preactivation: Tensor
    row_weights: Tensor
    options: GateOptions


class GateGradients(NamedTuple):
    d_preactivation: Tensor
    weighted_hidden: Tensor | None  # the hidden state times its routing weight, for the gradient of `down_weight`
