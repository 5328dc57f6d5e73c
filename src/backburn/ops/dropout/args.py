"""The arguments and outputs of the dropout operator, which is also its own backward."""

from typing import NamedTuple

from torch import Tensor

from backburn.ops.define import InputTensor, OptionalRowTensor, OptionalSeed
from backburn.runtime.backends import BackendName


class DropoutArgs(NamedTuple):
    x: InputTensor
    seed: OptionalSeed
    mask: OptionalRowTensor  # the keep mask, if `seed` is None
    dropout_p: float
    scale: float  # multiplies the kept elements
    return_mask: bool
    backend: BackendName | None = None


class DropoutOutputs(NamedTuple):
    y: Tensor
    mask: Tensor | None
