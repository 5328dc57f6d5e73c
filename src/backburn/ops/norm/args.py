"""The arguments and outputs of the norm operators.

`h` is the input of the normalization: `dropout(x) + residual`, or `x` if there is no residual. `x_hat` is the
normalized `h`, `(h - mean) * rstd`, before the weight and the bias are applied.
"""

from typing import NamedTuple

from torch import Tensor

from backburn.ops.define import (
    InputTensor,
    OptionalColumnTensor,
    OptionalInputTensor,
    OptionalRowTensor,
    OptionalSeed,
    RowTensor,
)
from backburn.runtime.backends import BackendName


class NormArgs(NamedTuple):
    x: InputTensor
    residual: OptionalInputTensor
    weight: OptionalColumnTensor
    bias: OptionalColumnTensor
    seed: OptionalSeed
    dropout_p: float
    eps: float
    is_layer_norm: bool  # False for RMSNorm
    zero_centered: bool
    backend: BackendName | None = None


class NormOutputs(NamedTuple):
    y: Tensor
    h: Tensor | None  # None without a residual
    mean: Tensor | None  # None for RMSNorm
    rstd: Tensor


class NormBackwardArgs(NamedTuple):
    dy: RowTensor
    h: InputTensor
    weight: OptionalColumnTensor
    bias: OptionalColumnTensor
    seed: OptionalSeed
    mean: OptionalRowTensor
    rstd: RowTensor
    # The gradients of the other outputs. Each is None if the loss does not use that output.
    dh: OptionalRowTensor
    d_mean: OptionalRowTensor
    d_rstd: OptionalRowTensor
    dropout_p: float
    zero_centered: bool
    backend: BackendName | None = None


class NormGradients(NamedTuple):
    dh: Tensor  # the total gradient of `h`, which is also the gradient of the residual
    dx: Tensor | None  # None if it equals `dh`
    d_weight: Tensor | None
    d_bias: Tensor | None
